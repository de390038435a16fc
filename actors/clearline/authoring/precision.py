"""A graph in fewer bits. Its inputs and outputs keep their types."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from clearline.authoring.graphs import GRAPH, modernised, save_graph
from clearline.authoring.trial import refusing
from clearline.bundles.model import Tensors

_WEIGHTED = ("Conv", "Gemm", "MatMul")
_STEM_LAYERS = 3


def write_fp16(graph: onnx.ModelProto, directory: Path) -> None:
    with refusing("GRAPH_UNSUPPORTED", "the graph does not convert to float16"):
        half = convert_float_to_float16(graph, keep_io_types=True)
    save_graph(half, directory)


def write_int8(graph: onnx.ModelProto, calibration: Iterator[Tensors], directory: Path) -> None:
    graph = modernised(graph)
    for number, node in enumerate(graph.graph.node):  # the quantiser knows nodes by their names
        node.name = f"{node.op_type}_{number}"
    with refusing("GRAPH_UNSUPPORTED", "the graph does not quantise"), _without_advice():
        quantization.quantize_static(
            graph,
            directory / GRAPH,
            _Reader(calibration),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # or the sums overflow on x86 processors without VNNI
            nodes_to_exclude=_stem(graph) + _tail(graph),
        )


class _Reader:
    def __init__(self, feeds: Iterator[Tensors]) -> None:
        self._feeds = feeds

    def get_next(self) -> Tensors | None:
        return next(self._feeds, None)


@contextmanager
def _without_advice() -> Iterator[None]:
    """The quantiser tells the root logger about its own tools."""

    def is_serious(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    logging.root.addFilter(is_serious)
    try:
        yield
    finally:
        logging.root.removeFilter(is_serious)


def _stem(graph: onnx.ModelProto) -> list[str]:
    """The first layers of a deep graph, whose rounding every later layer would magnify."""
    nodes = graph.graph.node
    weighted = [at for at, node in enumerate(nodes) if node.op_type in _WEIGHTED]
    is_deep = len(weighted) > 4 * _STEM_LAYERS
    return [node.name for node in nodes[: weighted[_STEM_LAYERS]]] if is_deep else []


def _tail(graph: onnx.ModelProto) -> list[str]:
    """The last weighted layers and all after them, where scores and boxes need their precision."""
    trunk: set[str] = set()  # tensors on the way to a weighted layer
    tail = []
    for node in reversed(graph.graph.node):
        in_trunk = not trunk.isdisjoint(node.output)
        if in_trunk or node.op_type in _WEIGHTED:
            trunk.update(node.input)
        if not in_trunk:
            tail.append(node.name)
    return tail
