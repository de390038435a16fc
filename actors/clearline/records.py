"""The base of every typed record, and its JSON form."""

from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

T = TypeVar("T")

Positive = Annotated[int, msgspec.Meta(ge=1)]
Sha256 = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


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


def from_saved_json(data: bytes, kind: type[T]) -> T:
    """For a file from outside, which may have a byte-order mark. Raises only `ValueError`."""
    try:
        return msgspec.json.decode(data.decode("utf-8-sig"), type=kind)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; save it as UTF-8") from None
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


def cause_and_place(error: msgspec.ValidationError) -> tuple[str, str]:
    """The place is like `.routes[0].id`, and empty for the document itself."""
    cause, _, place = str(error).partition(" - at `$")
    return cause, place.removesuffix("`")


_encoder = msgspec.json.Encoder(enc_hook=Path.__fspath__)
