"""Triggers: an image, or a reference to one, in a message; and the reply to whoever asked."""

import asyncio
import logging
from collections.abc import Iterable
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
from clearline.messages import Claim, Trigger
from clearline.records import Record, from_json, to_json
from clearline.site.config import Count, Route, TriggerSource

log = logging.getLogger(__name__)

MAX_CORRELATION_ID = 128
# The broker holds back triggers that want acknowledging. Nothing but this holds back the others.
MAX_WAITING_BYTES = 256 * 2**20
_OVERHEAD_BYTES = 4096
_OWED = "bus/reply/"


class _Reference(Record, frozen=True):
    relative_path: Annotated[str, Meta(max_length=1024)]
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


class Triggers:
    def __init__(self, connection: Connection, site: SitePort, tasks: Tasks) -> None:
        self.filters: dict[str, dict[str, int]] = {}  # to routes, each with its cap on an image
        self._connection = connection
        self._site = site
        self._tasks = tasks
        self._waiting_bytes = 0
        self.configure(())

    def configure(self, routes: Iterable[Route]) -> None:
        self.filters = {}
        self._matcher: Any = MQTTMatcher()  # type: ignore[no-untyped-call]
        most = self._connection.format.max_image_bytes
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

    async def receive(self, received: Received, request: Message) -> None:
        """The broker is told only when each route has committed the job, or refused it."""
        size = 0 if received.qos else len(received.payload) + _OVERHEAD_BYTES
        self._waiting_bytes += size
        crowded = bool(size) and self._waiting_bytes > MAX_WAITING_BYTES
        try:
            listeners = self.listeners(received.topic).items()
            await asyncio.gather(
                *(self._admit(route, cap, request, crowded) for route, cap in listeners)
            )
        finally:
            self._waiting_bytes -= size
        received.acknowledge()

    async def _admit(
        self, route: str, max_image_bytes: int, request: Message, crowded: bool
    ) -> None:
        try:
            trigger = self._parse(route, max_image_bytes, request, crowded)
            inference_id = await self._site.admit_trigger(route, trigger)
        except ClearlineError as error:
            if request.reply_to:
                reply = failure_reply(request.name or "trigger", request, error)
                self._tasks.spawn(self._connection.deliver(request.reply_to, reply))
            return
        if request.reply_to:
            key = _OWED + fresh_id()
            owed = _Owed(inference_id, request.reply_to, request.correlation_id)
            await self._site.remember(key, to_json(owed))
            self._tasks.spawn(self._reply(key, owed))

    def _parse(self, route: str, max_image_bytes: int, request: Message, crowded: bool) -> Trigger:
        try:
            trigger = parse_trigger(request, max_image_bytes)
            if crowded:
                raise InvalidInput("RESOURCE_LIMIT", "too many triggers are waiting for intake")
        except InvalidInput as refusal:
            path = request.body.get("relativePath") if isinstance(request.body, dict) else None
            self._site.refuse_trigger(route, path if isinstance(path, str) else "", refusal.code)
            raise
        return trigger

    async def _reply(self, key: str, owed: _Owed) -> None:
        try:
            result = await self._site.result_of(owed.inference_id)
        except ClearlineError as error:
            log.warning("no reply can be sent on %s: %s", owed.reply_to, error)
        else:
            reply = result_message(result, owed.correlation_id)
            await self._connection.deliver(owed.reply_to, reply)
        await self._site.remember(key, None)
