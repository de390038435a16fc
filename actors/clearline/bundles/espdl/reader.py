"""An `.espdl` file as plain values. Every offset and length in it is distrusted."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table
from numpy.typing import NDArray

from clearline.errors import ModelError

_HEADER_BYTES = {b"EDL1": 12, b"EDL2": 16}
_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
}
_TYPED_DATA_SLOTS = {"float32": 2, "int32": 3, "int64": 5}


class Tensor(NamedTuple):
    values: NDArray[Any]  # shaped by the file's `dims`, which for weights is not their order
    exponents: tuple[int, ...]
    layout: str


class Port(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    exponents: tuple[int, ...]


class Node(NamedTuple):
    name: str
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Graph(NamedTuple):
    nodes: list[Node]
    constants: dict[str, Tensor]
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    exponents: dict[str, tuple[int, ...]]  # of every value that is not a constant
    test_inputs: dict[str, Tensor]
    test_outputs: dict[str, Tensor]


def corrupt(reason: object) -> ModelError:
    return ModelError("GRAPH_INVALID", f"the .espdl file is cut off or corrupt: {reason}")


def unsupported(what: str) -> ModelError:
    return ModelError("GRAPH_UNSUPPORTED", f"the .espdl file uses {what}, which is not supported")


def read(data: bytes) -> Graph:
    try:
        payload = _Payload(_unwrap(data))
        model = _Table(payload, struct.unpack_from("<I", payload.data)[0])
        return _graph(model.table(7))
    except (struct.error, ValueError, TypeError) as error:  # as FlatBuffers reports a wild offset
        raise corrupt(error) from error


def _unwrap(data: bytes) -> bytes:
    magic, encrypted, length = struct.unpack_from("<4sII", data)
    if magic in (b"PDL1", b"PDL2", b"PDL3"):
        raise unsupported("a pack of several models")
    if magic not in _HEADER_BYTES:
        raise corrupt("it does not start with EDL1 or EDL2")
    if encrypted:
        raise unsupported("encryption")
    payload = data[_HEADER_BYTES[magic] :][:length]
    if len(payload) < length:
        raise corrupt(f"{len(payload)} of {length} bytes are there")
    return payload


class _Payload:
    """Offsets may point at one large vector many times over, so reading has an allowance."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._allowance = 4 * len(data)

    def array(self, dtype: str, count: int, start: int) -> NDArray[Any]:
        array = np.frombuffer(self.data, dtype, count, start)
        self._allowance -= array.nbytes
        if self._allowance < 0:
            raise corrupt("it refers to far more data than it holds")
        return array


class _Table:
    """Fields by slot number."""

    def __init__(self, payload: _Payload, position: int) -> None:
        self._payload = payload
        self._table = Table(payload.data, position)

    def scalar(self, slot: int, kind: type = number_types.Int32Flags) -> Any:
        return self._table.GetSlot(4 + 2 * slot, 0, kind)

    def table(self, slot: int) -> "_Table":
        offset = self._table.Offset(4 + 2 * slot)
        if not offset:
            raise corrupt("a table is missing")
        return _Table(self._payload, self._table.Indirect(self._table.Pos + offset))

    def array(self, slot: int, dtype: str) -> NDArray[Any]:
        return self._payload.array(dtype, *self._vector(slot))

    def integers(self, slot: int) -> tuple[int, ...]:
        return tuple(self.array(slot, "int64").tolist())

    def text(self, slot: int) -> str:
        return self.array(slot, "uint8").tobytes().decode()

    def tables(self, slot: int) -> list["_Table"]:
        return [_Table(self._payload, position) for position in self._targets(slot)]

    def texts(self, slot: int) -> list[str]:
        lengths = (
            (at, self._table.Get(number_types.Uint32Flags, at)) for at in self._targets(slot)
        )
        return [self._payload.array("uint8", n, at + 4).tobytes().decode() for at, n in lengths]

    def _vector(self, slot: int) -> tuple[int, int]:
        offset = self._table.Offset(4 + 2 * slot)
        return (self._table.VectorLen(offset), self._table.Vector(offset)) if offset else (0, 0)

    def _targets(self, slot: int) -> list[int]:
        count, start = self._vector(slot)
        offsets = self._payload.array("uint32", count, start).tolist()
        return [start + 4 * index + offset for index, offset in enumerate(offsets)]


def _graph(graph: _Table) -> Graph:
    def tensors(slot: int) -> dict[str, Tensor]:
        return {tensor.text(6): _tensor(tensor) for tensor in graph.tables(slot)}

    inputs, outputs = ({port.text(0): _port(port) for port in graph.tables(s)} for s in (4, 5))
    exponents = {value.text(0): value.integers(3) for value in graph.tables(6)}
    exponents |= {name: port.exponents for name, port in (inputs | outputs).items()}
    nodes = [_node(node) for node in graph.tables(0)]
    return Graph(nodes, tensors(2), inputs, outputs, exponents, tensors(8), tensors(9))


def _node(node: _Table) -> Node:
    attributes = {attribute.text(0): _attribute(attribute) for attribute in node.tables(5)}
    return Node(node.text(2), node.text(3), node.texts(0), node.texts(1), attributes)


def _attribute(attribute: _Table) -> object:
    match attribute.scalar(3):
        case 1:
            return attribute.scalar(4, number_types.Float32Flags)
        case 2:
            return attribute.scalar(5, number_types.Int64Flags)
        case 3:
            return attribute.text(6)
        case 7:
            return attribute.integers(11)
    return None  # no supported operator has one of another type


def _port(value: _Table) -> Port:
    tensor = value.table(1).table(1)
    axes = tensor.table(1).tables(0)
    shape = tuple(axis.table(0).scalar(1, number_types.Int64Flags) for axis in axes)
    return Port(_dtype(tensor.scalar(0)), shape, value.integers(3))


def _tensor(tensor: _Table) -> Tensor:
    if tensor.scalar(10):
        raise unsupported("external data")
    dtype, shape = _dtype(tensor.scalar(1)), tensor.integers(0)
    if len(shape) > 8 or min(shape, default=0) < 0:
        raise corrupt(f"the tensor {tensor.text(6)!r} has an impossible shape")
    values = np.frombuffer(tensor.array(8, "V16"), dtype)  # padded to whole blocks
    if not values.size and dtype in _TYPED_DATA_SLOTS:
        values = tensor.array(_TYPED_DATA_SLOTS[dtype], dtype)
    layout = tensor.text(7).removeprefix("layout ==> ")
    return Tensor(values[: math.prod(shape)].reshape(shape), tensor.integers(13), layout)


def _dtype(code: int) -> str:
    if code not in _DTYPES:
        raise corrupt(f"{code} is not a data type")
    return _DTYPES[code]
