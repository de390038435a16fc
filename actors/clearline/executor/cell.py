"""A cell: one device, the models resident on it, and the threads that keep it busy."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

from clearline.bundles.facts import CPU, CUDA
from clearline.bundles.model import Model
from clearline.errors import ClearlineError, ModelError
from clearline.executor.devices import Card, Host
from clearline.executor.failures import classify, failure
from clearline.executor.loading import Loader, Resident
from clearline.executor.pipeline import Pipeline
from clearline.executor.runners import CpuRunner, GpuRunner
from clearline.executor.sessions import cuda_works, preload_cuda
from clearline.work import CellSettings, Loaded, Memory, Outcome, Work


class Cell:
    """Safe to use from several threads. Only `close` waits for work."""

    def __init__(self, settings: CellSettings, gpu: int | None = None) -> None:
        self._settings = settings
        self._hardware = Host() if gpu is None else Card(gpu)
        self.device = self._hardware.device
        if gpu is not None:
            preload_cuda()
        runner = CpuRunner(settings) if gpu is None else GpuRunner(settings)
        self._pipeline = Pipeline(settings.threads, runner)
        self._loaders = ThreadPoolExecutor(settings.load_concurrency, "cell-load")
        self._lock = threading.Lock()
        self._loads: dict[str, Future[Loaded]] = {}  # under way, or done and still resident
        self._resident: dict[str, Resident] = {}
        self._batch_limits: dict[str, int] = {}  # what running out of memory taught us

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def memory(self) -> Memory:
        with self._lock:
            mapped = sum(resident.mapped_bytes for resident in self._resident.values())
        return self._hardware.memory(mapped)

    def stuck_secs(self) -> float:
        """How long the oldest work has been on a worker. Time in the queue does not count."""
        return self._pipeline.stuck_secs()

    def load(self, model: Model) -> Future[Loaded]:
        """Make a model resident, unless it is. The future may raise `ModelError`."""
        with self._lock:
            if not (future := self._loads.get(model.facts.digest)):
                future = Future()
                future.set_running_or_notify_cancel()  # callers share it, so none may cancel it
                self._loaders.submit(self._load, model, future)
                self._loads[model.facts.digest] = future
            return future

    def unload(self, digest: str) -> None:
        """Batches already submitted finish first. A load under way ends without effect."""
        with self._lock:
            self._loads.pop(digest, None)
            resident = self._resident.pop(digest, None)
        if resident:
            self._batch_limits[digest] = resident.batcher.most

    def submit(
        self, digest: str, items: Sequence[Work], *, background: bool = False
    ) -> Future[list[Outcome]]:
        """An outcome for each item, in order. Background work waits for all other work."""
        with self._lock:
            if items and (resident := self._resident.get(digest)):
                return self._pipeline.submit(resident, items, background=background)
        refused: Future[list[Outcome]] = Future()
        refused.set_result([failure("MODEL_NOT_RESIDENT", f"{digest} is not loaded")] * len(items))
        return refused

    def close(self) -> None:
        """Finish what has been asked for, then free everything."""
        self._loaders.shutdown()
        for digest in list(self._loads):
            self.unload(digest)
        self._pipeline.close()

    def _load(self, model: Model, future: Future[Loaded]) -> None:
        digest = model.facts.digest
        most = self._batch_limits.get(digest, self._settings.max_batch_size)
        try:
            resident = Loader(model, self._settings, self._hardware).load(most)
        except Exception as error:  # noqa: BLE001  (a bad model must not stop the others)
            with self._lock:
                if self._loads.get(digest) is future:
                    del self._loads[digest]
            # A new error, because this one's traceback keeps the refused session in memory.
            cause = classify(error)
            future.set_exception(ModelError(cause.code, cause.message))
            return
        with self._lock:
            if self._loads.get(digest) is future:
                self._resident[digest] = resident
        future.set_result(resident.loaded)


def local_cell(**settings: Any) -> Cell:
    """A cell for work without a site: on the first GPU if CUDA really works, else on the CPU."""
    defaults: dict[str, Any] = {"providers": (CUDA, CPU), "threads": len(os.sched_getaffinity(0))}
    chosen = CellSettings(**defaults | settings)
    return Cell(chosen, 0 if CUDA in chosen.providers and has_working_gpu() else None)


def has_working_gpu() -> bool:
    with suppress(ClearlineError):
        Card(0)  # fails at once where there is no driver, before any library is loaded
        return cuda_works()
    return False
