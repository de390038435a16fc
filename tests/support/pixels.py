"""Cases for the path that normalises on the device, shared by the CPU's tests and the GPU's."""

import numpy as np
from onnx import TensorProto
from onnx.helper import make_node

from tests.support.cells import staged, work_on
from tests.support.graphs import SIDE, make_graph, write_bundle
from tests.support.pictures import encode

IMAGENET = {"scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
ECHOES = {
    "stretched": {},
    "letterboxed": {"resize": {"mode": "letterbox", "padColor": [114, 0, 255]}},
    "cropped, in BGR": {"resize": {"mode": "centerCrop"}, "colorOrder": "BGR"},
    "channels last": {"layout": "NHWC"},
    "half precision": {"dtype": "float16"},
    "not normalised": {"scale": 1, "mean": 0, "std": 1},
    "a fixed batch": {"batch": 4},
    "no batch axis": {"batch": None},
}


def echo_model(directory, batch="N", resize=None, **preprocess):
    """Its output `echo` is the tensor that it was given."""
    last, half = preprocess.get("layout") == "NHWC", preprocess.get("dtype") == "float16"
    batch_axis = [batch] if batch else []
    image = batch_axis + ([SIDE, SIDE, 3] if last else [3, SIDE, SIDE])
    nodes = [
        make_node("Identity", ["input"], ["echo"]),
        make_node("ReduceMax", ["input"], ["logits"], axes=[-2, -3 if last else -1], keepdims=0),
    ]
    outputs = {"logits": [*batch_axis, 3], "echo": image}
    dtype = TensorProto.FLOAT16 if half else TensorProto.FLOAT
    resize = {"mode": "stretch", "width": SIDE, "height": SIDE} | (resize or {})
    bundle = write_bundle(
        directory,
        make_graph("echo", nodes, outputs, image=image, dtype=dtype),
        preprocess=IMAGENET | {"resize": resize} | preprocess,
        familyParams={"numClasses": 3, "outputName": "logits"},
    )
    return staged(bundle)


def mixed_work(count):
    """Noise in colour, grey and 16-bit grey in turn, each of a size of its own."""
    random, items = np.random.default_rng(count), []
    for number in range(count):
        channels, dtype = [((3,), np.uint8), ((), np.uint8), ((), np.uint16)][number % 3]
        shape = (*random.integers(20, 60, 2), *channels)
        noise = random.integers(0, np.iinfo(dtype).max, shape, dtype)
        items.append(work_on(encode(noise), detailed=True))
    return items


def assert_echoed(model, items, outcomes):
    """Each item reached the graph as the very tensor that the CPU makes of it."""
    for item, answer in zip(items, outcomes, strict=True):
        expected = model.adapter.prepare(item.inputs).feeds["input"]
        np.testing.assert_array_equal(answer.detail.tensors["echo"], expected, strict=True)
