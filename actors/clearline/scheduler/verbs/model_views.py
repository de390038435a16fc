"""Every model that a site has, as one list: the site file's, those that routes keep, clients'."""

from collections import defaultdict

from msgspec.structs import replace

from clearline.bundles.facts import ModelFacts
from clearline.bundles.uris import locate
from clearline.scheduler.cells.models import Measured
from clearline.scheduler.routing.catalog import Listing
from clearline.scheduler.scheduler import Scheduler
from clearline.views import ModelView

_Key = tuple[str, str | None]  # the site's name for a model, and its digest


class ModelViews:
    """As of the moment that it is made."""

    def __init__(self, site: Scheduler) -> None:
        self._site = site
        self._serving: defaultdict[_Key, list[str]] = defaultdict(list)
        self._kept: dict[_Key, ModelFacts] = {}
        for route, state in site.routes.items():
            number = state.memory.previous
            previous = site.context.generations[number] if number else None
            for generation in filter(None, (state.active, previous)):
                self._kept[generation.model.id, generation.facts.digest] = generation.facts
            if state.active:
                self._serving[state.active.model.id, state.active.facts.digest].append(route)

    def all(self) -> list[ModelView]:
        catalog = self._site.catalog
        views = [self._listed(listing) for listing in catalog.listings.values()]
        listed = {(view.id, view.digest) for view in views if view.staged}
        for (name, digest), facts in self._kept.items():
            if (name, digest) not in listed:
                views.append(self._view(name, str(catalog.cache.directory(facts.digest)), facts))
        shown = {view.handle for view in views}
        held = [each for each in self._site.holds if each.handle not in shown]
        return views + [self._view(each.facts.id, each.uri, each.facts) for each in held]

    def _listed(self, listing: Listing) -> ModelView:
        routes = [state.config.id for state in self._site.catalog.routes_of(listing)]
        uri = str(locate(listing.entry.uri))  # without a query, which may hold a token
        view = self._view(listing.entry.id, uri, listing.facts)
        return replace(
            view,
            version=view.version or listing.entry.version,
            digest=view.digest or listing.entry.digest,
            staging_routes=[route for route in routes if route not in view.active_routes],
            error=listing.error or view.error,
        )

    def _view(self, name: str, uri: str, facts: ModelFacts | None) -> ModelView:
        model = self._site.models.of(facts) if facts else None
        measured = model.measured if model else Measured()
        digest = facts.digest if facts else None
        routes, held = self._serving[name, digest], self._site.holds.of(digest)
        return ModelView(
            id=name,
            version=facts.version if facts else None,
            digest=digest,
            uri=uri,
            staged=facts is not None,
            warmed=measured.load_ms is not None,
            warmup_samples=facts.warmup_samples if facts else 0,
            load_ms=measured.load_ms,
            device_mib=measured.steady_mib,
            active_routes=routes,
            staging_routes=[],
            rollback=(name, digest) in self._kept and not routes,
            error=str(model.blocked) if model and model.blocked else None,
            handle=held.handle if held else None,
        )
