"""Triggers: an image, or a reference to one, in a message; and the reply to whoever asked."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from paho.mqtt.matcher import MQTTMatcher

from clearline.bus.bounding import result_message
from clearline.bus.commands import failure_reply
from clearline.bus.connection import Connection
from clearline.bus.formats import Message, fresh_id
from clearline.bus.link import Received
from clearline.bus.port import SitePort
from clearline.bus.tasks import Tasks
from clearline.errors import ClearlineError, InvalidInput
from clearline.messages import Claim, Refusal, Trigger
from clearline.records import Record, from_json, to_json
from clearline.site.config import Count, Route, TriggerSource

log = logging.getLogger(__name__)

MAX_PATH = 1024
MAX_CORRELATION_ID = 128
# The broker holds back triggers that want acknowledging. Nothing but this holds back the others.
MAX_WAITING_BYTES = 256 * 2**20
_OVERHEAD_BYTES = 4096
_AT_ONCE = 64  # for each route, since a trigger costs the scheduler time for as long as it waits
_OWED = "bus/reply/"
_ROUTE_GONE = ("NOT_FOUND", "BAD_ARGS")  # a reload has removed it, or made it a spool


class _Reference(Record, frozen=True):
    relative_path: Annotated[str, Meta(max_length=MAX_PATH)]
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")]
    bytes: Count


class _Binary(Record, frozen=True):
    data: bytes


class _Rendered(Record, frozen=True):
    """Bytes as the envelope's tools render them in JSON."""

    binary: _Binary = msgspec.field(name="_edgecommonsBinary")


class _Inline(Record, frozen=True):
    image: bytes | _Rendered


class _Owed(Record, frozen=True):
    inference_id: str
    reply_to: str
    correlation_id: str | None


def parse_trigger(message: Message, max_image_bytes: int) -> Trigger:
    """Raises InvalidInput for every fault that shows without a look at the files."""
    if len(message.correlation_id or "") > MAX_CORRELATION_ID:
        raise InvalidInput(
            "MALFORMED_BODY", f"a correlation id has at most {MAX_CORRELATION_ID} characters"
        )
    try:
        image = _image(message.body)
    except msgspec.ValidationError as error:
        raise InvalidInput("MALFORMED_BODY", f"neither an image nor a reference: {error}") from None
    if image == b"":
        raise InvalidInput("EMPTY_BODY", "the image is empty")
    if isinstance(image, bytes) and len(image) > max_image_bytes:
        raise InvalidInput(
            "INLINE_TOO_LARGE",
            f"an inline image has at most {max_image_bytes} bytes; send a file reference",
        )
    return Trigger(image, message.correlation_id)


def _image(body: object) -> bytes | Claim:
    if isinstance(body, bytes):
        return body
    if isinstance(body, dict) and _is_reference(body.keys()):
        reference = msgspec.convert(body, _Reference)
        return Claim(reference.relative_path, reference.bytes, reference.sha256.lower())
    image = msgspec.convert(body, _Inline).image
    return image if isinstance(image, bytes) else image.binary.data


def _is_reference(keys: Iterable[str]) -> bool:
    """A whole reference wins over an image. A partial one is told what it lacks."""
    given, needed = set(keys), {"relativePath", "sha256", "bytes"}
    return needed <= given or ("relativePath" in given and "image" not in given)


def _named_path(body: object) -> str:
    path = body.get("relativePath") if isinstance(body, dict) else None
    return path[:MAX_PATH] if isinstance(path, str) else ""


class Triggers:
    def __init__(self, connection: Connection, site: SitePort, tasks: Tasks) -> None:
        self.filters: dict[str, dict[str, int]] = {}  # to routes, each with its cap on an image
        self._connection = connection
        self._site = site
        self._tasks = tasks
        self._waiting_bytes = 0
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_AT_ONCE))
        self.configure(())

    def configure(self, routes: Iterable[Route]) -> None:
        self.filters = {}
        self._matcher: Any = MQTTMatcher()  # type: ignore[no-untyped-call]
        most = self._connection.settings.max_inline_bytes
        for route in routes:
            if isinstance(source := route.source, TriggerSource):
                for topic_filter in source.subscribe:
                    caps = self.filters.setdefault(topic_filter, {})
                    caps[route.id] = min(most, source.max_inline_bytes or most)
                    self._matcher[topic_filter] = caps

    def listeners(self, topic: str) -> dict[str, int]:
        matches = self._matcher.iter_match(topic)
        return {route: cap for caps in matches for route, cap in caps.items()}

    def resume_replies(self) -> None:
        for key, note in self._site.recall(_OWED).items():
            self._tasks.spawn(self._reply(key, from_json(note, _Owed)))

    def receive(self, received: Received, request: Message) -> None:
        size = 0 if received.qos else len(received.payload) + _OVERHEAD_BYTES
        triggers = {}
        for route, max_image_bytes in self.listeners(received.topic).items():
            try:
                if size and self._waiting_bytes + size > MAX_WAITING_BYTES:
                    raise InvalidInput("RESOURCE_LIMIT", "too many triggers are waiting for intake")
                triggers[route] = parse_trigger(request, max_image_bytes)
            except InvalidInput as refusal:
                self.report(route, refusal, _named_path(request.body))
                self._reply_with_error(request, refusal)
        self._waiting_bytes += size
        sender = request._replace(body=None)  # unpacked, it may take many times its size
        self._tasks.spawn(self._admit_all(triggers, sender, size, received.acknowledge))

    def report(self, route: str, refusal: InvalidInput, path: str = "") -> None:
        self._site.refuse_trigger(route, Refusal(path, refusal.code, refusal.message))

    async def _admit_all(
        self,
        triggers: dict[str, Trigger],
        request: Message,
        size: int,
        acknowledge: Callable[[], None],
    ) -> None:
        """The broker is told only when each route has committed the job, or refused it."""
        try:
            await asyncio.gather(
                *(self._admit(route, trigger, request) for route, trigger in triggers.items())
            )
        finally:
            self._waiting_bytes -= size
        acknowledge()

    async def _admit(self, route: str, trigger: Trigger, request: Message) -> None:
        try:
            async with self._turns[route]:
                inference_id = await self._site.admit_trigger(route, trigger)
        except ClearlineError as error:
            if error.code in _ROUTE_GONE:  # the site has reported every other refusal
                log.warning("a waiting trigger is dropped: %s", error)
            self._reply_with_error(request, error)
            return
        if request.reply_to:
            key = _OWED + fresh_id()
            owed = _Owed(inference_id, request.reply_to, request.correlation_id)
            await self._site.remember(key, to_json(owed))
            self._tasks.spawn(self._reply(key, owed))

    def _reply_with_error(self, request: Message, error: ClearlineError) -> None:
        if request.reply_to:
            reply = failure_reply(request.name or "trigger", request, error)
            self._tasks.spawn(self._connection.deliver(request.reply_to, reply))

    async def _reply(self, key: str, owed: _Owed) -> None:
        try:
            result = await self._site.result_of(owed.inference_id)
        except ClearlineError as error:
            log.warning("no reply can be sent on %s: %s", owed.reply_to, error)
        else:
            reply = result_message(result, owed.correlation_id)
            await self._connection.deliver(owed.reply_to, reply)
        await self._site.remember(key, None)
