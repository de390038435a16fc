"""One thread for each route's root, so that a mount that hangs holds up nothing else."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from clearline.errors import ClearlineError
from clearline.messages import Admission, Assignment, Refusal, RootHealth, Settle, Settled
from clearline.site.config import Discovery
from clearline.sources import completion
from clearline.sources.evidence import Sidecars
from clearline.sources.ledger_link import LedgerLink
from clearline.sources.paths import describe
from clearline.sources.root import Root, why_unwritable

T = TypeVar("T")

_CHECK_EVERY_SECS = 1.0
_COMPANION_BYTES = 16 << 10


class Worker:
    """Everything that touches the root runs on its thread, one thing at a time."""

    def __init__(
        self,
        assignment: Assignment,
        discovery: Discovery,
        ledger: LedgerLink,
        clock: Callable[[], float],
    ) -> None:
        self.assignment = assignment
        self.discovery = discovery
        self.clock = clock
        self.route_id = assignment.route.id
        self.root = Root(assignment.route.root, assignment.root_inode)
        self.ledger = ledger
        self.sidecars = Sidecars(ledger.knows_evidence)
        self.unreachable: str | None = None
        self.unwritable: str | None = None
        self.active_at: float | None = None  # last progress on the filesystem; None while at rest
        self.busy = True
        self.checked = threading.Event()  # until then, nothing is known of the root
        self.wake = threading.Event()
        self._suspects: dict[Path, int] = {}  # directories, and the bytes that each must take
        self._requests: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._stopping = False

    def run(self) -> None:
        while not self._stopping:
            self.wake.wait(min(self.turn(), _CHECK_EVERY_SECS))
        self.close()

    def turn(self) -> float:
        """Serve what was asked, look for work, and say how long the thread may rest."""
        self.busy = True
        self.wake.clear()
        self.note_progress()
        if self.check_root():
            self._check_writable()
        self.checked.set()
        for _ in range(len(self._requests)):
            self._serve(*self._requests.popleft())
        rest = self.discover()
        self.busy, self.active_at = rest <= 0, None
        return rest

    def note_progress(self) -> None:
        self.active_at = self.clock()

    def stop(self) -> None:
        self._stopping = True
        self.wake.set()

    def ask(self, request: Callable[[], T]) -> Future[T]:
        """Have the thread do something. It is refused while the root is unreachable."""
        answer: Future[T] = Future()
        self._requests.append((request, answer))
        self.wake.set()
        return answer

    def assign(self, assignment: Assignment, discovery: Discovery) -> None:
        self.assignment, self.discovery = assignment, discovery
        self.wake.set()

    def takes_input(self) -> bool:
        return self.assignment.intake and not self.unreachable and not self.unwritable

    def health(self) -> RootHealth:
        active_at, limit = self.active_at, self.discovery.root_timeout_secs
        hung = active_at is not None and self.clock() - active_at > limit
        unreachable = f"{self.root.directory} does not answer" if hung else self.unreachable
        return RootHealth(
            self.route_id, self.root.directory, self.root.inode, unreachable, self.unwritable
        )

    def settle(self, message: Settle) -> list[Settled]:
        route, orders = message.route, message.orders
        try:
            settled = completion.settle(
                route, self.root.path, orders, self.sidecars, self.note_progress
            )
        except OSError as error:  # a directory could not be synced, so nothing is certain
            settled = [Settled(order.job, error=describe(error)) for order in orders]
        self.check_root()  # if it went meanwhile, a file that was not found may still be in it
        self._require_root()
        for order, outcome in zip(orders, settled, strict=True):
            if outcome.error:
                self.suspect(self.root.directory, 0)
                if directory := route.completion.directory_for(order.action):
                    self.suspect(directory, order.source.bytes)
        self._check_writable()
        return settled

    def suspect(self, directory: Path, size: int) -> None:
        """A write has failed. If the directory takes no other, intake pauses until it does."""
        self._suspects[directory] = max(self._suspects.get(directory, 0), size + _COMPANION_BYTES)

    def admit(
        self,
        admissions: Sequence[Admission],
        refusals: Sequence[Refusal] = (),
        vanished: Sequence[bytes] = (),
    ) -> list[str | None]:
        self.active_at = None  # a slow ledger is no sign of a hung root
        ids = self.ledger.admit(self.route_id, self.root.directory, admissions, refusals, vanished)
        self.note_progress()
        return ids

    def discover(self) -> float:
        """Look for work for a short while, and say how long the thread may rest."""
        raise NotImplementedError

    def has_files(self) -> bool:
        return False

    def check_root(self) -> bool:
        mutated = self.assignment.route.completion.mutates
        self.unreachable = self.root.check(mutated=mutated, has_files=self.has_files())
        return not self.unreachable

    def close(self) -> None:
        self.root.release()
        for _, answer in self._requests:
            answer.set_exception(self._closed())

    def _closed(self) -> ClearlineError:
        return ClearlineError("SOURCE_UNAVAILABLE", f"route {self.route_id} has left this source")

    def _require_root(self) -> None:
        if self.unreachable:
            raise ClearlineError("ROOT_UNREACHABLE", self.unreachable)

    def _check_writable(self) -> None:
        """Only where new images would go: an older job may be bound for a replaced archive."""
        actions = self.assignment.route.completion
        in_use = (self.root.directory, actions.archive_dir, actions.failed_dir)
        for directory, size in list(self._suspects.items()):
            if directory in in_use and (why := why_unwritable(directory, size, self.route_id)):
                self.unwritable = why
                return
            del self._suspects[directory]
        self.unwritable = None

    def _serve(self, request: Callable[[], T], answer: Future[T]) -> None:
        if not answer.set_running_or_notify_cancel():
            return
        self.note_progress()
        try:
            self._require_root()
            answer.set_result(request())
        except ClearlineError as error:
            answer.set_exception(error)
        except OSError as error:
            answer.set_exception(ClearlineError("ROOT_UNREACHABLE", describe(error)))
