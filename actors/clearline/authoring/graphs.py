"""Writing ONNX graphs as ordinary expressions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from clearline.bundles.model import Port

OPSET = 17
_IR_VERSION = 8


class GraphBuilder:
    """Collects nodes. A tensor is its name; an array among the inputs becomes a constant."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def add(
        self, operator: str, *inputs: str | NDArray[Any], output: str = "", **attributes: Any
    ) -> str:
        names = [name if isinstance(name, str) else self._constant(name) for name in inputs]
        node = f"{self._name}/{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output or node], node, **attributes))
        return output or node

    def build(
        self, inputs: Sequence[Port], outputs: Sequence[Port], opset: int = OPSET
    ) -> onnx.ModelProto:
        graph = helper.make_graph(
            self._nodes,
            self._name,
            [_value_info(port) for port in inputs],
            [_value_info(port) for port in outputs],
            self._constants,
        )
        imports = [helper.make_opsetid("", opset)]
        return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)

    def _constant(self, array: NDArray[Any]) -> str:
        name = f"{self._name}/constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(array, name))
        return name


def _value_info(port: Port) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
    return helper.make_tensor_value_info(port.name, element, port.shape)
