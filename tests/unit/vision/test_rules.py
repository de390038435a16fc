import subprocess
import sys

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonpath_ng.ext import parse

from clearline.errors import ModelError
from clearline.vision.outputs import Decision, Detection, Outputs
from clearline.vision.rule_kinds import Vocabulary
from clearline.vision.rule_paths import find
from clearline.vision.rule_types import DecisionRules
from clearline.vision.rules import check_rules, judge, validate_rules

LABELS = ["cap", "dent", "défaut"]
SEEN = Outputs(
    "detection",
    False,
    detections=[Detection("cap", 0, 0.9, (0, 0, 1, 0.5)), Detection("cap", 0, 0.6, (0, 0, 1, 1))],
)
DENTS = "$.detections[?(@.label == 'dent')]"


def leaf(path, op, *value):
    return {"path": path, "op": op, **({"value": value[0]} if value else {})}


def rules(condition, **keys):
    return msgspec.convert({"pass": condition, "outcomeOnFail": "FAIL", **keys}, DecisionRules)


def check(rules, family):
    vocabulary = Vocabulary(family, LABELS, every_label=family != "detection", summary=True)
    check_rules(rules, vocabulary, ["logits"])


def family_of(condition):
    families = {"$.cl": "classification", "$.de": "detection", "$.se": "segmentation"}
    return families.get(condition["path"][:4], "anomaly")


def decide(condition, **keys):
    return judge(SEEN, rules(condition, **keys), {"output": (1, 9, 6)})


TRUE, FALSE = leaf(DENTS, "absent"), leaf(DENTS, "exists")
UNKNOWN = leaf(f"{DENTS}.score", "<", 0.5)


@pytest.mark.parametrize(
    ("condition", "outcome"),
    [
        (leaf("$.detections[*].score", ">=", 0.6), "CLEAR"),
        (leaf("$.detections[*].score", ">", 0.6), "FAIL"),
        (leaf("$.detections[*].label", "!=", "dent"), "CLEAR"),
        (leaf("$.detections[*]", "count>=", 2), "CLEAR"),
        (leaf("$.detections[*]", "count>=", 3), "FAIL"),
        (leaf("$.detections.`len`", "==", 2), "CLEAR"),
        (leaf("$.detections[0].box", "==", [0, 0, 1, 0.5]), "CLEAR"),
        (leaf("$.detections[?(@.score > 0.7 && @.box[3] < 1)]", "exists"), "CLEAR"),
        (leaf("$.raw_shapes.output[1]", "<=", 9), "CLEAR"),
        (leaf("$.classes.`len`", "==", 0), "CLEAR"),
        (leaf(DENTS, "count>=", 0), "HOLD"),
        (leaf("$.detections[*].label", ">", 0), "HOLD"),
        (leaf("$.detections[", "absent"), "HOLD"),
        (leaf("$.detections[?(@.label =~ '(')]", "absent"), "HOLD"),
        (UNKNOWN, "HOLD"),
        ({"all": []}, "HOLD"),
        ({"all": [FALSE, UNKNOWN]}, "FAIL"),
        ({"all": [TRUE, UNKNOWN]}, "HOLD"),
        ({"any": [TRUE, UNKNOWN]}, "CLEAR"),
        ({"any": [UNKNOWN, TRUE]}, "HOLD"),
    ],
)
def test_conditions_give_their_outcome(condition, outcome):
    decision = decide(condition)
    assert (decision.outcome, decision.passed) == (outcome, outcome == "CLEAR")
    assert decision.rule.startswith("UNEVALUABLE:pass") == (outcome == "HOLD")


def test_a_decision_names_the_test_that_failed_and_reports_its_numbers():
    condition = {"all": [TRUE, leaf("$.detections[1].label", "==", "dent")]}
    assert decide(condition, confidence="$.detections[*].score", threshold=0.5) == Decision(
        "FAIL", False, 0.9, 0.5, "pass.all[1]: $.detections[1].label == 'dent'"
    )
    assert decide({"any": [FALSE, FALSE]}).rule == "pass.any: none of 2 matched"
    assert len(decide(leaf("$.family", "==", "x" * 600)).rule) == 512


def test_no_match_is_false_under_fail_on_empty():
    assert decide(UNKNOWN, failOnEmpty=True).outcome == "FAIL"


def test_only_clear_passes():
    assert decide(TRUE, outcomeOnPass="HOLD") == Decision("HOLD", False, None, None, "pass")


def test_what_is_unproven_is_held():
    assert decide(TRUE, confidence=f"{DENTS}.score").rule.startswith("UNEVALUABLE:confidence")
    assert judge(SEEN, None, {}).outcome == judge(None, rules(TRUE), {}).outcome == "HOLD"


@pytest.mark.parametrize("field", ["score", "box.`len`"])
def test_a_number_too_large_to_report_holds_the_image(field):
    check(rules(TRUE, confidence=f"$.detections[0].score * {10**400}"), "detection")
    huge = f"$.detections[0].{field} * {10**400}"
    assert decide(TRUE, confidence=huge).rule.startswith("UNEVALUABLE:confidence")


