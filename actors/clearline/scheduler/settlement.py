"""After the result: ordering sources to install evidence and complete files, and hearing back."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from clearline.errors import ClearlineError
from clearline.ledger import edges, intake, jobs, results
from clearline.ledger.generations import Generation
from clearline.ledger.jobs import Job
from clearline.messages import Order, Settle, Settled
from clearline.results import Result
from clearline.scheduler.context import Context
from clearline.scheduler.events import event
from clearline.scheduler.sources import Sources
from clearline.site.config import Action, Completion
from clearline.states import UNDECIDED, UNSEEN_INPUT, State
from clearline.supervised import spawn

_MOST_ORDERS = 128
_ASK_AGAIN_SECS = 0.2
_SOURCES_TURN = (State.RESULT_COMMITTED, State.CLEANUP_PENDING)
_COUNTERS = {"archive": "archived", "quarantine": "quarantined", "delete": "deleted"}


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


class Settlement:
    def __init__(self, context: Context, sources: Sources) -> None:
        self.in_hand: set[int] = set()  # jobs whose order a source has now
        self._context = context
        self._sources = sources
        self._busy: set[int] = set()  # generations; each has one batch of orders out at a time
        self._failures: Counter[int] = Counter()
        self._waiters: defaultdict[str, list[asyncio.Future[None]]] = defaultdict(list)

    def give_orders(self) -> None:
        """Inside a pass. The ledger alone says what is due, so recovery needs no more than this."""
        context = self._context
        due: defaultdict[int, list[tuple[Job, bytes | None]]] = defaultdict(list)
        for state, number, _ in jobs.tallies(context.db, _SOURCES_TURN):
            route = context.generations[number].route
            if number not in self._busy and not self._sources.why_unreachable(route):
                due[number] += edges.to_settle(context.db, state, number, _MOST_ORDERS)
        for number, batch in due.items():
            if batch:
                context.commits.afterwards(partial(self._send, context.generations[number], batch))

    async def result_of(self, inference_id: str) -> Result:
        while job := jobs.named(self._context.db, inference_id):
            if job.state not in UNDECIDED + _SOURCES_TURN:
                return results.of_job(self._context.db, job)[-1].result
            await self.heard_of(inference_id)
        raise ClearlineError("NOT_FOUND", f"no job has the inferenceId {inference_id!r}")

    def heard_of(self, inference_id: str) -> asyncio.Future[None]:
        """Done when its source next answers for the job."""
        self._waiters[inference_id].append(asyncio.get_running_loop().create_future())
        return self._waiters[inference_id][-1]

    def _send(self, generation: Generation, batch: list[tuple[Job, bytes | None]]) -> None:
        completion = generation.route.completion
        orders = [
            Order(
                *(job.id, job.inference_id, job.path, job.stat, job.source, evidence),
                action=action_for(job, completion) if job.state == State.CLEANUP_PENDING else None,
                look_again=job.error_code in UNSEEN_INPUT,
            )
            for job, evidence in batch
        ]
        self._busy.add(generation.id)
        self.in_hand.update(order.job for order in orders)
        spawn(self._settle(generation, [job for job, _ in batch], orders))

    async def _settle(self, generation: Generation, batch: list[Job], orders: list[Order]) -> None:
        route = generation.route
        try:
            settled = await self._sources.call(route, "settle", Settle(route, orders))
        except ClearlineError:
            await asyncio.sleep(_ASK_AGAIN_SECS)
            settled = None
        # The next orders are read after every waiting change, so they need not wait for this one.
        self._busy.discard(generation.id)
        self._context.commits.wake()
        if settled:
            self._context.commits.submit(partial(self._record, generation, batch, orders, settled))
        else:
            self.in_hand.difference_update(order.job for order in orders)

    def _record(
        self,
        generation: Generation,
        batch: Sequence[Job],
        orders: Sequence[Order],
        settled: Sequence[Settled],
    ) -> None:
        context, now = self._context, self._context.now_ms()
        installed, ended, gone = [], [], []
        for job, order, outcome in zip(batch, orders, settled, strict=True):
            if outcome.error:
                due = now + round(context.backoff_secs(self._failures[job.id] + 1) * 1000)
                edges.cleanup_failed(context.db, job, outcome.error, now, due)
            elif not order.action:
                installed.append(job.id)
            else:
                ended.append((_last_state(job, order, outcome), outcome.location, job.id))
                gone += [job] if outcome.gone else []
        edges.evidence_installed(context.db, installed)
        edges.end(context.db, ended, now)
        intake.forget_judged(context.db, generation.route.id, gone)
        context.commits.afterwards(partial(self._announce, generation, batch, orders, settled))

    def _announce(
        self,
        generation: Generation,
        batch: Sequence[Job],
        orders: Sequence[Order],
        settled: Sequence[Settled],
    ) -> None:
        context, counters = self._context, self._context.events.counters
        for job, order, outcome in zip(batch, orders, settled, strict=True):
            self.in_hand.discard(job.id)
            if outcome.error:
                self._failures[job.id] += 1
                self._report_failure(generation, job, order, outcome.error)
            elif order.action:
                self._failures.pop(job.id, None)
                counters["completed"] += 1
                counters[_COUNTERS.get(order.action, "retained")] += 1
            for waiter in self._waiters.pop(job.inference_id, ()):
                if not waiter.done():
                    waiter.set_result(None)
        if context.bus:
            context.bus.wake()

    def _report_failure(self, generation: Generation, job: Job, order: Order, error: str) -> None:
        self._context.events.counters["cleanupFailed"] += 1
        if error != job.last_error:
            kind = "cleanup-failed" if order.action else "evidence-failed"
            message = f"{job.source.relative_path} is not completed: {error}"
            facts = {"inferenceId": job.inference_id, "error": error}
            facts |= {"action": order.action} if order.action else {}
            self._context.events.emit(event(kind, generation.route.id, message, **facts))


def _last_state(job: Job, order: Order, outcome: Settled) -> State:
    assert job.ending
    quarantined = order.action == "quarantine" and outcome.location
    return State.QUARANTINED if quarantined and job.ending != State.COMPLETED else job.ending
