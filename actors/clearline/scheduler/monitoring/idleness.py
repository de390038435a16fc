"""Whether there is still work that will get done by itself, and what is left if not."""

from collections.abc import Iterator

from clearline.ledger import jobs
from clearline.ledger.generations import Generation
from clearline.scheduler.scheduler import Scheduler
from clearline.states import UNFINISHED, State


class Idleness:
    def __init__(self, site: Scheduler) -> None:
        self._site = site
        self._context = site.context
        self._bus_up_at = site.context.stopwatch()

    def can_advance(self) -> bool:
        """Whether some job will move on with no help from an operator."""
        context, publishing = self._context, self._is_publishing()
        return any(
            self._advances(State(state), context.generations[number], publishing)
            for state, number, _ in jobs.tallies(context.db, UNFINISHED)
        )

    def work_left(self) -> Iterator[str]:
        """What an operational reason has left undone."""
        health, db = self._site.health, self._context.db
        yield from health.problems(health.statuses())
        counts = jobs.counts(db)
        for state in UNFINISHED:
            if counts[state] and state != State.CLEANUP_PENDING:  # those only wait out a grace
                yield f"{counts[state]} jobs are {state}"
        if left := jobs.left_by_fault(db, self._context.generations.numbers()):
            yield f"{len(left)} images wait for `retry`; the first after {left[0].last_error}"

    def _advances(self, state: State, generation: Generation, publishing: bool) -> bool:
        reachable = not self._site.sources.is_lost(generation.route)
        match state:
            case State.READY | State.RETRY_WAIT:
                return reachable and self._can_run(generation, publishing)
            case State.INFERENCING:
                return True
            case State.RESULT_COMMITTED:
                return reachable
            case State.PUBLISH_PENDING:
                return publishing
            case State.CLEANUP_PENDING:
                return reachable and jobs.any_due(self._context.db, state, generation.id)
        return False

    def _can_run(self, generation: Generation, publishing: bool) -> bool:
        site, context = self._site, self._context
        given_up = jobs.counts(context.db)[State.PUBLISH_EXHAUSTED]
        return (
            bool(site.fleet.live() or site.fleet.starting())
            and (publishing or not site.sources.held)
            and given_up < context.config.publish.outbox_capacity
            and not site.lanes.is_paused(generation)
            and not site.loads.short_of_memory(site.models.of(generation.facts))
        )

    def _is_publishing(self) -> bool:
        """A broker that has only just gone is waited for, unless the site is stopping."""
        context = self._context
        if not context.bus:
            return False
        if not context.bus.problem():
            self._bus_up_at = context.stopwatch()
            return True
        away_secs = context.stopwatch() - self._bus_up_at
        return not context.stopping and away_secs < context.config.publish.confirmation_timeout_secs
