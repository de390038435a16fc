"""The two forms of a message on the wire: a protobuf envelope, or plain JSON."""

import codecs
import time
import uuid
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
from google.protobuf.message import DecodeError

from clearline.bus import values
from clearline.bus.schema import Envelope
from clearline.bus.topics import Topics
from clearline.errors import InvalidInput
from clearline.records import Record, to_json
from clearline.sources.signatures import UNKNOWN_SUFFIX, image_suffix

BodyField = Literal[
    "structured",
    "opaque",
    "command",
    "event",
    "state_update",
    "config_update",
    "metric_update",
    "southbound_signal_update",
]


class Message(NamedTuple):
    name: str | None  # a JSON message has none
    body: Any  # plain values, or bytes
    field: BodyField = "structured"
    route: str | None = None
    correlation_id: str | None = None
    reply_to: str | None = None


class Format(Protocol):
    def encode(self, message: Message) -> bytes: ...

    def decode(self, payload: bytes) -> Message:
        """Raises InvalidInput. A body that is too large to unpack is left as bytes."""


class EnvelopeFormat:
    _MAX_UNPACKED_BYTES = 2**20

    def __init__(self, topics: Topics, tags: dict[str, str]) -> None:
        common = Envelope(header={"version": "1.0"})
        values.fill(common, {"identity": topics.identity, "tags": tags})
        self._common: bytes = common.SerializeToString()

    def encode(self, message: Message) -> bytes:
        envelope = Envelope.FromString(self._common)
        envelope.identity.instance = message.route or ""
        header = envelope.header
        header.name = message.name
        header.timestamp_ms = now_ms()
        header.uuid = fresh_id()
        header.correlation_id = message.correlation_id or fresh_id()
        if message.reply_to:
            header.reply_to = message.reply_to
        if message.field == "opaque":
            envelope.content_type, envelope.opaque = "application/octet-stream", message.body
        else:
            values.fill(getattr(envelope, message.field), message.body)
        payload: bytes = envelope.SerializeToString()
        return payload

    def decode(self, payload: bytes) -> Message:
        _require_content(payload)
        try:
            envelope = Envelope.FromString(payload)
            _require_header(envelope)
            field, body = self._body(envelope, payload)
        except (DecodeError, ValueError) as error:
            raise InvalidInput("MALFORMED_BODY", f"not a valid envelope: {error}") from None
        return Message(
            envelope.header.name,
            body,
            field,
            route=envelope.identity.instance or None,
            correlation_id=envelope.header.correlation_id or None,
            reply_to=envelope.header.reply_to or None,
        )

    def _body(self, envelope: Any, payload: bytes) -> tuple[BodyField, Any]:
        field: BodyField = envelope.WhichOneof("kind") or "structured"
        if field == "opaque":
            return field, envelope.opaque
        if len(payload) > self._MAX_UNPACKED_BYTES:
            return "opaque", payload
        return field, values.read(getattr(envelope, field))


class JsonFormat:
    _MAX_UNPACKED_BYTES = 24 * 2**20  # room for the largest image in base64
    _MAX_VALUES = 1_000_000  # `{},` takes 24 times its size once unpacked

    class _Reply(Record, frozen=True):
        correlation_id: str | None = None
        reply_to: str | None = None

    def encode(self, message: Message) -> bytes:
        if message.correlation_id is None and message.reply_to is None:
            return to_json(message.body)
        reply = self._Reply(message.correlation_id, message.reply_to)
        return to_json(message.body | msgspec.to_builtins(reply))

    def decode(self, payload: bytes) -> Message:
        _require_content(payload)
        if image_suffix(payload) != UNKNOWN_SUFFIX:
            return Message(None, payload, "opaque")
        text = payload.removeprefix(codecs.BOM_UTF8)
        try:
            reply = msgspec.json.decode(text, type=self._Reply)
            if len(text) > self._MAX_UNPACKED_BYTES:
                return Message(None, text, "opaque", None, reply.correlation_id, reply.reply_to)
            if sum(map(text.count, b",[{")) > self._MAX_VALUES:
                raise ValueError(f"it has over {self._MAX_VALUES:,} values")
            body = msgspec.json.decode(text)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(
                "MALFORMED_BODY", f"neither an image nor a JSON object: {error}"
            ) from None
        return Message(None, body, "structured", None, reply.correlation_id, reply.reply_to)


def fresh_id() -> str:
    return str(uuid.uuid4())


def now_ms() -> int:
    return time.time_ns() // 10**6


def _require_content(payload: bytes) -> None:
    if not payload:
        raise InvalidInput("EMPTY_BODY", "the message is empty")


def _require_header(envelope: Any) -> None:
    if not (envelope.header.name and envelope.header.version):
        raise ValueError("its header needs a name and a version")
    if envelope.HasField("identity") and not (
        envelope.identity.hier and envelope.identity.component
    ):
        raise ValueError("its identity needs a level and a component")
