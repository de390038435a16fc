"""In `read`, the source fills rows 8 to 24 of the canvas: x maps to x/32 and y to (y-8)/16."""

import math

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from pytest import approx

from clearline.bundles.manifest.model import describe
from clearline.errors import ModelError
from clearline.vision.caps import cap
from clearline.vision.rules import judge
from tests.support import graphs
from tests.support.pictures import picture

AB = {"labels": ["a", "b"]}
BOX = approx((0.25, 0.25, 0.5, 0.5))  # canvas corners (8, 12) and (24, 20)
BUNDLES = [
    graphs.colour_bundle,
    graphs.detection_bundle,
    graphs.segmentation_bundle,
    graphs.anomaly_bundle,
]


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


def found(outputs):
    return [(item.label, approx(item.score), item.box) for item in outputs.detections]


@pytest.mark.parametrize("bundle", BUNDLES)
@pytest.mark.parametrize(("colour", "outcome"), [((0, 255, 0), "CLEAR"), ((255, 0, 0), "FAIL")])
def test_each_family_goes_from_a_file_to_a_decision(tmp_path, run, bundle, colour, outcome):
    model = describe(bundle(tmp_path), "sha256:test")
    outputs = model.adapter.interpret(*run(model, picture(colour))).outputs
    assert judge(outputs, model.facts.rules, {}).outcome == outcome


@pytest.mark.parametrize("bundle", BUNDLES)
def test_an_unsound_output_is_never_read(tmp_path, run, bundle):
    model = describe(bundle(tmp_path), "sha256:test")
    tensors, transforms = run(model, picture())
    [(name, sound)] = tensors.items()
    for value in (np.nan, np.inf, -np.inf):
        spoilt = sound.copy()
        spoilt.flat[-1] = value
        with pytest.raises(ModelError, match="OUTPUT_NOT_FINITE"):
            model.adapter.interpret({name: spoilt}, transforms)
    for wrong in ({name: sound[..., 1:]}, {name: np.concatenate([sound] * 2)}, {}):
        with pytest.raises(ModelError, match="OUTPUT_SHAPE_MISMATCH"):
            model.adapter.interpret(wrong, transforms)


def test_softmax_scores_come_best_first_and_ties_keep_their_order(read):
    outputs = read("classification", {"numClasses": 4, "topK": 3}, logits=[np.log([1, 4, 1, 2])])
    assert [(c.label, c.index, c.score) for c in outputs.classes] == [
        ("class-1", 1, approx(0.5)),
        ("class-3", 3, approx(0.25)),
        ("class-0", 0, approx(0.125)),
    ]
    assert not outputs.truncated


def test_sigmoid_scores_below_the_threshold_are_left_out(read):
    params = {**AB, "activation": "sigmoid", "scoreThreshold": 0.5}
    [only] = read("classification", params, logits=[-1e30, 0]).classes
    assert (only.label, only.score) == ("b", 0.5)


def test_yolox_boxes_are_relative_to_their_grid_cell(read):
    table = np.zeros((1, 16 + 4, 7))
    table[0, 1 * 4 + 2] = [0, 1, math.log(2), 0, 0.8, 0.1, 0.5]  # stride 8, row 1, column 2
    table[0, 16 + 1] = [0, 1, 0, math.log(0.5), 0.9, 1, 0]  # stride 16, row 0, column 1
    table[0, 16 + 2] = [1, 0, 0, math.log(0.5), 0.6, 1, 0]  # the same box and class, but weaker
    outputs = read("detection", {**AB, "strides": [8, 16]}, output=table)
    assert found(outputs) == [("a", 0.9, BOX), ("b", 0.4, BOX)]


def test_yolov5_multiplies_objectness_by_the_best_class(read):
    rows = [[16, 16, 16, 8, 2, -1, 1], [17, 16, 16, 8, 1, -1, 1], [4, 12, 4, 4, -3, 9, 0]]
    activations = {"scoreActivation": "sigmoid", "objectnessActivation": "sigmoid"}
    outputs = read("detection", {**AB, "decode": "yolov5", **activations}, output=[rows])
    assert found(outputs) == [("b", sigmoid(2) * sigmoid(1), BOX)]


def test_yolov8_has_a_column_for_each_box(read):
    rows = [[16, 16, 16, 8, 0.1, 0.7], [17, 16, 16, 8, 0, 0.6], [0, 8, 16, 16, 0.8, 0]]
    outputs = read("detection", {**AB, "decode": "yolov8"}, output=[np.transpose(rows)])
    assert found(outputs) == [("a", 0.8, approx((0, 0, 0.25, 0.5))), ("b", 0.7, BOX)]


def test_end_to_end_boxes_are_not_suppressed(read):
    rows = [[8, 12, 24, 20, 0.5, 1], [8, 12, 24, 20, 0.75, 1], [0, 0, 0, 0, 0, 0]]
    outputs = read("detection", {**AB, "decode": "endToEnd"}, output=[rows])
    assert found(outputs) == [("b", 0.75, BOX), ("b", 0.5, BOX)]


def test_decoded_boxes_follow_ssd_conventions(read):
    params = {"boxFormat": "yxyx", "classIndexOffset": 1, "outputNames": {"count": "n"}}
    box = np.array([12, 8, 20, 24]) / 32
    outputs = read(
        "detection",
        {**AB, "decode": "decodedBoxes", "applyNms": False, **params},
        boxes=[[box, box[[2, 3, 0, 1]], box]],
        scores=[[0.5, 0.75, 1]],
        classes=[[2, 8, 1]],
        n=[2],
    )
    assert found(outputs) == [("class-7", 0.75, BOX), ("b", 0.5, BOX)]


