import base64
import json
import math
import uuid
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearline.bus import values
from clearline.bus.formats import EnvelopeFormat, JsonFormat, Message
from clearline.bus.schema import Envelope
from clearline.bus.topics import Topics
from clearline.errors import InvalidInput
from clearline.records import camel_case
from tests.support.pictures import picture

ENVELOPE = EnvelopeFormat(Topics("edge-7", "plant-1"), {"line": "3"})
JSON = JsonFormat()

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(),
    st.binary(),
)
plain_values = st.recursive(scalars, lambda x: st.lists(x) | st.dictionaries(st.text(), x))


def exactly(value):
    """As text, in which 1, 1.0 and true all differ."""

    def binary(data):
        text = base64.b64encode(data).decode()
        return {"_edgecommonsBinary": {"encoding": "base64", "length": len(data), "data": text}}

    return json.dumps(value, sort_keys=True, default=binary)


@pytest.fixture
def samples(data):
    found = sorted((data / "bus/samples").glob("*.bin"))
    assert len(found) == 17
    return [
        (path.read_bytes(), json.loads(path.with_suffix(".json").read_text())) for path in found
    ]


def test_every_sample_decodes_to_its_json(samples):
    for payload, sample in samples:
        message, expected = ENVELOPE.decode(payload), sample["envelope"]
        header = expected["header"]
        is_request = message.field == "command" and "ok" not in message.body
        body = message.body["payload"] if is_request else message.body
        assert exactly(body) == exactly(expected["body"])
        assert (message.field, message.name) == (sample["bodyField"], header["name"])
        assert message.correlation_id == header["correlation_id"]
        assert message.reply_to == header.get("reply_to")
        whole = values.read(Envelope.FromString(payload))
        assert whole["header"] == {camel_case(key): value for key, value in header.items()}
        assert whole.get("identity") == expected.get("identity")
        assert whole.get("contentType") == expected.get("content_type")


def test_every_sample_survives_encoding_again(samples):
    for payload, sample in samples:
        original, rebuilt = Envelope.FromString(payload), Envelope()
        values.fill(rebuilt, values.read(original))
        assert rebuilt == original
        message = ENVELOPE.decode(payload)
        again = Envelope.FromString(ENVELOPE.encode(message))
        assert getattr(again, sample["bodyField"]) == getattr(original, sample["bodyField"])
        if original.identity.component == "image-processor":
            assert again.identity == original.identity


@given(plain_values)
def test_any_plain_value_comes_back_with_its_type(value):
    assert exactly(ENVELOPE.decode(ENVELOPE.encode(Message("x", value))).body) == exactly(value)


def test_a_number_that_an_envelope_cannot_hold_is_null():
    numbers = [2**64, -(2**63) - 1, math.inf, math.nan]
    assert ENVELOPE.decode(ENVELOPE.encode(Message("x", numbers))).body == [None] * 4


def test_an_envelope_carries_the_tags_and_fresh_ids():
    first, second = (Envelope.FromString(ENVELOPE.encode(Message("x", {}))) for _ in range(2))
    ids = {text for e in (first, second) for text in (e.header.uuid, e.header.correlation_id)}
    assert len(ids) == 4
    assert all(str(uuid.UUID(text)) == text and uuid.UUID(text).version == 4 for text in ids)
    assert values.read(first)["tags"] == {"line": "3"}


@pytest.mark.parametrize(
    "fields",
    [
        {"header": {"name": "x"}},
        {"header": {"version": "1.0"}},
        {"header": {"name": "x", "version": "1.0"}, "identity": {"component": "c"}},
        {"header": {"name": "x", "version": "1.0"}, "structured": {"double_value": math.nan}},
    ],
)
def test_an_invalid_envelope_is_refused(fields):
    with pytest.raises(InvalidInput, match="MALFORMED_BODY"):
        ENVELOPE.decode(Envelope(**fields).SerializeToString())


@pytest.mark.parametrize(
    ("format", "payload", "code"),
    [
        (ENVELOPE, b"", "EMPTY_BODY"),
        (ENVELOPE, b'{"header": {"name": "ping"}}', "MALFORMED_BODY"),
        (JSON, b"", "EMPTY_BODY"),
        (JSON, b"hello", "MALFORMED_BODY"),
        (JSON, b"[1]", "MALFORMED_BODY"),
        (JSON, b'{"replyTo": 7}', "MALFORMED_BODY"),
        (JSON, b'{"a": "\xff"}', "MALFORMED_BODY"),
        pytest.param(JSON, b'{"a":' * 100_000, "MALFORMED_BODY", id="deep"),
    ],
)
def test_a_payload_of_another_kind_is_refused(format, payload, code):
    with pytest.raises(InvalidInput, match=code):
        format.decode(payload)


@given(st.integers(0, 200), st.binary(max_size=4), st.sampled_from([ENVELOPE, JSON]))
def test_a_damaged_payload_raises_nothing_but_a_refusal(at, damage, format):
    payload = format.encode(Message("x", {"a": [1, 2.5, "é"], "b": {"c": None}}, reply_to="r"))
    at %= len(payload)
    with suppress(InvalidInput):
        assert isinstance(format.decode(payload[:at] + damage + payload[at + 1 :]), Message)


def test_json_carries_the_reply_address_as_keys_of_the_body():
    payload = JSON.encode(Message("x", {"max": 1}, correlation_id="c", reply_to="r"))
    assert json.loads(payload) == {"max": 1, "correlationId": "c", "replyTo": "r"}
    assert JSON.decode(b"\xef\xbb\xbf" + payload + b"\r\n")[-2:] == ("c", "r")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP"])
def test_json_takes_an_images_own_bytes_as_the_body(kind):
    image = picture(format=kind)
    assert JSON.decode(image).body == image
