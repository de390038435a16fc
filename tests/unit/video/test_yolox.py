"""The YOLOX recipes over video: Nano with its weights, and S with a graph of the same shape."""

import json
import math
from pathlib import Path

import av
import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from clearline.video.run import run_video
from tests.support.clips import loop_clip, write_clip
from tests.support.graphs import make_graph, write_bundle

RECIPES = Path(__file__).parents[3] / "bundles"
BOTTLE = 39


def from_recipe(name, directory, graph):
    manifest = json.loads((RECIPES / name / "manifest.json").read_text())
    manifest["familyParams"]["numClasses"] = 80
    kept = ["family", "familyParams", "preprocess", "decisionRules", "inputs", "outputs"]
    return write_bundle(directory, graph, **{key: manifest[key] for key in kept})


def lines_of(result):
    return [json.loads(line) for line in (result / "detections.jsonl").read_text().splitlines()]


def probing_graph(probes):
    """Row r of its output has fixed values, and a pixel of its input / 255 as objectness."""
    rows = np.zeros((1, 8400, 85), np.float32)
    places, pixels = [], []
    for row, (box, label, pixel) in probes.items():
        rows[0, row, :4], rows[0, row, 5 + label] = box, 1
        places.append([0, row, 4])
        pixels.append([0, *pixel])
    nodes = [
        make_node("GatherND", ["input", "pixels"], ["values"]),
        make_node("Div", ["values", "white"], ["objectness"]),
        make_node("ScatterND", ["rows", "places", "objectness"], ["output"]),
    ]
    constants = {"rows": rows, "places": places, "pixels": pixels, "white": np.float32(255)}
    model = make_graph("probe", nodes, {"output": rows.shape}, constants, [1, 3, 640, 640])
    model.graph.input[0].name = model.graph.node[0].input[0] = "images"
    return model


def test_the_yolox_s_profile_is_bgr_padded_at_the_bottom_and_decoded_by_grid(tmp_path):
    size = math.log(2), math.log(3)
    graph = probing_graph(
        {
            10 * 80 + 20: ((0.5, 0.25, *size), 0, (0, 0, 0)),  # stride 8; the first channel
            6400 + 5 * 40 + 30: ((0, 0, *size), 2, (2, 319, 639)),  # stride 16; the last
            8000 + 4 * 20 + 3: ((0, 0, *size), 39, (1, 320, 0)),  # stride 32; the padding
        }
    )
    bundle = from_recipe("yolox-s", tmp_path / "bundle", graph)
    picture = np.full((64, 128, 3), (170, 0, 230), np.uint8)
    video = write_clip(tmp_path / "clip.mp4", [0], picture=lambda _: picture)
    [line] = lines_of(run_video(video, bundle, tmp_path / "results"))
    expected = [(0, 230, 20.5, 10.25, 8), (2, 170, 30, 5, 16), (39, 114, 3, 4, 32)]
    for found, (index, level, x, y, stride) in zip(line["detections"], expected, strict=True):
        box = np.array([x - 1, y - 1.5, 2, 3]) * stride / [640, 320, 640, 320]
        assert (found["index"], found["box"]) == (index, pytest.approx(box, abs=1e-6))
        assert found["score"] == pytest.approx(level / 255, abs=0.015)


def test_yolox_nano_finds_three_bottles_at_frame_75(data, tmp_path):
    bundle = from_recipe("yolox-nano", tmp_path / "b", onnx.load(data / "models/yolox_nano.onnx"))
    video = data / "formats/video/bottle-detection.mp4"
    lines = lines_of(run_video(video, bundle, tmp_path / "results", every=75))
    assert [line["frame"] for line in lines] == list(range(0, 1189, 75))
    assert lines[1]["session_seconds"] == pytest.approx(75 * 6 / 179)
    assert [found["index"] for found in lines[1]["detections"]] == [BOTTLE] * 3


def test_a_looped_clip_has_the_length_asked_for(clip, tmp_path):
    assert loop_clip(clip, tmp_path / "looped.mp4", 9) == 90
    with av.open(str(tmp_path / "looped.mp4")) as container:
        times = [frame.time for frame in container.decode(video=0)]
    assert times == pytest.approx([n / 10 for n in range(90)])
