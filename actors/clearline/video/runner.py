"""Where ranges run: the protocol, and the runner that uses a cell in this process."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event
from typing import Protocol

from clearline.bundles.model import Model
from clearline.video.ranges import RangeResult, VideoRange, ranges_at_once, run_range
from clearline.work import Loaded


class Runner(Protocol):
    """Serves one run, and is called from one thread."""

    def open(self, bundle: str, model: Model) -> Loaded:
        """Make the model resident. Called at most once, and only if there is a range to run."""

    @property
    def capacity(self) -> int:
        """How many ranges to keep under way. Read after `open`, and again before each `submit`."""

    def submit(self, video_range: VideoRange) -> Future[RangeResult]:
        """A result with a failure that is not permanent is submitted again, a few times."""

    def close(self) -> None:
        """Abandon what is under way. Always called, even if `open` never was."""


class LocalRunner:
    """A thread decodes each range, and all of them feed one cell."""

    def __init__(self) -> None:
        self.capacity = ranges_at_once(len(os.sched_getaffinity(0)))
        self._closed = Event()
        self._resources = ExitStack()

    def open(self, bundle: str, model: Model) -> Loaded:
        from clearline.executor.cell import local_cell  # a repeated run never loads the runtime

        self._facts = model.facts
        self._cell = self._resources.enter_context(local_cell())
        self._threads = self._resources.enter_context(ThreadPoolExecutor(self.capacity, "video"))
        return self._cell.load(model).result()

    def submit(self, video_range: VideoRange) -> Future[RangeResult]:
        digest, name = self._facts.digest, self._facts.image_input
        assert name is not None
        return self._threads.submit(run_range, self._cell, digest, name, video_range, self._closed)

    def close(self) -> None:
        self._closed.set()
        self._resources.close()
