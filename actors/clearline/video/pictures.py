"""Decoded frames as upright RGB pixels."""

from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

# For `av.open`. PyAV 18 fails on a title that is not UTF-8; later ones do not, and lack the option.
ANY_TITLE: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}


class Upright:
    """Converts a stream's frames, turning and mirroring them as its first frame asks."""

    def __init__(self, first: av.VideoFrame) -> None:
        self._reformatter = VideoReformatter()  # kept, since making one costs more than using it
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5] if matrix else (1, 0, 0, 0, 1)
        self._turned = abs(b) > abs(a)
        across, down = (c, b) if self._turned else (a, d)
        self._steps = (
            slice(None, None, -1 if down < 0 else 1),
            slice(None, None, -1 if across < 0 else 1),
        )

    def __call__(self, frame: av.VideoFrame) -> Pixels:
        pixels = self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        turned = pixels.swapaxes(0, 1) if self._turned else pixels
        return np.ascontiguousarray(turned[self._steps], np.uint8)
