import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearline.bundles.bundle_json.checks import read_labels
from clearline.bundles.bundle_json.model import declared_files
from clearline.bundles.cache import open_bundle
from clearline.errors import ModelError
from tests.support.bundle_json import ONNX_RUNTIME, adder, port

HASH = "0" * 64
GONE = object()
DETECTOR = {
    "schema": 1,
    "id": "people",
    "version": "1.0",
    "runtime": {"backend": "espdl", "version": "3.3.13", "target": "esp32s3"},
    "model": {"file": "m.espdl", "sha256": HASH},
    "assets": {"légal/LICENSE": HASH},
    "license": {"id": "MIT", "file": "légal/LICENSE"},
    "inputs": {
        "in": port(
            "int8", [1, 32, 64, 3], [1], "image", layout="NHWC", color="RGB", resize="stretch"
        )
    },
    "outputs": {
        "s": port("int8", [1, 4, 8, 1], [-7]),
        "b": port("int8", [1, 4, 8, 16], [-3]),
        "c": port("int8", [1, 4], [-3]),
    },
    "result": {
        "type": "pico-detection",
        "options": {
            "input": "in",
            "label": "person",
            "stages": [{"score": "s", "bbox": "b", "stride": 8, "bins": 4}],
        },
    },
}
CLASSES = {"tensor": "c", "labels": "légal/LICENSE", "activation": "softmax", "top": 4}
CLASSIFIER = DETECTOR | {"result": {"type": "classification", "options": CLASSES}}
IMAGE = "inputs.in.adapter.options"
STAGE = "result.options.stages.0"
TEXT = json.dumps(DETECTOR)


def changed(manifest, path, value):
    parent = manifest = copy.deepcopy(manifest)
    *above, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in above:
        parent = parent[key]
    parent[last] = value
    if value is GONE:
        del parent[last]
    return json.dumps(manifest).encode()


def refusal(data):
    with pytest.raises(ModelError) as caught:
        declared_files(data)
    assert caught.value.code == "MANIFEST_INVALID"
    return caught.value.message


@pytest.mark.parametrize("manifest", [DETECTOR, CLASSIFIER])
def test_a_manifest_as_a_windows_editor_saves_it_declares_its_files(manifest):
    text = json.dumps(manifest, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert declared_files(text.encode("utf-8-sig")) == {"m.espdl": HASH, "légal/LICENSE": HASH}


VIOLATIONS = {
    "schema": [2, True, GONE],
    "id": ["", "a b", "a" * 101, "a\n"],
    "surprise": [1],
    "runtime.backend": ["tflite"],
    "runtime.version": ["3.3.12"],
    "runtime.target": ["any"],
    "model.sha256": ["A" * 64, "0" * 63],
    "model.file": ["", "/m", "../m", "a//m", "./m", "a\\m", "c:m", "a\tm", "m" * 201, "a\0"],
    "assets": [{"m.espdl": HASH}, {"../x": HASH}, {f"a{n}": HASH for n in range(33)}, None],
    "assets.notes": ["xyz"],
    "license": [None],
    "license.id": [""],
    "license.file": ["COPYING"],
    "inputs": [{}],
    "outputs": [{f"o{n}": port("bool", [1]) for n in range(17)}, {"é" * 64: port("bool", [1])}],
    "inputs.in.adapter": [GONE],
    "inputs.in.dtype": ["int4", "int32"],
    "inputs.in.shape": [
        [],
        [1] * 9,
        [1, 0, 4, 3],
        [2, 32, 64, 3],
        [1, 32, 64, 1],
        [1, 2048, 1024, 3],
    ],
    "inputs.in.exponents": [[], [127], [1, 1], [2**31], [1.5]],
    "outputs.c.exponents": [[]],
    "outputs.c.adapter": [{"type": "tensor"}],
    f"{IMAGE}.layout": ["WHC", GONE],
    f"{IMAGE}.color": ["rgb"],
    f"{IMAGE}.resize": ["crop"],
    f"{IMAGE}.mean": [[], [1, 2], [float("nan")], 3],
    f"{IMAGE}.std": [[0], [float("inf")]],
    f"{IMAGE}.pad": [[256], [0.5]],
    f"{IMAGE}.x": [-1, 2**32],
    f"{IMAGE}.gamma": [2],
    "result.options.input": ["s"],
    "result.options.label": ["x" * 129],
    "result.options.stages": [[]],
    "result.options.score_threshold": [0, 1.1],
    "result.options.limit": [0, 101],
    "result.options.candidate_limit": [9, 1025],
    f"{STAGE}.score": ["nothing", "b"],
    f"{STAGE}.bbox": ["s"],
    f"{STAGE}.stride": [0, 7, 16],
    f"{STAGE}.bins": [1, 8],
}


@pytest.mark.parametrize("path", VIOLATIONS)
def test_each_violation_is_refused_with_its_field_named(path):
    for value in VIOLATIONS[path]:
        message = refusal(changed(DETECTOR, path, value))
        assert all(key in message for key in path.split(".")), message


@pytest.mark.parametrize(
    ("key", "value"),
    [("tensor", "s"), ("labels", "x"), ("activation", "relu"), ("top", 5), ("top", GONE)],
)
def test_a_classifier_must_fit_its_output(key, value):
    assert f"result.options.{key}" in refusal(changed(CLASSIFIER, f"result.options.{key}", value))


def test_tensor_and_raw_adapters_take_no_options():
    assert "unknown field `layout`" in refusal(
        changed(DETECTOR, "inputs.in.adapter.type", "tensor")
    )
    assert "unknown field `input`" in refusal(changed(DETECTOR, "result.type", "raw"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT + " {}", "Extra data"),
        (TEXT + " " * 65_536, "larger than 65536"),
        (TEXT.replace('"bins": 4', '"bins": 4, "bins": 4'), "'bins' is given twice"),
        (TEXT.replace("person", "per\\u0000son"), "NUL"),
        (TEXT.replace("person", "\\ud800"), "surrogate"),
        (TEXT.replace('"person"', "[" * 30 + "]" * 30), "deeper than 32"),
        ("[" * 60_000, "deeper than 32"),
        (TEXT.replace('"bins": 4', '"bins": 1e999'), "stages[0].bins`: must be finite"),
        ("[]", "object"),
    ],
    ids=range(9),
)
def test_the_text_is_read_strictly(text, cause):
    assert cause in refusal(text.encode())


