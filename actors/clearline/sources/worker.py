"""One thread for each route's root, so that a mount that hangs holds up nothing else."""

import threading
import time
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
from clearline.sources.paths import as_root
from clearline.sources.root import Root, why_unwritable

T = TypeVar("T")

_CHECK_EVERY_SECS = 1.0


class Worker:
    """Everything that touches the root runs on its thread, one thing at a time."""

    def __init__(self, assignment: Assignment, discovery: Discovery, ledger: LedgerLink) -> None:
        self.assignment = assignment
        self.discovery = discovery
        self.route_id = assignment.route.id
        self.root = Root(assignment.route.root, assignment.root_inode)
        self.ledger = ledger
        self.sidecars = Sidecars(ledger.knows_evidence)
        self.unreachable: str | None = None
        self.unwritable: str | None = None
        self.active_at: float | None = None  # last progress on the filesystem; None while at rest
        self.busy = True
        self.wake = threading.Event()
        self._suspect_directories: set[Path] = set()
        self._requests: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._stopping = False

    def run(self) -> None:
        while not self._stopping:
            self.busy, self.active_at = True, time.monotonic()
            self.wake.clear()
            self._check()
            for _ in range(len(self._requests)):
                self._serve(*self._requests.popleft())
            rest = self.discover()
            self.busy, self.active_at = rest <= 0, None
            self.wake.wait(min(rest, _CHECK_EVERY_SECS))
        self.close()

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
        hung = active_at is not None and time.monotonic() - active_at > limit
        unreachable = f"{self.root.directory} does not answer" if hung else self.unreachable
        return RootHealth(
            self.route_id, self.root.directory, self.root.inode, unreachable, self.unwritable
        )

    def settle(self, message: Settle) -> list[Settled]:
        root = self.root.directory
        try:
            settled = completion.settle(message.route, as_root(root), message.orders, self.sidecars)
        except OSError as error:  # a directory could not be synced, so nothing is certain
            why = completion.describe(error)
            settled = [Settled(order.job, error=why) for order in message.orders]
        failed = {
            o.action for o, outcome in zip(message.orders, settled, strict=True) if outcome.error
        }
        for action in failed:
            self.suspect(root, message.route.completion.directory_for(action) or root)
        return settled

    def suspect(self, *directories: Path) -> None:
        """A write has failed. If these take no other, intake pauses until they do."""
        self._suspect_directories.update(directories)
        self._check_writable()

    def admit(
        self,
        admissions: Sequence[Admission],
        refusals: Sequence[Refusal] = (),
        vanished: Sequence[bytes] = (),
    ) -> list[str | None]:
        self.active_at = None  # a slow ledger is no sign of a hung root
        ids = self.ledger.admit(self.route_id, self.root.directory, admissions, refusals, vanished)
        self.active_at = time.monotonic()
        return ids

    def discover(self) -> float:
        """Look for work for a short while, and say how long the thread may rest."""
        raise NotImplementedError

    def has_files(self) -> bool:
        return False

    def close(self) -> None:
        self.root.release()
        for _, answer in self._requests:
            answer.set_exception(ClearlineError("CONFLICT", f"route {self.route_id} was removed"))

    def _check(self) -> None:
        mutated = self.assignment.route.completion.mutates
        self.unreachable = self.root.check(mutated=mutated, has_files=self.has_files())
        if not self.unreachable:
            self._check_writable()

    def _check_writable(self) -> None:
        self.unwritable = why_unwritable(self._suspect_directories, self.route_id)
        if not self.unwritable:
            self._suspect_directories.clear()

    def _serve(self, request: Callable[[], T], answer: Future[T]) -> None:
        if not answer.set_running_or_notify_cancel():
            return
        self.active_at = time.monotonic()
        try:
            if self.unreachable:
                raise ClearlineError("ROOT_UNREACHABLE", self.unreachable)
            answer.set_result(request())
        except ClearlineError as error:
            answer.set_exception(error)
        except OSError as error:
            answer.set_exception(ClearlineError("ROOT_UNREACHABLE", completion.describe(error)))
