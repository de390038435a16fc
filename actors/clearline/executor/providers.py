"""Which execution providers a session asks for, and whether what it got is acceptable."""

from collections.abc import Sequence

from clearline.bundles.facts import CPU, CUDA, ModelFacts, Provider
from clearline.errors import ModelError
from clearline.work import CellSettings


def providers_for(facts: ModelFacts, settings: CellSettings, gpu: int | None) -> list[Provider]:
    """The site's providers that the bundle permits, in the site's order."""
    if gpu is None:
        return [CPU]  # a CPU cell must not take a card that belongs to another cell
    shared = [name for name in settings.providers if name in facts.providers_permitted]
    if not shared:
        raise ModelError(
            "PROVIDER_UNSUPPORTED",
            f"{facts.id} permits {', '.join(facts.providers_permitted)}, "
            f"but runtime.providers has only {', '.join(settings.providers)}",
        )
    return shared


def provider_options(provider: Provider, gpu: int | None) -> dict[str, str]:
    if provider == CPU:
        return {}
    options = {"device_id": str(gpu)}
    if provider == CUDA:
        options |= {
            "use_tf32": "0",  # it would change answers
            "cudnn_conv_algo_search": "HEURISTIC",  # the default times every algorithm per shape
            "arena_extend_strategy": "kSameAsRequested",  # the default doubles the arena
        }
    return options


def check_providers(assigned: Sequence[str], facts: ModelFacts, settings: CellSettings) -> None:
    """Hold the providers that a session really got to the site's and the bundle's policies."""
    got = f"{facts.id} got {', '.join(assigned)}"
    if list(assigned) == [CPU] and not settings.allow_cpu_only:
        raise ModelError(
            "PROVIDER_CPU_ONLY",
            f"{got} alone; install the driver and clearline[cuda], or set runtime.allowCpuOnly",
        )
    if (required := settings.required_provider) and required not in assigned:
        raise ModelError(
            "PROVIDER_REQUIRED_MISSING", f"{got}, but runtime.requiredProvider is {required}"
        )

    listed = list(facts.providers_permitted)
    refusal = f"{got}, but its policy is {facts.provider_policy} with {', '.join(listed)}"
    if facts.provider_policy == "preferListed":
        if assigned[0] not in listed:
            raise ModelError("PROVIDER_NOT_PERMITTED", refusal)
    elif not set(listed) <= set(assigned):
        raise ModelError("PROVIDER_NOT_PERMITTED", refusal)
    elif [name for name in assigned if name in listed] != listed:
        raise ModelError("PROVIDER_ORDER", f"{refusal}, in that order")
