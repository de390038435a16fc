"""Finding out, before a site runs, what would go wrong. Nothing of the site is changed."""

import asyncio
import os
from collections.abc import Iterator
from pathlib import Path

from clearline.bundles.cache import temporary_cache
from clearline.bundles.fitness import check_route, stage_for_site
from clearline.errors import ClearlineError
from clearline.executor.cell import Cell, has_working_gpu
from clearline.ledger.database import refuse_network_share
from clearline.records import Record
from clearline.scheduler.cells.seats import budget_mib, cell_settings, require_a_device, uses_gpus
from clearline.site.config import ModelEntry, SiteConfig, SpoolSource


class Finding(Record, frozen=True):
    subject: str
    ok: bool
    detail: str


def check_site(config: SiteConfig) -> Iterator[Finding]:
    yield Finding("site file", True, f"routes: {len(config.routes)}, models: {len(config.models)}")
    yield from _paths(config)
    if config.bus:
        from clearline.bus.connection import probe

        problem = asyncio.run(probe(config.bus))
        yield Finding("broker", not problem, problem or "it accepts the connection")
    gpu = uses_gpus(config) and has_working_gpu()
    try:
        require_a_device(config, gpu)
    except ClearlineError as error:
        yield Finding("providers", False, str(error))
        return
    settings = cell_settings(config, len(os.sched_getaffinity(0)), gpu=gpu)
    with Cell(settings, 0 if gpu else None) as cell:
        device = cell.device.gpu.class_ if cell.device.gpu else "the CPU"
        yield Finding("providers", True, f"{', '.join(settings.providers)} on {device}")
        sharers = 1 if gpu else config.runtime.cpu_cells
        budget = budget_mib(config, cell.device, sharers) - cell.memory().used_mib
        held = []
        for entry in config.models:
            finding, mib = _model(config, entry, cell, budget)
            held.append(mib)
            yield finding
    pinned = sum(mib for mib, entry in zip(held, config.models, strict=True) if entry.pinned)
    together = "all fit at once" if sum(held) <= budget else "they will take turns"
    detail = f"the models hold {sum(held)} MiB of a cell's {budget} MiB: {together}"
    if pinned > budget:
        detail = f"the pinned models alone hold {pinned} MiB of a cell's {budget} MiB"
    yield Finding("memory", pinned <= budget, detail)
    places, pins = config.scheduler.max_resident_models, sum(e.pinned for e in config.models)
    if places and pins + (pins < len(config.models)) > places:
        yield Finding("places", False, f"{pins} pinned models use up maxResidentModels = {places}")


def _paths(config: SiteConfig) -> Iterator[Finding]:
    try:
        refuse_network_share(config.paths.ledger)
        yield _directory("state", config.paths.state, os.W_OK)
    except ClearlineError as error:
        yield Finding("state", False, str(error))
    for route in config.routes:
        if isinstance(route.source, SpoolSource) and not route.source.node:
            writes = route.completion.mutates or route.outputs.write_result_sidecar
            yield _directory(f"route {route.id}", route.root, os.W_OK if writes else os.R_OK)


def _directory(subject: str, path: Path, access: int) -> Finding:
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not nearest.is_dir():
        return Finding(subject, False, f"{nearest} is not a directory")
    if not os.access(nearest, os.X_OK | (access if nearest == path else os.W_OK)):
        return Finding(subject, False, f"this user may not use {nearest}")
    return Finding(subject, True, str(path) if nearest == path else f"{path} will be created")


def _model(config: SiteConfig, entry: ModelEntry, cell: Cell, budget: int) -> tuple[Finding, int]:
    subject = f"model {entry.reference}"
    try:
        with temporary_cache() as cache:
            model = stage_for_site(cache, entry, config)
            for route in config.routes:
                if entry in config.models_named(route.model):
                    check_route(route, model)
            need = model.facts.estimated_mib
            if need <= budget:
                loaded = cell.load(model).result()
                cell.unload(loaded.digest)
                need = max(need, loaded.peak_mib)
    except ClearlineError as error:
        return Finding(subject, False, str(error)), 0
    if need > budget:
        return Finding(subject, False, f"MODEL_TOO_LARGE: it needs {need} MiB of {budget} MiB"), 0
    detail = (
        f"{model.facts.digest} loads on {loaded.providers[0]} and holds {loaded.steady_mib} MiB"
    )
    return Finding(subject, True, detail), loaded.steady_mib
