"""Each verb of the bus: its arguments, and the scheduler's own verb that it is a view of."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple

import msgspec

from clearline.bus.port import SitePort
from clearline.bus.reports import redacted, state_body
from clearline.bus.topics import COMPONENT, Topics
from clearline.errors import ClearlineError
from clearline.records import Document, Positive, Record
from clearline.site.config import Digest, Text
from clearline.states import State


class Ignored(Record, frozen=True):
    """A probe's arguments do no harm, whatever they are."""


class Nothing(Document, frozen=True):
    """Anywhere else an unknown key is refused: a misspelt `route` must not pause every route."""


class Page(Document, frozen=True):
    cursor: str | None = None
    max: Positive = 100


class QueuePage(Page, frozen=True):
    states: list[State] | None = None


class ModelChoice(Document, frozen=True):
    id: Text | None = None
    digest: Digest | None = None


class Resident(Document, frozen=True):
    digest: Digest


class Activation(Document, frozen=True):
    enabled: bool | None


class JobChoice(Document, frozen=True):
    inference_id: Text | None = None


class Call(NamedTuple):
    site: SitePort
    topics: Topics
    route: str | None
    arguments: Any


class Verb(NamedTuple):
    run: Callable[[Call], object | Awaitable[object]]
    arguments: type = Nothing
    scope: Literal["component", "instance", "both"] = "both"
    deferred: bool = False  # it may take long, and runs only if someone waits for the reply
    built_in: bool = False  # every component on the bus has it


def _ping(call: Call) -> object:
    return {"status": "RUNNING", "uptimeSecs": call.site.status().uptime_secs}


def _describe(call: Call) -> object:
    commands = [
        {"verb": name, "builtIn": verb.built_in, "scope": verb.scope}
        for name, verb in sorted(VERBS.items())
    ]
    panels = {
        "schemaVersion": "edgecommons.panels.v2",
        "provider": COMPONENT,
        "renderer": "descriptor",
        "views": [],
    }
    offer = {"commands": commands, "panels": panels}
    digest = hashlib.sha256(msgspec.json.encode(offer, order="sorted")).hexdigest()
    return {
        "schemaVersion": "edgecommons.component.describe.v1",
        "component": call.topics.identity,
        **offer,
        "digest": f"sha256:{digest}",
    }


async def _reload_config(call: Call) -> object:
    await call.site.reload()
    return {"reloaded": True}


def _get_queue(call: Call) -> object:
    page: QueuePage = call.arguments
    return call.site.get_queue(call.route, page.states, page.cursor or None, page.max)


def _get_models(call: Call) -> object:
    return call.site.get_models(call.arguments.cursor or None, call.arguments.max)


async def _preload_model(call: Call) -> object:
    choice: ModelChoice = call.arguments
    if not (name := choice.digest or choice.id):
        raise ClearlineError("BAD_ARGS", "give the model's `id`, its `digest` or both")
    loaded = await call.site.load_model(name)
    if choice.digest and choice.id not in (None, loaded.id):
        raise ClearlineError("NOT_FOUND", f"that digest is model {loaded.id}, not {choice.id}")
    return loaded


async def _override_activation(call: Call) -> object:
    routes = [call.route] if call.route else [route.id for route in call.site.config.routes]
    if len(routes) != 1:
        raise ClearlineError("BAD_ARGS", "name the route")
    return await call.site.set_enabled(routes[0], call.arguments.enabled)


VERBS: dict[str, Verb] = {
    "ping": Verb(_ping, Ignored, built_in=True),
    "status": Verb(lambda call: state_body(call.site.status(), call.route), Ignored, built_in=True),
    "describe": Verb(_describe, Ignored, built_in=True),
    "get-configuration": Verb(
        lambda call: {"config": redacted(call.site.config)}, Ignored, built_in=True
    ),
    "reload-config": Verb(_reload_config, built_in=True),
    "get-models": Verb(_get_models, Page, "component"),
    "get-queue": Verb(_get_queue, QueuePage),
    "trigger-rescan": Verb(lambda call: call.site.rescan(call.route)),
    "preload-model": Verb(_preload_model, ModelChoice, "component", deferred=True),
    "evict-model": Verb(
        lambda call: call.site.unload_model(call.arguments.digest), Resident, "component"
    ),
    "reload-model-catalog": Verb(lambda call: call.site.reload(), scope="component", deferred=True),
    "set-route-activation-override": Verb(_override_activation, Activation, "instance"),
    "retry-publication": Verb(
        lambda call: call.site.retry_publication(call.route, call.arguments.inference_id),
        JobChoice,
        deferred=True,
    ),
    "retry-cleanup": Verb(
        lambda call: call.site.retry_cleanup(call.route, call.arguments.inference_id),
        JobChoice,
        deferred=True,
    ),
    "reconcile": Verb(lambda call: call.site.reconcile(call.route), deferred=True),
    "pause": Verb(lambda call: call.site.pause(call.route)),
    "resume": Verb(lambda call: call.site.resume(call.route)),
}
