"""An ONNX graph under construction, whose floats carry the model's integers."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from clearline.bundles.espdl.reader import Port, corrupt

MAX_CONSTANT_BYTES = 512 << 20
MAX_ELEMENTS = 1 << 24  # in any one value


class Value(NamedTuple):
    name: str
    exponent: int
    rank: int
    channels_first: bool = False  # as ONNX convolves; the file has channels last


class Builder:
    def __init__(self) -> None:
        opset = [helper.make_opsetid("", 13)]
        self._model = onnx.ModelProto(ir_version=7, opset_import=opset)
        self._graph = self._model.graph
        self._graph.name = "espdl"
        self._constant_bytes = 0

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"espdl/{len(self._graph.node)}/{operator}"
        self._graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, values: ArrayLike, dtype: str = "float32") -> str:
        array = np.asarray(values, dtype)
        self._constant_bytes += array.nbytes
        if self._constant_bytes > MAX_CONSTANT_BYTES:
            raise ValueError(f"its weights pass {MAX_CONSTANT_BYTES >> 20} MiB")
        name = f"espdl/constant/{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def first(self, value: Value) -> str:
        """The value with channels first."""
        if value.channels_first:
            return value.name
        last = value.rank - 1
        return self.node("Transpose", value.name, perm=[0, last, *range(1, last)])

    def last(self, value: Value) -> str:
        """The value with channels last."""
        if not value.channels_first:
            return value.name
        return self.node("Transpose", value.name, perm=[0, *range(2, value.rank), 1])

    def requantise(self, name: str, scale: float) -> str:
        """Scale, round half up and saturate. ONNX's own rounding is half to even."""
        scaled = self.node("Mul", name, self.constant(scale))
        return self.floor(self.node("Add", scaled, self.constant(0.5)))

    def floor(self, name: str, lowest: int = -128) -> str:
        return self.node(
            "Clip", self.node("Floor", name), self.constant(lowest), self.constant(127)
        )

    def input(self, name: str, port: Port) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT8, port.shape))
        return self.node("Cast", name, to=TensorProto.FLOAT)

    def finish(self, outputs: Mapping[str, Port], values: Mapping[str, Value]) -> onnx.ModelProto:
        for name, port in outputs.items():
            cast = helper.make_node("Cast", [self.last(values[name])], [name], to=TensorProto.INT8)
            self._graph.node.append(cast)
            self._graph.output.append(
                helper.make_tensor_value_info(name, TensorProto.INT8, port.shape)
            )
        self._check()
        return self._model

    def _check(self) -> None:
        """Every shape must follow from the inputs and be modest, before a runtime allocates it."""
        try:
            onnx.checker.check_model(self._model)
            inferred = onnx.shape_inference.infer_shapes(self._model, strict_mode=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise corrupt(str(error).splitlines()[0]) from error
        for value in inferred.graph.value_info:
            shape = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
            if min(shape, default=0) < 1 or math.prod(shape) > MAX_ELEMENTS:
                raise corrupt(f"a value would have the shape {shape}")
