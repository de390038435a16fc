"""A lease on a model in a cell, and calling the cell with it."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clearline.errors import ClearlineError
from clearline.records import Record
from clearline.work import Loaded, Outcome, Work

REVOKED = "LEASE_REVOKED"
CELL_LOST = "CELL_LOST"

# Work that lost its cell tries again in turn, so that only the work that kills cells loses two.
_second_try = threading.Lock()


class StagedModel(Record, frozen=True):
    digest: str
    cache: Path  # on the scheduler's machine


class Lease(Record, frozen=True):
    """Good until the scheduler revokes it, or the cell's process ends."""

    holder: str
    actor: str  # the name of the cell's executor
    threads: int
    loaded: Loaded


class LeasedCell:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self._actor: Any = None

    def call(self, method: str, argument: object, timeout: float | None = None) -> Any:
        """Raises LEASE_REVOKED, CELL_LOST or `TimeoutError`."""
        import ray
        from ray.exceptions import RayError, RayTaskError

        from clearline.site.attach import NAMESPACE
        from clearline.transport import send, unwrapped

        try:
            self._actor = self._actor or ray.get_actor(self.lease.actor, NAMESPACE)
            return send(self._actor, method, self.lease.holder, argument).future().result(timeout)
        except RayTaskError as error:
            raise unwrapped(error) from None
        except (RayError, ValueError):
            raise ClearlineError(CELL_LOST, f"{self.lease.actor} stopped answering") from None


class LeasedModel:
    """Asks for a new lease whenever its last one has ended. Safe to share between threads."""

    def __init__(self, ask_for_lease: Callable[[float | None], Lease]) -> None:
        self._ask_for_lease = ask_for_lease
        self._cell: LeasedCell | None = None

    def run(self, work: Work, timeout: float | None = None) -> Outcome:
        try:
            return self._try(work, timeout)
        except ClearlineError as error:
            if error.code != CELL_LOST:
                raise
        with _second_try:
            return self._try(work, timeout)

    def _try(self, work: Work, timeout: float | None) -> Outcome:
        while True:
            cell = self._cell = self._cell or LeasedCell(self._ask_for_lease(timeout))
            try:
                outcome: Outcome = cell.call("infer", work, timeout)
                return outcome
            except ClearlineError as error:
                self._cell = None
                if error.code != REVOKED:
                    raise