@given(
    st.sampled_from([*VIOLATIONS, "result.options", IMAGE, STAGE, "outputs.s.shape"]),
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner),
        max_leaves=5,
    ),
)
def test_any_value_anywhere_is_accepted_or_refused_cleanly(path, value):
    try:
        assert len(declared_files(changed(DETECTOR, path, value))) >= 2
    except ModelError as error:
        assert error.code == "MANIFEST_INVALID"


def test_labels_are_trimmed_whatever_saved_them(tmp_path):
    (tmp_path / "labels").write_text(" thé \r\nb c", "utf-8-sig")
    assert read_labels(tmp_path / "labels", 2) == ["thé", "b c"]


@pytest.mark.parametrize("data", [b"a\n", b"a\nb\n\n", b"a\n \n", b"a\n\xff", b"a\n" + b"b" * 1024])
def test_labels_must_be_one_short_line_for_each_class(tmp_path, data):
    (tmp_path / "labels").write_bytes(data)
    with pytest.raises(ModelError, match=r"result\.options\.labels"):
        read_labels(tmp_path / "labels", 2)


def test_an_endless_label_file_is_refused():
    with pytest.raises(ModelError, match=r"MANIFEST_INVALID.*larger than 4 MiB"):
        read_labels(Path("/dev/zero"), 2)


@pytest.mark.parametrize(
    ("keys", "field"),
    [
        ({"outputs": {"sum": port("int64", [4], [0])}}, "outputs.sum.dtype"),
        ({"outputs": {"sum": port("int32", [1, 4], [0])}}, "outputs.sum.shape"),
        ({"outputs": {"total": port("int32", [4], [0])}}, "outputs.total"),
        ({"inputs": {"a": port("int32", [4], [0], "tensor")}}, "also has 'b'"),
        ({"runtime": ONNX_RUNTIME | {"target": "esp32s3"}}, "runtime.target"),
        ({"runtime": ONNX_RUNTIME | {"version": "new"}}, "runtime.version"),
    ],
)
def test_a_manifest_must_match_its_onnx_graph(tmp_path, keys, field):
    with pytest.raises(ModelError, match=field):
        open_bundle(adder(tmp_path / "adder", **keys))


def test_a_converted_bundle_opens_without_importing_onnx(data):
    digest = open_bundle(data / "espdl").facts.digest
    script = (
        "import sys; from clearline.bundles.cache import user_cache;"
        f"print(user_cache().open({digest!r}).facts.image_input, 'onnx' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"input", b"False"]
