"""Finds a test that asks whether something is there when it always is, whatever the image."""

from typing import Any

from jsonpath_ng import jsonpath
from jsonpath_ng.ext import filter as filters

from clearline.vision.rule_kinds import Vocabulary
from clearline.vision.rule_paths import PathError, steps_of


def check_presence(path: str, op: str | None, vocabulary: Vocabulary) -> None:
    match steps_of(path):
        case [jsonpath.Fields(fields=["classes"])] if op == "exists" and vocabulary.never_empty:
            pass  # it says the same as $.classes[*]
        case [jsonpath.Fields(fields=["classes" | "detections" | "segments"])]:
            raise PathError(f"{path} is the list itself, which is always there; write {path}[*]")
        case [jsonpath.Fields(fields=["segments"]), *rest] if vocabulary.every_label:
            if all(isinstance(step, jsonpath.Fields | jsonpath.Wildcard) for step in rest):
                raise PathError(
                    f"{path} is there even with no pixels; compare its `pixels`, or set `minPixels`"
                )
        case [jsonpath.Fields(fields=["classes"]), filters.Filter(expressions=tests), *_]:
            if vocabulary.every_label and all(map(_only_names_a_class, tests)):
                raise PathError(
                    f"{path} is always there, since every class is listed; "
                    "test its score too, or test $.classes[0].label"
                )


def _only_names_a_class(test: Any) -> bool:
    if isinstance(test, filters.And | filters.Or):
        return all(map(_only_names_a_class, test.operands))
    field = test.target.right if isinstance(test.target, jsonpath.Child) else test.target
    is_name = field in (jsonpath.Fields("label"), jsonpath.Fields("index"))
    return is_name and not isinstance(test.value, jsonpath.JSONPath)
