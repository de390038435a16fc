"""Rules across the keys of models, routes and providers. The first one broken is reported."""

import re
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from clearline.bundles.facts import CPU
from clearline.bundles.uris import check_uri, locate
from clearline.errors import ClearlineError
from clearline.site.config import ModelEntry, Route, Secret, SiteConfig, SpoolSource
from clearline.site.mistakes import Mistake, suggest
from clearline.vision.rules import validate_rules


def check_settings(site: SiteConfig) -> None:
    _check_providers(site)
    _check_trust(site)
    require_distinct("DUPLICATE_MODEL_ID", "models[{}].id", (m.reference for m in site.models))
    require_distinct("DUPLICATE_ROUTE_ID", "routes[{}].id", (route.id for route in site.routes))
    for index, entry in enumerate(site.models):
        _check_model(f"models[{index}]", entry, site)
    for index, route in enumerate(site.routes):
        _check_route(f"routes[{index}]", route, site)


def require_distinct(code: str, key: str, items: Iterable[Hashable]) -> None:
    first: dict[Hashable, int] = {}
    for index, item in enumerate(items):
        if first.setdefault(item, index) != index:
            problem = f"{item!r} repeats {key.format(first[item])}; change or remove one"
            raise Mistake(code, key.format(index), problem)


def check_secret(key: str, secret: str | Secret | None) -> None:
    if isinstance(secret, Secret) and bool(secret.env) == bool(secret.file):
        raise Mistake("SCHEMA_INVALID", key, "give exactly one of `env` and `file`")


@contextmanager
def _blamed_on(key: str) -> Iterator[None]:
    try:
        yield
    except ClearlineError as error:
        raise Mistake(error.code, key, error.message) from None


def _check_providers(site: SiteConfig) -> None:
    code, runtime = "PROVIDER_POLICY_UNSATISFIED", site.runtime
    require_distinct("SCHEMA_INVALID", "runtime.providers[{}]", runtime.providers)
    require_distinct("SCHEMA_INVALID", "gpu.devices[{}]", site.gpu.devices or ())
    on_cpu = runtime.wanted == (CPU,) or runtime.required == CPU or site.gpu.devices == ()
    if on_cpu and not runtime.allow_cpu_only:
        raise Mistake(code, "runtime.allowCpuOnly", "this site runs on the CPU; set it to true")
    if runtime.required and runtime.required not in runtime.wanted:
        problem = f"{runtime.required} is required but not in `runtime.providers`; change either"
        raise Mistake(code, "runtime.requiredProvider", problem)


def _check_trust(site: SiteConfig) -> None:
    keys = site.signing.trusted_keys
    if site.signing.required and not keys:
        raise Mistake("NO_TRUSTED_KEYS", "signing.trustedKeys", "signing is required; add a key")
    require_distinct("DUPLICATE_KEY_ID", "signing.trustedKeys[{}].keyId", (k.key_id for k in keys))
    for index, key in enumerate(keys):
        check_secret(f"signing.trustedKeys[{index}].publicKey", key.public_key)
    schemes = site.model_sources.allowed_schemes
    if not schemes:
        raise Mistake("SCHEMA_INVALID", "modelSources.allowedSchemes", "list at least one scheme")
    require_distinct("SCHEMA_INVALID", "modelSources.allowedSchemes[{}]", schemes)
    for index, prefix in enumerate(site.model_sources.allowed_uri_prefixes):
        with _blamed_on(f"modelSources.allowedUriPrefixes[{index}]"):
            locate(prefix)


def _check_model(key: str, entry: ModelEntry, site: SiteConfig) -> None:
    with _blamed_on(f"{key}.uri"):
        location = check_uri(entry.uri, site.model_sources)
    if entry.digest is None and location.scheme != "file":
        problem = "a download needs the digest that `clearline bundle pack` printed"
        raise Mistake("MODEL_DIGEST_REQUIRED", f"{key}.digest", problem)
    check_secret(f"{key}.credentials", entry.credentials)


def _check_route(key: str, route: Route, site: SiteConfig) -> None:
    _check_reference(f"{key}.model", route.model, site)
    if "archive" in route.completion.actions and route.completion.archive_dir is None:
        problem = "an action of this route is `archive`; set the directory, or another action"
        raise Mistake("MISSING_ARCHIVE_DIR", f"{key}.completion.archiveDir", problem)
    if isinstance(route.source, SpoolSource):
        _check_readiness(f"{key}.source", route.source, site)
        _check_globs(f"{key}.source", route.source)
    if route.decision_rules:
        with _blamed_on(f"{key}.decisionRules"):
            validate_rules(route.decision_rules)


def _check_reference(key: str, reference: str, site: SiteConfig) -> None:
    matches = site.models_named(reference)
    if len(matches) == 1:
        return
    if not site.models:
        problem = f"add {reference!r} to `models`, with its `id` and `uri`"
    elif not matches:
        known = [entry.reference for entry in site.models]
        problem = f"no model is named {reference!r}; {suggest(reference, known)}"
    elif all(entry.version for entry in matches):
        versions = suggest("", [entry.reference for entry in matches])
        problem = f"{reference!r} has several versions; {versions}"
    else:
        problem = f"several models are named {reference!r}; give each a `version`"
    raise Mistake("UNRESOLVED_MODEL_REF", key, problem)


def _check_readiness(key: str, spool: SpoolSource, site: SiteConfig) -> None:
    mode, camera = spool.readiness.mode, spool.camera
    if mode == "stability" and camera:
        problem = "a camera proves its files; use `cameraSidecar` or `cameraStatus`"
        raise Mistake("STABILITY_NOT_PERMITTED_ON_CAMERA_ROUTE", f"{key}.readiness.mode", problem)
    is_heard = camera and (camera.subscribe_announcements or camera.reconcile_capture_status_secs)
    if mode == "cameraStatus" and not is_heard:
        problem = "`cameraStatus` asks a camera; give its `instance`, and leave hints or sweeps on"
        raise Mistake("CAMERA_BINDING_REQUIRED", f"{key}.camera", problem)
    if mode == "cameraStatus" and not site.bus:
        problem = "`cameraStatus` asks over the bus; set `bus.url`, or use `cameraSidecar`"
        raise Mistake("BUS_REQUIRED", f"{key}.readiness.mode", problem)
    if "/" in spool.readiness.marker_suffix:
        problem = "a suffix ends a file's name; remove the `/`"
        raise Mistake("SCHEMA_INVALID", f"{key}.readiness.markerSuffix", problem)


def _check_globs(key: str, spool: SpoolSource) -> None:
    if not spool.include:
        raise Mistake("SCHEMA_INVALID", f"{key}.include", "list a glob, or leave the key out")
    for name, globs in ("include", spool.include), ("exclude", spool.exclude):
        require_distinct("SCHEMA_INVALID", f"{key}.{name}[{{}}]", globs)
        for index, glob in enumerate(globs):
            if not glob or re.match(r"\.{0,2}/", glob):
                problem = "a glob matches the path below `root`, as in `**/*.png`"
                raise Mistake("SCHEMA_INVALID", f"{key}.{name}[{index}]", problem)
