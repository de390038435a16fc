"""From the site file's models to serving routes: stage, warm, and only then switch."""

import asyncio
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from clearline.bundles.cache import BundleCache
from clearline.bundles.facts import ModelFacts
from clearline.bundles.fitness import check_route, stage_for_site
from clearline.errors import ClearlineError
from clearline.ledger import edges, intake, jobs
from clearline.ledger.generations import Generation
from clearline.records import to_json
from clearline.scheduler.context import Context
from clearline.scheduler.events import event
from clearline.scheduler.models import PINNED, Models
from clearline.scheduler.routes import Routes, RouteState
from clearline.scheduler.sources import Sources
from clearline.site.config import ModelEntry, Route
from clearline.states import LEFT_BY_FAULT, UNFINISHED, State
from clearline.supervised import spawn

if TYPE_CHECKING:
    from clearline.bundles.model import Model

_STAGED_AT_ONCE = 4
_WORTH_RETRYING = ("DOWNLOAD_FAILED", "BUNDLE_CHANGED", "STAGING_FAILED", "BUNDLE_NOT_FOUND")


@dataclass
class Listing:
    """One of the site file's models."""

    entry: ModelEntry
    facts: ModelFacts | None = None
    error: str | None = None
    staging: bool = True
    busy: bool = True  # its routes have yet to switch or to fail
    task: "asyncio.Task[None] | None" = None


