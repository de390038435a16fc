"""A lease on a model in a cell, and calling the cell with it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from clearline.errors import ClearlineError
from clearline.executor.work import Loaded, Outcome, Work
from clearline.records import Record

REVOKED = "LEASE_REVOKED"
CELL_LOST = "CELL_LOST"

_MOST_LOSSES = 2  # a fresh lease proves its cell alive, so a second loss points at the work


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
        from ray.exceptions import GetTimeoutError, RayError, RayTaskError

        from clearline.site.attach import NAMESPACE
        from clearline.transport import send, unwrapped

        try:
            self._actor = self._actor or ray.get_actor(self.lease.actor, NAMESPACE)
            return ray.get(send(self._actor, method, self.lease.holder, argument), timeout=timeout)
        except RayTaskError as error:
            raise unwrapped(error) from None
        except GetTimeoutError:
            raise TimeoutError from None
        except (RayError, ValueError):
            raise ClearlineError(CELL_LOST, f"{self.lease.actor} stopped answering") from None


class LeasedModel:
    """Asks for a new lease whenever its last one has ended. Safe to share between threads."""

    def __init__(self, ask_for_lease: Callable[[float | None], Lease]) -> None:
        self._ask_for_lease = ask_for_lease
        self._cell: LeasedCell | None = None

    def run(self, work: Work, timeout: float | None = None) -> Outcome:
        losses = 0
        while True:
            cell = self._cell = self._cell or LeasedCell(self._ask_for_lease(timeout))
            try:
                outcome: Outcome = cell.call("infer", work, timeout)
                return outcome
            except ClearlineError as error:
                self._cell = None
                losses += error.code != REVOKED
                if losses == _MOST_LOSSES:
                    raise
