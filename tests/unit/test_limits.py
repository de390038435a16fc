"""Huge, deep and random input to Clearline's own parsers ends in an error with a code."""

import json
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clearline.bundles.contents import Front
from clearline.bundles.layout import MANIFESTS
from clearline.bus.formats import EnvelopeFormat, JsonFormat, Message
from clearline.bus.topics import Topics, can_carry_reply
from clearline.errors import InvalidInput, ModelError
from clearline.records import from_saved_json
from clearline.vision.outputs import Detection, Outputs
from clearline.vision.rule_kinds import Vocabulary
from clearline.vision.rule_types import DecisionRules
from clearline.vision.rules import check_rules, judge, validate_rules

SEEN = Outputs("detection", False, detections=[Detection("cap", 0, 0.9, (0, 0, 1, 1))])
CAPS = Vocabulary("detection", ["cap"])
ENVELOPE = EnvelopeFormat(Topics("edge"), {})
PATH_PIECES = (
    ". .. * [ ] [*] [0] [::0] ( ) ? @ $ .score .label 0 -1 , | & + == > =~ 'a' "
    "`parent` .`parent` .`len` .`sorted` .`keys` .`str(` .`split(,0,0)`"
)


def rules_with(path):
    return msgspec.convert({"pass": {"path": path, "op": "exists"}}, DecisionRules)


def test_a_malformed_text_function_in_a_path_is_refused():
    with pytest.raises(ModelError, match=r"RULES_INVALID.*malformed"):
        validate_rules(rules_with("$.detections[0].label.`str(`"))


def test_a_path_that_climbs_above_the_root_holds_the_image():
    decision = judge(SEEN, rules_with("$.`parent`.`parent`.detections"), {})
    assert decision.outcome == "HOLD"
    assert "the root has no parent" in decision.rule


@pytest.mark.parametrize(
    "path",
    [
        "$.detections[0].label * 9999999999",
        "$.detections * 9999999999",
        "$.detections[0].index * 9999999999 * 'a'",
    ],
)
def test_a_path_may_not_repeat_text_or_a_list(path):
    with pytest.raises(ModelError, match="arithmetic takes only numbers"):
        check_rules(rules_with(path), CAPS, [])


def test_a_path_may_multiply_numbers():
    rules = rules_with("$.detections[0].score * 100")
    check_rules(rules, CAPS, [])
    assert judge(SEEN, rules, {}).outcome == "CLEAR"


@pytest.mark.filterwarnings("ignore:V2DEP")  # as rule_paths.py does, whose filter pytest removes
@settings(max_examples=400)
@given(st.lists(st.sampled_from(PATH_PIECES.split()), max_size=5))
def test_a_random_path_is_refused_or_gives_a_decision(pieces):
    rules = rules_with("$.detections" + "".join(pieces))
    with suppress(ModelError):
        check_rules(rules, CAPS, [])
    assert judge(SEEN, rules, {}).outcome in ("CLEAR", "HOLD")


HOSTILE_JSON = {
    "deep lists": b"[" * 60_000,
    "deep objects": b'{"a":' * 12_000,
    "long number": b'{"a":%s}' % (b"9" * 60_000),
    "long key": b'{"%s":1}' % (b"k" * 10**6),
    "long key twice": b'{"%s":1,"%s":1}' % (b"k" * 10**6, b"k" * 10**6),
    "half a surrogate pair": b'{"\\ud800":1}',
    "too large": b"{}" + b" " * 2**22,
}


@pytest.mark.parametrize("name", MANIFESTS)
@pytest.mark.parametrize("case", HOSTILE_JSON)
def test_a_hostile_manifest_is_refused_in_few_words(name, case):
    with pytest.raises(ModelError, match="MANIFEST_INVALID") as refusal:
        Front(name, HOSTILE_JSON[case], None).declared_files()
    assert len(refusal.value.message) < 2100


def test_saved_json_may_have_a_byte_order_mark_but_not_endless_nesting():
    assert from_saved_json('["é"]'.encode("utf-8-sig"), list[str]) == ["é"]
    with pytest.raises(ValueError, match="save it as UTF-8"):
        from_saved_json("[]".encode("utf-16"), object)
    with pytest.raises(ValueError, match="nested too deeply"):
        from_saved_json(b"[" * 60_000, object)


def test_a_json_message_of_too_many_values_is_refused_before_it_is_unpacked():
    def message(count):
        return json.dumps({"a": [0] * count}).encode()

    assert len(JsonFormat().decode(message(999_999)).body["a"]) == 999_999
    with pytest.raises(InvalidInput, match=r"MALFORMED_BODY.*over 1,000,000 values"):
        JsonFormat().decode(message(1_000_000))


@pytest.mark.parametrize("wire", [ENVELOPE, JsonFormat()], ids=["envelope", "json"])
def test_a_deeply_nested_message_is_refused(wire):
    value = 1
    for _ in range(60):
        value = [value]
    deep = wire.encode(Message("n", {"a": value})) if wire is ENVELOPE else b'{"a":' * 60_000
    with pytest.raises(InvalidInput, match="MALFORMED_BODY"):
        wire.decode(deep)


@given(st.data())
def test_a_damaged_envelope_is_read_or_refused(data):
    payload = bytearray(ENVELOPE.encode(Message("n", {"a": [1, 2.5, {"b": "c"}], "d": None})))
    for _ in range(3):
        payload[data.draw(st.integers(0, 999)) % len(payload)] = data.draw(st.integers(0, 255))
    try:
        assert ENVELOPE.decode(bytes(payload)).name
    except InvalidInput as error:
        assert error.code == "MALFORMED_BODY"


def test_the_longest_topic_that_mqtt_allows_is_no_command_output_or_place_to_reply():
    topics = Topics("edge")
    topic = (topics.state + "/a" * 2**15)[: 2**16 - 1]
    assert topics.command(topic) is None
    assert not topics.is_output(topic)
    assert not can_carry_reply(topic.removeprefix("ecv1/"))
