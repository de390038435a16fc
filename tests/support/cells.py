"""Cells, models and work for tests that need no site."""

import hashlib
from typing import get_args

import numpy as np
from onnx.helper import make_node

from clearline.bundles.cache import BundleCache
from clearline.bundles.facts import GpuSpeedUp
from clearline.executor.cell import Cell
from clearline.site.config import ModelEntry
from clearline.work import CellSettings, Work
from tests.support.graphs import COLOURS, SIDE, make_graph
from tests.support.pictures import picture

GPU_SPEED_UPS = get_args(GpuSpeedUp)


def open_cell(directory, gpu=None, **settings):
    return Cell(CellSettings(**{"threads": 2} | settings), gpu)


def staged(bundle):
    return BundleCache(bundle.parent / "cache").stage(ModelEntry("model", str(bundle)))


def answers(cell, model, items):
    cell.load(model).result()
    return cell.submit(model.facts.digest, items).result()


def work_on(data, **options):
    return Work({"input": data}, hashlib.sha256(data).hexdigest(), **options)


def colour_work(count, **options):
    """Red, green and blue pictures in turn."""
    colours = 255 * np.eye(3, dtype=int)
    return [work_on(picture(colours[n % 3], seed=n), **options) for n in range(count)]


def colours_in_turn(count):
    return [COLOURS[n % 3] for n in range(count)]


def best_labels(outcomes):
    return [outcome.outputs.classes[0].label for outcome in outcomes]


def heavy_graph(mib):
    """A classifier with that many MiB of convolution weights, which a session maps."""
    width = mib * 2**20 // (4 * 3 * SIDE * SIDE)
    random = np.random.default_rng(mib)
    constants = {
        "wide": random.standard_normal((width, 3, SIDE, SIDE), np.float32) / 50,
        "narrow": random.standard_normal((3, width, 1, 1), np.float32) / 50,
    }
    nodes = [
        make_node("Conv", ["input", "wide"], ["features"]),
        make_node("Conv", ["features", "narrow"], ["scores"]),
        make_node("Flatten", ["scores"], ["logits"]),
    ]
    return make_graph("heavy", nodes, {"logits": ["N", 3]}, constants)
