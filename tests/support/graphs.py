"""Tiny bundles whose answers follow from arithmetic.

Each takes any batch, stretches its picture to 32x32 RGB in 0..1, and is CLEAR for a green
picture and FAIL for a red one. Keyword arguments replace the manifest's top-level keys.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

COLOURS = ["red", "green", "blue"]
SIDE = 32
IMAGE = ["N", 3, SIDE, SIDE]
STRETCH = {"resize": {"mode": "stretch", "width": SIDE, "height": SIDE}, "scale": 1 / 255}


def write_bundle(directory, graph, **manifest_keys):
    """A bundle around an ONNX model, with its ports read from it. Files already there are kept."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "model.onnx").write_bytes(graph.SerializeToString())
    inputs = [_port(value) for value in graph.graph.input]
    manifest = {
        "schemaVersion": 1,
        "modelId": graph.graph.name,
        "version": "1.0",
        "files": _digests(directory),
        "minOnnxRuntime": "1.18",
        "providersPermitted": ["CUDAExecutionProvider", "CPUExecutionProvider"],
        "providerPolicy": "preferListed",
        "inputs": inputs,
        "outputs": [_port(value) for value in graph.graph.output],
        "dynamicBatch": isinstance(inputs[0]["shape"][0], str),
        "family": "classification",
        "familyParams": {"labels": COLOURS},
        "preprocess": STRETCH,
        "decisionRules": {"pass": {"path": "$.family", "op": "exists"}},
        "maxResultItems": 100,
        "estimatedDeviceMiB": 16,
        "transformVersion": "1",
        **manifest_keys,
    }
    (directory / "manifest.json").write_text(json.dumps(manifest, indent=2))
    return directory


def make_graph(name, nodes, outputs, constants=None, image=IMAGE, dtype=TensorProto.FLOAT):
    """A model whose input is called `input`. `outputs` maps names to shapes."""
    graph = helper.make_graph(
        nodes,
        name,
        [helper.make_tensor_value_info("input", dtype, image)],
        [helper.make_tensor_value_info(key, dtype, shape) for key, shape in outputs.items()],
        [numpy_helper.from_array(np.asarray(v), key) for key, v in (constants or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def colour_graph(batch="N"):
    """`logits` are 10 times each channel's mean."""
    nodes = [_channel_means(), make_node("Mul", ["means", "ten"], ["logits"])]
    constants = {"ten": np.float32(10)}
    return make_graph("colour", nodes, {"logits": [batch, 3]}, constants, [batch, *IMAGE[1:]])


def colour_bundle(directory, **manifest_keys):
    """Classifies as red, green or blue. CLEAR if green is best."""
    rules = _rules("$.classes[0].label", "==", value="green")
    keys = {"decisionRules": {**rules, "confidence": "$.classes[0].score"}}
    return write_bundle(directory, colour_graph(), **keys | manifest_keys)


def detection_bundle(directory, **manifest_keys):
    """Finds a box for each colour, scored by its channel's mean, from 0.5. CLEAR without red.

    The boxes are full-height thirds of the picture: red at the left, then green, then blue.
    """
    thirds = [[SIDE * i / 3, 0, SIDE * (i + 1) / 3, SIDE, 0, i] for i in range(3)]
    constants = {
        "last": np.int64([2]),
        "score_column": np.float32([0, 0, 0, 0, 1, 0]),
        "boxes": np.float32(thirds),
    }
    nodes = [
        _channel_means(),
        make_node("Unsqueeze", ["means", "last"], ["column"]),
        make_node("Mul", ["column", "score_column"], ["scores"]),
        make_node("Add", ["scores", "boxes"], ["output"]),
    ]
    keys = {
        "family": "detection",
        "familyParams": {"labels": COLOURS, "decode": "endToEnd", "scoreThreshold": 0.5},
        "decisionRules": _rules("$.detections[?(@.label == 'red')]", "absent"),
    }
    graph = make_graph("thirds", nodes, {"output": ["N", 3, 6]}, constants)
    return write_bundle(directory, graph, **keys | manifest_keys)


def segmentation_bundle(directory, **manifest_keys):
    """Gives each pixel its strongest colour. CLEAR if under a tenth is red."""
    graph = make_graph("strongest", [make_node("Identity", ["input"], ["mask"])], {"mask": IMAGE})
    keys = {
        "family": "segmentation",
        "decisionRules": _rules("$.segments.red.fraction", "<", value=0.1),
    }
    return write_bundle(directory, graph, **keys | manifest_keys)


def anomaly_bundle(directory, **manifest_keys):
    """Its map is the red channel, and its score the map's maximum. CLEAR below 0.5."""
    nodes = [make_node("Gather", ["input", "red"], ["map"], axis=1)]
    graph = make_graph("redness", nodes, {"map": ["N", 1, SIDE, SIDE]}, {"red": np.int64([0])})
    keys = {
        "family": "anomaly",
        "familyParams": {"source": "mapMax", "threshold": 0.5},
        "decisionRules": _rules("$.anomaly.anomalous", "==", value=False),
    }
    return write_bundle(directory, graph, **keys | manifest_keys)


def constant_graph(outputs, image=(1, 3, SIDE, SIDE)):
    """Answers with the given float32 arrays, whatever it is shown."""
    constants = {f"{name}_value": np.float32(value) for name, value in outputs.items()}
    nodes = [make_node("Identity", [f"{name}_value"], [name]) for name in outputs]
    shapes = {name: np.shape(value) for name, value in outputs.items()}
    return make_graph("constant", nodes, shapes, constants, image)


def _channel_means():
    return make_node("ReduceMean", ["input"], ["means"], axes=[2, 3], keepdims=0)


def _rules(path, op, **value):
    return {"pass": {"path": path, "op": op, **value}, "outcomeOnFail": "FAIL"}


def _port(value):
    tensor = value.type.tensor_type
    return {
        "name": value.name,
        "dtype": helper.tensor_dtype_to_np_dtype(tensor.elem_type).name,
        "shape": [axis.dim_param or axis.dim_value for axis in tensor.shape.dim],
    }


def _digests(directory):
    files = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*")}
    return {
        name: hashlib.sha256(path.read_bytes()).hexdigest()
        for name, path in sorted(files.items())
        if path.is_file() and name not in ("manifest.json", "manifest.sig")
    }
