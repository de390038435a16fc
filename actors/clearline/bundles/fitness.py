"""Whether a bundle suits the site and the route that name it."""

from typing import TYPE_CHECKING

from clearline.bundles.cache import BundleCache
from clearline.errors import ModelError
from clearline.site.config import ModelEntry, Route, SiteConfig

if TYPE_CHECKING:
    from clearline.bundles.model import Model


def stage_for_site(cache: BundleCache, entry: ModelEntry, config: SiteConfig) -> "Model":
    model = cache.stage(entry, config.signing, config.model_sources)
    permitted, offered = model.facts.providers_permitted, config.runtime.wanted
    if not set(permitted) & set(offered):
        raise ModelError(
            "PROVIDER_UNSUPPORTED",
            f"the bundle permits {', '.join(permitted)}, and the site has {', '.join(offered)}",
        )
    return model


def check_route(route: Route, model: "Model") -> None:
    from clearline.bundles.bundle_json.adapter import BundleJsonAdapter

    if isinstance(model.adapter, BundleJsonAdapter):
        model.adapter.check_types()
    if not model.facts.image_input:
        raise ModelError(
            "MODEL_TAKES_NO_IMAGE", "a route needs a model whose one input is an image"
        )
    if route.decision_rules:
        model.adapter.check_rules(route.decision_rules)
