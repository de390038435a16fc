"""The figures that only a card can give. Without `--gpu` they run small, to show that they work."""

import multiprocessing
import statistics
import time
from collections import OrderedDict, defaultdict, deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.benchmarks.harness import Figure, bench, median_seconds
from tests.benchmarks.peers import CORES, infer, open_session
from tests.benchmarks.throughput import measure_clearline
from tests.support.cells import GPU_SPEED_UPS
from tests.support.corpus import CARD_SESSION_MIB, serve_corpus, serve_corpus_on_card, sizes_past
from tests.support.graphs import SIDE
from tests.support.sites import EVIDENCE

BATCH = 32


class Arrival(NamedTuple):
    at: float
    image: Path
    graph: Path


def speed_ups(workloads):
    """The rate as each is added to those before it."""
    for name in ("camera", "small", "fleet") if workloads["small"].gpu else ("small",):
        rates = [
            measure_clearline(workloads[name], 3, runtime={"gpuSpeedUps": GPU_SPEED_UPS[:count]})
            for count in range(len(GPU_SPEED_UPS) + 1)
        ]
        value = ", ".join(f"{each['rate']:,.0f}" for each in rates)
        yield Figure(f"{name}: plain, then adding {', '.join(GPU_SPEED_UPS)}", value)


def prepared_tensors(workloads):
    ours, bare = _in_own_process(_prepared_rates, workloads["camera"])
    value = f"{ours:,.0f} a second against {bare:,.0f}: {ours / bare:.0%}"
    yield Figure(
        "Prepared tensors, against a bare batched session", value, "80%", ours >= 0.8 * bare
    )


def corpus(workloads):
    gpu = workloads["fleet"].gpu
    for on in ((), GPU_SPEED_UPS) if gpu else ((),):
        with bench(workloads["fleet"]) as site:
            # Serving checks that nothing ran out of memory and that no cell was recycled.
            budget_mib = serve_corpus_on_card(site, gpuSpeedUps=on) if gpu else _on_host(site)
            site.stop()
            arrivals = _arrivals(site.directory)
            ours = statistics.median(_evidence_at(each.image) - each.at for each in arrivals)
            serial = _in_own_process(_serial_latency, arrivals, budget_mib, gpu)
        count = len({each.graph for each in arrivals})
        what = f"{count} bundles under {budget_mib:,} MiB{', sped up' if on else ''}"
        value = f"no out-of-memory failure, no recycle; median {ours:.3f} s against {serial:.3f} s"
        yield Figure(what, value, "a tenth of Serial's", ours <= serial / 10)


def _in_own_process(function, *arguments):
    """Only the end of a process gives its share of the card back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _prepared_rates(workload):
    from clearline.bundles.cache import temporary_cache
    from clearline.bundles.facts import CUDA
    from clearline.executor.cell import Cell
    from clearline.site.config import ModelEntry
    from clearline.work import Answer, CellSettings, Work

    [bundle], batches = workload.bundles, 64 if workload.gpu else 1
    shape = (BATCH, 3, workload.side, workload.side)
    tensors = np.random.default_rng(workload.seed).standard_normal(shape, np.float32)
    items = [Work({"input": tensor[None]}, prepared=True) for tensor in tensors]
    settings = CellSettings(
        providers=(CUDA,),
        allow_cpu_only=not workload.gpu,
        threads=CORES,
        gpu_speed_ups=GPU_SPEED_UPS,
    )

    with temporary_cache() as cache, Cell(settings, 0 if workload.gpu else None) as cell:
        model = cache.stage(ModelEntry(id="model", uri=str(bundle)))
        cell.load(model).result()

        def through_the_cell():
            futures = [cell.submit(model.facts.digest, items) for _ in range(batches)]
            assert all(isinstance(each, Answer) for future in futures for each in future.result())

        ours = median_seconds(through_the_cell)

    session = open_session(str(bundle / "model.onnx"), workload.gpu, CORES)
    bare = median_seconds(lambda: [session.run(None, {"input": tensors}) for _ in range(batches)])
    return BATCH * batches / ours, BATCH * batches / bare


def _on_host(site):
    """The same corpus in miniature, against a hundredth of the host's memory."""
    from clearline.executor.devices import Host

    total_mib = Host().device.total_mib
    budget_mib = total_mib // 100
    sizes = sizes_past(budget_mib * 0.7, budget_mib // 20, budget_mib // 5, count=6)
    serve_corpus(site, sizes, total_mib, 1, images=80, rate=8, session_mib=4)
    return budget_mib


def _arrivals(directory):
    """When each image was written, which archiving it has not changed."""
    return sorted(
        Arrival(image.stat().st_mtime, image, directory / image.parent.name / "model.onnx")
        for image in directory.glob("done/*/*.png")
    )


def _evidence_at(image):
    return Path(f"{image}{EVIDENCE}").stat().st_mtime


class _Sessions(OrderedDict):
    """By graph. The least recently used make room."""

    def __init__(self, budget_mib, gpu):
        self._budget_mib, self._gpu = budget_mib, gpu

    def open(self, graph):
        if graph not in self:
            while sum(map(self._mib, [*self, graph])) > self._budget_mib:
                self.popitem(last=False)
            self[graph] = open_session(str(graph), self._gpu, CORES)
        self.move_to_end(graph)
        return self[graph]

    def _mib(self, graph):
        return graph.stat().st_size / 2**20 + (CARD_SESSION_MIB if self._gpu else 0)


def _serial_latency(arrivals, budget_mib, gpu):
    """The same arrivals, one job at a time, grouped by model. It is spared its commits."""
    sessions = _Sessions(budget_mib, gpu)
    for graph in sorted({each.graph for each in arrivals}):  # it starts full, as a site does
        sessions.open(graph)
    coming, lanes, latencies = deque(arrivals), defaultdict(list), []
    shift = time.monotonic() - arrivals[0].at
    while coming or lanes:
        if not lanes:
            time.sleep(max(coming[0].at + shift - time.monotonic(), 0))
        while coming and coming[0].at + shift <= time.monotonic():
            arrival = coming.popleft()
            lanes[arrival.graph].append(arrival)
        if graph := next((each for each in [*sessions, *lanes] if each in lanes), None):
            for each in lanes.pop(graph):
                infer(sessions.open(graph), each.image, SIDE)
                latencies.append(time.monotonic() - shift - each.at)
    return statistics.median(latencies)
