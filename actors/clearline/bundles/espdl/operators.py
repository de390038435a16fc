"""Each supported operator in ONNX terms. Sums are exact below 2^24."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from clearline.bundles.espdl.builder import Builder, Value
from clearline.bundles.espdl.reader import Graph, Node, Tensor, unsupported
from clearline.bundles.espdl.weights import onnx_order

MAX_EXTENT = 1024  # of a kernel, stride, dilation, padding or enlargement


class Operation:
    """One node, with what its operator needs to know of the graph."""

    def __init__(self, node: Node, graph: Graph, values: dict[str, Value], onnx: Builder) -> None:
        self.node = node
        self.onnx = onnx
        self.constants = graph.constants
        self._values = values
        (self.output,) = node.outputs
        self.exponent = only_exponent(graph.exponents[self.output])

    def value(self, position: int = 0) -> Value:
        name = self.node.inputs[position]
        if name in self._values:
            return self._values[name]
        tensor = self.constant(position, "int8")
        exponent = only_exponent(tensor.exponents)
        return Value(self.onnx.constant(tensor.values), exponent, tensor.values.ndim)

    def constant(self, position: int, dtype: str) -> Tensor:
        tensor = self.constants[self.node.inputs[position]]
        if tensor.values.dtype != dtype:
            raise unsupported(f"{self.node.operator} with a {tensor.values.dtype} constant")
        return tensor

    def has_input(self, position: int) -> bool:
        return any(self.node.inputs[position : position + 1])

    def choice(self, name: str, *supported: object) -> Any:
        """An attribute with few supported values, of which the first is its default."""
        value = self.node.attributes.get(name, supported[0])
        if value not in supported:
            raise unsupported(f"{self.node.operator} with {name} = {value!r}")
        return value

    def extents(self, *names: str) -> dict[str, tuple[int, ...]]:
        given = {name: self.node.attributes[name] for name in names if name in self.node.attributes}
        for name, sizes in given.items():
            least = 0 if name == "pads" else 1
            if not all(least <= size <= MAX_EXTENT for size in sizes):
                raise ValueError(f"{name} is out of range")
        return given

    def scale(self, exponent: int) -> float:
        """The factor that takes a value with this exponent to the output's."""
        if abs(exponent - self.exponent) > 64:
            raise ValueError("its exponents are too far apart")
        return 2.0 ** (exponent - self.exponent)

    def result(self, name: str, rank: int, *, channels_first: bool = False) -> Value:
        return Value(name, self.exponent, rank, channels_first)


def only_exponent(exponents: tuple[int, ...]) -> int:
    if len(exponents) != 1:
        raise unsupported(f"{len(exponents)} exponents for one tensor")
    return exponents[0]


def _affine(op: Operation, *, depthwise: bool = False) -> tuple[NDArray[Any], NDArray[Any], int]:
    """Weights, bias and the lowest output."""
    stored = op.constant(1, "int8")
    weights = onnx_order(stored, depthwise=depthwise)
    bias = op.constant(2, "int32").values if op.has_input(2) else np.zeros(len(weights))
    scale = op.scale(op.value().exponent + only_exponent(stored.exponents))
    lowest = 0 if op.choice("activation", "Linear", "Relu") == "Relu" else -128
    # Scaling by a power of two is exact, so it is folded in with the half that rounds.
    return weights * scale, bias.reshape(len(weights)) * scale + 0.5, lowest


def _conv(op: Operation) -> Value:
    x, group = op.value(), op.node.attributes.get("group", 1)
    weights, bias, lowest = _affine(op, depthwise=group != 1)
    op.choice("auto_pad", "NOTSET")
    if group != 1 and weights.shape[:2] != (group, 1):
        raise unsupported(f"Conv in {group} groups that is not depthwise")
    op.choice("kernel_shape", weights.shape[2:])
    window = op.extents("strides", "dilations", "pads")
    operands = op.onnx.first(x), op.onnx.constant(weights), op.onnx.constant(bias)
    sums = op.onnx.node("Conv", *operands, group=int(group), **window)
    return op.result(op.onnx.floor(sums, lowest), x.rank, channels_first=True)


def _gemm(op: Operation) -> Value:
    for name, plain in (("alpha", 1), ("beta", 1), ("transA", 0), ("transB", 0)):
        op.choice(name, plain)
    x, (weights, bias, lowest) = op.value(), _affine(op)
    matrix = op.onnx.constant(weights.reshape(weights.shape[:2]).T)
    products = op.onnx.node("MatMul", op.onnx.last(x), matrix)
    sums = op.onnx.node("Add", products, op.onnx.constant(bias))
    return op.result(op.onnx.floor(sums, lowest), x.rank)


