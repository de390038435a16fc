"""A model small enough to read: it looks for colours that a tray of biscuits cannot have."""

from pathlib import Path

import numpy as np
import onnx

from clearline.authoring.graphs import GraphBuilder, save_graph
from clearline.authoring.writing import NOT_ANOMALOUS, new_manifest, with_golden
from clearline.bundles.model import Port
from clearline.demo.scenes import BISCUIT
from clearline.vision.family_params import AnomalyParams
from clearline.vision.preprocess_types import Preprocess, Resize

_IMAGE = Port("image", "float32", ("N", 3, 120, 160))
_STRANGENESS = Port("strangeness", "float32", ("N", 1, 60, 80))


def write_demo_bundle(directory: Path) -> Path:
    """A bundle that clears a good rendered tray, and holds one with a foreign object."""
    directory.mkdir(parents=True, exist_ok=True)
    save_graph(_graph(), directory)
    manifest = new_manifest(
        "trays",
        _IMAGE,
        [_STRANGENESS],
        family="anomaly",
        familyParams=AnomalyParams(threshold=0.05, source="mapMax"),
        preprocess=Preprocess(Resize("stretch", 160, 120), scale=1 / 255),
        decisionRules=NOT_ANOMALOUS,
    )
    with_golden(directory, manifest)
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
    graph.reduce("ReduceMax", distances, 1, _STRANGENESS.name)
    return graph.build([_IMAGE], [_STRANGENESS])
