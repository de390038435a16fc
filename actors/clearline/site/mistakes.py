"""A mistake in a site file, worded so that its author can mend it."""

import difflib
import re
from collections.abc import Collection
from typing import Any

from msgspec import ValidationError, inspect

from clearline.errors import ClearlineError
from clearline.records import cause_and_place
from clearline.site.config import SiteConfig

_MOVED_KEYS = {
    "component": "put the keys of `component.global` at the top, and its `instances` in `routes`",
    "global": "put its keys at the top of the file",
    "instances": "list the routes in `routes`",
    "modelRef": 'name the model with `model`, as "id" or "id@version"',
    "messaging": "set the broker in `bus`",
    "$secret": 'a secret is {env = "NAME"} or {file = "path"}',
}
_TYPE_WORDS = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
    "null": "nothing",
}


class Mistake(ClearlineError):
    def __init__(self, code: str, key: str, problem: str) -> None:
        super().__init__(code, f"{key}: {problem}" if key else problem)


def suggest(word: str, known: Collection[str]) -> str:
    plain = {_plain(name): name for name in known}
    if close := difflib.get_close_matches(_plain(word[:100]), plain, n=1, cutoff=0.7):
        return f"did you mean `{plain[close[0]]}`?"
    return "use one of " + ", ".join(f"`{name}`" for name in known)


def explain(error: ValidationError, document: object) -> Mistake:
    """Reword msgspec's complaint. Of the values, only a misspelt choice is ever repeated."""
    problem, place = cause_and_place(error)
    key = place.lstrip(".")
    kinds, value = _follow(key, document)
    if field := re.fullmatch(
        r"Object (contains unknown|missing required) field `(.*)`", problem, re.S
    ):
        name = field[2][:100]
        key = f"{key}.{name}".lstrip(".")
        if field[1] == "contains unknown":
            problem = f"unknown key; {_MOVED_KEYS.get(name) or suggest(name, _keys(kinds))}"
        else:
            choices = _choices(_follow(key, document)[0])
            problem = "missing; " + (suggest("", choices) if choices else "this key is required")
    elif choices := _choices(kinds):
        problem = (
            f"not an allowed value; {suggest(value if isinstance(value, str) else '', choices)}"
        )
    else:
        problem = _reword(problem, key, value)
    return Mistake("SCHEMA_INVALID", key, problem)


def _reword(problem: str, key: str, value: object) -> str:
    if "matching regex" in problem:
        if key.endswith("digest"):
            return "write `sha256:` and 64 lower-case hex digits"
        return "use lower-case letters and digits, joined by single hyphens, as in `cam-01`"
    if key.endswith(".credentials"):
        return _MOVED_KEYS["$secret"]
    if problem.startswith("Expected `str") and not isinstance(value, str | list | dict | None):
        return "expected text; put the value in quotes"
    problem = problem.replace(" | null", "").replace("Expected", "expected")
    return re.sub(r"`([\w |]+)`", _in_words, problem)


def _in_words(types: re.Match[str]) -> str:
    return " or ".join(_TYPE_WORDS.get(name, name) for name in types[1].split(" | "))


def _follow(key: str, document: object) -> tuple[list[inspect.Type], object]:
    """The types that may stand at `key`, and the value that does."""
    kinds, value = [inspect.type_info(SiteConfig)], document
    for name, index in re.findall(r"(\w+)|\[(\d+)\]", key.removesuffix("[...]")):
        if index:
            kinds = [kind.item_type for kind in kinds if isinstance(kind, inspect.VarTupleType)]
            value = _child(value, int(index))
        else:
            kinds, value = _field_types(kinds, name), _child(value, name)
        kinds = [one for kind in kinds for one in getattr(kind, "types", [kind])]
        if isinstance(value, dict):
            kinds = [k for k in kinds if getattr(k, "tag", None) == value.get("kind", "")] or kinds
    return kinds, value


def _child(value: Any, step: str | int) -> object:
    try:
        return value[step]
    except (LookupError, TypeError):
        return None


def _field_types(kinds: list[inspect.Type], name: str) -> list[inspect.Type]:
    structs = [kind for kind in kinds if isinstance(kind, inspect.StructType)]
    if tags := tuple(str(struct.tag) for struct in structs if struct.tag_field == name):
        return [inspect.LiteralType(tags)]
    return [field.type for s in structs for field in s.fields if field.encode_name == name]


def _keys(kinds: list[inspect.Type]) -> list[str]:
    return [f.encode_name for k in kinds if isinstance(k, inspect.StructType) for f in k.fields]


def _choices(kinds: list[inspect.Type]) -> list[str]:
    return [str(value) for k in kinds if isinstance(k, inspect.LiteralType) for value in k.values]


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
