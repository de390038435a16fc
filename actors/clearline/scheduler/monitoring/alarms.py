"""The alarms about cells and routes. A cell or a source that merely restarts changes none."""

from collections.abc import Iterable, Iterator

from clearline.scheduler.cells.fleet import Fleet
from clearline.scheduler.cells.models import Tracked
from clearline.scheduler.context import Context
from clearline.scheduler.events import alarm
from clearline.scheduler.routing.routes import RouteState
from clearline.scheduler.routing.sources import Sources
from clearline.site.config import SpoolSource
from clearline.views import Event, RouteStatus

_RESTART_SECS = 60  # one that takes longer is an outage
_SAME_BYTES_IN_A_ROW = 5  # sensor noise makes even two alike a sign of a frozen camera
_UPSET_BY_RESTARTS = ("executor-unavailable", "gpu-pressure", "route-degraded", "root-unreachable")


class Alarms:
    def __init__(self, context: Context, fleet: Fleet, sources: Sources) -> None:
        self._context = context
        self._fleet = fleet
        self._sources = sources
        self._restarting_since: dict[str | None, float] = {}  # by route; None for the cells
        self._unwatched_at: dict[str, float] = {}

    def of_cells(self, starved: Tracked | None) -> Iterable[Event]:
        if self._just_restarting(None, self._has_no_cell_yet()):
            return self._as_before(None)
        return self._of_cells(starved)

    def of_route(self, state: RouteState, status: RouteStatus) -> Iterator[Event]:
        if status.state == "DISABLED" or status.paused:
            self._unwatched_at[status.id] = self._context.stopwatch()
            return
        served = state.active.route if state.active else None
        unheard = served and not status.source_reachable and not self._sources.is_lost(served)
        if self._just_restarting(status.id, bool(unheard) or self._has_no_cell_yet()):
            yield from self._as_before(status.id)
        else:
            yield from self._of_service(state, status)
        yield from self._of_queue(status)
        yield from self._of_input(state)

    def _has_no_cell_yet(self) -> bool:
        return self._fleet.starting() and not self._fleet.live()

    def _just_restarting(self, scope: str | None, restarting: bool) -> bool:
        if not restarting:
            self._restarting_since.pop(scope, None)
            return False
        now = self._context.stopwatch()
        return now - self._restarting_since.setdefault(scope, now) < _RESTART_SECS

    def _as_before(self, route: str | None) -> list[Event]:
        alarms = self._context.events.alarms
        return [alarms[kind, route] for kind in _UPSET_BY_RESTARTS if (kind, route) in alarms]

    def _of_cells(self, starved: Tracked | None) -> Iterator[Event]:
        if problems := self._fleet.problems():
            yield alarm("executor-unavailable", None, problems[0], reason=problems[0])
        if starved:
            cell = max(self._fleet.live(), key=lambda each: each.spare_mib)
            free, need = max(0, cell.spare_mib), starved.certain_mib
            message = f"model {starved.facts.id} waits for {need} MiB of free memory"
            yield alarm("gpu-pressure", None, message, device=cell.id, freeMiB=free, neededMiB=need)

    def _of_service(self, state: RouteState, status: RouteStatus) -> Iterator[Event]:
        first_staging = not (state.active or state.error)
        if status.detail and not status.connected and not first_staging:
            yield alarm("route-degraded", status.id, status.detail, reason=status.detail)
        if state.active and not status.source_reachable:
            why = str(self._sources.why_unreachable(state.active.route))
            yield alarm("root-unreachable", status.id, why, reason=why)

    def _of_queue(self, status: RouteStatus) -> Iterator[Event]:
        age, limit = status.oldest_age_secs, self._context.config.scheduler.queue_age_warning_secs
        if age > limit:
            yield alarm(
                "queue-age-exceeded",
                status.id,
                f"a job has waited {age:.0f} s",
                oldestSecs=age,
                thresholdSecs=limit,
                queued=status.queued,
            )

    def _of_input(self, state: RouteState) -> Iterator[Event]:
        route, now = state.config, self._context.stopwatch()
        if self._sources.held or not state.active:  # the silence is the site's own doing
            self._unwatched_at[route.id] = now
        silence = round(now - max(state.input_at, self._unwatched_at.get(route.id, 0)), 1)
        if (expected := route.expect_input_every_secs) and silence > expected:
            message = f"no image has arrived for {silence:.0f} s"
            yield alarm(
                "input-silent", route.id, message, silentSecs=silence, expectedSecs=expected
            )
        if isinstance(route.source, SpoolSource) and state.repeats + 1 >= _SAME_BYTES_IN_A_ROW:
            message = f"the last {state.repeats + 1} images have the same bytes"
            yield alarm("input-repeating", route.id, message, sha256=state.last_sha256)
