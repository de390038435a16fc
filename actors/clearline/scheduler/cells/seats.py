"""Which cells a site file and a cluster call for, and how much memory each may use."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from clearline.bundles.facts import CPU
from clearline.errors import UsageError
from clearline.scheduler.context import Node
from clearline.site.config import SiteConfig
from clearline.work import CellSettings, Device

_MOST_OF_A_HOST_RESERVED = 0.1


class Seat(NamedTuple):
    """Where and how a cell should run. A cell whose seat changes is replaced."""

    node: Node
    settings: CellSettings
    gpu: bool
    devices: tuple[str, ...] | None
    sharers: int  # cells that share its memory


def seats(config: SiteConfig, nodes: Sequence[Node]) -> Iterator[tuple[str, Seat]]:
    runtime = config.runtime
    for node in nodes:
        gpu = uses_gpus(config) and node.gpus > 0
        count = node.gpus if gpu else runtime.cpu_cells * (runtime.allow_cpu_only and node.cpus > 0)
        for slot in range(count):
            settings = cell_settings(config, max(1, node.cpus // count), gpu=gpu)
            seat = Seat(node, settings, gpu, config.gpu.devices, 1 if gpu else count)
            yield f"{node.name}/{'gpu' if gpu else 'cpu'}-{slot}", seat


def uses_gpus(config: SiteConfig) -> bool:
    return config.gpu.devices != () and config.runtime.wanted != (CPU,)


def require_a_device(config: SiteConfig, has_gpu: bool) -> None:
    if not has_gpu and not config.runtime.allow_cpu_only:
        raise UsageError(
            "NO_GPU",
            "this machine has no usable GPU; to run on the CPU, set `allowCpuOnly = true` "
            "under `[runtime]` in the site file",
        )


def cell_settings(config: SiteConfig, threads: int, *, gpu: bool) -> CellSettings:
    runtime = config.runtime
    return CellSettings(
        providers=runtime.wanted if gpu else (CPU,),
        required_provider=runtime.required,
        allow_cpu_only=runtime.allow_cpu_only,
        threads=threads,
        max_batch_size=config.scheduler.max_batch_size,
        load_concurrency=runtime.load_concurrency_per_gpu,
        gpu_speed_ups=runtime.gpu_speed_ups,
    )


def budget_mib(config: SiteConfig, device: Device, sharers: int) -> int:
    return device.total_mib * config.gpu.resident_memory_budget_percent // 100 // sharers


def reserve_mib(config: SiteConfig, device: Device) -> int:
    """A small host would otherwise never load anything."""
    most = device.total_mib if device.gpu else round(device.total_mib * _MOST_OF_A_HOST_RESERVED)
    return min(config.gpu.reserve_mib, most)
