import json

import numpy as np
import pytest

from clearline.bundles.manifest.model import describe
from clearline.bundles.manifest.schema import parse_manifest
from clearline.errors import InvalidInput, ModelError
from clearline.records import to_json
from clearline.vision.rules import judge
from tests.support import graphs
from tests.support.graphs import COLOURS, STRETCH
from tests.support.pictures import picture

LOGITS = {"name": "logits", "dtype": "float32", "shape": ["N", 3]}
IMAGE = {"name": "input", "dtype": "float32", "shape": graphs.IMAGE}
SAMPLE = {"input": "in.bin", "expected": "out.json"}


def family(name, **params):
    return {"family": name, "familyParams": params}


def absent(path):
    return {"pass": {"path": path, "op": "absent"}}


def test_a_description_carries_the_manifests_facts(tmp_path):
    measured = {"T4": {"steadyMiB": 10, "loadPeakMiB": 30}, "L4": {"steadyMiB": 20}}
    model = describe(graphs.colour_bundle(tmp_path, measuredDeviceMiB=measured), "sha256:test")
    facts = model.facts
    assert (facts.id, facts.image_input, facts.transform) == ("colour", "input", STRETCH)
    assert facts.measured_mib == {"T4": 30, "L4": 20}
    assert (model.graph, model.dynamic_batch) == (tmp_path / "model.onnx", True)


def test_a_manifest_survives_windows_editors_and_being_written_again(tmp_path):
    data = (graphs.colour_bundle(tmp_path) / "manifest.json").read_bytes()
    manifest = parse_manifest(data)
    assert parse_manifest(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")) == manifest
    assert parse_manifest(to_json(manifest)) == manifest


@pytest.mark.parametrize("data", [b"", b"[]", b"\xff\xfe{", b'{"familyParams":' * 9999])
def test_what_is_not_a_manifest_is_refused(data):
    with pytest.raises(ModelError, match="MANIFEST_INVALID"):
        parse_manifest(data)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"colour": 1}, "unknown field `colour`"),
        ({"modelId": "a\n"}, "modelId"),
        ({"files": {"a/../../b.onnx": "0" * 64}}, "files"),
        ({"files": {"a.onnx": "0" * 64, "b.onnx": "0" * 64}}, "exactly one other"),
        ({"outputs": [LOGITS, LOGITS]}, "same name twice"),
        ({"outputs": [LOGITS, {**LOGITS, "name": "aux"}]}, "outputName` must choose"),
        ({"familyParams": {}}, "`labels` or `numClasses`.*familyParams"),
        ({"familyParams": {"labels": COLOURS, "topK": 0}}, r"familyParams\.topK"),
        ({"familyParams": {"labels": COLOURS, "numClasses": 2}}, "numClasses"),
        ({"familyParams": {"labels": ["a", "b"]}}, r"is \[N, 3\].*should give \[2\]"),
        ({"familyParams": {"labels": ["a"]}}, "always 1"),
        ({"familyParams": {"labels": COLOURS, "outputName": "x"}}, "not among the `outputs`"),
        ({"family": "detection"}, "`strides` is needed"),
        ({"family": "detection", "familyParams": {"numClasses": 1, "strides": [5]}}, "divide"),
        ({"family": "anomaly", "familyParams": {"threshold": 1}}, r"should give \[\]"),
        (family("detection", numClasses=1, decode="yolov8", scoreActivation="softmax"), "always 1"),
        (family("detection", numClasses=1, outputNames={"classes": "scores"}), "different"),
        (family("segmentation", numClasses=1, activation="sigmoid", threshold=128), "0 to 1"),
        (family("detection", numClasses=2, decode="endToEnd", scoreActivation="softmax"), "each"),
        (family("segmentation", numClasses=1), "always finds it"),
        (family("segmentation", labels=["a", "a", "b"]), "distinct"),
        (family("segmentation", numClasses=1, mode="threshold", activation="softmax"), "always 1"),
        (family("anomaly", threshold=50, activation="sigmoid"), "0 to 1"),
        (family("anomaly", threshold=0.5, normalization={"min": 1}), "above `min`"),
        ({"preprocess": {**STRETCH, "inputName": "x"}}, "not among the `inputs`"),
        ({"preprocess": {"resize": {}}}, "`width` and `height`"),
        ({"preprocess": {"resize": {"width": 32, "height": 16}}}, r"give \[3, 16, 32\]"),
        ({"preprocess": {**STRETCH, "layout": "NHWC"}}, "layout"),
        ({"preprocess": {**STRETCH, "mean": [1, 2]}}, r"preprocess\.mean"),
        ({"preprocess": {**STRETCH, "std": [1, 0, 1]}}, "`std`"),
        ({"preprocess": {**STRETCH, "dtype": "uint8"}}, "uint8"),
        ({"preprocess": {**STRETCH, "dtype": "float16"}}, "preprocess.dtype"),
        ({"preprocess": {**STRETCH, "batchAxis": False}}, "batchAxis"),
        ({"decisionRules": {"pass": {"all": []}}}, "decisionRules.pass"),
        ({"warmup": [SAMPLE]}, "not among the `files`"),
    ],
)
def test_a_mistake_is_refused_by_its_key(tmp_path, keys, cause):
    with pytest.raises(ModelError, match=f"MANIFEST_INVALID.*{cause}"):
        describe(graphs.colour_bundle(tmp_path, **keys), "sha256:test")


