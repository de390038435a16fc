"""Decision rules: from a model's outputs to CLEAR, HOLD or FAIL. Nothing unproven passes."""

import math
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import UNSET

from clearline.errors import ModelError
from clearline.records import to_json
from clearline.vision.outputs import Decision, Outputs
from clearline.vision.rule_check import check_number, check_test
from clearline.vision.rule_kinds import Vocabulary, document_kind
from clearline.vision.rule_paths import COMPARISONS, PathError, find, is_number, parse_path
from clearline.vision.rule_presence import check_presence
from clearline.vision.rule_types import Condition, DecisionRules

_MOST_CHILDREN = 32
_MOST_DEPTH = 32
_MOST_RULE_CHARACTERS = 512


class _Unevaluable(Exception):
    """Carries where in the rules, and why."""


def judge(
    outputs: Outputs | None, rules: DecisionRules | None, raw_shapes: Mapping[str, tuple[int, ...]]
) -> Decision:
    if rules is None:
        return Decision.hold("UNEVALUABLE:pass: there are no decision rules")
    if outputs is None:
        return Decision.hold("UNEVALUABLE:pass: the model has no outputs that rules can read")
    present, shapes = msgspec.json.decode(to_json((outputs, dict(raw_shapes))))
    document = {"classes": [], "detections": [], "segments": {}, "anomaly": {}, **present}
    document["raw_shapes"] = shapes
    del document["truncated"]
    try:
        failure = _failure(rules.condition, "pass", document, rules.fail_on_empty)
        confidence = _number(rules.confidence, "confidence", document)
        threshold = _number(rules.threshold, "threshold", document)
    except _Unevaluable as error:
        return Decision.hold(f"UNEVALUABLE:{error}"[:_MOST_RULE_CHARACTERS])
    outcome = rules.outcome_on_fail if failure else rules.outcome_on_pass
    rule = failure[:_MOST_RULE_CHARACTERS] if failure else "pass"
    return Decision(outcome, outcome == "CLEAR", confidence, threshold, rule)


def validate_rules(rules: DecisionRules) -> None:
    """Refuse rules that are malformed, whatever the model."""
    for where, path, _ in _paths(rules):
        try:
            parse_path(path)
        except PathError as error:
            raise _invalid(where, error) from error


def check_rules(rules: DecisionRules, vocabulary: Vocabulary, raw_outputs: Collection[str]) -> None:
    """Refuse a test that would pass every image, as `absent` does for a mistyped label."""
    root = document_kind(vocabulary, raw_outputs)
    for where, path, test in _paths(rules):
        try:
            if test is None:
                check_number(path, root)
                continue
            check_test(test, path, root)
            if test.counts:
                check_presence(path, test.op, vocabulary)
        except PathError as error:
            raise _invalid(where, error) from error


def _paths(rules: DecisionRules) -> Iterator[tuple[str, str, Condition | None]]:
    """Each path with its place, and its test unless it only gives a number to report."""
    yield from _tests(rules.condition, "pass")
    for where, source in (("confidence", rules.confidence), ("threshold", rules.threshold)):
        if isinstance(source, str):
            yield where, source, None
        elif source is not None and not math.isfinite(source):
            raise _invalid(where, "the number must be finite")


def _tests(condition: Condition, where: str) -> Iterator[tuple[str, str, Condition]]:
    if fault := _fault(condition, where):
        raise _invalid(where, fault)
    if condition.path is not None:
        yield where, condition.path, condition
    for index, child in enumerate(condition.all or condition.any or ()):
        yield from _tests(child, f"{where}.{'all' if condition.all else 'any'}[{index}]")


def _fault(condition: Condition, where: str) -> str | None:
    """What is wrong with the condition's own shape."""
    op, value = condition.op, condition.value
    if (condition.path, condition.all, condition.any).count(None) != 2:
        return "a condition needs exactly one of `path`, `all` and `any`"
    if condition.path is None:
        if op or value is not UNSET:
            return "a group takes no `op` or `value`"
        if not 1 <= len(condition.all or condition.any or ()) <= _MOST_CHILDREN:
            return f"a group needs 1 to {_MOST_CHILDREN} conditions"
        return "groups are nested too deeply" if where.count("[") >= _MOST_DEPTH else None
    if op is None:
        return "a test needs an `op`"
    if op in ("exists", "absent"):
        return None if value in (UNSET, None, True) else f"{op} takes no `value`"
    if value is UNSET or (isinstance(value, float) and not math.isfinite(value)):
        return f"{op} needs a `value`, and a number must be finite"
    return None if op in ("==", "!=") or is_number(value) else f"{op} needs a number, not {value!r}"


def _failure(condition: Condition, where: str, document: Any, fail_on_empty: bool) -> str | None:
    """Names the test that failed. None if the condition holds."""
    if fault := _fault(condition, where):
        raise _Unevaluable(f"{where}: {fault}")
    if condition.all:
        for index, child in enumerate(condition.all):
            if failure := _failure(child, f"{where}.all[{index}]", document, fail_on_empty):
                return failure
        return None
    if condition.any:
        for index, child in enumerate(condition.any):
            if not _failure(child, f"{where}.any[{index}]", document, fail_on_empty):
                return None
        return f"{where}.any: none of {len(condition.any)} matched"
    if _holds(condition, where, _find(condition.path or "", where, document), fail_on_empty):
        return None
    value = "" if condition.value is UNSET else f" {condition.value!r}"
    return f"{where}: {condition.path} {condition.op}{value}"


def _holds(test: Condition, where: str, matches: list[Any], fail_on_empty: bool) -> bool:
    op, value = test.op or "", test.value
    if op in ("exists", "absent"):
        return bool(matches) == (op == "exists")
    if not matches:
        if fail_on_empty:
            return False
        raise _Unevaluable(f"{where}: {test.path} matched nothing")
    if op == "count>=":
        return bool(len(matches) >= value)
    if op not in ("==", "!=") and not all(map(is_number, matches)):
        raise _Unevaluable(f"{where}: {test.path} is not a number")
    compare = COMPARISONS[op]
    return all(compare(match, value) for match in matches)


def _number(source: float | str | None, where: str, document: Any) -> float | None:
    if not isinstance(source, str):
        return source
    matches = _find(source, where, document)
    if not (matches and is_number(matches[0]) and abs(matches[0]) <= sys.float_info.max):
        raise _Unevaluable(f"{where}: {source} gave no number")
    return float(matches[0])


def _find(path: str, where: str, document: Any) -> list[Any]:
    try:
        return find(path, document)
    except PathError as error:
        raise _Unevaluable(f"{where}: {error}") from error


def _invalid(where: str, cause: object) -> ModelError:
    return ModelError("RULES_INVALID", f"decisionRules.{where}: {cause}")
