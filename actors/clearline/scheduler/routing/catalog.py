"""From the site file's models to serving routes: stage, warm, and only then switch."""

import asyncio
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from clearline.bundles.cache import BundleCache
from clearline.bundles.facts import ModelFacts
from clearline.bundles.fitness import check_route, stage_for_site
from clearline.errors import ClearlineError
from clearline.ledger import jobs
from clearline.ledger.generations import Generation
from clearline.scheduler.cells.models import PINNED, Models
from clearline.scheduler.context import Context
from clearline.scheduler.events import event
from clearline.scheduler.routing.routes import Routes, RouteState
from clearline.scheduler.routing.sources import Sources
from clearline.scheduler.routing.switching import Switching
from clearline.site.config import ModelEntry, Route
from clearline.states import LEFT_BY_FAULT, UNFINISHED
from clearline.supervised import spawn
from clearline.views import ModelName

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

    def answers_to(self, name: str) -> bool:
        known = self.facts or self.entry
        return ModelName(self.entry.id, known.version or "", known.digest or "").answers_to(name)


class Catalog:
    def __init__(self, context: Context, routes: Routes, models: Models, sources: Sources) -> None:
        self.cache = BundleCache(context.config.paths.cache)
        self.listings: dict[str, Listing] = {}
        self._context = context
        self._routes = routes
        self._models = models
        self._sources = sources
        self._switching = Switching(context, routes, sources)
        self._pins_known = asyncio.Event()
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
        self._review_pins()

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

    def named(self, name: str) -> Listing:
        found = [listing for listing in self.listings.values() if listing.answers_to(name)]
        if not found:
            raise ClearlineError("NOT_FOUND", f"the site has no model {name!r}")
        if len({listing.entry.id for listing in found}) < len(found):
            raise ClearlineError("BAD_ARGS", f"{name} has several versions; write {name}@VERSION")
        return found[0]

    def routes_of(self, listing: Listing) -> list[RouteState]:
        names = (listing.entry.id, listing.entry.reference)
        return [state for state in self._routes.values() if state.config.model in names]

    async def roll_back(self, state: RouteState) -> None:
        if not (state.memory.previous and state.active):
            raise ClearlineError("CONFLICT", f"route {state.config.id} has no earlier model")
        target = await self._trusted(state.memory.previous)
        self._models.unblock(self._models.of(target.facts))
        await self._models.resident(target.facts, self._context.config.scheduler.load_timeout_secs)
        rejected = None if target.facts.digest == state.desired else state.desired
        await self._routes.remember(state, rejected=rejected)
        await self._switching.switch(
            state, _with_model_of(target, state.active.route), target.facts
        )
        self._review_pins()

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
                step = "warmup" if listing.facts and not listing.staging else "staging"
                self._fail(listing, self.routes_of(listing), error, step)
                if error.code not in _WORTH_RETRYING:
                    return
            finally:
                if listing.task is asyncio.current_task():
                    listing.staging = listing.busy = False
                    self._review_pins()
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
        listing.error = None
        self._review_pins()
        tracked = self._models.of(facts)
        if tracked.blocked:
            self._models.unblock(tracked)
        for state in states:
            state.desired = facts.digest
        must_warm = listing.entry.activation.require_warmup or facts.warmup_samples
        if states and must_warm and tracked.measured.load_ms is None:
            await self._pins_known.wait()
            await self._models.resident(facts)
        await asyncio.gather(*(self._activate(state, listing, model) for state in states))

    async def _activate(self, state: RouteState, listing: Listing, model: "Model") -> None:
        route, facts, memory = state.config, model.facts, state.memory
        try:
            if memory.rejected == facts.digest and memory.generation:
                rolled_back = await self._trusted(memory.generation)
                route, facts = _with_model_of(rolled_back, route), rolled_back.facts
            else:
                check_route(route, model)
                state.memory = replace(state.memory, rejected=None)
        except ClearlineError as error:
            self._fail(listing, [state], error, "staging")
            return
        keep = listing.entry.activation.retain_for_rollback
        await self._switching.switch(state, route, facts, keep_for_rollback=keep)

    async def _trusted(self, number: int) -> Generation:
        """An earlier generation, if its bundle is whole and today's keys still vouch for it."""
        generation, signing = self._context.generations[number], self._context.config.signing
        entry, digest = ModelEntry(id=generation.model.id, uri="cached"), generation.facts.digest
        if not await asyncio.to_thread(self.cache.reuse, digest, entry, signing):
            raise ClearlineError("MODEL_NOT_STAGED", f"{digest} is no longer in the cache")
        return generation

    def _fail(
        self, listing: Listing, states: list[RouteState], error: ClearlineError, step: str
    ) -> None:
        events, name = self._context.events, listing.entry.id
        why = f"model {name}: {error}"
        events.counters[f"{step}Failures"] += 1
        routes: list[str | None] = [state.config.id for state in states if state.error != why]
        for route in routes if states or listing.error else [None]:
            events.emit(event(f"model-{step}-failed", route, why, model=name, error=str(error)))
        for state in states:
            state.error = why
        listing.error = str(error)

    def _review_pins(self) -> None:
        """Old pins stay until every new one is known, and no model is warmed among both."""
        pinned = [listing for listing in self.listings.values() if listing.entry.pinned]
        if any(listing.staging for listing in pinned):
            self._pins_known.clear()
            return
        kept = {facts.digest: facts for listing in pinned for facts in self._serving(listing)}
        for digest in self._models.wanted - kept.keys():
            self._models.release(digest, PINNED)
        for facts in kept.values():
            self._models.keep(facts, PINNED)
        self._pins_known.set()

    def _serving(self, listing: Listing) -> list[ModelFacts]:
        """Its own bundle or, if that has failed or been rolled back, whatever stands in for it."""
        states = self.routes_of(listing)
        if listing.facts and not listing.error and not any(s.memory.rejected for s in states):
            return [listing.facts]
        return [state.active.facts for state in states if state.active]


def _with_model_of(generation: Generation, route: Route) -> Route:
    """Rules name a model's labels, so they go back with it."""
    return replace(
        route, model=generation.route.model, decision_rules=generation.route.decision_rules
    )
