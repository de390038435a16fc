"""A class for each cell of a grid over the canvas."""

from collections.abc import Mapping, Sequence

import numpy as np

from clearline.vision.family_params import SegmentationParams
from clearline.vision.head import Array, Head, Overlay, Shape, activate
from clearline.vision.outputs import Outputs, Segment
from clearline.vision.picture import Size
from clearline.vision.placement import Placement
from clearline.vision.rule_kinds import Vocabulary


class SegmentationHead(Head):
    def __init__(self, params: SegmentationParams) -> None:
        self._params = params
        self.min_pixels = params.min_pixels
        if params.mode == "threshold":
            # Class 1 is above the threshold, and class 0 goes unreported.
            self._names: Sequence[str] = ("", params.positive_label or params.names[-1])
            self._ignored: int | None = 0
        else:
            self._names, self._ignored = params.names, params.ignore_index
        self._reported = [index for index in range(len(self._names)) if index != self._ignored]
        labels = [self._names[index] for index in self._reported]
        self.vocabulary = Vocabulary("segmentation", labels, every_label=params.min_pixels == 0)

    def expects(self, canvas: Size | None) -> Mapping[str | None, Shape]:
        params = self._params
        shape: Shape = ("height", "width")
        if params.mode == "argmax":
            classes = len(self._names)
            shape = (classes, *shape) if params.output_layout == "NCHW" else (*shape, classes)
        return {params.output_name: shape}

    def read(self, arrays: Sequence[Array], placement: Placement) -> Outputs:
        grid = self._classes(arrays[0])
        # Counting by class and row, then by class and column, finds every box in two passes.
        height, width = grid.shape
        rows = self._count(grid * height + np.arange(height)[:, None], height)
        columns = self._count(grid * width + np.arange(width), width)
        counts = rows.sum(axis=1).tolist()
        segments = {
            self._names[index]: Segment(
                pixels,
                pixels / grid.size,
                placement.box_around(rows[index], columns[index]) if pixels else None,
            )
            for index in self._reported
            if (pixels := counts[index]) >= self.min_pixels
        }
        return Outputs("segmentation", False, segments=segments)

    def overlay(self, arrays: Sequence[Array], placement: Placement) -> Overlay:
        grid = self._classes(arrays[0])
        return Overlay(np.where(grid == self._ignored, -1, grid), placement, self._names)

    def _count(self, keys: Array, length: int) -> Array:
        return np.bincount(keys.ravel(), minlength=len(self._names) * length).reshape(-1, length)

    def _classes(self, values: Array) -> Array:
        params = self._params
        if params.mode == "threshold":
            return (activate(values, params.activation) >= params.threshold).astype(np.intp)
        if params.output_layout == "NHWC":
            return np.asarray(values.argmax(axis=-1))
        # `argmax` along the first axis would transpose the whole tensor. Instead, count the
        # planes that come before the first one to hold the maximum.
        best = values.max(axis=0)
        grid, searching = np.zeros(best.shape, np.int16), np.ones(best.shape, bool)
        for plane in values[:-1]:
            searching &= plane != best
            grid += searching
        return grid.astype(np.intp)
