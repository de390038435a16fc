"""How the site is: each route's status, why it is not ready, and when intake must pause."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from clearline.ledger import jobs
from clearline.scheduler.cells.fleet import Fleet
from clearline.scheduler.cells.loads import Loads
from clearline.scheduler.cells.models import Tracked
from clearline.scheduler.context import Context
from clearline.scheduler.jobs.lanes import Backlog, Lanes
from clearline.scheduler.monitoring.alarms import Alarms
from clearline.scheduler.monitoring.storage import Storage
from clearline.scheduler.routing.routes import Routes, RouteState
from clearline.scheduler.routing.sources import Sources
from clearline.states import State
from clearline.views import RouteStatus

_PAUSED = "it is paused"
_SUM_UP_LOG_SECS = 60


class Health:
    def __init__(
        self,
        context: Context,
        routes: Routes,
        lanes: Lanes,
        fleet: Fleet,
        loads: Loads,
        sources: Sources,
    ) -> None:
        self.armed = False  # what is amiss while the site starts is no alarm
        self.storage = Storage(context)
        self._alarms = Alarms(context, fleet, sources)
        self._context = context
        self._routes = routes
        self._lanes = lanes
        self._fleet = fleet
        self._loads = loads
        self._sources = sources
        self._log_summed_up_at = context.stopwatch()

    def hold_intake_if_full(self) -> None:
        self.storage.measure()
        self._sources.held = self.storage.lack() or self._context.commits.fault

    def review(self) -> None:
        context = self._context
        if context.stopwatch() - self._log_summed_up_at >= _SUM_UP_LOG_SECS:
            self._log_summed_up_at = context.stopwatch()
            context.events.sum_up_log()
        if self.armed and not context.stopping:
            ringing = [*self._alarms.of_cells(self._starved_model()), *self.storage.alarms()]
            for status in self.statuses():
                ringing += self._alarms.of_route(self._routes[status.id], status)
            context.events.set_alarms(ringing)

    def problems(self, statuses: list[RouteStatus]) -> list[str]:
        """Why the site is not ready. What ails the whole site is not repeated for each route."""
        context = self._context
        of_site = [
            *self._fleet.problems(),
            self._sources.held or context.commits.fault,
            context.bus.problem() if context.bus else None,
            "the site is stopping" if context.stopping else None,
        ]
        of_routes = [
            f"route {each.id}: {each.detail}"
            for each in statuses
            if not each.connected and each.state != "DISABLED"
            if each.detail not in (_PAUSED, *of_site)
        ]
        return [problem for problem in of_site if problem] + of_routes

    def statuses(self) -> list[RouteStatus]:
        backlogs: defaultdict[str, list[Backlog]] = defaultdict(list)
        for backlog in self._lanes.backlogs():
            backlogs[backlog.generation.route.id].append(backlog)
        stuck: Counter[str] = Counter()
        for _, number, count in jobs.tallies(self._context.db, [State.CLEANUP_FAILED]):
            stuck[self._context.generations[number].route.id] += count
        why_no_cell = None if self._fleet.live() else self._fleet.problems()[0]
        return [
            self._status(state, backlogs[name], stuck[name], why_no_cell)
            for name, state in self._routes.items()
        ]

    def _status(
        self, state: RouteState, backlogs: list[Backlog], stuck: int, why_no_cell: str | None
    ) -> RouteStatus:
        now, sources = self._context.clock(), self._sources
        age = max([0.0] + [now - backlog.standing.oldest for backlog in backlogs])
        too_old = age > self._context.config.scheduler.queue_age_warning_secs
        fault = (
            sources.why_closed(state)
            or sources.why_troubled(state)
            or why_no_cell
            or (_PAUSED if state.memory.paused else None)
            or (f"its oldest job has waited {age:.0f} s" if too_old else None)
        )
        active = state.active.facts.digest if state.active else None
        rolled_back = state.desired == state.memory.rejected
        desired = active if rolled_back else state.desired
        leftovers = f"{stuck} files could not be completed; see `queue`" if stuck else None
        status = RouteStatus(
            id=state.config.id,
            state="DEGRADED" if fault else "ONLINE",
            connected=not fault,
            detail=fault or state.error or leftovers,
            source_reachable=bool(state.active and not sources.why_unreachable(state.active.route)),
            executor_healthy=not why_no_cell,
            queued=sum(backlog.queued for backlog in backlogs),
            oldest_age_secs=round(age, 3),
            paused=state.memory.paused,
            desired_generation=desired,
            active_generation=active,
        )
        if not state.enabled:
            return replace(status, state="DISABLED")
        if not active or desired != active or state.error:
            return replace(status, state="STAGING")
        return status

    def _starved_model(self) -> Tracked | None:
        """One that is wanted, and waits for memory that the site cannot free."""
        lines = self._lanes.lines(self._lanes.backlogs(), self._context.clock())
        models = (line.model for line in lines.values())
        return next(filter(self._loads.short_of_memory, models), None)
