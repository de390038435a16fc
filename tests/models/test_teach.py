"""Teaching on rendered trays, with ResNet-18 as the backbone."""

import json

import numpy as np
import pytest

from clearline.authoring.teach import teach
from clearline.bundles.cache import open_bundle
from clearline.demo.scenes import render_tray
from clearline.errors import ClearlineError
from tests.support.cli import clearline
from tests.support.graphs import colour_bundle
from tests.support.recipes import answers, recipe_bundle


def trays(seeds, foreign=False):
    return [np.asarray(render_tray(seed, foreign=foreign)) for seed in seeds]


@pytest.fixture(scope="module")
def good_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good trays")
    for seed in range(40):
        render_tray(seed, foreign=False).save(folder / f"plateau n°{seed}.BMP")
    (folder / "copy.bmp").write_bytes((folder / "plateau n°0.BMP").read_bytes())
    (folder / "broken.png").write_bytes(b"not an image")
    return folder


def test_a_taught_bundle_holds_foreign_objects_and_clears_good_trays(data, good_images, tmp_path):
    backbone, output = recipe_bundle("resnet18", data), tmp_path / "trays.tar"
    done = clearline("bundle", "teach", good_images, "--backbone", backbone, "-o", output, "--json")
    report = json.loads(done.stdout)
    assert (report["learntFrom"] + report["heldOut"], report["skipped"]) == (40, 1)
    assert "broken.png" in done.stderr

    found = answers(output, trays(range(1000, 1030)) + trays(range(2000, 2030), foreign=True))
    good, bad = np.reshape([answer.outputs.anomaly.score for answer in found], (2, 30))
    assert (bad[:, None] > good).mean() >= 0.98  # AUROC
    assert [answer.decision.outcome for answer in found] == ["CLEAR"] * 30 + ["HOLD"] * 30


def test_teaching_needs_enough_different_images(data, tmp_path):
    for number in range(20):
        render_tray(number % 3, foreign=False, size=(64, 48)).save(tmp_path / f"{number}.png")
    with pytest.raises(ClearlineError, match=r"TOO_FEW_IMAGES.* has 3 different"):
        teach(tmp_path, open_bundle(recipe_bundle("resnet18", data)), tmp_path / "out.tar")


def test_a_backbone_without_stages_is_refused(good_images, tmp_path):
    with pytest.raises(ClearlineError, match="GRAPH_UNSUPPORTED"):
        teach(good_images, open_bundle(colour_bundle(tmp_path / "flat")), tmp_path / "out.tar")
