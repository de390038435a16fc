"""Follows a rule's path through kinds instead of values, to find what can never match."""

import operator
import re
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from jsonpath_ng import jsonpath
from jsonpath_ng.ext import arithmetic, iterable, string
from jsonpath_ng.ext import filter as filters

from clearline.vision.rule_kinds import BOX, NUMBER, TEXT, Kind, list_of
from clearline.vision.rule_paths import PathError, is_number, parse_path
from clearline.vision.rule_types import Condition

Kinds = list[Kind]

_MOST_SHOWN = 12
_JSON_TYPES = {str: "text", bool: "boolean", list: "list", dict: "object"}


def check_test(test: Condition, path: str, root: Kind) -> None:
    kinds = _Walk(root, absent=test.op == "absent").follow(parse_path(path), [root])
    if not test.counts:
        _check_comparison(kinds, test.op, test.value)
    if test.op in ("<", "<="):
        _check_scale(kinds, test.value)


def check_number(path: str, root: Kind) -> None:
    _of_type(_Walk(root, absent=False).follow(parse_path(path), [root]), "number", path)


class _Walk:
    def __init__(self, root: Kind, *, absent: bool) -> None:
        self._root = root
        self._absent = absent  # so a filter that is never true would pass every image

    def follow(self, node: Any, kinds: Kinds) -> Kinds:
        """The kinds that `node` can select from these. Never empty: that raises `PathError`."""
        match node:
            case jsonpath.Root():
                return [self._root]
            case jsonpath.Child():
                return self.follow(node.right, self.follow(node.left, kinds))
            case jsonpath.Descendants():
                return self.follow(node.right, _within(self.follow(node.left, kinds)))
            case jsonpath.Where() | jsonpath.WhereNot():
                kinds = self.follow(node.left, kinds)
                self.follow(node.right, kinds)
                return kinds
            case jsonpath.Parent():
                return _within([self._root])
            case filters.Filter():
                kinds = _members(kinds, node)
                self._check_filter(filters.And(node.expressions), kinds)
                return kinds
            case iterable.SortedThis() if node.expressions:
                for key, _ in node.expressions:
                    self.follow(key, _members(_of_type(kinds, "list", node), node))
                return kinds
            case arithmetic.Operation():
                return [self._calculated(node, kinds)]
        return _select(node, kinds)

    def _calculated(self, node: Any, kinds: Kinds) -> Kind:
        chained = isinstance(node.right, arithmetic.Operation)
        if chained and node.op is not operator.add and node.right.op is not operator.mul:
            raise PathError("a * b + c would be read as a * (b + c); put * last, and use - once")
        left, right = (self._greatest(side, kinds) for side in (node.left, node.right))
        if left is None or right is None or node.op not in (operator.add, operator.mul):
            return NUMBER
        return Kind("number", most=node.op(left, right))

    def _greatest(self, operand: Any, kinds: Kinds) -> float | None:
        """None if it has no bound. Text is refused: it matches nothing, or repeats to gigabytes."""
        if is_number(operand):
            return float(operand) if 0 <= operand <= sys.float_info.max else None
        found = self.follow(operand, kinds) if isinstance(operand, jsonpath.JSONPath) else [TEXT]
        if any(kind.type != "number" for kind in found):
            raise PathError(f"arithmetic takes only numbers, not {operand}")
        return _bound(found)

    def _check_filter(self, node: Any, kinds: Kinds) -> None:
        if isinstance(node, filters.And | filters.Or):
            for operand in node.operands:
                self._check_filter(operand, kinds)
            if isinstance(node, filters.And):
                _check_conjunction(node.operands)
            return
        found = self.follow(node.target, kinds)
        if isinstance(node.value, jsonpath.JSONPath):
            _of_type(found, self.follow(node.value, kinds)[0].type, node)
        elif node.op == "=~":
            _check_pattern(_of_type(found, "text", node), node.value)
        elif node.op not in (None, "!"):
            _check_comparison(found, node.op, node.value)
            if is_number(node.value) and (self._absent or node.op in ("<", "<=")):
                _check_scale(found, node.value)


