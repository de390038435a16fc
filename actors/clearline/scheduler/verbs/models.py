"""An operator's verbs for models."""

from collections.abc import Iterator

from msgspec.structs import replace

from clearline import views
from clearline.bundles.facts import ModelFacts
from clearline.errors import ClearlineError, UsageError
from clearline.ledger.generations import Generation
from clearline.scheduler.catalog import Listing
from clearline.scheduler.models import PINNED
from clearline.scheduler.verbs.base import VerbGroup, page_of


class ModelVerbs(VerbGroup):
    def get_models(self, cursor: str | None = None, max: int = 100) -> views.Models:
        start, most = page_of(cursor, max)
        every = self._model_views()
        more = start + most < len(every)
        return views.Models(
            every[start : start + most], str(start + most) if more else None, len(every)
        )

    async def load_model(self, model: str) -> views.Preloaded:
        """Stage it afresh, warm it and switch its routes to it, even after a rollback."""
        site, listing = self._site, self._listing(model)
        before = self._serving()
        for state in site.catalog.routes_of(listing):
            await site.routes.remember(state, rejected=None)
        site.catalog.restage(listing)
        await self._until_at_rest()
        if listing.error or listing.busy or not listing.facts:
            raise ClearlineError("OPERATION_FAILED", listing.error or "no cell can load it now")
        facts = listing.facts
        await site.models.resident(facts, self.config.scheduler.load_timeout_secs)
        switched = self._switched_since(before)
        return views.Preloaded(listing.entry.id, facts.version, facts.digest, True, True, switched)

    async def unload_model(self, model: str) -> views.Evicted:
        """Free its memory. A route that uses it loads it again for its next image."""
        site = self._site
        digest = model if model in site.models.tracked else self._staged(model).digest
        if keepers := site.models.tracked[digest].keepers:
            why = "the site file pins it" if PINNED in keepers else f"{next(iter(keepers))} uses it"
            raise ClearlineError("CONFLICT", f"{model} is busy: {why}")
        if not (cells := await site.loads.evict(digest)):
            raise ClearlineError("CONFLICT", f"{model} is not resident, or is running a batch")
        return views.Evicted(True, digest, cells, "an operator asked")

    async def rollback(self, model: str | None, route: str | None) -> views.RolledBack:
        site = self._site
        if model and model in site.routes and not self.config.models_named(model):
            model, route = None, model
        if not (name := route or model):
            raise UsageError("BAD_ARGS", "name the model or the route to roll back")
        states = site.routes.chosen(route) if route else site.catalog.routes_of(self._listing(name))
        states = [state for state in states if state.memory.previous and state.active]
        if not states:
            raise ClearlineError("CONFLICT", f"{name} has no earlier model to go back to")
        for state in states:
            await site.catalog.roll_back(state)
            self._context.events.counters["rollbacks"] += 1
        return views.RolledBack({s.config.id: s.active.model for s in states if s.active})

    async def _until_at_rest(self) -> None:
        """Until every model serves or has failed, or waits for something that may never come."""
        site = self._site

        def at_rest() -> bool:
            listings = site.catalog.listings.values()
            if site.fleet.starting() or any(listing.staging for listing in listings):
                return False
            waited_for = [
                site.models.of(each.facts) for each in listings if each.busy and each.facts
            ]
            return all(
                model.waiters and (not site.fleet.live() or site.loads.short_of_memory(model))
                for model in waited_for
            )

        await self._until(at_rest)
        await site.sources.refresh()

    def _serving(self) -> dict[str, int]:
        return {name: s.active.id for name, s in self._site.routes.items() if s.active}

    def _switched_since(self, before: dict[str, int]) -> list[str]:
        return [name for name, number in self._serving().items() if before.get(name) != number]

    def _listing(self, name: str) -> Listing:
        found = [
            listing
            for listing in self._site.catalog.listings.values()
            if name in (listing.entry.id, listing.entry.reference, listing.entry.digest)
            or (
                listing.facts
                and name in (listing.facts.digest, f"{listing.entry.id}@{listing.facts.version}")
            )
        ]
        if not found:
            raise ClearlineError("NOT_FOUND", f"the site has no model {name!r}")
        if len({listing.entry.id for listing in found}) < len(found):
            raise ClearlineError("BAD_ARGS", f"{name} has several versions; write {name}@VERSION")
        return found[0]

    def _staged(self, name: str) -> ModelFacts:
        if not (facts := self._listing(name).facts):
            raise ClearlineError("CONFLICT", f"{name} is not staged")
        return facts

    def _model_views(self) -> list[views.ModelView]:
        site = self._site
        serving: dict[tuple[str, str], list[str]] = {}
        for name, state in site.routes.items():
            if state.active:
                serving.setdefault((state.active.model.id, state.active.facts.digest), []).append(
                    name
                )
        kept = {(g.model.id, g.facts.digest): g for g in self._kept_generations()}
        listed = []
        for listing in site.catalog.listings.values():
            entry, facts = listing.entry, listing.facts
            key = (entry.id, facts.digest if facts else "")
            active = serving.get(key, [])
            routes = [state.config.id for state in site.catalog.routes_of(listing)]
            staging = [route for route in routes if route not in active]
            blank = views.ModelView(
                *(entry.id, entry.version, entry.digest, entry.uri, False, False, 0, None, None),
                *(active, staging, kept.pop(key, None) is not None and not active, listing.error),
            )
            listed.append(self._measured(blank, facts) if facts else blank)
        for key, generation in kept.items():
            uri, active = str(site.catalog.cache.directory(key[1])), serving.get(key, [])
            blank = views.ModelView(
                key[0], None, None, uri, False, False, 0, None, None, active, [], not active, None
            )
            listed.append(self._measured(blank, generation.facts))
        return listed

    def _kept_generations(self) -> Iterator[Generation]:
        for state in self._site.routes.values():
            if state.active:
                yield state.active
            if state.memory.previous:
                yield self._context.generations[state.memory.previous]

    def _measured(self, view: views.ModelView, facts: ModelFacts) -> views.ModelView:
        model = self._site.models.of(facts)
        return replace(
            view,
            version=facts.version,
            digest=facts.digest,
            staged=True,
            warmed=model.measured.load_ms is not None,
            warmup_samples=facts.warmup_samples,
            load_ms=model.measured.load_ms,
            device_mib=model.measured.steady_mib,
            error=view.error or (model.blocked and str(model.blocked)),
        )
