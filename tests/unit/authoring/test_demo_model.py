import numpy as np
import pytest

from clearline.demo.model import write_demo_bundle
from clearline.demo.scenes import render_tray
from tests.support.recipes import answers


def test_a_seed_always_gives_the_same_scene_and_another_seed_another():
    first, again, other = (render_tray(seed, foreign=True, size=(80, 60)) for seed in (1, 1, 2))
    assert first.size == (80, 60)
    assert first.tobytes() == again.tobytes() != other.tobytes()


def test_the_demo_model_clears_good_trays_and_boxes_each_foreign_object(tmp_path):
    good, bad = (
        [np.asarray(render_tray(seed, foreign=foreign)) for seed in range(12)]
        for foreign in (False, True)
    )
    found = answers(write_demo_bundle(tmp_path), good + bad)
    assert [answer.decision.outcome for answer in found] == ["CLEAR"] * 12 + ["HOLD"] * 12
    for clean, spoilt, answer in zip(good, bad, found[12:], strict=True):
        ys, xs = (clean != spoilt).any(axis=2).nonzero()
        x, y, width, height = np.multiply(answer.outputs.anomaly.summary.bbox, (640, 480) * 2)
        corners = (xs.min(), ys.min(), xs.max(), ys.max())
        assert (x, y, x + width, y + height) == pytest.approx(corners, abs=12)
