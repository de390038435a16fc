"""Ranges of video on all of a site's cells, under a lease that lapses if this process dies."""

import secrets
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from time import monotonic

from clearline.bundles.model import Model
from clearline.bundles.uris import absolute
from clearline.client.link import Link
from clearline.errors import ClearlineError, ModelError
from clearline.executor.leases import Lease, LeasedCell
from clearline.results import Failure
from clearline.video.ranges import CANCELLED, RangeResult, VideoRange, ranges_at_once
from clearline.work import Loaded

_RENEW_SECS = 1.0
_POLL_SECS = 0.05
_PATIENCE_SECS = 600  # with no cell at all
_PARTING_SECS = 5
_MOST_RANGES = 1024


class SiteRunner:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._holder = f"video run {secrets.token_hex(4)}"
        self._cells: dict[str, LeasedCell] = {}
        self._running: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._threads = ThreadPoolExecutor(_MOST_RANGES, "video")
        self._renewer = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)
        self._wanted: tuple[str, str] | None = None

    @property
    def capacity(self) -> int:
        return sum(ranges_at_once(cell.lease.threads) for cell in self._cells.values())

    def open(self, bundle: str, model: Model) -> Loaded:
        self._wanted = absolute(bundle), model.facts.digest
        loaded = self._await_cells()[0].lease.loaded
        self._renewer.start()
        return loaded

    def submit(self, video_range: VideoRange) -> Future[RangeResult]:
        return self._threads.submit(self._run, video_range)

    def close(self) -> None:
        self._closed.set()
        if self._renewer.is_alive():
            self._renewer.join(_PARTING_SECS)
        if self._wanted:
            with suppress(ClearlineError, TimeoutError):  # then it lapses
                self._link.call("end_lease", self._holder, timeout=_PARTING_SECS, once=True)
        self._threads.shutdown()

    def _run(self, video_range: VideoRange) -> RangeResult:
        cells = self._await_cells()
        with self._lock:
            cell = min(cells, key=self._fullness)
            actor = cell.lease.actor
            self._running[actor] += 1
        try:
            result: RangeResult = cell.call("run_range", video_range)
            return result
        except ClearlineError as error:
            self._cells = {name: kept for name, kept in self._cells.items() if name != actor}
            return RangeResult(failure=Failure(error.code, error.message, "transient"))
        finally:
            with self._lock:
                self._running[actor] -= 1

    def _fullness(self, cell: LeasedCell) -> float:
        return self._running[cell.lease.actor] / ranges_at_once(cell.lease.threads)

    def _await_cells(self) -> list[LeasedCell]:
        give_up = monotonic() + _PATIENCE_SECS
        while not (cells := list(self._cells.values())):
            if self._closed.wait(_POLL_SECS):
                raise ClearlineError(CANCELLED.code, CANCELLED.message)
            if monotonic() > give_up:
                raise ModelError("MODEL_NOT_RESIDENT", "no cell of the site has room for the model")
            self._renew()
        return cells

    def _keep_renewing(self) -> None:
        while not self._closed.wait(_RENEW_SECS):
            with suppress(ClearlineError):  # a range that needs a cell will meet it too
                self._renew()

    def _renew(self) -> None:
        assert self._wanted
        leases: list[Lease] = self._link.call("lease_cells", self._holder, *self._wanted)
        self._cells = {lease.actor: LeasedCell(lease) for lease in leases}
