"""Carrying out the planner's actions, and learning from what the cells answer."""

import itertools
import sys
from collections.abc import Awaitable, Iterator
from functools import partial

from clearline.executor.failures import OUT_OF_MEMORY
from clearline.ledger import edges, jobs
from clearline.ledger.jobs import Job
from clearline.messages import Dispatch, FileWork, Outcomes, RouteWork
from clearline.results import Failure
from clearline.scheduler.cells.blame import RUNS_ALONE, Blame
from clearline.scheduler.cells.fleet import CellLink, Fleet
from clearline.scheduler.cells.loads import Loads
from clearline.scheduler.cells.models import Tracked
from clearline.scheduler.context import Context
from clearline.scheduler.jobs.conclusions import Conclusions, Flight
from clearline.scheduler.jobs.lanes import Lanes, Line
from clearline.scheduler.planner.demand import Lane
from clearline.scheduler.planner.planning import LoadModel, plan
from clearline.scheduler.routing.sources import Sources
from clearline.states import State
from clearline.supervised import spawn
from clearline.work import Answer, Outcome

_MOST_BLOCKED_AT_ONCE = 512
_IN_OUTBOX = (State.RESULT_COMMITTED, State.PUBLISH_PENDING, State.PUBLISH_EXHAUSTED)


class Dispatcher:
    def __init__(
        self,
        context: Context,
        lanes: Lanes,
        fleet: Fleet,
        loads: Loads,
        sources: Sources,
        conclusions: Conclusions,
        blame: Blame,
    ) -> None:
        self._context = context
        self._lanes = lanes
        self._fleet = fleet
        self._loads = loads
        self._sources = sources
        self._conclusions = conclusions
        self._blame = blame
        self._tokens = itertools.count(context.epoch << 32)

    def dispatch(self) -> float | None:
        """Inside a pass. Gives the seconds until time alone could let more happen, if it could."""
        context, now = self._context, self._context.clock()
        runnable = [b for b in self._lanes.backlogs() if self._lanes.may_run(b.generation)]
        lines = self._lanes.lines(runnable, now)
        actions, review_at = plan(
            self._lanes_of(lines, now),
            self._fleet.live(),
            context.config.scheduler,
            now,
            context.config.runtime.load_concurrency_per_gpu,
        )
        room = self._room_in_outbox()
        left = {action.digest: lines[action.digest].queued for action in actions}
        for action in actions:
            cell, line = self._fleet.cells[action.cell], lines[action.digest]
            if isinstance(action, LoadModel):
                context.commits.afterwards(partial(self._loads.begin, cell, action, line.queued))
            elif room > 0 and (batch := self._lanes.take(line, min(action.size, room))):
                room -= len(batch)
                left[action.digest] -= len(batch)
                self._claim(cell, line.model, batch, last=not left[action.digest])
        return None if review_at is None else review_at - now

    def _lanes_of(self, lines: dict[str, Line], now: float) -> Iterator[Lane]:
        """Those that can be planned. The jobs of a blocked model end here."""
        capacity = self._loads.capacity()
        most = self._context.config.scheduler.max_batch_size
        threads = {
            digest: cell.seat.settings.threads
            for cell in self._fleet.cells.values()
            for digest in cell.sessions
        }
        for digest, line in lines.items():
            model, resident = line.model, digest in threads
            if not resident:
                self._loads.block_if_hopeless(model, capacity)
            elif model.waiters:
                self._context.commits.afterwards(partial(self._loads.models.answer_waiters, model))
            if model.blocked:
                self._fail_blocked(line, model.blocked)
            else:
                batch_size = model.batch_size(most, threads.get(digest, 1))
                need_mib = capacity.room_to_ask_for(model)
                yield line.lane(batch_size, need_mib, now, resident=resident)

    def _fail_blocked(self, line: Line, failure: Failure) -> None:
        numbers = [backlog.generation.id for backlog in line.backlogs]
        for job in jobs.in_state(self._context.db, State.READY, numbers, _MOST_BLOCKED_AT_ONCE):
            self._conclusions.fail(job, failure, State.BLOCKED_CONFIGURATION)
        if numbers:
            self._context.commits.wake()

    def _room_in_outbox(self) -> int:
        if not self._context.bus:
            return sys.maxsize
        taken = jobs.tallies(self._context.db, (State.INFERENCING, *_IN_OUTBOX))
        return self._context.config.publish.outbox_capacity - sum(count for *_, count in taken)

    def _claim(self, cell: CellLink, model: Tracked, batch: list[Job], *, last: bool) -> None:
        assert cell.hello
        session, loaded_ms = cell.sessions[model.facts.digest]
        now, gpu = self._context.now_ms(), cell.hello.device.gpu
        flight = Flight(next(self._tokens), batch, now, session, loaded_ms, gpu)
        edges.claim(self._context.db, batch, flight.token)
        self._context.commits.afterwards(partial(self._send, cell, model, flight, last=last))

    def _send(self, cell: CellLink, model: Tracked, flight: Flight, *, last: bool) -> None:
        assert cell.state and cell.hello
        digest = model.facts.digest
        cell.flights[flight.token] = flight
        cell.state.begin_batch(digest, len(flight.jobs), self._context.clock(), last=last)
        cell.state.isolating = flight.jobs[0].strikes >= RUNS_ALONE
        self._context.events.counters.update(dispatched=len(flight.jobs), batches=1)
        parts = [
            self._part(cell, number, list(batch))
            for number, batch in itertools.groupby(flight.jobs, lambda job: job.generation)
        ]
        answer = self._fleet.call(cell, "run", Dispatch(cell.hello.started, digest, parts))
        spawn(self._land(cell, model, flight, answer))

    def _part(self, cell: CellLink, number: int, batch: list[Job]) -> RouteWork:
        route = self._context.generations[number].route
        remote = self._sources.reader_for(route, cell.seat.node)
        files = [FileWork(job.path, job.source.bytes, job.source.sha256) for job in batch]
        return RouteWork(route.root, remote, route.decision_rules, files)

    async def _land(
        self, cell: CellLink, model: Tracked, flight: Flight, answer: Awaitable[Outcomes | None]
    ) -> None:
        if not (reply := await answer):
            return  # its jobs have been handed back
        assert cell.state
        del cell.flights[flight.token]
        cell.state.end_batch(model.facts.digest, len(flight.jobs))
        cell.state.isolating = False
        self._learn(cell, model, flight, reply.outcomes)
        self._context.commits.submit(partial(self._conclusions.apply, flight, reply.outcomes))

    def _learn(
        self, cell: CellLink, model: Tracked, flight: Flight, outcomes: list[Outcome]
    ) -> None:
        if answers := [outcome for outcome in outcomes if isinstance(outcome, Answer)]:
            spent_ms = sum(a.preprocess_ms + a.inference_ms + a.postprocess_ms for a in answers)
            model.record_speed(spent_ms / len(answers) / 1000)
            self._blame.cell_served(cell.id)
        if any(isinstance(o, Failure) and o.code == OUT_OF_MEMORY for o in outcomes):
            model.record_out_of_memory(len(flight.jobs))
