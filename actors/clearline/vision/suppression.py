"""Greedy non-maximum suppression."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_TINY = np.finfo(np.float64).tiny  # in place of an empty union


def suppress(
    corners: NDArray[Any],
    scores: NDArray[Any],
    classes: NDArray[Any] | None,
    iou_threshold: float,
    *,
    inclusive: bool = False,
) -> NDArray[np.intp]:
    """The boxes (x1, y1, x2, y2) that no better kept box of their class overlaps, best first.

    With `inclusive`, the far corner is the box's last pixel, so each side is one longer.
    """
    ranking = np.argsort(-np.asarray(scores, np.float64), kind="stable")
    if len(ranking) < 2:
        return ranking
    boxes = np.array(corners, np.float64)
    boxes[:, 2:] += inclusive
    groups = np.zeros(len(boxes)) if classes is None else np.asarray(classes)

    # In this order, the boxes that one can touch stand in a short run around it.
    order = np.lexsort((boxes[:, 0], groups))
    columns = np.ascontiguousarray(boxes[order].T)
    starts, ends = _runs(columns[0], columns[2], groups[order])
    near, far = columns[:2], columns[2:]
    areas = (far - near).prod(axis=0)

    kept: list[int] = []
    dropped = np.zeros(len(boxes), bool)
    for place in np.argsort(order)[ranking].tolist():
        if dropped[place]:
            continue
        kept.append(place)
        if ends[place] - starts[place] > 1:
            run, box = slice(starts[place], ends[place]), slice(place, place + 1)
            sides = np.minimum(far[:, run], far[:, box]) - np.maximum(near[:, run], near[:, box])
            np.maximum(sides, 0, out=sides)
            shared = sides[0] * sides[1]
            union = np.maximum(areas[run] + areas[place] - shared, _TINY)
            dropped[run] |= shared / union > iou_threshold
    return order[kept]


def _runs(
    lefts: NDArray[Any], rights: NDArray[Any], groups: NDArray[Any]
) -> tuple[list[int], list[int]]:
    """For each box, where the boxes of its class that may share its columns start and end."""
    starts: list[int] = []
    ends: list[int] = []
    edges = (np.flatnonzero(groups[1:] != groups[:-1]) + 1).tolist()
    for first, last in zip([0, *edges], [*edges, len(groups)], strict=True):
        left, right = lefts[first:last], rights[first:last]
        starts += (np.maximum.accumulate(right).searchsorted(left, "right") + first).tolist()
        ends += (left.searchsorted(right) + first).tolist()
    return starts, ends