scalars = st.sampled_from([0, 1, 1.0, 2.5, True, False, None, "a", "b"])
documents = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
)
filters = st.builds(
    "[?(@.a {} {}{})]".format,
    st.sampled_from(["==", "!=", "<", ">=", "="]),
    st.sampled_from(["1", "2.5", "'a'", "true", "null"]),
    st.sampled_from(["", " && @.b != 0", " || @.b"]),
)
steps = st.sampled_from([".a", ".b", "[0]", "[-1]", "[*]", ".*", "[1:]"]) | filters


@given(st.lists(steps, min_size=1, max_size=2), documents, st.lists(st.tuples(scalars, scalars)))
@settings(max_examples=200)
def test_the_quick_paths_agree_with_the_library(steps, document, rows):
    path = "$" + "".join(steps)
    for value in (document, [{"a": a, "b": b} for a, b in rows]):
        assert repr(find(path, value)) == repr([match.value for match in parse(path).find(value)])


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ({}, "exactly one of"),
        ({**TRUE, "all": [TRUE]}, "exactly one of"),
        ({"any": [TRUE] * 33}, "1 to 32"),
        ({"all": [TRUE, {"path": "$.family"}]}, r"pass\.all\[1\]: a test needs an `op`"),
        ({"all": [TRUE], "op": "absent"}, "takes no `op`"),
        (leaf("$.family", "=="), "needs a `value`"),
        (leaf("$.family", "absent", "dent"), "takes no `value`"),
        (leaf("$.family", ">", True), "needs a number"),
        (leaf("$.family", "!=", float("nan")), "finite"),
        (leaf("family", "exists"), r"must start with \$"),
        (leaf("$.segments.défaut", "exists"), "quote names with accents"),
    ],
)
def test_malformed_rules_are_refused(condition, cause):
    with pytest.raises(ModelError, match=f"RULES_INVALID.*{cause}"):
        validate_rules(rules(condition))


@pytest.mark.parametrize(
    ("family", "condition", "cause"),
    [
        ("detection", leaf("$.detection[*]", "absent"), "did you mean 'detections'"),
        ("classification", leaf("$.detections[*]", "absent"), "never comes out"),
        ("detection", leaf("$.detections[?(@.label == 'Dent')]", "absent"), "did you mean 'dent'"),
        ("detection", leaf("$.detections[?(@.lable == 'dent')]", "absent"), "did you mean 'label'"),
        ("detection", leaf("$.detections[?(@.score > 0 || @.index == 3)]", "absent"), "3 never"),
        ("detection", leaf("$.detections[?(@.score > '0.5')]", "absent"), "needs type text"),
        ("detection", leaf("$.detections[?(@.label =~ '^x')]", "absent"), "matches nothing"),
        ("detection", leaf("$.detections[?(@.score > $.limit)]", "absent"), "'limit' never"),
        ("detection", leaf("$..[?(@.label == 'dint')]", "absent"), "'dint' never"),
        ("detection", leaf("$.detections[?(@.label =~ '(')]", "absent"), "not a regular"),
        ("detection", leaf("$.detections[*] where lable", "absent"), "'lable' never"),
        ("detection", leaf("$.detections[*].score[*]", "absent"), "needs a list or an object"),
        ("detection", leaf("$.detections.label", "absent"), r"put \[\*\]"),
        ("detection", leaf(f"{DENTS}[0]", "absent"), "needs type list"),
        ("detection", leaf("$.detections[*].box[4]", "absent"), "past the end"),
        ("detection", leaf("$.detections", "exists"), "always there"),
        ("detection", leaf("$.detections[*]", "!=", "dent"), "needs type text"),
        ("classification", leaf("$.classes[0].label", "!=", "dnet"), "'dnet' never"),
        ("classification", leaf("$.classes[3]", "absent"), "past the end"),
        ("segmentation", leaf("$.segments.scratch", "absent"), "gives cap, dent"),
        ("segmentation", leaf("$.segments.dent.area", "<", 1), "'area' never"),
        ("anomaly", leaf("$.anomaly.anomalous", "!=", "true"), "needs type text"),
        ("anomaly", leaf("$.anomaly[?(@.anomalous == true)]", "absent"), "never comes out"),
    ],
)
def test_rules_that_could_never_match_are_refused(family, condition, cause):
    with pytest.raises(ModelError, match=f"RULES_INVALID.*{cause}"):
        check(rules({"any": [condition]}), family)


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        (leaf("$.detections[?(@.label == 'dent' && @.score > 80)]", "absent"), "per cent"),
        (leaf("$.detections[?(@.box[2] * @.box[3] >= 400)]", "absent"), "never above 1"),
        (leaf("$.detections[?(@.box[1] < 50)]", "exists"), "in pixels"),
        (leaf("$.segments.dent.fraction", "<", 5), "per cent"),
        (leaf("$.segments.dent.fraction * 100", "<", 500), "never above 100"),
        (leaf("$.anomaly.score", "<", 50), "per cent"),
        (leaf(f"{DENTS}.`len`", "<=", 5), "does not count"),
        (leaf(f"{DENTS}.label.`len`", "<=", 5), "does not count"),
        (leaf("$.detections[?(@.label == 'dent' && @.label == 'cap')]", "absent"), "both"),
        (leaf("$.detections[?(@.label =~ '^(cap|dint)$')]", "absent"), "mean 'dent'"),
        (leaf("$.detections[?(@.label =~ 1)]", "absent"), "in quotes"),
        (leaf("$.detections[?(@.score - margin > 0)]", "absent"), "only numbers"),
        (leaf("$.detections[?(@.label > @.score)]", "absent"), "needs type number"),
        (leaf("$.detections[1:1]", "absent"), "match anything"),
        (leaf("$.detections[::0]", "absent"), "match anything"),
        (leaf("$.segments.cap.pixels * 2 + $.segments.dent.pixels", "<", 9), "would be read as"),
        (leaf("$.segments.cap", "exists"), "even with no pixels"),
        (leaf("$.segments.cap.bbox", "exists"), "even with no pixels"),
        (leaf("$.segments.*", "count>=", 2), "even with no pixels"),
        (leaf("$.segments", "exists"), "always there"),
        (leaf("$.classes[?(@.label == 'cap')]", "exists"), "every class is listed"),
        (leaf("$.classes[?(@.label == 'cap' || index == 1)].score", "exists"), "every class"),
    ],
)
def test_a_slip_that_would_clear_a_bad_image_is_refused(condition, cause):
    with pytest.raises(ModelError, match=f"RULES_INVALID.*{cause}"):
        check(rules(condition), family_of(condition))