@pytest.mark.parametrize(
    ("bundle", "params", "path"),
    [
        (graphs.colour_bundle, {"labels": COLOURS, "topK": 1}, "$.classes[1]"),
        (graphs.colour_bundle, {"labels": COLOURS}, "$.raw_shapes.output"),
        (graphs.segmentation_bundle, {"labels": COLOURS, "ignoreIndex": 0}, "$.segments.red"),
    ],
)
def test_a_bundles_own_rules_must_fit_its_model(tmp_path, bundle, params, path):
    with pytest.raises(ModelError, match="RULES_INVALID"):
        describe(bundle(tmp_path, familyParams=params, decisionRules=absent(path)), "sha256:test")


@pytest.mark.parametrize(
    ("name", "path", "selective"),
    [
        ("classification", "$.classes[?(@.label == 'green')]", {"topK": 1}),
        ("classification", "$.classes[?(@.label == 'green')]", {"scoreThreshold": 0.5}),
        ("segmentation", "$.segments.green", {"minPixels": 1}),
    ],
)
def test_a_label_exists_only_where_it_can_be_left_out(tmp_path, run, name, path, selective):
    bundle = graphs.colour_bundle if name == "classification" else graphs.segmentation_bundle
    rules = {"pass": {"path": path, "op": "exists"}}
    with pytest.raises(ModelError, match="RULES_INVALID"):
        describe(bundle(tmp_path, decisionRules=rules), "sha256:test")
    keys = family(name, labels=COLOURS, **selective)
    model = describe(bundle(tmp_path, decisionRules=rules, **keys), "sha256:test")
    for colour, outcome in (((0, 255, 0), "CLEAR"), ((255, 0, 0), "HOLD")):
        outputs = model.adapter.interpret(*run(model, picture(colour))).outputs
        assert judge(outputs, model.facts.rules, {}).outcome == outcome


def test_a_list_of_classes_may_be_said_to_exist_only_if_it_is_never_empty(tmp_path):
    rules = {"pass": {"path": "$.classes", "op": "exists"}}
    describe(graphs.colour_bundle(tmp_path, decisionRules=rules), "sha256:test")
    for selective in ({"scoreThreshold": 0.5}, {"activation": "none"}):
        keys = family("classification", labels=COLOURS, **selective)
        with pytest.raises(ModelError, match=r"RULES_INVALID.*always there"):
            describe(graphs.colour_bundle(tmp_path, decisionRules=rules, **keys), "sha256:test")


def test_min_pixels_may_not_drop_every_segment(tmp_path, run):
    def model(min_pixels, **keys):
        keys |= family("segmentation", labels=COLOURS, minPixels=min_pixels)
        return describe(graphs.segmentation_bundle(tmp_path, **keys), "sha256:test")

    cells = graphs.SIDE**2
    whole = model(cells)
    assert list(whole.adapter.interpret(*run(whole, picture())).outputs.segments) == ["green"]
    with pytest.raises(ModelError, match=r"MANIFEST_INVALID.*minPixels"):
        model(cells + 1)
    free = model(
        cells + 1, outputs=[{"name": "mask", "dtype": "float32", "shape": ["N", 3, "h", "w"]}]
    )
    with pytest.raises(ModelError, match=r"OUTPUT_SHAPE_MISMATCH.*minPixels"):
        free.adapter.interpret(*run(free, picture()))