def look_up(op: Operation) -> Value:
    x, table = op.value(), op.constants[op.node.attributes["lut"]].values
    if table.dtype != np.int8 or table.size != 256:
        raise unsupported(f"{op.node.operator} with a table that is not 256 int8 values")
    # Rolled, the table is indexed by the value itself: a negative index counts from the end.
    rolled = op.onnx.constant(np.roll(table.ravel(), 128))
    found = op.onnx.node("Gather", rolled, op.onnx.node("Cast", x.name, to=TensorProto.INT32))
    return op.result(found, x.rank, channels_first=x.channels_first)


def _mul(op: Operation) -> Value:
    a, b = op.value(0), op.value(1)
    product = op.onnx.node("Mul", op.onnx.last(a), op.onnx.last(b))
    rounded = op.onnx.requantise(product, op.scale(a.exponent + b.exponent))
    return op.result(rounded, max(a.rank, b.rank))


def _add(op: Operation) -> Value:
    a, b = op.value(0), op.value(1)
    if not a.exponent == b.exponent == op.exponent:
        raise unsupported("Add with differing exponents")
    total = op.onnx.node("Add", op.onnx.last(a), op.onnx.last(b))
    return op.result(op.onnx.floor(total), max(a.rank, b.rank))


def _requantize(op: Operation) -> Value:
    x = op.value()
    rounded = op.onnx.requantise(x.name, op.scale(x.exponent))
    return op.result(rounded, x.rank, channels_first=x.channels_first)


def _average(op: Operation, **window: Any) -> Value:
    x = op.value()
    mean = op.onnx.node(op.node.operator, op.onnx.first(x), **window)
    return op.result(op.onnx.requantise(mean, op.scale(x.exponent)), x.rank, channels_first=True)


def _average_pool(op: Operation) -> Value:
    op.choice("auto_pad", "NOTSET")
    op.choice("ceil_mode", 0)
    window = op.extents("kernel_shape", "strides", "pads")
    return _average(op, count_include_pad=op.choice("count_include_pad", 0, 1), **window)


def _resize(op: Operation) -> Value:
    method = {
        "mode": "nearest",
        "nearest_mode": "floor",
        "coordinate_transformation_mode": "asymmetric",
    }
    for name, supported in method.items():
        op.choice(name, supported)
    if not op.has_input(2):
        raise unsupported("Resize without scales")
    x, scales = op.value(), op.constant(2, "float32").values
    if not ((scales > 0) & (scales <= MAX_EXTENT)).all():
        raise ValueError("scales are out of range")
    resized = op.onnx.node("Resize", op.onnx.first(x), "", op.onnx.constant(scales), **method)
    return op.result(resized, x.rank, channels_first=True)


def _concat(op: Operation) -> Value:
    parts = [op.onnx.last(op.value(position)) for position in range(len(op.node.inputs))]
    joined = op.onnx.node("Concat", *parts, axis=op.node.attributes["axis"])
    return op.result(joined, op.value().rank)


def _transpose(op: Operation) -> Value:
    x, order = op.value(), op.node.attributes["perm"]
    if sorted(order) != list(range(x.rank)):
        raise ValueError("perm does not list each axis once")
    return op.result(op.onnx.node("Transpose", op.onnx.last(x), perm=order), x.rank)


def _flatten(op: Operation) -> Value:
    axis = op.node.attributes.get("axis", 1)
    return op.result(op.onnx.node("Flatten", op.onnx.last(op.value()), axis=axis), 2)


def _slice(op: Operation) -> Value:
    x = op.value()
    bounds = [
        op.onnx.constant(op.constants[name].values, "int64") if name else ""
        for name in op.node.inputs[1:]
    ]
    return op.result(op.onnx.node("Slice", op.onnx.last(x), *bounds), x.rank)


OPERATORS: dict[str, Callable[[Operation], Value]] = {
    "Add": _add,
    "AveragePool": _average_pool,
    "Concat": _concat,
    "Conv": _conv,
    "Flatten": _flatten,
    "Gemm": _gemm,
    "GlobalAveragePool": _average,
    "Mul": _mul,
    "RequantizeLinear": _requantize,
    "Resize": _resize,
    "Slice": _slice,
    "Transpose": _transpose,
}
