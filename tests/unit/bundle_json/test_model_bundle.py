import hashlib
import io
import json
import shutil
import threading

import msgspec
import numpy as np
import pytest
from PIL import Image

from clearline.bundles.bundle_json.adapter import BundleJsonAdapter
from clearline.bundles.bundle_json.checks import parse
from clearline.bundles.cache import open_bundle
from clearline.client import hosts
from clearline.client.adapters import INPUT_ADAPTERS, RESULT_ADAPTERS, prepare_image
from clearline.client.model_bundle import ModelBundle
from clearline.errors import ClearlineError, InvalidInput, ModelError, UsageError
from clearline.executor.cell import local_cell
from clearline.vision.rule_types import DecisionRules
from clearline.work import Work
from tests.support.bundle_json import adder, colour_classifier
from tests.support.graphs import colour_bundle
from tests.support.pictures import picture

ONES = np.ones(4, np.int32)


def flat(*colour):
    return np.full((6, 10, 3), colour, np.uint8)


def rules(**condition):
    return msgspec.convert({"pass": condition}, DecisionRules)


@pytest.mark.parametrize("native", [True, False])
def test_the_pedestrian_model_gives_the_expected_tensors_and_boxes(data, native):
    expected = json.loads((data / "espdl/expected.json").read_text())["x86"]
    photo = data / "espdl/pedestrian.jpg"
    with ModelBundle(data / "espdl/bundle.json", native=native) as model:
        prepared = prepare_image(model, "input", photo)
        answer = model.run({"input": photo})

    hashes = {name: hashlib.sha256(t.tobytes()).hexdigest() for name, t in answer.outputs.items()}
    assert hashlib.sha256(prepared.data).hexdigest() == expected["input_sha256"]
    assert hashes == expected["output_sha256"]
    assert answer.transforms == {"input": prepared.transform}
    assert answer.result == {
        "kind": "detection",
        "coordinates": "source_pixels",
        "width": 640,
        "height": 480,
        "truncated": False,
        "detections": [
            {"id": 0, "label": "person", "score": pytest.approx(one["score"]), "box": one["box"]}
            for one in expected["detections"]
        ],
    }


@pytest.mark.parametrize("pool", [128, 2])
def test_rules_see_the_detections_that_either_limit_cuts(data, tmp_path, pool):
    folder = shutil.copytree(data / "espdl", tmp_path / "people", copy_function=shutil.copyfile)
    manifest = json.loads((folder / "bundle.json").read_text())
    manifest["result"]["options"] |= {"limit": 2, "candidate_limit": pool}
    (folder / "bundle.json").write_text(json.dumps(manifest))
    model, at_most_two = open_bundle(folder), rules(path="$.detections[2]", op="absent")
    model.adapter.check_rules(at_most_two)
    work = Work(
        {"input": (folder / "pedestrian.jpg").read_bytes()}, rules=at_most_two, detailed=True
    )

    with local_cell() as cell:
        cell.load(model).result()
        (answer,) = cell.submit(model.facts.digest, [work]).result()

    payload = answer.detail.payload
    assert answer.decision.outcome == "HOLD"
    assert answer.outputs.truncated and payload["truncated"]
    assert len(answer.outputs.detections) == 2 >= len(payload["detections"])
    left, top, right, bottom = payload["detections"][0]["box"]
    pixels = np.multiply(answer.outputs.detections[0].box, [640, 480, 640, 480])
    assert pixels == pytest.approx([left, top, right - left + 1, bottom - top + 1])


def test_a_picture_may_be_a_path_bytes_an_image_or_an_array(tmp_path):
    pixels, path = flat(50, 200, 100), tmp_path / "thé vert.png"
    Image.fromarray(pixels).save(path)
    scores = np.exp([1, 4, 2]) / np.exp([1, 4, 2]).sum()
    with ModelBundle(colour_classifier(tmp_path / "colours")) as model:
        for value in path, str(path), path.read_bytes(), Image.open(path).convert("RGBA"), pixels:
            assert model.run({"picture": value}).result["classes"] == [
                {"id": 1, "label": "green", "score": pytest.approx(scores[1])},
                {"id": 2, "label": "blue", "score": pytest.approx(scores[2])},
            ]


def test_equal_classes_rank_by_index_and_a_nan_is_no_answer(tmp_path):
    adapter = open_bundle(colour_classifier(tmp_path / "colours", activation="identity")).adapter
    outputs, _ = adapter.interpret({"logits": np.float32([[3, 7, 7]])}, {})
    assert [(one.label, one.score) for one in outputs.classes] == [("green", 7), ("blue", 7)]
    with pytest.raises(ModelError, match="NaN"):
        adapter.interpret({"logits": np.float32([[np.nan, 7, 7]])}, {})


def test_rules_that_nothing_could_satisfy_are_refused(tmp_path):
    purple = rules(path="$.classes[0].label", op="==", value="purple")
    for bundle in colour_classifier(tmp_path / "colours"), adder(tmp_path / "adder"):
        with pytest.raises(ModelError, match="RULES_INVALID"):
            open_bundle(bundle).adapter.check_rules(purple)


def test_no_rule_may_rest_on_a_softmax_over_one_class(tmp_path):
    path = colour_classifier(tmp_path / "one", labels=b"good\n")
    manifest = json.loads(path.read_text())
    manifest["outputs"]["logits"]["shape"] = [1, 1]
    manifest["result"]["options"]["top"] = 1
    adapter = BundleJsonAdapter(parse(json.dumps(manifest).encode()), path.parent)
    with pytest.raises(ModelError, match=r"RULES_INVALID.*one class"):
        adapter.check_rules(rules(path="$.classes[0].score", op=">=", value=0.8))


