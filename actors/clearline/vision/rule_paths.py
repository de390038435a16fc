"""JSONPath for decision rules. Ordinary paths skip the library's bookkeeping, for speed."""

import operator
import re
import warnings
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any

from jsonpath_ng import jsonpath
from jsonpath_ng.exceptions import JSONPathError
from jsonpath_ng.ext import filter as filters
from jsonpath_ng.ext.parser import parse
from jsonpath_ng.ext.string import DefintionInvalid

Step = Callable[[Any], Collection[Any]]  # from a JSON value to the values that it selects

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    ">": operator.gt,
    "<=": operator.le,
    "<": operator.lt,
    "==": operator.eq,
    "!=": operator.ne,
}
_ALIKE: dict[type, tuple[type, ...]] = {str: (str,), int: (int, float), float: (int, float)}

# Bundles may use spellings such as `&`, which still work, and an operator cannot change a bundle.
warnings.filterwarnings("ignore", message="V2DEP", category=DeprecationWarning)


class PathError(ValueError):
    """A path that cannot be parsed or followed."""


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@lru_cache(maxsize=4096)
def parse_path(path: str) -> Any:
    if not (2 <= len(path) <= 512 and path.startswith("$")):
        raise PathError(f"path {path[:512]!r} must start with $ and have 2 to 512 characters")
    try:
        return parse(path)
    except (JSONPathError, DefintionInvalid, re.error, RecursionError) as error:
        hint = "" if path.isascii() else " (quote names with accents, as in ['défaut'])"
        raise PathError(f"path {path} is malformed: {str(error).strip()}{hint}") from error


def find(path: str, document: Any) -> list[Any]:
    """The values that the path matches, in the library's order."""
    steps = _compile(path)
    if steps is None:
        try:
            return [match.value for match in parse_path(path).find(document)]
        except AssertionError:  # the library's only word for it
            raise PathError(f"path {path} cannot be followed: the root has no parent") from None
        except (JSONPathError, re.error, TypeError, ArithmeticError, NotImplementedError) as error:
            raise PathError(f"path {path} cannot be followed: {error}") from error
    values = [document]
    for step in steps:
        values = [selected for value in values for selected in step(value)]
    return values


def steps_of(path: str) -> list[Any] | None:
    """The selectors after `$`, if the path is a plain chain of them."""
    node, steps = parse_path(path), []
    while type(node) is jsonpath.Child:
        steps.append(node.right)
        node = node.left
    return steps[::-1] if type(node) is jsonpath.Root else None


@lru_cache(maxsize=4096)
def _compile(path: str) -> list[Step] | None:
    nodes = steps_of(path) or []
    steps = [step for node in nodes if (step := _step(node))]
    return steps if 0 < len(steps) == len(nodes) else None


def _step(node: Any) -> Step | None:
    match node:
        case jsonpath.Fields(fields=[name]):
            return lambda value: (value[name],) if type(value) is dict and name in value else ()
        case jsonpath.Index(indices=[at]):
            return lambda value: (
                (value[at],) if type(value) is list and -len(value) <= at < len(value) else ()
            )
        case jsonpath.Wildcard():
            return _members
        case filters.Filter(expressions=expressions):
            tests = [test for expression in expressions if (test := _test(expression))]
            return partial(_filtered, tests) if len(tests) == len(expressions) else None
    return None


def _members(value: Any) -> Collection[Any]:
    return value.values() if type(value) is dict else value if type(value) is list else ()


def _filtered(tests: list[Callable[[Any], bool]], value: Any) -> Collection[Any]:
    members = _members(value)
    for test in tests:
        members = list(filter(test, members))
    return members


def _test(expression: Any) -> Callable[[Any], bool] | None:
    """A filter's `@.field OP literal`. Operands of unlike types are left to the library."""
    match expression:
        case filters.Expression(
            target=jsonpath.Child(left=left, right=jsonpath.Fields(fields=[name])),
            op=str(op),
            value=literal,
        ) if type(left) is jsonpath.This and op in COMPARISONS and type(literal) in _ALIKE:
            compare, alike = COMPARISONS[op], _ALIKE[type(literal)]
        case _:
            return None

    def test(member: Any) -> bool:
        if type(member) is dict and type(found := member.get(name)) in alike:
            return compare(found, literal)
        return bool(expression.find(member))

    return test
