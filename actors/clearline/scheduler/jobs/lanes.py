"""The lanes as they stand: the ledger's backlogs by model, less what may not run now."""

from collections import defaultdict
from typing import NamedTuple

from clearline.ledger import edges, jobs
from clearline.ledger.generations import Generation
from clearline.ledger.jobs import Job
from clearline.scheduler.cells.blame import RUNS_ALONE
from clearline.scheduler.cells.models import Models, Tracked
from clearline.scheduler.context import Context
from clearline.scheduler.planner.demand import TURN_SECS, Lane, Standing
from clearline.scheduler.routing.routes import Routes
from clearline.scheduler.routing.sources import Sources

_MOST_BATCH_BYTES = 64 << 20


class Backlog(NamedTuple):
    generation: Generation
    queued: int
    standing: Standing


class Line(NamedTuple):
    """Everything that waits for one model."""

    model: Tracked
    backlogs: list[Backlog]  # the most pressing first
    suspects: list[Job]  # each runs alone, the least suspected first

    @property
    def queued(self) -> int:
        return sum(backlog.queued for backlog in self.backlogs)

    def lane(self, batch_size: int, need_mib: int, now: float, *, resident: bool) -> Lane:
        model = self.model
        resting = {cell: until for cell, until in model.retries_at.items() if until > now}
        return Lane(
            model.facts.digest,
            model.price,
            self.backlogs[0].standing if self.backlogs else Standing(model.wanted_since, 0, 0),
            self.queued,
            batch_size,
            need_mib,
            kept=bool(model.keepers),
            everywhere=any(model.keepers.values()),
            alone=bool(self.suspects) if resident else model.measured.strikes >= RUNS_ALONE,
            barred=model.refusals.keys() | resting.keys(),
            retry_at=min(resting.values(), default=0.0),
        )


class Lanes:
    def __init__(self, context: Context, routes: Routes, models: Models, sources: Sources) -> None:
        self._context = context
        self._routes = routes
        self._models = models
        self._sources = sources
        self._served_at: defaultdict[int, float] = defaultdict(float)

    def backlogs(self) -> list[Backlog]:
        backlogs = []
        for number, queued, oldest_ms in jobs.backlogs(self._context.db):
            generation = self._context.generations[number]
            standing = Standing(
                oldest_ms / 1000, self._served_at[number], generation.route.priority
            )
            backlogs.append(Backlog(generation, queued, standing))
        return backlogs

    def is_paused(self, generation: Generation) -> bool:
        state = self._routes.get(generation.route.id)
        return self._context.stopping or bool(state and state.memory.paused)

    def may_run(self, generation: Generation) -> bool:
        unreachable = self._sources.why_unreachable(generation.route)
        return not (unreachable or self.is_paused(generation))

    def lines(self, backlogs: list[Backlog], now: float) -> dict[str, Line]:
        models = self._models
        lines = {digest: Line(models.tracked[digest], [], []) for digest in models.wanted}
        line_of: dict[int, Line] = {}
        ranked = [Backlog(b.generation, b.queued, b.standing.as_of(now)) for b in backlogs]
        ranked.sort(key=lambda backlog: backlog.standing.rank(TURN_SECS, now), reverse=True)
        for backlog in ranked:
            facts = backlog.generation.facts
            line = lines.get(facts.digest) or Line(models.of(facts), [], [])
            line.backlogs.append(backlog)
            lines[facts.digest] = line_of[backlog.generation.id] = line
            line.model.price.priority = line.backlogs[0].standing.priority
        for job in edges.suspects(self._context.db) if backlogs else ():
            if job.generation in line_of:
                line_of[job.generation].suspects.append(job)
        return lines

    def take(self, line: Line, most: int) -> list[Job]:
        """The jobs for one batch. They are still READY."""
        if line.suspects:
            return line.suspects[:1]
        batch: list[Job] = []
        size = 0
        for backlog in line.backlogs:
            wanted = most - len(batch)
            for job in edges.next_in_line(self._context.db, backlog.generation.id, wanted):
                size += job.source.bytes
                if batch and size > _MOST_BATCH_BYTES:
                    return batch
                batch.append(job)
                self._served_at[job.generation] = self._context.clock()
            if len(batch) == most:
                break
        return batch
