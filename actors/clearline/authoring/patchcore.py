"""The graphs of a taught model: an image's patches, and each one's distance to a good patch."""

import numpy as np
import onnx
from onnx import shape_inference
from onnx.utils import Extractor

from clearline.authoring.coreset import Vectors
from clearline.authoring.graphs import GraphBuilder, modernised
from clearline.bundles.model import Port
from clearline.errors import ModelError

STRIDE = 8  # pixels from one patch to the next

_PATCHES = Port("patches", "float32", ("N", "rows", "columns", "features"))


def patch_graph(backbone: onnx.ModelProto, image: Port) -> onnx.ModelProto:
    """The backbone's features at strides 8 and 16, each blurred a little, side by side."""
    backbone = shape_inference.infer_shapes(modernised(backbone))
    stages = _stage_ends(backbone)
    graph = GraphBuilder("patches", Extractor(backbone).extract_model([image.name], stages))
    fine, coarse = (
        graph.add(
            "AveragePool",
            graph.add("Cast", stage, to=onnx.TensorProto.FLOAT),
            kernel_shape=[3, 3],
            pads=[1] * 4,
        )
        for stage in stages
    )
    coarse = graph.add("Resize", coarse, "", np.array([1, 1, 2, 2], np.float32), mode="nearest")
    both = graph.add("Concat", fine, coarse, axis=1)
    graph.add("Transpose", both, perm=[0, 2, 3, 1], output=_PATCHES.name)
    return graph.build([image], [_PATCHES])


def distance_graph(
    patches: onnx.ModelProto, bank: Vectors, image: Port, output: Port
) -> onnx.ModelProto:
    """Adds the distance from each patch to the nearest in the bank."""
    # |p - b|² = |p|² - 2 p·b + |b|², which keeps its precision once both are centred.
    centre = bank.mean(axis=0)
    bank = bank - centre
    graph = GraphBuilder("distances", patches)
    centred = graph.add("Sub", _PATCHES.name, centre)
    to_each = graph.add("Add", graph.add("MatMul", centred, -2 * bank.T), np.square(bank).sum(1))
    squared = graph.add(
        "Add", graph.reduce("ReduceMin", to_each, 3), graph.reduce("ReduceSumSquare", centred, 3)
    )
    distances = graph.add("Sqrt", graph.add("Abs", squared))
    graph.add("Transpose", distances, perm=[0, 3, 1, 2], output=output.name)
    return graph.build([image], [output])


def _stage_ends(backbone: onnx.ModelProto) -> list[str]:
    """The last tensors at strides 8 and 16: those that the next strided convolution halves."""
    strides: dict[str, int] = {}  # by tensor; any that is absent is at stride 1
    ends: dict[int, str] = {}
    for node in backbone.graph.node:
        before = max((strides.get(name, 1) for name in node.input), default=1)
        step = next((item.ints[-1] for item in node.attribute if item.name == "strides"), 1)
        if step > 1:
            ends.setdefault(before, node.input[0])
        strides.update(dict.fromkeys(node.output, before * step))
    if not ends.keys() >= {STRIDE, 2 * STRIDE}:
        message = "a backbone needs convolutional stages at strides 8, 16 and 32, as ResNet has"
        raise ModelError("GRAPH_UNSUPPORTED", message)
    return [ends[STRIDE], ends[2 * STRIDE]]
