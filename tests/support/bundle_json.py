"""Small `bundle.json` bundles around ONNX graphs whose answers can be worked out."""

import hashlib
import json

import numpy as np
from onnx import helper

ONNX_RUNTIME = {"backend": "onnxruntime", "version": "1.17", "target": "any"}


def port(dtype, shape, exponents=(), adapter=None, **options):
    described = {"dtype": dtype, "shape": list(shape), "exponents": list(exponents)}
    return described | ({"adapter": {"type": adapter, "options": options}} if adapter else {})


def graph_of(nodes, inputs, outputs):
    def values(ports):
        for name, one in ports.items():
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(one["dtype"]))
            yield helper.make_tensor_value_info(name, kind, one["shape"])

    graph = helper.make_graph(nodes, "test", list(values(inputs)), list(values(outputs)))
    opset = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, ir_version=8, opset_imports=opset).SerializeToString()


def write_bundle_json(directory, model, assets=None, **keys):
    directory.mkdir(parents=True, exist_ok=True)
    assets = assets or {}
    for name, data in {"model.bin": model, **assets}.items():
        (directory / name).write_bytes(data)
    manifest = {
        "schema": 1,
        "id": directory.name,
        "version": "1.0",
        "runtime": ONNX_RUNTIME,
        "model": {"file": "model.bin", "sha256": hashlib.sha256(model).hexdigest()},
        "assets": {name: hashlib.sha256(data).hexdigest() for name, data in assets.items()},
        "result": {"type": "raw"},
    }
    (directory / "bundle.json").write_text(json.dumps(manifest | keys))
    return directory / "bundle.json"


def adder(directory, length=4, adapter="tensor", **keys):
    """`sum` is `a` plus `b`."""
    inputs = {name: port("int32", [length], [0], adapter) for name in "ab"}
    outputs = {"sum": port("int32", [length], [0])}
    model = graph_of([helper.make_node("Add", ["a", "b"], ["sum"])], inputs, outputs)
    return write_bundle_json(directory, model, **{"inputs": inputs, "outputs": outputs} | keys)


def colour_classifier(directory, labels=b"red\ngreen\nblue\n", activation="softmax", **image):
    """Each logit is a channel's mean level divided by 50."""
    image = {"layout": "NHWC", "color": "RGB", "resize": "stretch", "std": [50]} | image
    inputs = {"picture": port("float32", [1, 8, 8, 3], [], "image", **image)}
    outputs = {"logits": port("float32", [1, 3])}
    mean = helper.make_node("ReduceMean", ["picture"], ["logits"], axes=[1, 2], keepdims=0)
    options = {"tensor": "logits", "labels": "labels.txt", "activation": activation, "top": 2}
    return write_bundle_json(
        directory,
        graph_of([mean], inputs, outputs),
        {"labels.txt": labels},
        inputs=inputs,
        outputs=outputs,
        result={"type": "classification", "options": options},
    )
