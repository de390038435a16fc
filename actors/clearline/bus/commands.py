"""Commands from the bus: find the verb, check its address and arguments, and reply once."""

import asyncio
import inspect
import logging
from typing import Any

import msgspec

from clearline.bus.connection import Connection
from clearline.bus.formats import Message
from clearline.bus.port import SitePort
from clearline.bus.tasks import Tasks
from clearline.bus.verbs import VERBS, Call, Verb
from clearline.errors import ClearlineError

log = logging.getLogger(__name__)

MAX_OPEN = 1024
ALLOWED_SECS = 30 * 60

_NOT_ARGUMENTS = {"instance", "route", "routeId", "replyTo", "correlationId"}


def failure_reply(verb: str, request: Message, error: ClearlineError) -> Message:
    return _reply(verb, request, ok=False, error={"code": error.code, "message": error.message})


class Commands:
    def __init__(self, connection: Connection, site: SitePort) -> None:
        self._connection = connection
        self._site = site
        self._open = Tasks()

    def receive(self, route: str | None, verb: str, request: Message) -> None:
        if request.name not in (None, verb) or verb == "set-config":
            return
        if verb in VERBS and VERBS[verb].deferred and not request.reply_to:
            log.warning("%s was not run, because it names no topic for its reply", verb)
        elif len(self._open) >= MAX_OPEN:
            self._refuse(verb, request, "RESOURCE_LIMIT", f"{MAX_OPEN} commands are open")
        else:
            self._open.spawn(self._answer(route, verb, request))

    async def stop(self) -> None:
        await self._open.stop()

    async def _answer(self, route: str | None, verb: str, request: Message) -> None:
        try:
            # Giving up on the reply must not cut a reload short.
            running = asyncio.shield(self._run(route, verb, request))
            result = await asyncio.wait_for(running, ALLOWED_SECS)
        except TimeoutError:
            self._refuse(verb, request, "OPERATION_FAILED", "not finished in 30 minutes")
        except asyncio.CancelledError:
            self._refuse(verb, request, "COMPONENT_STOPPING", "the site is leaving the bus")
            raise
        except ClearlineError as error:
            self._refuse(verb, request, error.code, error.message)
        except Exception:  # the requester is owed an answer whatever went wrong
            log.exception("%s failed", verb)
            self._refuse(verb, request, "HANDLER_ERROR", "the site's log has the cause")
        else:
            if request.reply_to:
                reply = _reply(verb, request, ok=True, result=msgspec.to_builtins(result))
                await self._connection.deliver(request.reply_to, reply)

    async def _run(self, topic_route: str | None, name: str, request: Message) -> object:
        if not (verb := VERBS.get(name)):
            raise ClearlineError("UNKNOWN_VERB", f"no verb {name}; `describe` lists them")
        body = request.body.get("payload") if request.field == "command" else request.body
        body = {} if body is None else body
        if not isinstance(body, dict):
            raise ClearlineError("BAD_ARGS", "the arguments must be a map")
        route = _addressed(verb, topic_route, body)
        if verb.built_in and route not in (None, *(each.id for each in self._site.config.routes)):
            raise ClearlineError("NOT_FOUND", f"no route {route}")
        given = {key: value for key, value in body.items() if key not in _NOT_ARGUMENTS}
        try:
            arguments: object = msgspec.convert(given, verb.arguments)
        except msgspec.ValidationError as error:
            raise ClearlineError("BAD_ARGS", str(error)) from None
        result = verb.run(Call(self._site, self._connection.topics, route, arguments))
        return await result if inspect.isawaitable(result) else result

    def _refuse(self, verb: str, request: Message, code: str, message: str) -> None:
        error = ClearlineError(code, message)
        if request.reply_to:
            self._connection.send(request.reply_to, failure_reply(verb, request, error))
        else:
            log.warning("%s was refused: %s", verb, error)


def _addressed(verb: Verb, topic_route: str | None, body: dict[str, Any]) -> str | None:
    instance = body.get("instance")
    if topic_route and instance not in (None, topic_route):
        raise ClearlineError("BAD_ARGS", "the topic and `instance` name different routes")
    if verb.scope == "component" and (topic_route or instance):
        raise ClearlineError("BAD_ARGS", "this verb is for the whole site, not for one route")
    names = (topic_route, instance, body.get("route"), body.get("routeId"))
    route = next((name for name in names if name is not None), None)
    if route is not None and not (route and isinstance(route, str)):
        raise ClearlineError("BAD_ARGS", "a route is named by its id")
    return route


def _reply(verb: str, request: Message, **outcome: object) -> Message:
    return Message(verb, {"verb": verb, **outcome}, "command", None, request.correlation_id)
