"""When a spool is looked at: on a notification, a timer, a camera's word, and every walk."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from msgspec.structs import replace

from clearline.errors import ClearlineError, InvalidInput
from clearline.messages import Assignment, Claim, Known, RootHealth, Settle, Settled
from clearline.site.config import Discovery, SpoolSource
from clearline.sources.ledger_link import LedgerLink
from clearline.sources.notifications import Notifications
from clearline.sources.spool import Spool
from clearline.sources.worker import Worker

# A turn ends after this long or this many admissions, so that orders are not kept waiting.
_TURN_SECS = 0.05
_FIRST_TURN_SECS = 0.005  # of a burst, while the cells have nothing to do
_TURN_ADMISSIONS = 256
_OFFER_AGAIN_SECS = 0.05


class SpoolWorker(Worker):
    def __init__(
        self,
        assignment: Assignment,
        discovery: Discovery,
        ledger: LedgerLink,
        clock: Callable[[], float],
    ) -> None:
        super().__init__(assignment, discovery, ledger, clock)
        self._notifications = Notifications(self.root.path, self._nudge, self._lost)
        self._known: dict[bytes, Known] = {}
        self._spool: Spool | None = None
        self._spool_for: tuple[object, ...] = ()
        self._nudged: OrderedDict[bytes, bool] = OrderedDict()  # true for a directory
        self._deferred: list[bytes] = []
        self._walking: deque[Iterator[None]] = deque()
        self._walk_at = 0.0
        self._turn_secs = _FIRST_TURN_SECS
        self._rescans: list[tuple[Future[int], int]] = []
        self._walks = self._nudges = self._admitted = 0

    def run(self) -> None:
        self.recall()
        super().run()

    def recall(self) -> None:
        self._known = self.ledger.known_files(self.route_id)

    def has_files(self) -> bool:
        return bool(self._known)

    def health(self) -> RootHealth:
        waiting = self._spool.prover.waiting() if self._spool else 0
        looking = self.busy or self.wake.is_set() or self._deferred or waiting
        searching = self.takes_input() and bool(looking or not self._walk_at)
        return replace(
            super().health(), searching=searching, walks=self._walks, nudges=self._nudges
        )

    def rescan(self) -> Future[int]:
        """How many files a fresh walk admits."""
        self._require_intake()
        answer: Future[int] = Future()
        self._rescans.append((answer, self._admitted))
        self._start_over()
        return answer

    def accept(self, claims: Sequence[Claim]) -> list[str | None]:
        self._require_intake()
        spool = self._current_spool()
        reasons: list[str | None] = []
        for claim in claims:
            try:
                spool.accept(claim)
                reasons.append(None)
            except (InvalidInput, OSError) as error:
                reasons.append(error.code if isinstance(error, InvalidInput) else "UNREADABLE")
        if not self._report(spool):  # a later look might find no other proof
            raise ClearlineError("CONFLICT", "the ledger could not take all of them yet")
        return reasons

    def settle(self, message: Settle) -> list[Settled]:
        settled = super().settle(message)
        for order, outcome in zip(message.orders, settled, strict=True):
            known = self._known.get(order.path)
            if outcome.gone and known and known.sha256 == order.source.sha256:
                del self._known[order.path]
            elif known and order.action and not outcome.error and order.look_again:
                self._known[order.path] = replace(known, stat="")
                self._nudge(order.path, False)
        return settled

    def discover(self) -> float:
        if not self.takes_input():
            self._start_over()
            self._answer_rescans()
            return math.inf
        spool = self._current_spool()
        began, turn_secs = self.clock(), self._turn_secs
        self._turn_secs = _FIRST_TURN_SECS
        for _ in self._looks(spool):
            self.active_at = now = self.clock()
            if now - began > turn_secs or len(spool.admissions) >= _TURN_ADMISSIONS:
                self._turn_secs = _TURN_SECS
                self._report(spool)
                return 0
        self._report(spool)
        self._answer_rescans()
        timers = (self._walk_at, spool.prover.next_due() or self._walk_at)
        return _OFFER_AGAIN_SECS if self._deferred else min(timers) - self.clock()

    def close(self) -> None:
        self._notifications.close()
        self._answer_rescans()
        super().close()

    def _looks(self, spool: Spool) -> Iterator[None]:
        """Look at one file after another, the most pressing first."""
        self._nudged.update(dict.fromkeys(self._deferred, False))
        self._deferred.clear()
        while self._nudged:
            path, is_directory = self._nudged.popitem(last=False)
            if is_directory:
                self._walking.append(spool.walk(self._notifications.watch, path + b"/"))
            elif path in spool.admissions:  # it may have changed since the look a moment ago
                self._deferred.append(path)
            else:
                spool.look(path)
            yield
        yield from spool.look_at_due()
        if not self._walking and self.clock() >= self._walk_at:
            self._walking.append(self._whole_walk(spool))
        while self._walking:
            for _ in self._walking[0]:  # not `yield from`, which would close it with this turn
                yield
            self._walking.popleft()

    def _whole_walk(self, spool: Spool) -> Iterator[None]:
        self._walk_at = math.inf
        yield from spool.walk(self._notifications.watch)
        self._walk_at = min(self._walk_at, self.clock() + self.discovery.rescan_secs)
        self._walks += 1

    def _report(self, spool: Spool) -> bool:
        """Whether the ledger took every admission."""
        admissions, refusals, vanished = spool.take_findings()
        if vanished and not self.check_root():  # it is the root that has gone, not its files
            vanished = []
        for path in vanished:
            self._known.pop(path, None)
        if not (admissions or refusals or vanished):
            return True
        ids = self.admit(admissions, refusals, vanished)
        for admission, inference_id in zip(admissions, ids, strict=True):
            if inference_id:
                self._known[admission.path] = admission.file
                self._admitted += 1
            else:
                self._deferred.append(admission.path)
        return all(ids)

    def _current_spool(self) -> Spool:
        """Made anew, with a walk, when the root or its settings have changed."""
        source = self.assignment.route.source
        assert isinstance(source, SpoolSource)
        spool_for = (source, self.root.inode)
        if not self._spool or spool_for != self._spool_for:
            self._notifications.close()
            self._spool = Spool(source, self._known, self.sidecars, self.clock)
            self._spool_for = spool_for
            self._start_over()
        return self._spool

    def _start_over(self) -> None:
        """Leave everything to a whole walk."""
        self._nudged.clear()
        self._walking.clear()
        self._walk_at = 0.0

    def _require_intake(self) -> None:
        if not self.takes_input():
            raise ClearlineError("CONFLICT", f"route {self.route_id} takes no input now")

    def _answer_rescans(self) -> None:
        while self._rescans:
            answer, before = self._rescans.pop()
            answer.set_result(self._admitted - before)

    def _nudge(self, path: bytes, is_directory: bool) -> None:
        self._nudges += 1
        if self._spool and not is_directory:  # a marker or a sidecar stands for its image
            path = path.removesuffix(self._spool.prover.suffix or b"")
        self._nudged[path] = is_directory
        if not self.wake.is_set():
            self.wake.set()

    def _lost(self) -> None:
        self._walk_at = self.clock() + self.discovery.debounce_ms / 1000
        self.wake.set()
