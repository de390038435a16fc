import numpy as np
import pytest

from clearline.bundles.manifest.model import describe
from clearline.vision.annotate import annotate
from clearline.vision.outputs import Anomaly, AnomalySummary, Decision, Detection, Outputs, Segment
from tests.support import graphs


def test_a_box_is_outlined_where_it_was_found():
    outputs = Outputs("detection", False, detections=[Detection("é", 0, 1, (0.5, 0.5, 0.25, 0.25))])
    pixels = np.zeros((200, 400, 3), np.uint8)
    drawn = np.asarray(annotate(pixels, outputs, None)).any(axis=2)
    assert drawn[125, 200] and drawn[125, 300] and drawn[150, 250]
    assert not drawn[125, 250] and not drawn[151:].any() and not pixels.any()


def test_a_segment_or_an_anomaly_without_an_overlay_is_outlined():
    box, pixels = (0.5, 0.25, 0.25, 0.25), np.zeros((200, 400, 3), np.uint8)
    anomaly = Anomaly(2, 1, True, "higherIsAnomalous", AnomalySummary(0, 2, 1, 9, 0.1, box))
    segments = {"dent": Segment(9, 0.1, box), "cap": Segment(0, 0, None)}
    for outputs in (
        Outputs("anomaly", False, anomaly=anomaly),
        Outputs("segmentation", False, segments=segments),
    ):
        drawn = np.asarray(annotate(pixels, outputs, None)).any(axis=2)
        assert drawn[75, 200] and drawn[199, 0] and not drawn[75, 250]


def test_the_decision_is_shown_in_its_colour():
    pixels = np.zeros((64, 64, 3), np.uint16)
    clear, fail = (
        annotate(pixels, None, Decision(outcome, False, None, None, "pass")).getpixel((0, 63))
        for outcome in ("CLEAR", "FAIL")
    )
    assert np.argmax(clear) == 1 and np.argmax(fail) == 0


@pytest.mark.parametrize(
    ("bundle", "keys"),
    [
        (graphs.anomaly_bundle, {}),
        (
            graphs.segmentation_bundle,
            {"familyParams": {"labels": ["red", "a", "b"], "ignoreIndex": 1}},
        ),
    ],
)
def test_an_overlay_is_moved_from_the_letterbox_back_onto_the_source(tmp_path, run, bundle, keys):
    preprocess = {"resize": {"width": 32, "height": 32}, "scale": 1 / 255}
    model = describe(bundle(tmp_path, preprocess=preprocess, **keys), "sha256:test")
    pixels = np.full((160, 320, 3), (0, 200, 0), np.uint8)
    pixels[80:120, 200:260] = (200, 0, 0)
    overlay = model.adapter.overlay(*run(model, pixels))
    painted = (np.asarray(annotate(pixels, None, None, overlay)) != pixels).any(axis=2)
    assert painted[85:115, 205:255].all()
    painted[70:130, 190:270] = False
    assert not painted.any()