def test_decoded_boxes_may_score_every_class(read):
    params = {"scoresLayout": "perClass", "boxFormat": "cxcywh", "boxCoordinates": "pixels"}
    outputs = read(
        "detection",
        {**AB, "decode": "decodedBoxes", "scoreActivation": "softmax", **params},
        boxes=[[[16, 16, 16, 8]] * 2],
        scores=[np.log([[1, 3], [1, 4]])],
    )
    assert found(outputs) == [("b", 0.8, BOX)]


def test_rules_see_detections_that_the_size_caps_will_drop(model_of, run):
    rows = [[0, 0, 9, 9, 0.9, 0]] * 5 + [[0, 0, 9, 9, 0.3, 1]]
    model = model_of(
        graphs.constant_graph({"output": [rows]}),
        family="detection",
        familyParams={**AB, "decode": "endToEnd", "maxDetections": 2},
        decisionRules={"pass": {"path": "$.detections[?(@.label == 'b')]", "op": "absent"}},
    )
    outputs = model.adapter.interpret(*run(model, picture())).outputs
    assert judge(outputs, model.facts.rules, {}).outcome == "HOLD"
    capped = cap(outputs, model.max_result_items)
    assert capped.truncated and capped.detections == outputs.detections[:2]
    assert not cap(outputs, 6).truncated


@pytest.mark.parametrize(("layout", "axes"), [("NCHW", (0, 1, 2, 3)), ("NHWC", (0, 2, 3, 1))])
def test_argmax_counts_every_label_and_gives_ties_to_the_first(read, layout, axes):
    logits = np.zeros((1, 3, 8, 16))
    logits[0, 1:, 3:5, 4:12] = 1
    params = {"labels": ["a", "b", "c"], "outputLayout": layout}
    outputs = read("segmentation", params, mask=logits.transpose(axes))
    assert {label: (s.pixels, s.fraction, s.bbox) for label, s in outputs.segments.items()} == {
        "a": (112, 0.875, (0, 0, 1, 1)),
        "b": (16, 0.125, BOX),
        "c": (0, 0, None),
    }
    assert list(cap(outputs, 2).segments) == ["a", "b"]
    params |= {"ignoreIndex": 0, "minPixels": 16}
    assert list(read("segmentation", params, mask=logits.transpose(axes)).segments) == ["b"]


@pytest.mark.parametrize("shape", [(8, 8), (1, 8, 8), (1, 1, 8, 8), (1, 8, 8, 1)])
def test_a_threshold_mask_is_reported_under_the_positive_label(read, shape):
    logits = np.full((8, 8), -1)
    logits[3:5, 2:6] = 0
    params = {**AB, "mode": "threshold", "activation": "sigmoid"}
    [(label, segment)] = read("segmentation", params, mask=logits.reshape(shape)).segments.items()
    assert (label, segment.pixels, segment.bbox) == ("b", 8, BOX)


@pytest.mark.parametrize(
    ("direction", "value", "anomalous"),
    [("higher", 4, True), ("higher", 3, False), ("lower", 4, True), ("lower", 5, False)],
)
def test_a_scalar_score_is_normalised_and_the_threshold_is_anomalous(
    read, direction, value, anomalous
):
    params = {"threshold": 0.25, "normalization": {"min": 2, "max": 10}}
    params["direction"] = f"{direction}IsAnomalous"
    anomaly = read("anomaly", params, score=[[value]]).anomaly
    assert (anomaly.score, anomaly.anomalous, anomaly.summary) == ((value - 2) / 8, anomalous, None)


@pytest.mark.parametrize(("source", "score"), [("mapMax", 4), ("mapMean", 0.5)])
def test_a_map_is_reduced_and_summarised(read, source, score):
    heat = np.zeros((1, 1, 8, 8))
    heat[..., 3:5, 2:6] = 4
    anomaly = read("anomaly", {"threshold": 1, "source": source}, heat=heat).anomaly
    summary = anomaly.summary
    assert (anomaly.score, anomaly.anomalous) == (score, score >= 1)
    assert (summary.min, summary.max, summary.mean) == (0, 4, 0.5)
    assert (summary.above_threshold_pixels, summary.fraction, summary.bbox) == (8, 0.125, BOX)


def test_float16_goes_in_and_comes_out(model_of, run):
    nodes = [make_node("ReduceMax", ["input"], ["top"], axes=[2, 3], keepdims=0)]
    graph = graphs.make_graph("half", nodes, {"top": ["N", 3]}, dtype=TensorProto.FLOAT16)
    model = model_of(graph, preprocess={**graphs.STRETCH, "dtype": "float16"})
    pixels = np.full((8, 8, 3), (0, 0, 255), np.uint8)
    best = model.adapter.interpret(*run(model, pixels)).outputs.classes[0]
    assert (best.label, best.score) == ("blue", approx(math.e / (math.e + 2)))


def test_a_fixed_batch_is_prepared_and_read_one_item_at_a_time(model_of):
    adapter = model_of(graphs.colour_graph(batch=4)).adapter
    feeds, transforms = adapter.prepare({"input": picture()})
    assert feeds["input"].shape == (1, 3, 32, 32)
    reading = adapter.interpret({"logits": np.float32([[0, 0, 1]])}, transforms)
    assert reading.outputs.classes[0].label == "blue"


def test_a_model_that_does_not_resize_names_the_size_it_takes(model_of):
    model = model_of(graphs.colour_graph(), preprocess={"resize": {"mode": "none"}})
    with pytest.raises(ModelError, match="takes 32x32, but the image is 64x48"):
        model.adapter.prepare({"input": picture()})
