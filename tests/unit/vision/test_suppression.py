import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from clearline.vision.suppression import suppress


def iou(a, b, extra):
    width, height = (max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + extra, 0) for i in (0, 1))
    areas = sum((box[2] - box[0] + extra) * (box[3] - box[1] + extra) for box in (a, b))
    return width * height / ((areas - width * height) or 1)


@given(
    st.integers(0, 80),
    st.sampled_from([0, 0.25, 0.5, 1]),
    st.booleans(),
    st.booleans(),
)
def test_suppression_agrees_with_the_textbook_loop(count, threshold, by_class, inclusive):
    random = np.random.default_rng(count)
    near = random.integers(0, 16, (count, 2))
    corners = np.hstack([near, near + random.integers(0, 9, (count, 2))])
    scores = random.integers(0, 9, count) / 8
    classes = random.integers(0, 3, count) * by_class
    expected = []
    for i in sorted(range(count), key=lambda i: -scores[i]):
        rivals = [k for k in expected if classes[k] == classes[i]]
        if all(iou(corners[i], corners[k], inclusive) <= threshold for k in rivals):
            expected.append(i)
    kept = suppress(corners, scores, classes if by_class else None, threshold, inclusive=inclusive)
    assert kept.tolist() == expected
