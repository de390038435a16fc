"""The scheduler's parts, its pass and its heartbeat. Start here.

The life of a job, with the method in `jobs/` that takes each step and the state that it commits:

1. A source proves a file.               `Intake.admit`             READY
2. A pass loads its model and claims it. `Dispatcher.dispatch`      INFERENCING
3. The cell answers.                     `Conclusions.apply`        RESULT_COMMITTED
4. Its source installs the evidence.     `Settlement.give_orders`   PUBLISH_PENDING
5. The broker confirms the result.       `verbs/bus.py`: `confirm`  CLEANUP_PENDING
6. Its source completes the file.        `Settlement.give_orders`   COMPLETED
7. Its time is up.                       `Housekeeping.prune`       its rows are gone

Without a bus, step 3 commits CLEANUP_PENDING, and steps 4 and 6 are one order. A failure that may
pass waits in RETRY_WAIT. Any other is a HOLD result, and goes on from step 3. The jobs of a cell
that dies are READY again (`cells/blame.py`).

Only the ledger knows how far a job has got. Whoever has news submits a change to `Commits`, which
runs all that are waiting and then `_pass` in one transaction. Nothing is sent before that commits.
"""

import asyncio
from collections.abc import Callable

from clearline.ledger import edges
from clearline.scheduler.cells.blame import Blame
from clearline.scheduler.cells.fleet import Fleet
from clearline.scheduler.cells.loads import Loads
from clearline.scheduler.cells.models import Models
from clearline.scheduler.clients.holds import Holds
from clearline.scheduler.clients.leases import Leases
from clearline.scheduler.clients.pipelines import Pipelines
from clearline.scheduler.clock import ClockWatch
from clearline.scheduler.context import Context
from clearline.scheduler.jobs.conclusions import Conclusions
from clearline.scheduler.jobs.dispatch import Dispatcher
from clearline.scheduler.jobs.housekeeping import Housekeeping
from clearline.scheduler.jobs.intake import Intake
from clearline.scheduler.jobs.lanes import Lanes
from clearline.scheduler.jobs.settlement import Settlement
from clearline.scheduler.monitoring.health import Health
from clearline.scheduler.routing.catalog import Catalog
from clearline.scheduler.routing.routes import Routes
from clearline.scheduler.routing.sources import Sources
from clearline.supervised import spawn

_HEARTBEAT_SECS = 1.0


class Scheduler:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.started_at = context.stopwatch()
        self.routes = routes = Routes(context)
        self.models = models = Models(context)
        self.conclusions = conclusions = Conclusions(context)
        self.sources = sources = Sources(context, routes, models)
        self.catalog = Catalog(context, routes, models, sources)
        self.lanes = lanes = Lanes(context, routes, models, sources)
        blame = Blame(context, models, conclusions)
        self.fleet = fleet = Fleet(context, models, blame)
        self.loads = loads = Loads(context, fleet, models)
        self.settlement = settlement = Settlement(context, sources)
        self.intake = Intake(context, routes, sources, settlement, conclusions)
        self.health = Health(context, routes, lanes, fleet, loads, sources)
        self.housekeeping = Housekeeping(context, self.catalog, routes, sources)
        self.leases = Leases(context, models, fleet, blame)
        self.holds = Holds(context, models, self.leases, self.catalog.cache)
        self.pipelines = Pipelines(context, models)
        self.on_heartbeat: list[Callable[[], None]] = [
            self.health.review,
            self.leases.end_lapsed,
            self.holds.apply_new_rules,
            self.pipelines.tend,
        ]
        self._dispatcher = Dispatcher(context, lanes, fleet, loads, sources, conclusions, blame)

    def start(self, *, resumed: bool) -> None:
        """`resumed` says that an earlier scheduler of this same run has died."""
        context = self.context
        context.commits.submit(lambda: edges.recover(context.db, context.now_ms()))
        self.catalog.apply()
        for state in self.routes.values():
            if state.memory.generation and state.memory.launch == context.launch.id:
                state.active = context.generations[state.memory.generation]
            if not resumed and state.memory.paused:
                self.routes.remember(state, paused=False)
        spawn(context.commits.run(self._pass, ClockWatch(context, self.models).follow))
        spawn(self._beat())

    async def survey(self) -> None:
        nodes = await self.context.cluster.nodes()
        self.fleet.tend(nodes)
        self.health.hold_intake_if_full()
        self.sources.tend(nodes)

    def _pass(self) -> float:
        """Runs after the waiting changes, in their transaction. Gives how long it may rest."""
        context = self.context
        timer = edges.next_timer(context.db)
        if timer is not None and timer <= context.now_ms():
            edges.release_due(context.db, context.now_ms())
            self.conclusions.fail_overdue()
            timer = edges.next_timer(context.db)
        review_in = self._dispatcher.dispatch()
        self.settlement.give_orders()
        rest = min(review_in or _HEARTBEAT_SECS, _HEARTBEAT_SECS)
        return rest if timer is None else min(rest, timer / 1000 - context.clock())

    async def _beat(self) -> None:
        while True:
            await self.survey()
            for listener in self.on_heartbeat:
                listener()
            await asyncio.sleep(_HEARTBEAT_SECS)
