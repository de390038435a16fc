"""What the scheduler's verbs answer, to the client, the command line and the bus alike."""

from typing import Any, Literal

from msgspec import field, to_builtins

from clearline.records import Record
from clearline.results import Result, SourceKind
from clearline.states import State
from clearline.vision.outputs import Decision

SHORT_DIGEST = 12

Severity = Literal["critical", "warning", "info"]


class Event(Record, frozen=True):
    """Something that happened or, if `active` is set, an alarm that was raised or cleared."""

    type: str
    severity: Severity
    route: str | None
    message: str
    context: dict[str, str | int | float]
    active: bool | None = None


class RouteStatus(Record, frozen=True):
    id: str
    state: Literal["DISABLED", "STAGING", "ONLINE", "DEGRADED"]
    connected: bool  # enabled, unpaused, reachable, with an active model and a healthy cell
    detail: str | None  # why not
    source_reachable: bool
    executor_healthy: bool
    queued: int
    oldest_age_secs: float
    paused: bool
    desired_generation: str | None  # the digest that the site file asks for
    active_generation: str | None  # the digest that serves

    def as_instance(self) -> dict[str, Any]:
        """In the form that EdgeCommons gives the instances of every component."""
        known = {key: item for key, item in to_builtins(self).items() if item is not None}
        own = {key: known.pop(key) for key in ("connected", "detail", "state") if key in known}
        return {"instance": known.pop("id"), **own, "attributes": known}


class Status(Record, frozen=True):
    name: str
    status: Literal["RUNNING", "STOPPING"]
    ready: bool
    problems: list[str]  # why it is not
    uptime_secs: int
    instances: list[RouteStatus]
    alarms: list[Event]

    def as_reply(self) -> dict[str, Any]:
        """All of it, with the routes as the bus gives them."""
        return {**to_builtins(self), "instances": [each.as_instance() for each in self.instances]}


class JobSource(Record, frozen=True):
    kind: SourceKind
    relative_path: str
    bytes: int
    sha256: str
    capture_id: str | None


class ModelName(Record, frozen=True):
    id: str
    version: str
    digest: str

    def answers_to(self, name: str | None) -> bool:
        """Its id, `id@version`, its digest, or as much of that as tables show."""
        digits = (name or "").removeprefix("sha256:")
        if len(digits) >= SHORT_DIGEST and self.digest.startswith(f"sha256:{digits}"):
            return True
        return name in (None, self.id, f"{self.id}@{self.version}", self.digest or None)


class JobView(Record, frozen=True):
    inference_id: str
    route: str
    state: State
    attempts: int
    next_attempt_at_ms: int | None
    config_generation: int
    source: JobSource
    model: ModelName
    last_error: str | None


class LaneView(Record, frozen=True):
    digest: str
    queued: int
    oldest_ms: int  # the age of its oldest job
    priority: int
    burst_remaining: int
    blocked_until_ms: int | None
    blocked_reason: str | None


class CellView(Record, frozen=True):
    cell_id: str
    device: str
    alive: bool
    resident: list[str]
    resident_mib: dict[str, int] = field(name="residentMib")
    leased: list[str]


class SchedulerView(Record, frozen=True):
    paused: bool
    queued: int
    retry_waiting: int
    recycle_count: int
    counters: dict[str, int]
    lanes: list[LaneView]
    cells: list[CellView]


class Queue(Record, frozen=True):
    route: str | None
    jobs: list[JobView]
    next_cursor: str | None
    counts: dict[State, int]
    scheduler: SchedulerView


class ModelView(Record, frozen=True):
    id: str
    version: str | None
    digest: str | None
    uri: str
    staged: bool
    warmed: bool
    warmup_samples: int
    load_ms: float | None
    device_mib: int | None
    active_routes: list[str]
    staging_routes: list[str]
    rollback: bool  # kept so that a route can go back to it
    error: str | None
    handle: int | None = None  # set while clients hold it


class Models(Record, frozen=True):
    models: list[ModelView]
    next_cursor: str | None
    total: int


class Step(Record, frozen=True):
    at_ms: int
    what: str


class Explanation(Record, frozen=True):
    job: JobView
    history: list[Step]
    results: list[Result]  # oldest first; only the last can have succeeded
    location: str | None  # where the image was last known to be


class Paused(Record, frozen=True):
    paused: bool
    routes: list[str]


class Rescanned(Record, frozen=True):
    route: str | None
    discovered: int


class Override(Record, frozen=True):
    route: str
    configured: bool
    override: bool | None
    effective: bool


class Republished(Record, frozen=True):
    returned: list[str]
    published: int


class Cleaned(Record, frozen=True):
    repaired: list[str]
    still_failed: list[str]


class Retried(Record, frozen=True):
    requeued: list[str]
    publication: Republished
    cleanup: Cleaned


class Reconciled(Record, frozen=True):
    reconciled: dict[str, State]
    counts: dict[State, int]


class Reloaded(Record, frozen=True):
    routes_switched: list[str]
    collected: list[str]
    models: list[ModelView]


class Preloaded(Record, frozen=True):
    id: str
    version: str
    digest: str
    staged: bool
    warmed: bool
    routes_switched: list[str]


class Evicted(Record, frozen=True):
    evicted: bool
    digest: str
    cells: list[str]
    reason: str


class RolledBack(Record, frozen=True):
    routes: dict[str, ModelName]  # what each serves now


class Progress(Record, frozen=True):
    decided: int  # since the site started
    undecided: int
    idle: bool  # nothing more will happen without new input or an operator
    outcomes: dict[str, int]  # once idle
    left: list[str]  # once idle: what an operational reason has left undone


class Replayed(Record, frozen=True):
    """One past image, as it was decided and as another model would decide it."""

    cursor: int
    inference_id: str
    relative_path: str
    before: Decision
    after: Decision | None  # None if it could not be run
    changed: bool
    skipped: str | None  # why not


class HeldModel(Record, frozen=True):
    handle: int
    id: str
    version: str
    digest: str


class PipelineResult(Record, frozen=True, rename=None):
    pipeline: int
    sequence: int  # from 1; a number that anyone has seen is never given again
    source_timestamp_us: int  # 0 for a file
    decode_us: int
    process_us: int
    frame_us: int  # those two
    result: dict[str, Any]  # as JSON values


class PipelineView(Record, frozen=True, kw_only=True, rename=None, omit_defaults=False):
    id: int
    source: str  # without its credentials
    model: int  # a handle
    model_id: str
    limit: int
    interval_ms: int
    done: bool = False
    sequence: int = 0  # of the latest result
    busy_frames: int = 0
    stale_frames_dropped: int = 0
    decode_errors: int = 0
    reconnects: int = 0
    last_error: str | None = None  # why it ended or, until then, why it is not connected