@pytest.mark.parametrize(
    "condition",
    [
        leaf("$.detections[?(@.score > 0.5 && @.score <= 1)]", "absent"),
        leaf("$.detections[?(@.box[0] + @.box[2] * 640 > 600)]", "absent"),
        leaf("$.detections[?(@.label =~ '^(cap|d[eé].*)$')]", "absent"),
        leaf("$.detections[-2:]", "absent"),
        leaf("$.detections[*] where score", "absent"),
        leaf("$.segments.`sorted`[0]", "==", "cap"),
        leaf("$.detections[?(@.score > 2)]", "exists"),
        leaf("$.segments.dent.pixels", "<", 500),
        leaf("$.segments[?(@.pixels > 0)]", "count>=", 2),
        leaf("$.segments.`len`", "==", 3),
        leaf("$.segments.`keys`", "!=", "dent"),
        leaf("$.segments.dent.pixels + $.segments.cap.pixels * 2", "<", 9),
        leaf("$.classes[?(@.label == 'cap' && @.score > 0.9)]", "exists"),
        leaf("$.classes[?(@.label == $.classes[0].label)]", "exists"),
    ],
)
def test_what_only_resembles_a_slip_is_accepted(condition):
    assert check(rules(condition), family_of(condition)) is None


def test_arithmetic_that_is_accepted_is_what_it_looks_like():
    total = "$.detections[0].score + $.detections[1].score - $.detections[0].box[3] * 2"
    check(rules(TRUE, confidence=total), "detection")
    assert decide(TRUE, confidence=total).confidence == pytest.approx(0.9 + 0.6 - 0.5 * 2)


@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("detection", "$.detections[?(@.label =~ '^d' && @.box[2] > 0.1)].score"),
        ("detection", "$.detections[?(@.index == 2 || !@.box)].box[-4]"),
        ("detection", "$.detections[/score][0].score"),
        ("detection", "$.detections[0].box[2] * $.detections[0].box[3]"),
        ("detection", "$.detections[?(@.box[2] * @.box[3] > 0.1)].score"),
        ("detection", "$.detections.`len`"),
        ("detection", "$..score"),
        ("classification", "$.classes[1:].score"),
        ("classification", "$.raw_shapes.logits[1]"),
        ("segmentation", "$.segments['défaut'].fraction"),
        ("segmentation", "$.segments[?(@.bbox != null)].pixels"),
        ("anomaly", "$.anomaly.summary.aboveThresholdPixels"),
    ],
)
def test_sound_rules_are_accepted_until_a_letter_is_wrong(family, path):
    check(rules(leaf(path, "<", 1), confidence=path), family)
    mistyped = path.replace("s", "z", 1) if family != "anomaly" else path + "z"
    with pytest.raises(ModelError, match="confidence"):
        check(rules(leaf(path, "<", 1), confidence=mistyped), family)


def test_rules_caps_and_manifests_load_no_array_library():
    code = (
        "import sys, clearline.bundles.manifest.schema, clearline.vision.caps; print(*sys.modules)"
    )
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
