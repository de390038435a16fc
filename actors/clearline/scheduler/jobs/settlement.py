"""After the result: ordering sources to install evidence and complete files, and hearing back."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from clearline.errors import ClearlineError
from clearline.ledger import edges, intake, jobs, results
from clearline.ledger.database import Database
from clearline.ledger.generations import Generation
from clearline.ledger.jobs import Job
from clearline.messages import Order, Settle, Settled
from clearline.results import Result
from clearline.scheduler.context import Context
from clearline.scheduler.events import event
from clearline.scheduler.routing.sources import Sources
from clearline.site.config import Action, Completion
from clearline.states import SOURCES_TURN, UNDECIDED, UNSEEN_INPUT, State
from clearline.supervised import spawn

_MOST_ORDERS = 256
_ENOUGH_ORDERS = 64
_GATHER_SECS = 0.5
_ASK_AGAIN_SECS = 0.2
_COUNTERS = {"archive": "archived", "quarantine": "quarantined", "delete": "deleted"}


class Report(NamedTuple):
    job: Job
    order: Order
    outcome: Settled


def action_for(job: Job, completion: Completion) -> Action:
    if job.ending == State.COMPLETED:
        action = completion.on_success
    elif job.error_code in UNSEEN_INPUT or job.ending == State.RETAINED_FAILED:
        action = None
    elif job.ending == State.INPUT_INVALID:
        action = completion.on_invalid_input
    else:
        action = completion.on_operational_failure
    leaves = action == "delete" or completion.directory_for(action)
    return action if action and leaves else "retainInPlace"


def order_for(job: Job, evidence: bytes | None, completion: Completion) -> Order:
    action = action_for(job, completion) if job.state == State.CLEANUP_PENDING else None
    # What is left at the path after a removal is another arrival, even if its bytes are the same.
    look_again = job.error_code in UNSEEN_INPUT or action not in (None, "retainInPlace")
    return Order(
        job.id, job.inference_id, job.path, job.stat, job.source, evidence, action, look_again
    )


def due_orders(db: Database, generation: Generation) -> list[tuple[Job, Order]]:
    """One batch. Of jobs that share a file or a name, all but the first wait for the next."""
    batch = []
    names: set[bytes | str] = set()
    for state in SOURCES_TURN:
        for job, evidence in edges.to_settle(db, state, generation.id, _MOST_ORDERS):
            if job.path not in names and job.source.relative_path not in names:
                names.update((job.path, job.source.relative_path))
                batch.append((job, order_for(job, evidence, generation.route.completion)))
    return batch


def record(db: Database, route: str, reports: Sequence[Report], now: int) -> None:
    """The orders that were carried out."""
    installed = [job.id for job, order, _ in reports if not order.action]
    ended = [report for report in reports if report.order.action]
    edges.evidence_installed(db, installed)
    edges.end(db, [(_last_state(each), each.outcome.location, each.job.id) for each in ended], now)
    intake.forget_judged(db, route, [each.job for each in ended if each.outcome.gone])
    doubted = [job for job, order, outcome in ended if order.look_again and not outcome.gone]
    intake.doubt_files(db, route, doubted)


class Settlement:
    def __init__(self, context: Context, sources: Sources) -> None:
        self.in_hand: set[int] = set()  # jobs whose order a source has now
        self._context = context
        self._sources = sources
        self._busy: set[int] = set()  # generations; each has one batch of orders out at a time
        self._gathering_since: dict[int, float] = {}
        self._failures: Counter[int] = Counter()
        self._waiters: defaultdict[str, list[asyncio.Future[None]]] = defaultdict(list)

    def give_orders(self) -> None:
        """Inside a pass. The ledger alone says what is due, so recovery needs no more than this."""
        context = self._context
        waiting: Counter[int] = Counter()
        backlogged = set()
        for state, number, count in jobs.tallies(context.db, (State.READY, *SOURCES_TURN)):
            if state == State.READY:
                backlogged.add(number)
            else:
                waiting[number] += count
        for number in waiting.keys() - self._busy:
            if number in backlogged and self._may_gather(number, waiting[number]):
                continue
            generation = context.generations[number]
            reachable = not self._sources.why_unreachable(generation.route)
            if reachable and (batch := due_orders(context.db, generation)):
                self._gathering_since.pop(number, None)
                context.commits.afterwards(partial(self._send, generation, batch))

    def _may_gather(self, generation: int, waiting: int) -> bool:
        """Behind a backlog more results are on their way, and a batch syncs the disk only once."""
        now = self._context.stopwatch()
        since = self._gathering_since.setdefault(generation, now)
        return waiting < _ENOUGH_ORDERS and now - since < _GATHER_SECS

    async def result_of(self, inference_id: str) -> Result:
        """Waits until the job has one, and its source has dealt with the evidence."""
        db = self._context.db
        while (job := jobs.required(db, inference_id)).state in UNDECIDED + SOURCES_TURN:
            heard = asyncio.get_running_loop().create_future()
            self._waiters[inference_id].append(heard)
            await heard
        return results.of_job(db, job)[-1].result

    def _send(self, generation: Generation, batch: list[tuple[Job, Order]]) -> None:
        self._busy.add(generation.id)
        self.in_hand.update(job.id for job, _ in batch)
        spawn(self._settle(generation, batch))

    async def _settle(self, generation: Generation, batch: list[tuple[Job, Order]]) -> None:
        route, commits = generation.route, self._context.commits
        message = Settle(route, [order for _, order in batch])
        try:
            settled = await self._sources.call(route, "settle", message)
        except ClearlineError:
            await asyncio.sleep(_ASK_AGAIN_SECS)
            self.in_hand.difference_update(job.id for job, _ in batch)
            commits.wake()
        else:
            reports = [Report(*asked, told) for asked, told in zip(batch, settled, strict=True)]
            commits.submit(partial(self._record, route.id, reports))
        # The next orders are read after every waiting change, so they need not wait for this one.
        self._busy.discard(generation.id)

    def _record(self, route: str, reports: Sequence[Report]) -> None:
        context, now = self._context, self._context.now_ms()
        for job, _, outcome in reports:
            if outcome.error:
                due = now + round(context.backoff_secs(self._failures[job.id] + 1) * 1000)
                edges.cleanup_failed(context.db, job, outcome.error, now, due)
        record(context.db, route, [each for each in reports if not each.outcome.error], now)
        # Each image that leaves a full root makes room for the evidence of the next.
        if self._failures and any(each.outcome.gone for each in reports):
            edges.hasten_for_room(context.db, context.generations.numbers(route), now)
        context.commits.afterwards(partial(self._announce, route, reports))

    def _announce(self, route: str, reports: Sequence[Report]) -> None:
        context, counters = self._context, self._context.events.counters
        for job, order, outcome in reports:
            self.in_hand.discard(job.id)
            if outcome.error:
                self._failures[job.id] += 1
                self._report_failure(route, job, order, outcome.error)
            elif order.action:
                self._failures.pop(job.id, None)
                counters["completed"] += 1
                counters[_COUNTERS.get(order.action, "retained")] += 1
            for waiter in self._waiters.pop(job.inference_id, ()):
                if not waiter.done():
                    waiter.set_result(None)
        if context.bus:
            context.bus.wake()

    def _report_failure(self, route: str, job: Job, order: Order, error: str) -> None:
        self._context.events.counters["cleanupFailed"] += 1
        if error != job.last_error:
            kind = "cleanup-failed" if order.action else "evidence-failed"
            message = f"{job.source.relative_path} is not completed: {error}"
            facts = {"inferenceId": job.inference_id, "error": error}
            facts |= {"action": order.action} if order.action else {}
            self._context.events.emit(event(kind, route, message, **facts))


def _last_state(report: Report) -> State:
    ending = report.job.ending
    assert ending
    quarantined = report.order.action == "quarantine" and report.outcome.location
    return State.QUARANTINED if quarantined and ending != State.COMPLETED else ending
