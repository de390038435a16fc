"""The run stage: who may run a graph, and when."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NamedTuple

from clearline.bundles.model import Tensors
from clearline.executor.batching import Batcher, Ran
from clearline.results import Failure
from clearline.work import CellSettings


class CpuRunner:
    """Each worker runs what it has prepared, while the pixels are still in its core's cache."""

    def __init__(self, settings: CellSettings) -> None:
        self.workers = settings.threads
        self._slots = threading.Semaphore(max(settings.threads // settings.threads_per_run, 1))

    def run(self, batcher: Batcher, items: Sequence[Tensors]) -> list[Ran | Failure]:
        with self._slots:
            return batcher.run(items)

    def close(self) -> None:
        pass


class _Request(NamedTuple):
    batcher: Batcher
    items: Sequence[Tensors]
    results: Future[list[Ran | Failure]]


class GpuRunner:
    """One thread runs everything. What gathers during a run forms the next batch."""

    def __init__(self, settings: CellSettings) -> None:
        self.workers = 2 * settings.threads  # half can wait for the card while half prepare
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="cell-run", daemon=True)
        self._thread.start()

    def run(self, batcher: Batcher, items: Sequence[Tensors]) -> list[Ran | Failure]:
        request = _Request(batcher, items, Future())
        self._requests.put(request)
        return request.results.result()

    def close(self) -> None:
        self._requests.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while self._run_waiting():
            pass

    def _run_waiting(self) -> bool:
        waiting = [self._requests.get()]
        waiting += [self._requests.get() for _ in range(self._requests.qsize())]
        by_model = defaultdict(list)
        for request in filter(None, waiting):
            by_model[request.batcher].append(request)
        for batcher, requests in by_model.items():
            results = iter(batcher.run([feeds for request in requests for feeds in request.items]))
            for request in requests:
                request.results.set_result([next(results) for _ in request.items])
        return waiting[-1] is not None
