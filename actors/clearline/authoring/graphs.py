"""Reading, writing and extending ONNX graphs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper, version_converter

from clearline.bundles.graph_check import parse_graph
from clearline.bundles.model import Port
from clearline.errors import ModelError

GRAPH = "model.onnx"

_OPSET = 17
_IR_VERSION = 8
_OLDEST_OPSET = 13  # the first with per-channel quantisation and today's Resize


class GraphBuilder:
    """Collects nodes. A tensor is its name; an array among the inputs becomes a constant."""

    def __init__(self, name: str, base: onnx.ModelProto | None = None) -> None:
        self._name = name
        self._base = base or helper.make_model(
            onnx.GraphProto(),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
        )
        self._nodes = list(self._base.graph.node)
        self._constants = list(self._base.graph.initializer)

    def add(
        self, operator: str, *inputs: str | NDArray[Any], output: str = "", **attributes: Any
    ) -> str:
        names = [name if isinstance(name, str) else self._constant(name) for name in inputs]
        node = f"{self._name}/{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output or node], node, **attributes))
        return output or node

    def reduce(self, operator: str, tensor: str, axis: int, output: str = "") -> str:
        if _opset_of(self._base) < 18:  # where `axes` turned from an attribute into an input
            return self.add(operator, tensor, axes=[axis], output=output)
        return self.add(operator, tensor, np.array([axis]), output=output)

    def build(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> onnx.ModelProto:
        graph = helper.make_graph(
            self._nodes,
            self._name,
            [_value_info(port) for port in inputs],
            [_value_info(port) for port in outputs],
            self._constants,
        )
        return helper.make_model(
            graph,
            opset_imports=self._base.opset_import,
            ir_version=max(self._base.ir_version, _IR_VERSION),
            functions=self._base.functions,
        )

    def _constant(self, array: NDArray[Any]) -> str:
        name = f"{self._name}/constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(array, name))
        return name


def read_graph(path: Path) -> tuple[onnx.ModelProto, set[Path]]:
    """A graph with all its weights, and the files beside it that held some of them."""
    model = parse_graph(path)
    external = {
        path.parent / entry.value
        for tensor in model.graph.initializer
        for entry in tensor.external_data
        if entry.key == "location"
    }
    try:
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ModelError("EXTERNAL_DATA_UNSAFE", f"{path}: {error}") from None
    return model, external


def save_graph(model: onnx.ModelProto, directory: Path, *, external: bool = False) -> Path:
    onnx.save(model, directory / GRAPH, save_as_external_data=external, location=f"{GRAPH}.data")
    return directory / GRAPH


def modernised(model: onnx.ModelProto) -> onnx.ModelProto:
    if _opset_of(model) >= _OLDEST_OPSET:
        return model
    try:
        return version_converter.convert_version(model, _OLDEST_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        message = f"export the graph again with opset {_OLDEST_OPSET} or later ({error})"
        raise ModelError("GRAPH_UNSUPPORTED", message) from None


def _opset_of(model: onnx.ModelProto) -> int:
    return max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def _value_info(port: Port) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
    return helper.make_tensor_value_info(port.name, element, port.shape)
