"""Real models on real photographs, against answers seen with other preprocessing code."""

import json
import subprocess

import numpy as np
import pytest
from PIL import Image

from tests.support.cli import clearline
from tests.support.recipes import BUILD, answers, recipe_bundle

SCORE_TOLERANCE = 0.05

CLASSES = [
    ("resnet18", "chelsea", [(285, "Egyptian cat", 0.966)]),
    ("resnet18", "coffee", [(967, "espresso", 0.999)]),
    ("resnet18", "camera", [(872, "tripod", 0.983)]),
    ("resnet18", "bottles", [(898, "water bottle", 0.438)]),
    ("resnet18", "rocket", [(540, "drilling platform", 0.724)]),
    ("resnet50", "chelsea", [(285, "Egyptian cat", 0.498), (281, "tabby", 0.249)]),
    ("resnet50", "coffee", [(967, "espresso", 1.0)]),
    ("resnet50", "camera", [(872, "tripod", 0.992)]),
    ("resnet50", "bottles", [(898, "water bottle", 0.949)]),
    ("resnet50", "rocket", [(657, "missile", 0.544)]),
]
BOXES = {
    "chelsea": [("cat", 0.623, (0, 0, 449, 300))],
    "coffee": [("cup", 0.899, (162, 15, 422, 293)), ("dining table", 0.732, (0, 0, 598, 398))],
    "astronaut": [("person", 0.925, (11, 20, 368, 507))],
    "camera": [("person", 0.932, (5, 64, 302, 502))],
    "bottles": [
        ("bottle", 0.929, (287, 109, 344, 315)),
        ("bottle", 0.925, (509, 106, 571, 317)),
        ("bottle", 0.911, (57, 109, 123, 316)),
    ],
    "rocket": [],
    "brick": [],
}
SHARES = {
    "chelsea": {"cat": 0.747},
    "coffee": {"dining table": 0.112, "bottle": 0.024},
    "camera": {"person": 0.301},
    "bottles": {"bottle": 0.115},
    "astronaut": {"person": 0.454},
    "rocket": {"background": 1.0},
}


def overlap(box, corners, size):
    x, y, width, height = np.multiply(box, size * 2)
    both = np.array([[x, y, x + width, y + height], corners])
    shared = (both[:, 2:].min(axis=0) - both[:, :2].max(axis=0)).clip(0).prod()
    return shared / ((both[:, 2:] - both[:, :2]).prod(axis=1).sum() - shared)


def assert_boxes(detections, photo):
    with Image.open(photo) as image:
        size = image.size
    assert len(detections) == len(BOXES[photo.stem])
    for label, score, corners in BOXES[photo.stem]:
        [found] = [d for d in detections if overlap(d.box, corners, size) >= 0.9]
        assert (found.label, found.score) == (label, pytest.approx(score, abs=SCORE_TOLERANCE))


@pytest.mark.parametrize(("recipe", "photo", "best"), CLASSES)
def test_a_resnet_names_what_is_in_the_photograph(seen, recipe, photo, best):
    answer = seen(recipe)[photo]
    assert [(c.index, c.label, c.score) for c in answer.outputs.classes[: len(best)]] == [
        (index, label, pytest.approx(score, abs=SCORE_TOLERANCE)) for index, label, score in best
    ]
    assert answer.decision.outcome == ("CLEAR" if best[0][2] >= 0.8 else "HOLD")


@pytest.mark.parametrize("recipe", ["resnet18", "resnet50"])
def test_a_resnet_holds_a_photograph_with_no_clear_answer(seen, recipe):
    assert seen(recipe)["astronaut"].decision.outcome == "HOLD"


def test_a_resnet_gives_one_answer_alone_and_among_others(seen, data):
    [alone] = answers(recipe_bundle("resnet18", data), [(data / "photos/chelsea.png").read_bytes()])
    among = seen("resnet18")["chelsea"]
    assert [c.score for c in alone.outputs.classes] == pytest.approx(
        [c.score for c in among.outputs.classes], abs=1e-4
    )


@pytest.mark.parametrize("photo", BOXES)
def test_yolox_finds_the_objects_and_nothing_else(seen, data, photo):
    answer = seen("yolox-nano")[photo]
    assert_boxes(answer.outputs.detections, next(data.glob(f"photos/{photo}.*")))
    assert answer.decision.outcome == ("HOLD" if BOXES[photo] else "CLEAR")


@pytest.mark.parametrize("photo", SHARES)
def test_deeplab_gives_each_object_its_share(seen, photo):
    answer = seen("deeplabv3")[photo]
    shares = {label: answer.outputs.segments[label].fraction for label in SHARES[photo]}
    assert shares == pytest.approx(SHARES[photo], abs=0.02)
    assert answer.decision.outcome == ("CLEAR" if photo == "rocket" else "HOLD")


def test_the_bare_yolox_graph_gives_the_right_boxes_with_no_manifest_edited(data, tmp_path):
    graph, labels = data / "models/yolox_nano.onnx", data / "models/coco_labels.txt"
    clearline(
        "bundle", "init", graph, "--preset", "yolox", "--labels", labels, "-o", tmp_path / "b"
    )
    photos = [data / f"photos/{name}.png" for name in ("bottles", "chelsea", "brick")]
    found = answers(tmp_path / "b", [photo.read_bytes() for photo in photos])
    for answer, photo in zip(found, photos, strict=True):
        assert_boxes(answer.outputs.detections, photo)
        assert answer.decision.outcome == "HOLD"


def test_the_bare_deeplab_graph_finds_the_cat(data, tmp_path):
    graph = data / "models/deeplabv3_257.onnx"
    clearline(
        "bundle", "init", graph, "--preset", "deeplab", "--labels", "voc", "-o", tmp_path / "b"
    )
    [answer] = answers(tmp_path / "b", [(data / "photos/chelsea.png").read_bytes()])
    assert answer.outputs.segments["cat"].fraction == pytest.approx(0.747, abs=0.02)


def test_yolox_in_int8_still_finds_three_bottles_and_declares_its_loss(data, tmp_path):
    bundle, output = recipe_bundle("yolox-nano", data), tmp_path / "int8.tar"
    done = clearline(
        "bundle", "optimize", bundle, data / "photos", "--int8", "-o", output, "--json"
    )
    assert json.loads(done.stdout)["loss"]["maxScoreChange"] > 0
    [answer] = answers(output, [(data / "photos/bottles.png").read_bytes()])
    assert [found.label for found in answer.outputs.detections] == ["bottle"] * 3


@pytest.mark.parametrize(
    ("graph", "status", "code"), [(None, 2, "GRAPH_NEEDED"), (b"other", 1, "DIGEST_MISMATCH")]
)
def test_a_recipe_takes_only_its_pinned_graph(tmp_path, graph, status, code):
    command = [*BUILD, "yolox-s", "-o", tmp_path / "bundle"]
    if graph:
        (tmp_path / "given.onnx").write_bytes(graph)
        command += ["--graph", tmp_path / "given.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.split(": ")[1]) == (status, code)
    assert not (tmp_path / "bundle").exists()
