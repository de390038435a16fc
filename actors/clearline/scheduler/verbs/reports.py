"""Verbs that only look."""

from collections.abc import Sequence

from clearline import views
from clearline.errors import UsageError
from clearline.ledger import jobs, results
from clearline.ledger.results import ResultFilter, ResultPage
from clearline.scheduler.cells.fleet import CellLink
from clearline.scheduler.cells.models import PINNED
from clearline.scheduler.jobs.lanes import Line
from clearline.scheduler.monitoring.measures import SUMS_OF_MS, measures
from clearline.scheduler.verbs.base import VerbGroup, page_of
from clearline.states import UNDECIDED, State


class ReportVerbs(VerbGroup):
    def status(self) -> views.Status:
        context, statuses = self._context, self._site.health.statuses()
        problems = self._site.health.problems(statuses)
        return views.Status(
            context.config.name,
            "STOPPING" if context.stopping else "RUNNING",
            not problems,
            problems,
            int(context.stopwatch() - self._site.started_at),
            statuses,
            list(context.events.alarms.values()),
        )

    def get_queue(
        self,
        route: str | None = None,
        states: Sequence[State | str] | None = None,
        cursor: str | None = None,
        max: int = 100,
    ) -> views.Queue:
        after, most = page_of(cursor, max)
        numbers = self._site.routes.generations(route)
        found = jobs.page(self._db, _states(states), numbers, after, most + 1)
        return views.Queue(
            route,
            [results.view(job, self._context.generations[job.generation]) for job in found[:most]],
            str(found[most - 1].id) if len(found) > most else None,
            dict(jobs.counts(self._db, numbers)),
            self._scheduler_view(),
        )

    def explain(self, inference_id: str) -> views.Explanation:
        return results.explain(self._db, self._context.generations, inference_id)

    def results(self, wanted: ResultFilter, after: int, most: int) -> ResultPage:
        return results.page(self._db, self._context.generations, wanted, after, most)

    def measures(self) -> dict[str, dict[str, float]]:
        return measures(self._site)

    def _scheduler_view(self) -> views.SchedulerView:
        site, counts, now = self._site, jobs.counts(self._db), self._context.clock()
        lines = site.lanes.lines(site.lanes.backlogs(), now)
        counters = self._context.events.counters
        return views.SchedulerView(
            bool(site.routes) and all(state.memory.paused for state in site.routes.values()),
            counts[State.READY],
            counts[State.RETRY_WAIT],
            counters["recycles"],
            {name: count for name, count in counters.items() if name not in SUMS_OF_MS},
            [self._lane_view(line, now) for line in lines.values() if line.backlogs],
            [self._cell_view(cell) for cell in site.fleet.cells.values() if not cell.unused],
        )

    def _lane_view(self, line: Line, now: float) -> views.LaneView:
        model, digest = line.model, line.model.facts.digest
        sessions = [
            cell.sessions[digest] for cell in self._site.fleet.live() if digest in cell.sessions
        ]
        reason = model.blocked and str(model.blocked)
        if not reason and self._site.loads.short_of_memory(model):
            reason = f"it waits for {model.certain_mib} MiB of free memory"
        backing_off = model.retry_at > now
        return views.LaneView(
            digest,
            line.queued,
            round(1000 * max(0, *(now - backlog.standing.oldest for backlog in line.backlogs))),
            max(backlog.standing.priority for backlog in line.backlogs),
            sum(session.burst for session in sessions),
            round(model.retry_at * 1000) if backing_off else None,
            reason or ("its last load failed" if backing_off else None),
        )

    def _cell_view(self, cell: CellLink) -> views.CellView:
        gpu, tracked = cell.hello and cell.hello.device.gpu, self._site.models.tracked
        running = {flight.session.digest for flight in cell.flights.values()}
        return views.CellView(
            cell.id,
            gpu.device_id if gpu else "gpu" if cell.seat.gpu else "cpu",
            cell.state is not None,
            list(cell.sessions),
            {digest: cell.state.sessions[digest].mib for digest in cell.sessions if cell.state},
            [d for d in cell.sessions if d in running or tracked[d].keepers.keys() - {PINNED}],
        )


def _states(names: Sequence[State | str] | None) -> Sequence[State]:
    try:
        return [State(name) for name in names] if names else UNDECIDED
    except ValueError as error:
        raise UsageError("BAD_ARGS", f"{error}; the states are {', '.join(State)}") from None