def _select(node: Any, kinds: Kinds) -> Kinds:
    match node:
        case jsonpath.Fields():
            return [kind for name in node.fields for kind in _field(kinds, name)]
        case jsonpath.Index():
            return _items(kinds, max(at if at >= 0 else -at - 1 for at in node.indices), node)
        case jsonpath.Slice() if node.step != 0 and range(2**31)[node.start : node.end : node.step]:
            return _items(kinds, max(node.start or 0, 0), node)
        case jsonpath.Wildcard():
            return _members(kinds, node)
        case iterable.Len():
            return [_length(kinds)]
        case iterable.Keys() | iterable.SortedThis():
            names = [Kind("text", kind.fields) for kind in kinds if kind.type == "object"]
            if isinstance(node, iterable.Keys):
                return _of_type(names, "text", node)
            return [list_of(item) for item in names or _members(kinds, node)]
        case string.Sub() | string.Split() | string.Str():
            return [TEXT, list_of(TEXT)]
        case jsonpath.This():
            return kinds
    raise PathError(f"{node} cannot be shown to match anything")


def _check_comparison(kinds: Kinds, op: str | None, value: object) -> None:
    if value is None and BOX in kinds:
        return
    wanted = "number" if is_number(value) else _JSON_TYPES.get(type(value), "null")
    kinds = _of_type(kinds, wanted, f"{op} {value!r}")
    if op in ("==", "=", "!=") and all(kind.choices is not None for kind in kinds):
        choices = [choice for kind in kinds for choice in kind.choices or ()]
        if value not in choices:
            raise PathError(f"{value!r} never comes out; {_suggest(value, choices)}")


def _check_scale(kinds: Kinds, value: float) -> None:
    most = _bound(kinds)
    if most is not None and value > most:
        raise PathError(
            f"{value} is held against a number that is never above {most:g}; "
            "scores, boxes and fractions run from 0 to 1, not in pixels or per cent"
        )


def _check_conjunction(operands: list[Any]) -> None:
    demanded: dict[str, object] = {}
    for test in operands:
        if isinstance(test, filters.Expression) and test.op in ("==", "="):
            first = demanded.setdefault(str(test.target), test.value)
            if first != test.value:
                raise PathError(f"nothing is both {first!r} and {test.value!r}; write || for &&")


def _check_pattern(kinds: Kinds, pattern: object) -> None:
    if not isinstance(pattern, str):
        raise PathError(f"=~ needs a pattern in quotes, not {pattern!r}")
    try:
        re.compile(pattern)
    except re.error as error:
        raise PathError(f"{pattern!r} is not a regular expression: {error}") from error
    if any(kind.choices is None for kind in kinds):
        return
    choices = [str(choice) for kind in kinds for choice in kind.choices or ()]
    # Of plain alternatives, such as ^(dent|scratch)$, each one must be right.
    is_plain = re.fullmatch(r"[\w |()^$-]+", pattern)
    for part in [pattern, *(re.findall(r"[\w -]+", pattern) if is_plain else ())]:
        if not any(re.search(part, choice) for choice in choices):
            raise PathError(f"{part!r} matches nothing that comes out; {_suggest(part, choices)}")


def _field(kinds: Kinds, name: str) -> Kinds:
    if found := [kind.fields[name] for kind in kinds if name in kind.fields]:
        return _distinct(found)
    if names := [field for kind in kinds for field in kind.fields]:
        raise PathError(f"{name!r} never comes out; {_suggest(name, names)}")
    hint = "; put [*] or [0] before it" if kinds[0].type == "list" else ""
    raise PathError(f"{name!r} is not a field of a {kinds[0].type}{hint}")


def _items(kinds: Kinds, position: int, node: object) -> Kinds:
    lists = _of_type(kinds, "list", node)
    if long_enough := [kind for kind in lists if kind.most is None or position < kind.most]:
        return _members(long_enough, node)
    raise PathError(f"{node} is past the end of a list of at most {lists[0].most}")


def _length(kinds: Kinds) -> Kind:
    if not all(kind.countable for kind in kinds):
        raise PathError("`len` measures each match and does not count them; use count>=")
    return NUMBER


def _members(kinds: Kinds, node: object) -> Kinds:
    if members := _distinct(member for kind in kinds for member in kind.members):
        return members
    raise PathError(f"{node} needs a list or an object, but finds a {kinds[0].type}")


def _of_type(kinds: Kinds, wanted: str, user: object) -> Kinds:
    if found := [kind for kind in kinds if kind.type == wanted]:
        return found
    given = " or ".join(sorted({kind.type for kind in kinds})) or "nothing"
    raise PathError(f"{user} needs type {wanted}, but the path gives {given}")


def _bound(kinds: Kinds) -> float | None:
    bounds = [kind.most for kind in kinds if kind.type == "number"]
    return None if None in bounds else max(most or 0 for most in bounds)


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
