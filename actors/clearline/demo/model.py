"""A model small enough to read: it looks for colours that a tray of biscuits cannot have."""

from pathlib import Path

import numpy as np
import onnx

from clearline.authoring.graphs import GraphBuilder
from clearline.bundles.facts import CPU, CUDA
from clearline.bundles.model import Port
from clearline.demo.scenes import BISCUIT
from clearline.files import sha256_of
from clearline.records import to_pretty_json

_IMAGE = Port("image", "float32", ("N", 3, 120, 160))
_STRANGENESS = Port("strangeness", "float32", ("N", 1, 60, 80))


def write_demo_bundle(directory: Path) -> Path:
    """A bundle that clears a good rendered tray, and holds one with a foreign object."""
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(_graph(), directory / "model.onnx")
    manifest = {
        "schemaVersion": 1,
        "modelId": "trays",
        "version": "1.0",
        "files": {"model.onnx": sha256_of(directory / "model.onnx")},
        "minOnnxRuntime": "1.18",
        "providersPermitted": [CUDA, CPU],
        "providerPolicy": "preferListed",
        "inputs": [_IMAGE._asdict()],
        "outputs": [_STRANGENESS._asdict()],
        "dynamicBatch": True,
        "family": "anomaly",
        "familyParams": {"source": "mapMax", "threshold": 0.05},
        "preprocess": {
            "resize": {"mode": "stretch", "width": 160, "height": 120},
            "scale": 1 / 255,
        },
        "decisionRules": {
            "pass": {"path": "$.anomaly.anomalous", "op": "==", "value": False},
            "confidence": "$.anomaly.score",
            "threshold": "$.anomaly.threshold",
        },
        "maxResultItems": 1,
        "estimatedDeviceMiB": 16,
        "transformVersion": "1",
    }
    (directory / "manifest.json").write_bytes(to_pretty_json(manifest))
    return directory


def _graph() -> onnx.ModelProto:
    # In any light, a good pixel is grey plus some biscuit. Three directions lead away from that.
    grey = np.ones(3)
    warm = np.array(BISCUIT) - np.mean(BISCUIT)
    sideways = np.cross(grey, warm)
    away = np.array([sideways, -sideways, -warm], np.float32)
    away /= np.linalg.norm(away, axis=1, keepdims=True)

    graph = GraphBuilder("trays")
    smooth = graph.add("AveragePool", _IMAGE.name, kernel_shape=[2, 2], strides=[2, 2])
    distances = graph.add("Relu", graph.add("Conv", smooth, away[..., None, None]))
    graph.add("ReduceMax", distances, axes=[1], output=_STRANGENESS.name)
    return graph.build([_IMAGE], [_STRANGENESS])
