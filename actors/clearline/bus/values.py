"""Protobuf messages to and from plain values: dicts with camelCase keys, lists and scalars."""

import math
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

_INT64 = range(-(2**63), 2**63)
_UINT64 = range(2**64)


def fill(message: Any, plain: Any) -> None:
    """Set a message's fields. A key with no field of its own travels in `extra`."""
    if message.DESCRIPTOR.name == "EcValue":
        _fill_value(message, plain)
        return
    message.SetInParent()
    fields = message.DESCRIPTOR.fields_by_camelcase_name
    for key, value in plain.items():
        if key not in fields:
            _fill_value(message.extra[key], value)
        elif value is not None:
            _fill_field(message, fields[key], value)


def read(message: Any) -> Any:
    """The inverse of `fill`. Raises ValueError for NaN and infinity."""
    if message.DESCRIPTOR.name == "EcValue":
        return _read_value(message)
    plain = {
        field.camelcase_name: _read_field(field, value) for field, value in message.ListFields()
    }
    return plain.pop("extra", {}) | plain


def _fill_field(message: Any, field: FieldDescriptor, value: Any) -> None:
    if field.message_type is None:
        setattr(message, field.name, value)
        return
    target = getattr(message, field.name)
    if field.message_type.GetOptions().map_entry:
        for key, item in value.items():
            _fill_value(target[key], item)
    elif field.is_repeated:
        for item in value:
            fill(target.add(), item)
    else:
        fill(target, value)


def _read_field(field: FieldDescriptor, value: Any) -> Any:
    if field.message_type is None:
        return value
    if field.message_type.GetOptions().map_entry:
        return {key: item if type(item) is str else read(item) for key, item in value.items()}
    return [read(item) for item in value] if field.is_repeated else read(value)


def _fill_value(target: Any, value: Any) -> None:  # noqa: C901  (one flat case per type)
    # Every leaf of every result passes here, so the commonest types come first.
    kind = type(value)
    if kind is str:
        target.string_value = value
    elif kind is float and math.isfinite(value):
        target.double_value = value
    elif kind is dict:
        target.map_value.SetInParent()
        fields = target.map_value.fields
        for key, item in value.items():
            _fill_value(fields[key], item)
    elif kind is int and value in _INT64:
        target.int_value = value
    elif kind is bool:
        target.bool_value = value
    elif kind is list or kind is tuple:
        target.list_value.SetInParent()
        add = target.list_value.values.add
        for item in value:
            _fill_value(add(), item)
    elif kind is bytes:
        target.bytes_value = value
    elif kind is int and value in _UINT64:
        target.uint_value = value
    elif value is None or kind in (float, int):  # a number that has no form here is null
        target.null_value = 0
    else:
        raise TypeError(f"an envelope cannot carry a {kind.__name__}")


def _read_value(source: Any) -> Any:
    match source.WhichOneof("kind"):
        case None | "null_value":
            return None
        case "map_value":
            return {key: _read_value(item) for key, item in source.map_value.fields.items()}
        case "list_value":
            return [_read_value(item) for item in source.list_value.values]
        case "double_value" if not math.isfinite(source.double_value):
            raise ValueError("a number is NaN or infinite")
        case scalar:
            return getattr(source, scalar)
