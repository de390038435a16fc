"""The workers of a cell, which take batches through the stages a slice at a time."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from queue import PriorityQueue

from clearline.executor.loading import Resident
from clearline.executor.runners import CpuRunner, GpuRunner
from clearline.executor.stages import Ready, conclude, prepare
from clearline.results import Failure
from clearline.work import Outcome, Work

# Small items go through each stage in company, which saves switching between stages and threads.
# A large one goes alone, so a worker holds one large image at most, and soon looks up again.
_SLICE_SECONDS = 0.008


class _Rank(IntEnum):
    FOREGROUND = 0
    BACKGROUND = 1
    STOP = 2


class _Batch:
    def __init__(self, resident: Resident, items: Sequence[Work], threads: int) -> None:
        self.resident = resident
        self.items = items
        self.share = math.ceil(len(items) / threads)  # the most that one slice may take
        self.unclaimed = deque(range(len(items)))
        self.future: Future[list[Outcome]] = Future()
        self.future.set_running_or_notify_cancel()
        self._outcomes: dict[int, Outcome] = {}
        self._lock = threading.Lock()

    def claim(self) -> int | None:
        try:
            return self.unclaimed.popleft()
        except IndexError:
            return None

    def record(self, outcomes: dict[int, Outcome]) -> None:
        with self._lock:
            self._outcomes |= outcomes
            finished = outcomes and len(self._outcomes) == len(self.items)
        if finished:
            self.future.set_result([self._outcomes[at] for at in range(len(self.items))])


@dataclass(order=True, frozen=True)
class _Ticket:
    """Lets one worker take slices of a batch. A batch has one for each worker it can use."""

    rank: _Rank
    number: int
    batch: _Batch | None = field(compare=False)


class Pipeline:
    def __init__(self, threads: int, runner: CpuRunner | GpuRunner) -> None:
        self._threads = threads
        self._runner = runner
        self._cores = threading.Semaphore(threads)
        self._tickets: PriorityQueue[_Ticket] = PriorityQueue()
        self._numbers = itertools.count()
        self._slices_begun: dict[int, float] = {}  # by worker thread
        self._workers = [
            threading.Thread(target=self._serve, name=f"cell-work-{number}", daemon=True)
            for number in range(runner.workers)
        ]
        for worker in self._workers:
            worker.start()

    def submit(
        self, resident: Resident, items: Sequence[Work], *, background: bool
    ) -> Future[list[Outcome]]:
        batch = _Batch(resident, items, self._threads)
        rank = _Rank.BACKGROUND if background else _Rank.FOREGROUND
        for _ in range(min(len(items), len(self._workers))):
            self._tickets.put(_Ticket(rank, next(self._numbers), batch))
        return batch.future

    def stuck_secs(self) -> float:
        now = time.monotonic()
        return now - min(self._slices_begun.copy().values(), default=now)

    def close(self) -> None:
        """Finish what has been submitted, then stop."""
        for _ in self._workers:
            self._tickets.put(_Ticket(_Rank.STOP, 0, None))
        for worker in self._workers:
            worker.join()
        self._runner.close()

    def _serve(self) -> None:
        while self._redeem(self._tickets.get()):  # an idle worker holds on to no model
            pass

    def _redeem(self, ticket: _Ticket) -> bool:
        if not (batch := ticket.batch):
            return False
        self._slices_begun[threading.get_ident()] = time.monotonic()
        outcomes = self._work_on_slice(batch)
        del self._slices_begun[threading.get_ident()]
        batch.record(outcomes)
        if batch.unclaimed:
            self._tickets.put(ticket)
        return True

    def _work_on_slice(self, batch: _Batch) -> dict[int, Outcome]:
        with self._cores:
            ready, outcomes = _prepare_slice(batch)
        if ready:
            feeds = [item.prepared.feeds for item in ready.values()]
            results = self._runner.run(batch.resident.batcher, feeds)
            with self._cores:
                for (at, item), ran in zip(ready.items(), results, strict=True):
                    outcomes[at] = conclude(batch.resident.model, batch.items[at], item, ran)
        return outcomes


def _prepare_slice(batch: _Batch) -> tuple[dict[int, Ready], dict[int, Outcome]]:
    """Claim and prepare items until they amount to a slice. Gives the ready and the failed."""
    resident = batch.resident
    # A graph with a fixed batch takes as long over one item as over a full one.
    full = resident.batcher.most if resident.batcher.session.fixed_batch else 1
    ready: dict[int, Ready] = {}
    failed: dict[int, Outcome] = {}
    seconds = 0.0
    while len(ready) < batch.share and (seconds < _SLICE_SECONDS or len(ready) % full):
        if (at := batch.claim()) is None:
            break
        item = prepare(resident.model, batch.items[at], as_pixels=resident.takes_pixels)
        if isinstance(item, Failure):
            failed[at] = item
        else:
            ready[at] = item
            seconds += item.ms / 1000 + resident.run_seconds
    return ready, failed
