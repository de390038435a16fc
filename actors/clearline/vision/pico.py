"""The PICO detector's head: squared scores, and box sides given as distributions."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clearline.vision.head import activate
from clearline.vision.quantised import Transform, dequantise
from clearline.vision.suppression import suppress


class Grid(NamedTuple):
    """One stage's outputs."""

    squared_scores: NDArray[np.int8]  # (1, rows, columns, 1)
    score_exponent: int
    sides: NDArray[np.int8]  # (1, rows, columns, 4 * bins): left, top, right, bottom
    side_exponent: int
    stride: int


class Found(NamedTuple):
    scores: list[float]  # best first
    corners: list[list[int]]  # inclusive source pixels
    overflowed: bool  # more cells qualified than the pool holds


class Candidates(NamedTuple):
    """The cells that qualify, stage by stage."""

    scores: NDArray[np.float64]
    corners: NDArray[np.float64]  # whole source pixels, not yet clipped


def decode(grids: Sequence[Grid], transform: Transform, score_threshold: float) -> Candidates:
    scores, boxes = zip(*(_decode_stage(grid, score_threshold) for grid in grids), strict=True)
    return Candidates(np.concatenate(scores), np.trunc(transform.to_source(np.concatenate(boxes))))


def select(
    candidates: Candidates, transform: Transform, iou_threshold: float, limit: int | None = None
) -> Found:
    """Those of the best `limit` candidates that survive suppression."""
    qualified = candidates.scores.tolist()
    pool = _pool(qualified, limit or len(qualified))
    scores, corners = candidates.scores[pool], candidates.corners[pool]
    kept = suppress(corners, scores, None, iou_threshold, inclusive=True)
    last_pixel = [transform.source_width - 1, transform.source_height - 1] * 2
    clipped = corners[kept].clip(0, last_pixel).astype(int)
    return Found(scores[kept].tolist(), clipped.tolist(), len(qualified) > len(pool))


def _decode_stage(grid: Grid, threshold: float) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Scores and corners, in input pixels, of the cells that qualify."""
    squares = grid.squared_scores[0, :, :, 0]
    floor = math.floor(threshold**2 / 2.0**grid.score_exponent + 0.5)
    rows, columns = np.nonzero(squares > min(floor, 127))
    scores = np.sqrt(dequantise(squares[rows, columns], (grid.score_exponent,)))
    bins = grid.sides.shape[-1] // 4
    logits = dequantise(grid.sides[0, rows, columns], (grid.side_exponent,)).reshape(-1, 4, bins)
    distances = (activate(logits, "softmax") * np.arange(bins)).sum(axis=-1) * grid.stride
    centres = np.stack([columns, rows] * 2, axis=1) * grid.stride + grid.stride // 2
    return scores, centres + distances * [-1, -1, 1, 1]


def _pool(scores: list[float], size: int) -> list[int]:
    """The best candidates. Each takes the slot of the one it displaces, which later breaks ties."""
    pool = list(range(min(size, len(scores))))
    weakest = sorted(zip(scores, pool, strict=False))
    for index in range(size, len(scores)):
        score, slot = weakest[0]
        if scores[index] > score:
            pool[slot] = index
            heapq.heapreplace(weakest, (scores[index], slot))
    return pool