def test_a_huge_grid_is_counted_without_being_built(tmp_path):
    keys = family("detection", numClasses=1, strides=[1] * 8)
    keys["inputs"] = [{**IMAGE, "shape": [1, 3, 10**6, 10**6]}]
    bundle = graphs.colour_bundle(tmp_path, preprocess={"resize": {"mode": "none"}}, **keys)
    with pytest.raises(ModelError, match=f"should give .{8 * 10**12}, 6"):
        describe(bundle, "sha256:test")


def test_a_second_input_is_given_as_a_tensor(tmp_path):
    inputs = [IMAGE, {"name": "gain", "dtype": "int32", "shape": ["N", 2]}]
    model = describe(graphs.colour_bundle(tmp_path, inputs=inputs), "sha256:test")
    assert model.facts.image_input is None
    feeds, _ = model.adapter.prepare({"input": picture(), "gain": np.int32([3, 4]).tobytes()})
    assert feeds["gain"].tolist() == [[3, 4]]
    for wrong in ({"input": picture()}, {"input": picture(), "gain": b"123"}):
        with pytest.raises(InvalidInput, match="INPUT_MISMATCH"):
            model.adapter.prepare(wrong)


def golden(directory, bundle, expected, compare="tensors", **keys):
    np.full((1, 3, 32, 32), 0.5, "<f4").tofile(directory / "in.bin")
    (directory / "out.json").write_text(json.dumps(expected))
    bundle(directory, warmup=[{**SAMPLE, "compare": compare}], **keys)
    [only] = describe(directory, "sha256:test").goldens()
    return only


@pytest.mark.parametrize(
    "expected",
    [{"logits": [[5, 5, 5]]}, {"outputs": {"logits": {"values": [5] * 3, "shape": [3]}}}],
)
def test_tensor_goldens_hold_within_their_tolerances(tmp_path, expected):
    tolerances = {"absolute": 0.1, "relative": 0.1}
    feeds, verify = golden(tmp_path, graphs.colour_bundle, expected, tolerances=tolerances)
    assert feeds["input"].shape == (1, 3, 32, 32) and feeds["input"].mean() == 0.5
    verify({"logits": np.float32([[5.59, 4.41, 5]])})
    for wrong in ([5.61, 5, 5], [5, 5, np.nan], [5, 5]):
        with pytest.raises(ModelError, match="WARMUP_MISMATCH"):
            verify({"logits": np.float32([wrong])})


def test_normalized_goldens_compare_boxes_by_overlap(tmp_path):
    expected = {"detections": [{"label": "red", "index": 0, "score": 0.75, "box": [0, 0, 0.5, 1]}]}
    verify = golden(tmp_path, graphs.detection_bundle, expected, "normalized").verify

    def output(right=16, score=0.75, label=0, second=0):
        rows = [[0, 0, right, 32, score, label], [0, 0, 1, 1, second, 0], [0] * 6]
        return {"output": np.float32([rows])}

    verify(output(right=15))
    for wrong in (output(right=14), output(score=0.8), output(label=1), output(second=1)):
        with pytest.raises(ModelError, match="WARMUP_MISMATCH"):
            verify(wrong)


def test_normalized_goldens_compare_anomaly_scores(tmp_path):
    anomaly = {"score": 0.25, "threshold": 0.5, "anomalous": False}
    expected = {"anomaly": {**anomaly, "direction": "higherIsAnomalous"}}
    verify = golden(tmp_path, graphs.anomaly_bundle, expected, "normalized").verify
    verify({"map": np.full((1, 1, 32, 32), 0.25)})
    with pytest.raises(ModelError, match="WARMUP_MISMATCH"):
        verify({"map": np.full((1, 1, 32, 32), 0.26)})


@pytest.mark.parametrize(
    "expected", [{}, [], {"logits": [[1], [1, 2]]}, {"logits": "x"}, {"logits": 10**400}]
)
def test_a_golden_that_proves_nothing_is_refused(tmp_path, expected):
    with pytest.raises(ModelError, match=r"MANIFEST_INVALID.*warmup\[0\]"):
        golden(tmp_path, graphs.colour_bundle, expected)
