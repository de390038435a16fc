"""How the site is: each route's status, the alarms, and when intake must pause."""

import shutil
from collections import defaultdict
from collections.abc import Iterator

from clearline.ledger import jobs, outbox
from clearline.scheduler.context import Context
from clearline.scheduler.events import alarm
from clearline.scheduler.fleet import Fleet
from clearline.scheduler.lanes import Backlog, Lanes
from clearline.scheduler.loads import Loads
from clearline.scheduler.models import Tracked
from clearline.scheduler.routes import Routes, RouteState
from clearline.scheduler.sources import Sources
from clearline.site.config import SpoolSource
from clearline.states import State
from clearline.views import Event, RouteStatus

_MIB = 1 << 20
_MOST_OF_A_DISK_RESERVED = 0.05
_OUTBOX_WARNING_SHARE = 0.8
_SAME_BYTES_IN_A_ROW = 5  # sensor noise makes even two alike a sign of a frozen camera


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
        self.free_mib = self.floor_mib = self.outbox_rows = self.outbox_bytes = 0
        self._context = context
        self._routes = routes
        self._lanes = lanes
        self._fleet = fleet
        self._loads = loads
        self._sources = sources

    def hold_intake_if_full(self) -> None:
        config = self._context.config
        disk = shutil.disk_usage(config.paths.ledger.parent)
        small_disk_floor = int(disk.total * _MOST_OF_A_DISK_RESERVED) // _MIB
        self.free_mib = disk.free // _MIB
        self.floor_mib = min(config.retention.min_free_disk_mib, small_disk_floor)
        self.outbox_rows, self.outbox_bytes = outbox.size(self._context.db)
        outbox_full = (
            self.outbox_rows >= config.publish.outbox_capacity
            or self.outbox_bytes >= config.publish.outbox_reserve_budget_mib * _MIB
        )
        self._sources.held = (
            self._disk_problem()
            or self._context.commits.fault
            or (f"the outbox is full, with {self.outbox_rows} results" if outbox_full else None)
        )

    def review(self) -> None:
        if self.armed and not self._context.stopping:
            self._context.events.set_alarms(self._alarms())

    def problems(self, statuses: list[RouteStatus]) -> list[str]:
        """Why the site is not ready."""
        context = self._context
        of_site = [
            *self._fleet.problems(),
            self._sources.held or context.commits.fault,
            context.bus and context.bus.problem(),
            "the site is stopping" if context.stopping else None,
        ]
        of_routes = [
            f"route {each.id}: {each.detail}"
            for each in statuses
            if each.state != "DISABLED" and each.detail not in of_site
            if not each.connected and not (each.paused and each.detail == "it is paused")
        ]
        return [problem for problem in of_site if problem] + of_routes

    def statuses(self) -> list[RouteStatus]:
        backlogs: defaultdict[str, list[Backlog]] = defaultdict(list)
        for backlog in self._lanes.backlogs():
            backlogs[backlog.generation.route.id].append(backlog)
        stuck: defaultdict[str, int] = defaultdict(int)
        for _, number, count in jobs.tallies(self._context.db, [State.CLEANUP_FAILED]):
            stuck[self._context.generations[number].route.id] += count
        return [self._status(s, backlogs[name], stuck[name]) for name, s in self._routes.items()]

    def starved_models(self) -> list[Tracked]:
        """Those that are wanted, and wait for memory that the site cannot free."""
        lines = self._lanes.lines(self._lanes.backlogs(), self._context.clock())
        return [line.model for line in lines.values() if self._loads.short_of_memory(line.model)]

    def _status(self, state: RouteState, backlogs: list[Backlog], stuck: int) -> RouteStatus:
        now, sources = self._context.clock(), self._sources
        age = max((now - backlog.standing.oldest for backlog in backlogs), default=0.0)
        has_cell = bool(self._fleet.live())
        too_old = age > self._context.config.scheduler.queue_age_warning_secs
        fault = (
            sources.why_closed(state)
            or sources.why_troubled(state)
            or (None if has_cell else self._fleet.problems()[0])
            or ("it is paused" if state.memory.paused else None)
            or (f"its oldest job has waited {age:.0f} s" if too_old else None)
        )
        active = state.active.facts.digest if state.active else None
        desired = active if state.desired == state.memory.rejected else state.desired
        staging = not active or desired != active or state.error
        leftovers = f"{stuck} files could not be completed; see `queue`" if stuck else None
        return RouteStatus(
            state.config.id,
            "DISABLED"
            if not state.enabled
            else "STAGING"
            if staging
            else "DEGRADED"
            if fault
            else "ONLINE",
            connected=not fault,
            detail=fault or state.error or leftovers,
            source_reachable=bool(state.active and not sources.why_unreachable(state.active.route)),
            executor_healthy=has_cell,
            queued=sum(backlog.queued for backlog in backlogs),
            oldest_age_secs=round(max(0.0, age), 3),
            paused=state.memory.paused,
            desired_generation=desired,
            active_generation=active,
        )

    def _disk_problem(self) -> str | None:
        if self.free_mib >= self.floor_mib:
            return None
        place = self._context.config.paths.ledger.parent
        return f"the disk is nearly full: {self.free_mib} MiB are free in {place}"

    def _alarms(self) -> Iterator[Event]:
        config = self._context.config
        if not self._fleet.starting() and (problems := self._fleet.problems()):
            yield alarm("executor-unavailable", None, problems[0], reason=problems[0])
        if problem := self._disk_problem():
            place = str(config.paths.ledger.parent)
            facts = {"freeMiB": self.free_mib, "floorMiB": self.floor_mib}
            yield alarm("disk-pressure", None, problem, path=place, **facts)
        pending, capacity = self.outbox_rows, config.publish.outbox_capacity
        if pending >= capacity * _OUTBOX_WARNING_SHARE:
            message = f"{pending} results wait for the broker"
            yield alarm("publish-backlog", None, message, pending=pending, capacity=capacity)
        for model in self.starved_models()[:1]:
            cell, need = max(self._fleet.live(), key=lambda c: c.spare_mib), model.price.need_mib
            message = f"model {model.facts.id} waits for {need} MiB of free memory"
            free = max(0, cell.spare_mib)
            yield alarm("gpu-pressure", None, message, device=cell.id, freeMiB=free, neededMiB=need)
        for status in self.statuses():
            if status.state != "DISABLED" and not status.paused:
                yield from self._route_alarms(self._routes[status.id], status)

    def _route_alarms(self, state: RouteState, status: RouteStatus) -> Iterator[Event]:
        route, config = state.config, self._context.config
        restarting = self._fleet.starting() and not status.executor_healthy
        if (
            status.detail
            and not status.connected
            and not restarting
            and (state.active or state.error)
        ):
            yield alarm("route-degraded", route.id, status.detail, reason=status.detail)
        if (
            state.active
            and (health := self._sources.health(state.active.route))
            and health.unreachable
        ):
            yield alarm("root-unreachable", route.id, health.unreachable, reason=health.unreachable)
        age, limit = status.oldest_age_secs, config.scheduler.queue_age_warning_secs
        if age > limit:
            facts = {"oldestSecs": age, "thresholdSecs": limit, "queued": status.queued}
            yield alarm("queue-age-exceeded", route.id, f"a job has waited {age:.0f} s", **facts)
        silence, expected = self._context.clock() - state.input_at, route.expect_input_every_secs
        if expected and silence > expected:
            message = f"no image has arrived for {silence:.0f} s"
            yield alarm(
                "input-silent", route.id, message, silentSecs=round(silence), expectedSecs=expected
            )
        if isinstance(route.source, SpoolSource) and state.repeats + 1 >= _SAME_BYTES_IN_A_ROW:
            message = f"the last {state.repeats + 1} images have the same bytes"
            yield alarm("input-repeating", route.id, message, sha256=state.last_sha256)
