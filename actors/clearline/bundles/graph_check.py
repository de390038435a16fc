"""An ONNX graph can name other files. It may name only those of its own bundle."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from clearline.errors import ModelError


def parse_graph(path: Path) -> onnx.ModelProto:
    """Without the weights that it keeps in other files."""
    with suppress(DecodeError):
        if (model := onnx.ModelProto.FromString(path.read_bytes())).HasField("graph"):
            return model
    raise ModelError("GRAPH_INVALID", f"{path.name} is not an ONNX model; export it as ONNX first")


def check_graph(graph: Path, declared: Collection[Path]) -> None:
    for part in _parts(parse_graph(graph)):
        if isinstance(part, onnx.TensorProto):
            _check_tensor(part, graph.parent, declared)
        elif isinstance(part, onnx.NodeProto) and part.op_type == "EPContext":
            raise ModelError("GRAPH_INVALID", f"{graph.name} loads compiled code (EPContext)")


def _parts(message: Message) -> Iterator[Message]:
    """Every message at any depth, so that no place that can hold a tensor is forgotten."""
    yield message
    if isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from _parts(child)


def _check_tensor(tensor: onnx.TensorProto, directory: Path, declared: Collection[Path]) -> None:
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return
    named = [os.fsdecode(entry.value) for entry in tensor.external_data if entry.key == "location"]
    for location in named or [""]:
        # ONNX Runtime reads a location that starts with `*` as an address in memory.
        if location.startswith(("/", "*")) or directory / location not in declared:
            raise ModelError(
                "EXTERNAL_DATA_UNSAFE",
                f"the tensor {tensor.name!r} is kept in {location!r}, "
                "which is not one of the bundle's declared files",
            )
