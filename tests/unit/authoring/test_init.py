"""Each preset, on a graph whose answer follows by arithmetic from the tensor that it is given."""

import json
import math

import numpy as np
import onnx
import pytest

from clearline.authoring.choices import Choices
from clearline.authoring.draft import draft_bundle
from clearline.authoring.graphs import GraphBuilder
from clearline.authoring.labels import read_labels
from clearline.bundles.model import Port
from clearline.errors import ClearlineError
from tests.support.cli import clearline
from tests.support.graphs import colour_graph, write_bundle
from tests.support.recipes import RECIPES, answers

PIXEL = (204, 102, 51)
PICTURE = np.full((64, 128, 3), PIXEL, np.uint8)  # on a 64x64 letterbox, 32 rows tall
UNIT = np.divide(PIXEL, 255)
IMAGENET = (UNIT - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
LABELS = ("cap", "bottle")
SQUARE = ("N", 3, 64, 64)


def export(outputs, shape=SQUARE, dtype="float32", **metadata):
    """Each output is `base + gain * v`, where v is the first channel of one pixel of the input."""
    graph = GraphBuilder("export")
    pixels = graph.add("Cast", "image", to=onnx.TensorProto.FLOAT)
    if shape[-1] == 3:
        pixels = graph.add("Transpose", pixels, perm=[0, 3, 1, 2])
    pixel = graph.add("Slice", pixels, *np.array([[0, 24, 24], [1, 25, 25], [1, 2, 3]]))
    ports = []
    for name, (base, gain) in outputs.items():
        base, gain = np.float32(base), np.float32(gain)
        value = graph.add("Reshape", pixel, np.array([-1] + [1] * base.ndim))
        scaled = graph.add("Mul", value, np.asarray(gain))
        graph.add("Add", scaled, np.asarray(base), output=name)
        ports.append(Port(name, "float32", (shape[0], *base.shape)))
    model = graph.build([Port("image", dtype, shape)], ports)
    onnx.helper.set_model_props(model, metadata)
    return model


def planted(shape, row, values, score_at, gain=1.0):
    """A table with one box, one of whose numbers is read from the picture."""
    base, gains = np.zeros((2, *shape))
    base[row], gains[row, score_at] = values, gain
    return base, gains


def yolox_table(cells=84, classes=2):
    box = [0.5, 0, math.log(4), math.log(2), 1, *[0] * classes]
    return planted((cells, 5 + classes), 19, box, 6, 1 / 255)  # stride 8, row 2, column 3


YOLOV5 = planted((252, 7), 9, [28, 32, 32, 16, 1, 0, 0], 6)
YOLOV8 = [part.T for part in planted((84, 6), 9, [28, 32, 32, 16, 0, 0], 5)]
END_TO_END = planted((10, 6), 0, [12, 24, 44, 40, 0, 1], 4)
BOX = pytest.approx((12 / 64, 8 / 32, 32 / 64, 16 / 32), abs=1e-6)


@pytest.fixture
def draft(tmp_path):
    def draft(model, preset, **choices):
        onnx.save(model, tmp_path / "mon modèle.onnx")
        return draft_bundle(
            tmp_path / "mon modèle.onnx", Choices(preset, **choices), tmp_path / "b"
        )

    return draft


@pytest.fixture
def see(draft, tmp_path):
    def see(model, preset, picture=PICTURE, **choices):
        draft(model, preset, **choices)
        [answer] = answers(tmp_path / "b", [picture])
        assert answer.decision.outcome == "HOLD"
        assert not answer.decision.rule.startswith("UNEVALUABLE")
        return answer.outputs

    return see


def test_imagenet_normalises_and_applies_a_softmax(see):
    best = see(export({"y": ([0, 0], [0, 1])}), "imagenet", labels=LABELS).classes[0]
    assert (best.label, best.score) == ("bottle", pytest.approx(1 / (1 + math.exp(-IMAGENET[0]))))


def test_probabilities_get_no_second_softmax(see):
    outputs = see(export({"y": ([1, 0], [-1, 1])}), "imagenet", normalize="unit")
    assert (outputs.classes[0].label, outputs.classes[0].score) == ("class-1", pytest.approx(0.8))


def test_yolox_reads_bgr_from_a_top_left_letterbox_and_decodes_the_grid(see):
    model = export({"output": yolox_table()})
    [found] = see(model, "yolox", PICTURE[..., ::-1].copy(), labels=LABELS).detections
    assert (found.label, found.score, found.box) == ("bottle", pytest.approx(0.8), BOX)


def test_a_yolox_export_that_decodes_its_own_boxes_is_not_decoded_twice(see):
    base, gain = planted((84, 7), 9, [28, 16, 32, 16, 1, 0, 0], 6, 1 / 255)
    base[10:, 0] = np.linspace(0, 64, 74)
    [found] = see(export({"output": (base, gain)}), "yolox", PICTURE[..., ::-1].copy()).detections
    assert found.box == BOX


@pytest.mark.parametrize(
    ("preset", "table"),
    [("yolov5", YOLOV5), ("yolov8", YOLOV8), ("yolo11", YOLOV8), ("end-to-end", END_TO_END)],
)
def test_an_ultralytics_export_brings_its_own_labels_and_size(see, preset, table):
    metadata = {"names": "{0: 'cap', 1: \"l'eau\"}", "imgsz": "[64, 64]"}
    model = export({"output0": table}, ("batch", 3, "height", "width"), **metadata)
    [found] = see(model, preset).detections
    assert (found.label, found.score, found.box) == ("l'eau", pytest.approx(0.8), BOX)


def test_ssd_takes_bytes_at_any_size_and_counts_its_classes_from_one(see):
    outputs = {
        "detection_boxes:0": ([[0.1, 0.2, 0.5, 0.9], [0, 0, 1, 1]], 0),
        "detection_classes:0": ([44, 1], 0),
        "detection_scores:0": ([0, 0.9], [1 / 255, 0]),
        "num_detections:0": (1, 0),
    }
    model = export(outputs, ("N", "h", "w", 3), "uint8")
    [found] = see(model, "ssd", labels=read_labels("coco90")).detections
    assert (found.label, found.score) == ("bottle", pytest.approx(0.8))
    assert found.box == pytest.approx((0.2, 0.1, 0.7, 0.4))


@pytest.mark.parametrize(
    ("preset", "shape", "value"),
    [
        ("fcn", SQUARE, IMAGENET[0]),
        ("deeplab", SQUARE, IMAGENET[0]),
        ("deeplab", (1, 64, 64, 3), 0.6),
    ],
)
def test_a_segmenter_is_read_from_its_main_head(see, preset, shape, value):
    ramp = np.linspace(0, 2, 16) * np.ones((16, 1))  # the object wins where it is below the pixel
    axis = 0 if shape == SQUARE else -1
    main = np.stack([ramp, 0 * ramp], axis), np.stack([0 * ramp, 1 + 0 * ramp], axis)
    model = export({"aux": (main[0], 0), "out": main}, shape)
    segments = see(model, preset, labels=('the "belt"', "cap")).segments
    assert segments["cap"].pixels == (ramp < value).sum()


def test_one_plane_of_logits_is_a_mask(see):
    plane = np.linspace(-4, 4, 64).reshape(1, 8, 8)
    segments = see(export({"y": (plane, 1)}), "fcn", labels=("crack",)).segments
    assert segments["crack"].pixels == (plane + IMAGENET[0] >= 0).sum()


def test_anomalib_is_judged_by_its_normalised_image_score(see):
    outputs = {"pred_score": (0, 1), "pred_label": (0, 0), "anomaly_map": (np.zeros((1, 8, 8)), 0)}
    anomaly = see(export(outputs), "anomalib").anomaly
    assert (anomaly.score, anomaly.threshold, anomaly.anomalous) == (pytest.approx(0.8), 0.5, True)


def test_an_older_anomalib_map_is_judged_by_the_given_threshold(see):
    anomaly = see(export({"y": (np.zeros((1, 8, 8)), 40)}), "anomalib", threshold=33).anomaly
    assert (anomaly.score, anomaly.anomalous) == (pytest.approx(32), False)


@pytest.mark.parametrize("shape", [(4, 3, 64, 64), (1, 3, 64, 64)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_fixed_batch_and_float16_work(see, shape, dtype):
    [found] = see(export({"y": YOLOV8}, shape, dtype), "yolov8").detections
    assert (found.score, found.box) == (pytest.approx(0.8, abs=1e-3), BOX)


def test_batching_is_declared_only_if_it_changes_no_answer(draft, tmp_path):
    assert draft(colour_graph(), "imagenet").dynamic_batch
    (tmp_path / "b").rename(tmp_path / "first")
    graph = GraphBuilder("neighbours", colour_graph())
    graph.add("Sub", "logits", graph.add("ReduceMax", "logits"), output="y")
    ports = [Port("input", "float32", ("N", 3, 32, 32))], [Port("y", "float32", ("N", 3))]
    assert not draft(graph.build(*ports), "imagenet").dynamic_batch


def test_a_draft_whose_graph_is_swapped_fails_its_golden(draft, tmp_path):
    draft(export({"y": ([0, 0], [0, 1])}), "imagenet")
    onnx.save(export({"y": ([0, 0], [1, 0])}), tmp_path / "b/model.onnx")
    clearline("bundle", "pack", tmp_path / "b", "-o", tmp_path / "b.tar")
    with pytest.raises(ClearlineError, match="WARMUP_MISMATCH"):
        answers(tmp_path / "b.tar", [PICTURE])


@pytest.mark.parametrize(
    ("model", "preset", "choices", "message"),
    [
        (export({"y": YOLOV8}, ("N", 3, "h", "w")), "yolov8", {}, "AMBIGUOUS.*--size"),
        (export({"a": YOLOV8, "b": YOLOV8}), "yolov8", {}, "AMBIGUOUS.*--output-name"),
        (export({"y": (np.zeros((7, 7)), 0)}), "yolov8", {}, "AMBIGUOUS.*--labels"),
        (export({"y": END_TO_END}), "end-to-end", {}, "AMBIGUOUS.*--labels"),
        (export({"y": (np.zeros((8, 8, 8)), 1)}), "fcn", {}, "AMBIGUOUS.*--labels"),
        (export({"y": ([0, 0], 1)}, ("N", 64, 64, 3)), "imagenet", {}, "AMBIGUOUS.*--normalize"),
        (export({"y": (0, 40)}), "anomalib", {}, "AMBIGUOUS.*--threshold"),
        (export({"y": YOLOV8}), "yolov8", {"threshold": 50}, "BAD_ARGS.*--threshold"),
        (export({"y": YOLOV8}), "yolov5", {}, "PRESET_MISMATCH"),
        (export({"y": YOLOV5}), "yolov8", {}, "PRESET_MISMATCH"),
        (export({"y": YOLOV5}), "yolox", {}, "PRESET_MISMATCH"),
        (export({"y": yolox_table()}), "yolov5", {}, "PRESET_MISMATCH.*yolox"),
        (export({"y": YOLOV5}), "imagenet", {}, "PRESET_MISMATCH"),
        (export({"y": YOLOV5}), "ssd", {"normalize": "unit"}, "PRESET_MISMATCH"),
        (export({"y": YOLOV8}), "yolov8", {"size": (32, 32)}, "only --size 64x64"),
        (export({"y": YOLOV8}), "yolov8", {"labels": ("one",)}, "1 labels.*2 classes"),
        (export({"y": YOLOV8}, task="pose"), "yolov8", {}, "GRAPH_UNSUPPORTED.*pose"),
        (export({"y": YOLOV8}, (1, 1, 64, 64)), "yolov8", {}, "GRAPH_UNSUPPORTED.*3-channel"),
        (export({"y": ([0, np.nan], 1)}), "imagenet", {}, "OUTPUT_NOT_FINITE"),
        (onnx.ModelProto(), "yolox", {}, "GRAPH_INVALID"),
    ],
)
def test_what_is_unclear_or_wrong_is_said_and_nothing_is_left(
    draft, tmp_path, model, preset, choices, message
):
    with pytest.raises(ClearlineError, match=message):
        draft(model, preset, **choices)
    assert [path.name for path in tmp_path.iterdir()] == ["mon modèle.onnx"]


def test_external_data_goes_into_the_bundle(tmp_path):
    graph, data = tmp_path / "m.onnx", tmp_path / "my weights"
    onnx.save(export({"y": YOLOV8}), graph, save_as_external_data=True, location=data.name)
    clearline("bundle", "init", graph, "--preset", "yolov8", "-o", tmp_path / "b")
    data.unlink()
    assert answers(tmp_path / "b", [PICTURE])[0].outputs.detections[0].box == BOX


def test_external_data_outside_the_graphs_folder_is_refused(tmp_path):
    model = export({"y": YOLOV8})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = entry.value.replace("weights", "../weights")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ClearlineError, match="EXTERNAL_DATA_UNSAFE"):
        draft_bundle(tmp_path / "inner/m.onnx", Choices("yolov8"), tmp_path / "b")


def test_init_overwrites_nothing(tmp_path):
    onnx.save(colour_graph(), tmp_path / "m.onnx")
    arguments = tmp_path / "m.onnx", "--preset", "imagenet", "-o", tmp_path
    assert "OUTPUT_EXISTS" in clearline("bundle", "init", *arguments, expect=2).stderr


def test_the_yolox_s_recipe_decodes_a_640_grid(tmp_path):
    manifest = json.loads((RECIPES / "yolox-s/manifest.json").read_text())
    manifest["familyParams"]["labels"] = read_labels("coco")
    manifest["inputs"][0]["name"] = "image"
    last = planted(
        (8400, 85), 8000 + 5 * 20 + 10, [0, 0, *np.log([10, 5]), 1, *[0] * 80], 44, 1 / 255
    )
    write_bundle(tmp_path, export({"output": last}, (1, 3, 640, 640)), **manifest)
    [found] = answers(tmp_path, [PICTURE[..., ::-1].copy()])[0].outputs.detections
    assert (found.label, found.score) == ("bottle", pytest.approx(0.8))
    assert found.box == pytest.approx((0.25, 0.25, 0.5, 0.5))
