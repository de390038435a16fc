"""Switching a route to another generation. Jobs that it has accepted keep theirs."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from clearline.bundles.facts import ModelFacts
from clearline.ledger import edges, intake, jobs
from clearline.ledger.generations import Generation
from clearline.records import to_json
from clearline.scheduler.context import Context
from clearline.scheduler.events import event
from clearline.scheduler.routing.routes import Routes, RouteState
from clearline.scheduler.routing.sources import Sources
from clearline.site.config import Route
from clearline.states import State


class Switching:
    def __init__(self, context: Context, routes: Routes, sources: Sources) -> None:
        self._context = context
        self._routes = routes
        self._sources = sources

    async def switch(
        self, state: RouteState, route: Route, facts: ModelFacts, *, keep_for_rollback: bool = True
    ) -> None:
        change = partial(self._commit, state, route, facts, keep_for_rollback)
        await self._context.commits.submit(change)

    def _commit(self, state: RouteState, route: Route, facts: ModelFacts, keep: bool) -> None:
        context, memory = self._context, state.memory
        last = context.generations[memory.generation] if memory.generation else None
        unchanged = last and to_json((last.route, last.facts)) == to_json((route, facts))
        generation = last if last and unchanged else context.generations.add(route, facts)
        changes: dict[str, Any] = {"generation": generation.id, "launch": context.launch.id}
        if last and last.facts.digest != facts.digest:
            changes["previous"] = last.id if keep else None
        if last and (last.route.root, last.route.source.node) != (route.root, route.source.node):
            changes["root_inode"] = None
            intake.forget_root(context.db, route.id)
        self._routes.write(route.id, replace(memory, **changes))
        self._revisit_files(last, generation)
        context.commits.afterwards(partial(self._serve, state, generation, changes))

    def _revisit_files(self, last: Generation | None, generation: Generation) -> None:
        context, route, now = self._context, generation.route, self._context.now_ms()
        if last and last.judge != generation.judge and route.reprocess_existing_on_model_change:
            in_place = intake.judged_files(context.db, route.id)
        else:
            in_place = jobs.left_by_fault(context.db, context.generations.numbers(route.id))
        for job in in_place:
            if job.error_code == "CAPTURE_ID_REUSED":  # which no other model can put right
                continue
            if context.generations[job.generation].judge != generation.judge:
                intake.admit_again(context.db, generation, job, now)
            elif job.state == State.BLOCKED_CONFIGURATION:
                edges.run_again(context.db, job, generation, now, "its model was staged again")

    def _serve(self, state: RouteState, generation: Generation, changes: dict[str, Any]) -> None:
        if state.active is not generation:
            model, events = generation.model, self._context.events
            events.counters["activated"] += 1
            message = f"{model.id} {model.version} is active"
            facts = {"model": model.id, "digest": model.digest}
            events.emit(event("model-activated", generation.route.id, message, **facts))
        state.active, state.error = generation, None
        self._routes.remember(state, **changes)  # again, in case the same pass wrote over it
        self._sources.tend_soon()
