"""Follows a rule's path through kinds instead of values, to find what can never match."""

import operator
import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from jsonpath_ng import jsonpath
from jsonpath_ng.ext import arithmetic, iterable, string
from jsonpath_ng.ext import filter as filters

from clearline.vision.rule_kinds import BOX, NUMBER, TEXT, Kind
from clearline.vision.rule_paths import PathError, is_number, parse_path
from clearline.vision.rule_types import Condition

Kinds = list[Kind]

_MOST_SHOWN = 12


def check_test(test: Condition, path: str, root: Kind) -> None:
    kinds = _follow(parse_path(path), [root], root)
    if test.op not in ("exists", "absent", "count>="):
        _check_comparison(kinds, test.op, test.value)
    elif any(kinds == [root.fields.get(name)] for name in ("classes", "detections")):
        raise PathError(f"{path} is the list itself, which is always there; write {path}[*]")


def check_number(path: str, root: Kind) -> None:
    _of_type(_follow(parse_path(path), [root], root), "number", path)


def _follow(node: Any, kinds: Kinds, root: Kind) -> Kinds:
    """The kinds that `node` can select from these. Never empty: that raises `PathError`."""
    match node:
        case jsonpath.Root():
            return [root]
        case jsonpath.Child():
            return _follow(node.right, _follow(node.left, kinds, root), root)
        case jsonpath.Descendants():
            return _follow(node.right, _within(_follow(node.left, kinds, root)), root)
        case jsonpath.Where() | jsonpath.WhereNot():
            kinds = _follow(node.left, kinds, root)
            _follow(node.right, kinds, root)
            return kinds
        case jsonpath.Parent():
            return _within([root])
        case filters.Filter():
            kinds = _members(kinds, node)
            _check_filter(filters.And(node.expressions), kinds, root)
            return kinds
        case iterable.SortedThis() if node.expressions:
            for key, _ in node.expressions:
                _follow(key, _members(_of_type(kinds, "list", node), node), root)
            return kinds
        case arithmetic.Operation():
            return _calculated(node, kinds, root)
    return _select(node, kinds)


def _select(node: Any, kinds: Kinds) -> Kinds:
    match node:
        case jsonpath.Fields():
            return [kind for name in node.fields for kind in _field(kinds, name)]
        case jsonpath.Index():
            return _items(kinds, max(at if at >= 0 else -at - 1 for at in node.indices), node)
        case jsonpath.Slice():
            return _items(kinds, max(node.start or 0, 0), node)
        case jsonpath.Wildcard():
            return _members(kinds, node)
        case iterable.Len() if any(kind.type in ("list", "object", "text") for kind in kinds):
            return [NUMBER]
        case iterable.Keys() | iterable.SortedThis():
            names = [Kind("text", kind.fields or None) for kind in kinds if kind.type == "object"]
            if isinstance(node, iterable.Keys):
                return _of_type(names, "text", node)
            return [Kind("list", item=item) for item in names or _members(kinds, node)]
        case string.Sub() | string.Split() | string.Str():
            return [TEXT, Kind("list", item=TEXT)]
        case jsonpath.This():
            return kinds
    raise PathError(f"{node} cannot be shown to match anything")


def _calculated(node: Any, kinds: Kinds, root: Kind) -> Kinds:
    sides = node.left, node.right
    paths = [side for side in sides if isinstance(side, jsonpath.JSONPath)]
    found = [Kind(kind.type) for path in paths for kind in _follow(path, kinds, root)]
    repeats = any(isinstance(side, str) for side in sides) or any(
        kind.type in ("text", "list") for kind in found
    )
    if repeats and node.op is operator.mul:  # a few characters could ask for gigabytes
        raise PathError("only numbers can be multiplied")
    return found or [NUMBER]


def _check_filter(node: Any, kinds: Kinds, root: Kind) -> None:
    if isinstance(node, filters.And | filters.Or):
        for operand in node.operands:
            _check_filter(operand, kinds, root)
        return
    found = _follow(node.target, kinds, root)
    if isinstance(node.value, jsonpath.JSONPath):
        _follow(node.value, kinds, root)
    elif node.op == "=~":
        _check_pattern(_of_type(found, "text", node), str(node.value))
    elif node.op not in (None, "!"):
        _check_comparison(found, node.op, node.value)


def _check_comparison(kinds: Kinds, op: str | None, value: object) -> None:
    if value is None and BOX in kinds:
        return
    types = {str: "text", bool: "boolean", list: "list", dict: "object"}
    wanted = "number" if is_number(value) else types.get(type(value), "null")
    kinds = _of_type(kinds, wanted, f"{op} {value!r}")
    if op in ("==", "=", "!=") and all(kind.choices is not None for kind in kinds):
        choices = [choice for kind in kinds for choice in kind.choices or ()]
        if value not in choices:
            raise PathError(f"{value!r} never comes out; {_suggest(value, choices)}")


def _check_pattern(kinds: Kinds, pattern: str) -> None:
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise PathError(f"{pattern!r} is not a regular expression: {error}") from error
    if not any(kind.choices is None or any(map(search, map(str, kind.choices))) for kind in kinds):
        raise PathError(f"{pattern!r} matches nothing that comes out")


def _field(kinds: Kinds, name: str) -> Kinds:
    objects = [kind for kind in kinds if kind.type == "object"]
    if found := [field for kind in objects if (field := kind.fields.get(name, kind.item))]:
        return _distinct(found)
    if not objects:
        hint = "; put [*] or [0] before it" if kinds[0].type == "list" else ""
        raise PathError(f"{name!r} is not a field of a {kinds[0].type}{hint}")
    names = [field for kind in objects for field in kind.fields]
    raise PathError(f"{name!r} never comes out; {_suggest(name, names)}")


def _items(kinds: Kinds, position: int, node: object) -> Kinds:
    lists = _of_type(kinds, "list", node)
    if long_enough := [kind for kind in lists if kind.most is None or position < kind.most]:
        return _members(long_enough, node)
    raise PathError(f"{node} is past the end of a list of at most {lists[0].most}")


def _members(kinds: Kinds, node: object) -> Kinds:
    if members := _distinct(member for kind in kinds for member in kind.members):
        return members
    raise PathError(f"{node} needs a list or an object, but finds a {kinds[0].type}")


def _of_type(kinds: Kinds, wanted: str, user: object) -> Kinds:
    if found := [kind for kind in kinds if kind.type == wanted]:
        return found
    given = " or ".join(sorted({kind.type for kind in kinds})) or "nothing"
    raise PathError(f"{user} needs type {wanted}, but the path gives {given}")


def _within(kinds: Kinds) -> Kinds:
    """These kinds and all that they hold."""
    below = [_within(_distinct(kind.members)) for kind in kinds]
    return _distinct([*kinds, *(kind for level in below for kind in level)])


def _distinct(kinds: Iterable[Kind]) -> Kinds:
    return list({id(kind): kind for kind in kinds}.values())


def _suggest(value: object, choices: Iterable[object]) -> str:
    names = list(dict.fromkeys(map(str, choices)))
    if isinstance(value, str) and (close := get_close_matches(value, names, n=1)):
        return f"did you mean {close[0]!r}?"
    more = ", ..." if len(names) > _MOST_SHOWN else ""
    return f"this model gives {', '.join(names[:_MOST_SHOWN])}{more}"