def test_prepare_image_takes_other_options(tmp_path):
    with ModelBundle(colour_classifier(tmp_path / "colours")) as model:
        options = {"color": "BGR", "resize": "letterbox", "pad": [9]}
        data, transform, _ = prepare_image(model, "picture", flat(1, 2, 3), options)
        with pytest.raises(UsageError, match="std"):
            prepare_image(model, "picture", flat(1, 2, 3), {"std": [0]})
    column = np.frombuffer(data, np.float32).reshape(8, 8, 3)[:, 0].tolist()
    assert column == [[9, 9, 9]] * 2 + [[3, 2, 1]] * 4 + [[9, 9, 9]] * 2
    assert (transform.resized_height, transform.pad_top) == (4, 2)


def test_several_tensors_go_in_as_bytes_or_arrays(tmp_path):
    with ModelBundle(adder(tmp_path / "adder")) as model:
        answer = model.run({"a": np.int32([1, 2, 3, -4]).tobytes(), "b": ONES})
    assert answer.outputs["sum"].tolist() == [2, 3, 4, -3]
    assert (answer.result, answer.decision.outcome) == ({"kind": "raw"}, "HOLD")


@pytest.mark.parametrize("native", [True, False])
def test_wrong_inputs_are_named_and_the_model_carries_on(tmp_path, native):
    with ModelBundle(adder(tmp_path / "adder"), native=native) as model:
        for b, cause in (b"123", "not 3 bytes"), (ONES / 2, "not float64"), (7, "not int"):
            with pytest.raises(ClearlineError, match=cause):
                model.run({"a": ONES, "b": b})
        with pytest.raises(InvalidInput, match="INPUT_MISSING"):
            model.run({"a": ONES, "b": tmp_path / "absent.bin"})
        with pytest.raises(UsageError, match=r"\['a', 'b'\]"):
            model.run({"a": ONES})
        assert model.run({"a": ONES, "b": ONES}).outputs["sum"].tolist() == [2] * 4


def test_an_array_that_is_not_rgb_pixels_is_refused(tmp_path):
    with ModelBundle(colour_classifier(tmp_path / "colours")) as model:
        for array in flat(1, 2, 3) / 255, flat(1, 2, 3).transpose(2, 0, 1), flat(1, 2, 3)[:0]:
            with pytest.raises(InvalidInput):
                model.run({"picture": array})


def test_a_model_is_resident_until_someone_closes_it(tmp_path):
    path = adder(tmp_path / "resident")
    with ModelBundle(path) as first:
        first.reset()
    with pytest.raises(UsageError, match="BUNDLE_CLOSED"):
        first.run({"a": ONES, "b": ONES})
    by_path, by_handle = ModelBundle(path.parent), ModelBundle(first.handle)
    assert by_path.handle == by_handle.handle == first.handle
    assert by_handle.run({"a": ONES, "b": ONES}).outputs["sum"].tolist() == [2] * 4

    by_path.close()
    by_path.close()

    for use in by_handle.reset, lambda: ModelBundle(first.handle):
        with pytest.raises(ClearlineError, match="HANDLE_UNKNOWN"):
            use()


def test_both_timeouts_end_the_wait(tmp_path, monkeypatch):
    path, released = adder(tmp_path / "slow"), threading.Event()
    model = ModelBundle(path, timeout=20)
    monkeypatch.setattr(BundleJsonAdapter, "check_types", lambda _: released.wait())
    monkeypatch.setattr(hosts, "open_bundle", lambda _: released.wait())
    try:
        with pytest.raises(ClearlineError, match="TIMEOUT: the model did not answer in 20 ms"):
            model.run({"a": ONES, "b": ONES})
        with pytest.raises(ClearlineError, match="TIMEOUT: the model did not load in 30 ms"):
            ModelBundle(path, load_timeout=30)
    finally:
        released.set()


def test_custom_adapters_exist_only_when_the_program_registers_them(tmp_path, monkeypatch):
    path = adder(
        tmp_path / "custom", adapter="repeat", result={"type": "total", "options": {"by": 2}}
    )
    host = hosts.LocalHost()
    with pytest.raises(ModelError, match=r"inputs\.a\.adapter\.type"):
        ModelBundle(path, native=False, host=host)
    monkeypatch.setitem(INPUT_ADAPTERS, "repeat", lambda _b, _n, value, _o: (ONES * value, None, 7))
    monkeypatch.setitem(RESULT_ADAPTERS, "total", lambda _b, out, _t, o: out["sum"].sum() * o["by"])
    with pytest.raises(ModelError, match="native=False"):
        ModelBundle(path, host=host)

    with ModelBundle(path, native=False, host=host) as model:
        answer = model.run({"a": 3, "b": 4})

    assert (answer.result, answer.timings.preprocess_us) == (56, 14)
    assert model.handle == 1, "a refusal publishes no handle"


def test_a_manifest_bundle_answers_alike_in_the_cell_and_here(tmp_path):
    folder, answers = colour_bundle(tmp_path / "colours"), []
    for native, value in (True, picture()), (False, Image.open(io.BytesIO(picture()))):
        with ModelBundle(folder, native=native) as model:
            answers.append(model.run({model.model.facts.image_input: value}))
    there, here = answers
    assert (there.result.classes[0].label, there.decision.outcome) == ("green", "CLEAR")
    assert (here.result, here.decision) == (there.result, there.decision)
