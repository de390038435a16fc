"""Topics, triggers, capture records, bounded results and redaction: all that needs no broker."""

import base64
import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from clearline.bus.bounding import MAX_JSON_BYTES, bounded, result_message
from clearline.bus.formats import EnvelopeFormat, JsonFormat, Message
from clearline.bus.reports import redacted
from clearline.bus.topics import Topics, can_carry_reply
from clearline.bus.triggers import parse_trigger
from clearline.errors import InvalidInput
from clearline.messages import Claim
from clearline.records import to_json
from clearline.results import Result
from clearline.site.config import Bus, ModelEntry, Paths, Secret, SiteConfig
from clearline.sources.camera_record import CameraRecord
from clearline.vision.outputs import Detection, Outputs
from tests.unit.bus.results import result_with

TOPICS = Topics("edge-7")
ENVELOPE = EnvelopeFormat(TOPICS, {})
JSON = JsonFormat()
REFERENCE = {"relativePath": "a.png", "sha256": "AB" * 32, "bytes": 3}


def sample(data, name):
    return ENVELOPE.decode((data / "bus/samples" / f"{name}.bin").read_bytes())


def test_a_site_is_a_level_before_the_device():
    topic = Topics("edge-7", "plant-1").result("cam")
    assert topic == "ecv1/plant-1/edge-7/image-processor/cam/app/inference/result"


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("cmd/ping", (None, "ping")),
        ("cam/cmd/sb/x", ("cam", "sb/x")),
        ("cmd/cmd/x", (None, "cmd/x")),
        ("cam/data/cmd/x", None),
        ("cmd", None),
    ],
)
def test_the_verb_is_everything_after_cmd(tail, expected):
    assert TOPICS.command(f"ecv1/edge-7/image-processor/{tail}") == expected


@pytest.mark.parametrize(
    "topic",
    [
        TOPICS.result("cam"),
        TOPICS.signal("cam", "pass"),
        "ecv1/other/plc/cmd/open",
        "a/+",
        "a/#",
        "$SYS/x",
        "a\0b",
        "a\uffff",
        "",
        "é" * 129,
        "/" * 201,
    ],
)
def test_some_topics_can_carry_no_reply(topic):
    assert can_carry_reply("edgecommons/reply-1")
    assert can_carry_reply("prüfung/station 3")
    assert not can_carry_reply(topic)


def test_the_sample_triggers_name_the_sample_image(data):
    claim = parse_trigger(sample(data, "trigger-reference"), 2**16).image
    image = (data / "bus/spool" / claim.relative_path).read_bytes()
    assert claim.bytes == len(image)
    assert parse_trigger(sample(data, "trigger-inline-opaque"), 2**16).image == image
    assert parse_trigger(sample(data, "trigger-inline-structured"), 2**16).image == image


def test_a_reference_wins_over_an_inline_image():
    trigger = parse_trigger(Message("x", REFERENCE | {"image": b"abc"}), 10)
    assert trigger.image == Claim("a.png", 3, "ab" * 32)


def test_json_takes_base64_bare_or_rendered():
    text = base64.b64encode(b"abc").decode()
    for image in text, {"_edgecommonsBinary": {"encoding": "base64", "length": 3, "data": text}}:
        message = JSON.decode(json.dumps({"image": image}).encode())
        assert parse_trigger(message, 3).image == b"abc"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", "EMPTY_BODY"),
        ({"image": b""}, "EMPTY_BODY"),
        (b"abcd", "INLINE_TOO_LARGE"),
        ({"image": b"abcd"}, "INLINE_TOO_LARGE"),
        ({"image": "not base64!"}, "MALFORMED_BODY"),
        ({"image": "é"}, "MALFORMED_BODY"),
        ({}, "MALFORMED_BODY"),
        (None, "MALFORMED_BODY"),
        ([1], "MALFORMED_BODY"),
        ({"relativePath": "a.png"}, "MALFORMED_BODY"),
        (REFERENCE | {"sha256": "sha256:" + "a" * 64}, "MALFORMED_BODY"),
        (REFERENCE | {"bytes": True}, "MALFORMED_BODY"),
        (REFERENCE | {"bytes": -1}, "MALFORMED_BODY"),
    ],
)
def test_a_bad_trigger_gets_its_reason(body, code):
    with pytest.raises(InvalidInput, match=code):
        parse_trigger(Message("x", body), 3)


@pytest.mark.parametrize("format", [ENVELOPE, JSON])
def test_a_huge_trigger_is_too_large_and_can_still_be_answered(format):
    body = {"image": bytes(20 * 2**20)}
    message = format.decode(format.encode(Message("x", body, reply_to="r")))
    assert message.reply_to == "r"
    with pytest.raises(InvalidInput, match="INLINE_TOO_LARGE"):
        parse_trigger(message, 2**24)


def test_the_sample_hint_gives_the_source_of_the_sample_result(data):
    claim = msgspec.convert(sample(data, "captured").body, CameraRecord).claim()
    told = msgspec.to_builtins(claim)
    assert {"kind": "spool", **told.pop("capture"), **told} == sample(data, "result").body["source"]


def test_a_result_is_encoded_as_the_sample_is(data):
    original = sample(data, "result")
    message = result_message(msgspec.convert(original.body, Result))
    assert ENVELOPE.decode(ENVELOPE.encode(message))[:4] == original[:4]


@given(st.integers(0, 300), st.integers(1, 256))
def test_a_result_keeps_as_many_of_its_best_items_as_fit(count, label_length):
    found = [Detection("é" * label_length, 0, 1 / (n + 1), (0.1,) * 4) for n in range(count)]
    result = bounded(result_with(Outputs("detection", False, detections=found)))
    kept = len(result.outputs.detections)
    assert result.outputs.detections == found[:kept]
    assert result.outputs.truncated == (kept < count)
    assert kept <= 100
    assert len(to_json(result)) <= MAX_JSON_BYTES
    if kept < min(count, 100):
        one_more = replace(result.outputs, detections=found[: kept + 1], truncated=kept + 1 < count)
        assert len(to_json(replace(result, outputs=one_more))) > MAX_JSON_BYTES


def test_no_secret_is_left_in_the_configuration():
    config = SiteConfig(
        paths=Paths(Path("/caf\udce9")),
        bus=Bus("mqtts://broker", username="line", password="hunter2"),
        models=(
            ModelEntry("a", "https://me:hunter2@host/a.tar?signature=hunter2"),
            ModelEntry("b", "s3://bucket/b.tar", credentials=Secret(env="hunter2")),
        ),
    )
    shown = redacted(config)
    assert b"hunter2" not in ENVELOPE.encode(Message("cfg", shown))
    assert shown["bus"]["password"] == "***"
    assert shown["models"][0]["uri"] == "https://***@host/a.tar?***"
    assert shown["models"][1]["uri"] == "s3://bucket/b.tar"
