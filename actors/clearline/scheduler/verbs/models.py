"""An operator's verbs for models."""

from clearline import views
from clearline.errors import ClearlineError, UsageError
from clearline.scheduler.cells.models import PINNED
from clearline.scheduler.verbs.base import VerbGroup, page_of
from clearline.scheduler.verbs.model_views import ModelViews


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
        site = self._site
        listing = site.catalog.named(model)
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

    async def unload_model(self, model: str | int) -> views.Evicted:
        """Free its memory and its handle. A route that uses it loads it for its next image."""
        site = self._site
        digest = site.holds[model].facts.digest if isinstance(model, int) else self._digest(model)
        held = site.holds.of(digest)
        keepers = site.models.tracked[digest].keepers.keys()
        if others := keepers - ({held.holder, PINNED} if held else set()):
            why = "the site file pins it" if PINNED in others else f"{min(others)} uses it"
            raise ClearlineError("CONFLICT", f"model {model} is busy: {why}")
        if held:
            await site.holds.release(held)
        cells = [] if keepers else await site.loads.evict(digest)
        if not (cells or held):
            raise ClearlineError("CONFLICT", f"{model} is not resident, or is running a batch")
        return views.Evicted(bool(cells), digest, cells, "an operator asked")

    async def rollback(self, model: str | None, route: str | None) -> views.RolledBack:
        site = self._site
        if model and model in site.routes and not self.config.models_named(model):
            model, route = None, model
        if not (name := route or model):
            raise UsageError("BAD_ARGS", "name the model or the route to roll back")
        catalog = site.catalog
        states = site.routes.chosen(route) if route else catalog.routes_of(catalog.named(name))
        states = [state for state in states if state.memory.previous and state.active]
        if not states:
            raise ClearlineError("CONFLICT", f"{name} has no earlier model to go back to")
        for state in states:
            await catalog.roll_back(state)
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

    def _digest(self, name: str) -> str:
        """Where several models answer to the name, a client's is meant, and then one in use."""
        found = [view for view in self._model_views() if _answers_to(view, name)]
        if not found and name in self._site.models.tracked:
            return name
        if not found:
            raise ClearlineError("NOT_FOUND", f"the site has no model {name!r}")
        staged = [view for view in found if view.staged]
        meant = [v for v in staged if v.handle] or [v for v in staged if not v.rollback] or staged
        digests = {view.digest for view in meant if view.digest}
        if not digests:
            raise ClearlineError("CONFLICT", f"{name} is not staged")
        if len(digests) > 1:
            raise ClearlineError("BAD_ARGS", f"several models are {name}; give a digest or handle")
        return digests.pop()

    def _model_views(self) -> list[views.ModelView]:
        return ModelViews(self._site).all()


def _answers_to(view: views.ModelView, name: str) -> bool:
    known_as = views.ModelName(view.id, view.version or "", view.digest or "")
    return known_as.answers_to(name) or name == str(view.handle or view.id)
