"""Where a `ModelBundle`'s model is resident: in this process, or in a site's cells."""

import atexit
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Literal, Protocol

from clearline.bundles.cache import open_bundle
from clearline.bundles.model import Model
from clearline.errors import ClearlineError
from clearline.executor.cell import local_cell
from clearline.work import Outcome, Work

Mode = Literal["single", "auto", "dual"]


class Host(Protocol):
    """Timeouts are in seconds and raise `TimeoutError`. An unknown handle is HANDLE_UNKNOWN."""

    def describe(self, bundle: str | int, timeout: float) -> Model:
        """Verify the bundle at a path, or find the one behind a handle. Nothing is loaded."""

    def load(self, model: Model, timeout: float) -> int:
        """Keep a model resident until `unload`. One that already is keeps its handle."""

    def run(self, handle: int, work: Work, timeout: float) -> Outcome: ...

    def reset(self, handle: int) -> None: ...

    def unload(self, handle: int) -> None:
        """Does nothing if another client has unloaded it."""

    def detach(self, handle: int) -> None:
        """Release what one client holds, and leave the model resident."""


class LocalHost:
    """A cell of this process, so its models and handles end with the process."""

    def __init__(self, mode: Mode = "auto") -> None:
        threads = {"single": 1, "dual": 2, "auto": min(4, len(os.sched_getaffinity(0)))}[mode]
        self._cell = local_cell(threads_per_run=threads)
        self._stager = ThreadPoolExecutor(thread_name_prefix="stage")
        self._lock = threading.Lock()
        self._models: dict[int, Model] = {}
        self._handles = itertools.count(1)
        atexit.register(self._cell.close)

    def describe(self, bundle: str | int, timeout: float) -> Model:
        if isinstance(bundle, int):
            return self._model(bundle)
        return self._stager.submit(open_bundle, bundle).result(timeout)

    def load(self, model: Model, timeout: float) -> int:
        self._cell.load(model).result(timeout)
        with self._lock:
            known = {held.facts.digest: handle for handle, held in self._models.items()}
            handle = known.get(model.facts.digest) or next(self._handles)
            self._models[handle] = model
        return handle

    def run(self, handle: int, work: Work, timeout: float) -> Outcome:
        (outcome,) = self._cell.submit(self._model(handle).facts.digest, [work]).result(timeout)
        return outcome

    def reset(self, handle: int) -> None:
        """A session keeps nothing between runs, so it only has to be there."""
        self._model(handle)

    def unload(self, handle: int) -> None:
        with self._lock:
            if model := self._models.pop(handle, None):
                self._cell.unload(model.facts.digest)

    def detach(self, handle: int) -> None:
        """A client holds nothing here."""

    def _model(self, handle: int) -> Model:
        if model := self._models.get(handle):
            return model
        raise ClearlineError(
            "HANDLE_UNKNOWN",
            f"no resident model has the handle {handle}; without a site, a handle lasts until "
            "the model is unloaded or its process ends",
        )


@cache
def local_host() -> LocalHost:
    """The one that this process's `ModelBundle`s share."""
    return LocalHost()
