"""The boundary between the bus and the scheduler. Every call is made on the scheduler's loop."""

from collections.abc import Sequence
from typing import Protocol

from clearline import views
from clearline.ledger.outbox import Outgoing
from clearline.messages import Claim, Refusal, Trigger
from clearline.results import Result
from clearline.site.config import SiteConfig
from clearline.states import State


class BusPort(Protocol):
    """What the scheduler needs of the bus."""

    def start(self) -> None: ...

    async def stop(self) -> None: ...

    def routes_changed(self) -> None:
        """`SitePort.config` has been reloaded. A changed `[bus]` makes a new bus instead."""

    def problem(self) -> str | None:
        """Why nothing can be published now."""

    def is_connecting(self) -> bool:
        """Whether its first attempt is still under way."""

    def needs_evidence(self, result: Result) -> bool:
        """Whether the result will be cut to fit, so that a sidecar must hold the whole."""

    def encode(self, result: Result) -> tuple[str, bytes]:
        """The topic and the bytes that the outbox keeps until they are confirmed."""

    def wake(self) -> None:
        """The outbox has new rows."""

    def notify(self, event: views.Event) -> None: ...


class SitePort(Protocol):
    """What the bus needs of the scheduler.

    A verb raises `ClearlineError` with the code for its reply: BAD_ARGS, NOT_FOUND, CONFLICT,
    RELOAD_FAILED or OPERATION_FAILED.
    """

    @property
    def config(self) -> SiteConfig: ...

    def status(self) -> views.Status: ...

    def measures(self) -> dict[str, dict[str, float]]:
        """By group (`Queue`, `Gpu` and so on), then by measure. Counts run from the start."""

    def get_queue(
        self,
        route: str | None = None,
        states: Sequence[State | str] | None = None,
        cursor: str | None = None,
        max: int = 100,
    ) -> views.Queue: ...

    def get_models(self, cursor: str | None = None, max: int = 100) -> views.Models: ...

    async def pause(self, route: str | None = None) -> views.Paused: ...

    async def resume(self, route: str | None = None) -> views.Paused: ...

    async def rescan(self, route: str | None = None) -> views.Rescanned: ...

    async def set_enabled(self, route: str, enabled: bool | None) -> views.Override: ...

    async def retry_publication(
        self, route: str | None = None, inference_id: str | None = None
    ) -> views.Republished: ...

    async def retry_cleanup(
        self, route: str | None = None, inference_id: str | None = None
    ) -> views.Cleaned: ...

    async def reconcile(self, route: str | None = None) -> views.Reconciled: ...

    async def reload(self) -> views.Reloaded:
        """Read the site file again, stage its models and switch routes."""

    async def load_model(self, model: str) -> views.Preloaded:
        """By id, `id@version` or digest."""

    async def unload_model(self, model: str) -> views.Evicted: ...

    async def admit_trigger(self, route: str, trigger: Trigger) -> str:
        """The `inferenceId`, once its job is committed; a repeat gives the same one.

        Waits while there is no model or room. Raises `InvalidInput` with the reason for a refusal,
        or `ClearlineError` (CONFLICT) if the route is disabled. Both have been reported.
        NOT_FOUND or BAD_ARGS says that it is no longer a trigger route.
        """

    def refuse_trigger(self, route: str, refusal: Refusal) -> None:
        """Count and report a trigger that was refused before it reached the source."""

    async def result_of(self, inference_id: str) -> Result:
        """Waits until the job has a result and its evidence is installed."""

    async def admit_claims(self, route: str, claims: Sequence[Claim]) -> list[str | None]:
        """Check a camera's hints or records against the spool, and admit those that hold.

        For each: None if it is admitted or already known, else the reason (MISSING for a file that
        is gone). Claims that start at the camera's output root match a route rooted below it.
        Raises `ClearlineError` if the route takes no input now, so that nothing was checked.
        """

    def count(self, measure: str, amount: int = 1) -> None:
        """Add to hintsAccepted, hintsRejected, hintsUnmapped, captureRecords or mirrored."""

    def outbox(self, most: int) -> list[Outgoing]:
        """Oldest first."""

    async def confirm(self, jobs: Sequence[int]) -> None:
        """The broker has acknowledged these. They are in the outbox until this returns."""

    async def count_attempt(self, jobs: Sequence[int], error: str) -> None:
        """An attempt at each timed out while connected. The last one takes it off the outbox."""

    def recall(self, prefix: str) -> dict[str, bytes]:
        """Durable notes whose key starts so: watermarks, replies still owed, the mirror's."""

    async def remember(self, key: str, value: bytes | None) -> None:
        """Commit a note, or with None remove it. Keys start with `bus/`."""
