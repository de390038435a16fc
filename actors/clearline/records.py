"""The base of every typed record, and its JSON form."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

T = TypeVar("T")

Positive = Annotated[int, msgspec.Meta(ge=1)]
Sha256 = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def camel_case(name: str) -> str:
    first, *rest = name.rstrip("_").split("_")
    return first + "".join("MiB" if word == "mib" else word.title() for word in rest)


class Record(msgspec.Struct, frozen=True, rename=camel_case, omit_defaults=True):
    """Immutable, snake_case in Python and camelCase in JSON. A field at its default is left out."""


class Document(msgspec.Struct, frozen=True, rename=camel_case, forbid_unknown_fields=True):
    """A record that people write, where an unknown key is a mistake."""


def to_json(value: object) -> bytes:
    return _encoder.encode(value)


def to_pretty_json(value: object) -> bytes:
    return msgspec.json.format(to_json(value), indent=2) + b"\n"


def from_json(text: bytes | str, kind: type[T]) -> T:
    return msgspec.json.decode(text, type=kind, dec_hook=lambda _, path: Path(path))


def saved_text(data: bytes) -> str:
    """A file from outside, which may have a byte-order mark. Raises `ValueError`."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save it as UTF-8") from None


def from_saved_json(data: bytes, kind: type[T]) -> T:
    """Raises only `ValueError`."""
    try:
        return msgspec.json.decode(saved_text(data), type=kind)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """An `object_pairs_hook`, since every JSON decoder would take the last of a repeated key."""
    table: dict[str, object] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key[:200]!r} is given twice; keep one")
        table[key] = value
    return table


def flaws(value: object, levels: int, *, finite: bool, at: str = "") -> Iterator[tuple[str, str]]:
    """The place and cause of each unfit value. Nesting past `levels` is a `RecursionError`."""
    match value:
        case list() | dict() if not levels:
            raise RecursionError
        case str() if _NOT_TEXT.search(value):
            yield at, "it holds a NUL or half of a surrogate pair; remove that"
        case float() if finite and not math.isfinite(value):
            yield at, "must be finite"
        case list():
            for index, item in enumerate(value):
                yield from flaws(item, levels - 1, finite=finite, at=f"{at}[{index}]")
        case dict() if not all(isinstance(key, str) for key in value):
            yield at, "every key must be text; put it in quotes"
        case dict():
            for key, item in value.items():
                below = f"{at}.{key[:100]}".removeprefix(".")
                yield from flaws(key, levels, finite=finite, at=at)
                yield from flaws(item, levels - 1, finite=finite, at=below)


def cause_and_place(error: msgspec.ValidationError) -> tuple[str, str]:
    """The place is like `.routes[0].id`, and empty for the document itself."""
    cause, _, place = str(error).partition(" - at `$")
    return cause, place.removesuffix("`")


_encoder = msgspec.json.Encoder(enc_hook=Path.__fspath__)
