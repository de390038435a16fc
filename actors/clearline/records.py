"""The base of every typed record, and its JSON form."""

from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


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


_encoder = msgspec.json.Encoder(enc_hook=Path.__fspath__)
