import json

import numpy as np
import pytest

from clearline.authoring.graphs import GraphBuilder
from clearline.authoring.optimize import optimize, score_change
from clearline.bundles.cache import open_bundle
from clearline.bundles.model import Port
from clearline.vision.outputs import Detection, Outputs
from tests.support.cli import clearline
from tests.support.graphs import write_bundle
from tests.support.pictures import picture
from tests.support.recipes import answers


def convolving_bundle(directory, least=0.5, batch="N"):
    random = np.random.default_rng(0)
    graph = GraphBuilder("convolving")
    x = graph.add(
        "Relu", graph.add("Conv", "input", random.normal(0, 0.3, (64, 3, 5, 5)).astype("f"))
    )
    x = graph.add("Conv", x, random.normal(0, 0.1, (3, 64, 1, 1)).astype("f"))
    graph.add("Flatten", graph.add("GlobalAveragePool", x), output="logits")
    ports = [Port("input", "float32", (batch, 3, 32, 32))], [Port("logits", "float32", (batch, 3))]
    directory.mkdir()
    (directory / "LICENSE").write_text("Free to use.")
    rules = {"pass": {"path": "$.classes[0].score", "op": ">=", "value": least}}
    rules["outcomeOnPass"] = "HOLD"  # as `bundle init` drafts them
    return write_bundle(directory, graph.build(*ports), decisionRules=rules)


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for seed, colour in enumerate(np.random.default_rng(1).integers(10, 245, (24, 3))):
        (tmp_path / f"images/{seed}.png").write_bytes(picture(tuple(colour), seed=seed))
    return tmp_path / "images"


@pytest.mark.parametrize(("precision", "held_out", "most"), [("int8", 12, 0.1), ("fp16", 24, 0.01)])
@pytest.mark.parametrize("batch", ["N", 2])
def test_a_lossy_bundle_is_smaller_and_declares_its_loss(
    tmp_path, images, precision, held_out, most, batch
):
    original = open_bundle(convolving_bundle(tmp_path / "exact", batch=batch))
    report = optimize(original, images, precision, tmp_path / "lossy.tar")
    assert (report.loss.images, report.calibrated_on) == (held_out, 24 - held_out)
    assert 0 < report.loss.max_score_change < most

    lossy = open_bundle(tmp_path / "lossy.tar")
    assert (lossy.facts.version, lossy.facts.warmup_samples) == (f"1.0+{precision}", 1)
    assert lossy.graph.stat().st_size < 0.7 * original.graph.stat().st_size
    assert (lossy.directory / "LICENSE").exists()
    notes = json.loads((lossy.directory / "manifest.json").read_text())["provenance"]["notes"]
    assert f"{precision} from {original.facts.digest}" in notes


def test_the_report_names_exactly_the_decisions_that_changed(tmp_path, images):
    paths = sorted(images.iterdir())
    contents = [path.read_bytes() for path in paths]
    optimize(open_bundle(convolving_bundle(tmp_path / "a")), images, "fp16", tmp_path / "a.tar")
    before, after = (
        np.array([answer.outputs.classes[0].score for answer in answers(tmp_path / name, contents)])
        for name in ("a", "a.tar")
    )
    gained = (after - before).argmax()
    least = (before[gained] + after[gained]) / 2  # a rule that the rounding tips over

    bundle = convolving_bundle(tmp_path / "b", least)
    done = clearline(
        "bundle", "optimize", bundle, images, "--fp16", "-o", tmp_path / "b.tar", "--json"
    )
    loss = json.loads(done.stdout)["loss"]
    assert (loss["changed"], loss["newlyPassing"]) == ([str(paths[gained])], 1)


def test_a_lost_detection_counts_as_its_whole_score():
    def bottles(*scores):
        found = [Detection("bottle", 0, score, (0, 0, 1, 1)) for score in scores]
        return Outputs("detection", False, detections=found)

    assert score_change(bottles(0.9, 0.4), bottles(0.89)) == 0.4


@pytest.mark.parametrize(
    ("options", "code"), [([], "PRECISION_NEEDED"), (["--int8"], "OUTPUT_EXISTS")]
)
def test_a_wrong_call_is_refused_before_any_work(tmp_path, options, code):
    (tmp_path / "taken.tar").touch()
    arguments = "bundle.tar", tmp_path, "-o", tmp_path / "taken.tar", *options
    assert code in clearline("bundle", "optimize", *arguments, expect=2).stderr