class Catalog:
    def __init__(self, context: Context, routes: Routes, models: Models, sources: Sources) -> None:
        self.cache = BundleCache(context.config.paths.cache)
        self.listings: dict[str, Listing] = {}
        self._context = context
        self._routes = routes
        self._models = models
        self._sources = sources
        self._stagers = asyncio.Semaphore(_STAGED_AT_ONCE)

    def apply(self) -> None:
        """Start on the configuration as it is now. Until a route switches, it serves as before."""
        config, earlier = self._context.config, self.listings
        self._routes.configure(config.routes)
        for listing in earlier.values():
            if listing.task:
                listing.task.cancel()
        self.listings = {entry.reference: Listing(entry) for entry in config.models}
        for listing in self.listings.values():
            self.restage(listing)
        self._pin()

    def restage(self, listing: Listing) -> None:
        if listing.task:
            listing.task.cancel()
        listing.staging = listing.busy = True
        listing.task = spawn(self._bring_in(listing))

    def try_again(self, route: str | None) -> None:
        """Stage afresh the models that failed or are blocked."""
        for listing in self.listings.values():
            states = [s for s in self.routes_of(listing) if route in (None, s.config.id)]
            if any(state.error or self._sources.why_blocked(state) for state in states):
                self.restage(listing)

    def routes_of(self, listing: Listing) -> list[RouteState]:
        names = (listing.entry.id, listing.entry.reference)
        return [state for state in self._routes.values() if state.config.model in names]

    async def roll_back(self, state: RouteState) -> None:
        if not (state.memory.previous and state.active):
            raise ClearlineError("CONFLICT", f"route {state.config.id} has no earlier model")
        target = self._context.generations[state.memory.previous]
        self._models.unblock(self._models.of(target.facts))
        await self._models.resident(target.facts, self._context.config.scheduler.load_timeout_secs)
        rejected = None if target.facts.digest == state.desired else state.desired
        await self._routes.remember(state, rejected=rejected)
        await self._switch(state, _with_model_of(target, state.active.route), target.facts, True)

    async def collect(self) -> list[str]:
        """Remove the bundles that nothing is serving, staging, owed or kept for."""
        if any(listing.staging for listing in self.listings.values()):
            return []
        return await asyncio.to_thread(self.cache.collect, set(self._needed()))

    def _needed(self) -> Iterator[str]:
        generations = self._context.generations
        for listing in self.listings.values():
            yield from filter(None, (listing.entry.digest, listing.facts and listing.facts.digest))
        numbers = [n for _, n, _ in jobs.tallies(self._context.db, UNFINISHED + LEFT_BY_FAULT)]
        for state in self._routes.values():
            numbers += filter(None, (state.memory.generation, state.memory.previous))
        yield from (generations[number].facts.digest for number in numbers)
        yield from self._models.wanted

    async def _bring_in(self, listing: Listing) -> None:
        for failures in itertools.count(1):
            try:
                await self._stage_and_switch(listing)
                return
            except ClearlineError as error:
                self._fail(listing, self.routes_of(listing), error)
                if error.code not in _WORTH_RETRYING:
                    return
            finally:
                if listing.task is asyncio.current_task():
                    listing.staging = listing.busy = False
            await asyncio.sleep(self._context.backoff_secs(failures))

    async def _stage_and_switch(self, listing: Listing) -> None:
        states = self.routes_of(listing)
        async with self._stagers:
            model = await asyncio.to_thread(
                stage_for_site, self.cache, listing.entry, self._context.config
            )
        facts = listing.facts = model.facts
        listing.staging = False
        self._context.events.counters["staged"] += 1
        self._pin()
        tracked = self._models.of(facts)
        if tracked.blocked:
            self._models.unblock(tracked)
        for state in states:
            state.desired = facts.digest
        must_warm = listing.entry.activation.require_warmup or facts.warmup_samples
        if states and must_warm and tracked.measured.load_ms is None:
            await self._models.resident(facts)
        listing.error = None
        await asyncio.gather(*(self._activate(state, listing, model) for state in states))

    async def _activate(self, state: RouteState, listing: Listing, model: "Model") -> None:
        route, facts = state.config, model.facts
        if state.memory.rejected == facts.digest and state.memory.generation:
            rolled_back = self._context.generations[state.memory.generation]
            route, facts = _with_model_of(rolled_back, route), rolled_back.facts
        else:
            try:
                check_route(route, model)
            except ClearlineError as error:
                self._fail(None, [state], error)
                return
            state.memory = replace(state.memory, rejected=None)
        await self._switch(state, route, facts, listing.entry.activation.retain_for_rollback)

    async def _switch(
        self, state: RouteState, route: Route, facts: ModelFacts, retain: bool
    ) -> None:
        await self._context.commits.submit(
            partial(self._commit_switch, state, route, facts, retain)
        )

    def _commit_switch(
        self, state: RouteState, route: Route, facts: ModelFacts, retain: bool
    ) -> None:
        context, memory = self._context, state.memory
        last = context.generations[memory.generation] if memory.generation else None
        unchanged = last and to_json((last.route, last.facts)) == to_json((route, facts))
        generation = last if last and unchanged else context.generations.add(route, facts)
        changes: dict[str, Any] = {"generation": generation.id, "launch": context.launch.id}
        if last and last.facts.digest != facts.digest:
            changes["previous"] = last.id if retain else None
        if last and (last.route.root, last.route.source.node) != (route.root, route.source.node):
            changes["root_inode"] = None
            intake.forget_root(context.db, route.id)
        self._routes.write(route.id, replace(memory, **changes))
        self._revisit_files(last, generation)
        context.commits.afterwards(partial(self._switched, state, generation, changes))

    def _revisit_files(self, last: Generation | None, generation: Generation) -> None:
        context, route, now = self._context, generation.route, self._context.now_ms()
        left = jobs.left_by_fault(context.db, context.generations.numbers(route.id))
        if last and last.judge != generation.judge and route.reprocess_existing_on_model_change:
            left = intake.judged_files(context.db, route.id)
        for job in left:
            if context.generations[job.generation].judge != generation.judge:
                intake.admit_again(context.db, generation, job, now)
            elif job.state == State.BLOCKED_CONFIGURATION:
                edges.run_again(context.db, job, generation, now, "its model was staged again")

    def _switched(self, state: RouteState, generation: Generation, changes: dict[str, Any]) -> None:
        if state.active is not generation:
            model = generation.model
            self._context.events.counters["activated"] += 1
            message = f"{model.id} {model.version} is active"
            facts = {"model": model.id, "digest": model.digest}
            self._context.events.emit(
                event("model-activated", generation.route.id, message, **facts)
            )
        state.active, state.error = generation, None
        state.memory = replace(state.memory, **changes)
        self._sources.tend_soon()

    def _fail(
        self, listing: Listing | None, states: list[RouteState], error: ClearlineError
    ) -> None:
        staging = listing is None or listing.facts is None
        name = listing.entry.id if listing else states[0].config.model
        why = f"model {name}: {error}"
        kind = "staging" if staging else "warmup"
        self._context.events.counters[f"{kind}Failures"] += 1
        if not listing or listing.error != str(error):
            routes: list[str | None] = [state.config.id for state in states]
            for route in routes or [None]:
                failed = event(f"model-{kind}-failed", route, why, model=name, error=str(error))
                self._context.events.emit(failed)
        for state in states:
            state.error = why
        if listing:
            listing.error = str(error)

    def _pin(self) -> None:
        listings = self.listings.values()
        pinned = {
            each.facts.digest: each.facts for each in listings if each.facts and each.entry.pinned
        }
        for facts in pinned.values():
            self._models.keep(facts, PINNED)
        if not any(listing.staging for listing in listings):
            for digest in self._models.wanted - pinned.keys():
                self._models.release(digest, PINNED)


def _with_model_of(generation: Generation, route: Route) -> Route:
    """Rules name a model's labels, so they go back with it."""
    return replace(
        route, model=generation.route.model, decision_rules=generation.route.decision_rules
    )
