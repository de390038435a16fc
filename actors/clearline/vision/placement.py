"""Where the source lies on the model's canvas, and the way back."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clearline.records import Record
from clearline.vision.outputs import Box
from clearline.vision.picture import Size
from clearline.vision.preprocess_types import Resize


class Placement(Record, frozen=True):
    source: Size
    canvas: Size
    drawn: Size  # the source's size on the canvas, in whole pixels
    extent: tuple[float, float]  # the same before rounding
    offset: tuple[int, int]  # of the source's corner; negative where it is cropped

    def boxes(self, corners: NDArray[Any]) -> list[Box]:
        """Rows of x1, y1, x2, y2 in canvas pixels, as boxes on the source."""
        mapped = ((corners - self.offset * 2) / (self.extent * 2)).clip(0, 1)
        mapped[:, 2:] -= mapped[:, :2]
        return [(x, y, width, height) for x, y, width, height in mapped.tolist()]

    def box_around(self, rows: NDArray[Any], columns: NDArray[Any]) -> Box | None:
        """The box on the source around the non-zero rows and columns of a grid over the canvas."""
        ys, xs = rows.nonzero()[0], columns.nonzero()[0]
        if not len(ys):
            return None
        cell = (self.canvas[0] / len(columns), self.canvas[1] / len(rows))
        return self.boxes(np.array([[xs[0], ys[0], xs[-1] + 1, ys[-1] + 1]]) * (cell * 2))[0]


@lru_cache(maxsize=1024)
def place(source: Size, resize: Resize) -> Placement:
    canvas = resize.canvas or source
    (width, height), (canvas_width, canvas_height) = source, canvas
    extent: tuple[float, float] = canvas
    if resize.mode in ("letterbox", "centerCrop"):
        choose = min if resize.mode == "letterbox" else max
        scale = choose(canvas_width / width, canvas_height / height)
        if resize.short_side:
            scale = resize.short_side / min(source)
        extent = (width * scale, height * scale)
        if side := resize.short_side:  # rounded down, as such models were evaluated
            extent = (width * side // min(source), height * side // min(source))
    drawn = (max(round(extent[0]), 1), max(round(extent[1]), 1))
    # Halving toward zero leaves an odd pixel, padded or cropped, at the right and the bottom.
    offset = (int((canvas_width - drawn[0]) / 2), int((canvas_height - drawn[1]) / 2))
    if resize.mode == "letterbox" and resize.pad_mode == "topLeft":
        offset = (0, 0)
    return Placement(source, canvas, drawn, extent, offset)
