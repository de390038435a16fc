"""From an image to the tensor that a model takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clearline.errors import ModelError
from clearline.vision.decode import decode, jpeg_size
from clearline.vision.picture import Picture
from clearline.vision.placement import Placement, place
from clearline.vision.preprocess_types import PerChannel, Preprocess, per_channel
from clearline.vision.resample import resample


class Preprocessor:
    """One manifest's `preprocess`, with its constants worked out. Safe to share among threads."""

    def __init__(self, settings: Preprocess) -> None:
        self._settings = settings
        std = _column(settings.std)
        self._gain = (settings.scale / std).astype(np.float32)
        self._bias = (-_column(settings.mean) / std).astype(np.float32)
        self._pad = _column(settings.resize.pad_color).astype(np.float32)
        self._scales, self._shifts = bool((self._gain != 1).any()), bool(self._bias.any())
        self._white = (1 << settings.significant_bits) - 1  # of a 16-bit picture
        # A channels-last canvas is written plane by plane, or NumPy would loop over threes.
        one_by_one = [slice(channel, channel + 1) for channel in range(3)]
        self._parts = [slice(None)] if settings.layout == "NCHW" else one_by_one

    def picture(self, source: bytes | NDArray[Any]) -> Picture:
        """The image as the model is to see it, before resizing."""
        if isinstance(source, np.ndarray):
            return Picture.of(source)
        settings, at_least = self._settings, None
        upright = settings.exif_orientation == "apply"
        if settings.reduced_decode and (size := jpeg_size(source, upright=upright)):
            width, height = place(size, settings.resize).drawn
            at_least = (2 * width, 2 * height)
        return decode(source, upright=upright, at_least=at_least)

    def tensor(self, picture: Picture) -> tuple[NDArray[Any], Placement]:
        """The tensor, without a batch axis, and where the source lies in it."""
        settings = self._settings
        if picture.narrowed and settings.significant_bits < 16:
            message = (
                "`significantBits` needs 16-bit grey, but the image has 16-bit colour or alpha"
            )
            raise ModelError("INPUT_SHAPE_MISMATCH", message)
        placement = place(picture.size, settings.resize)
        image, pad = self._deep(picture.image) if picture.deep else (picture.image, self._pad)
        planes = resample(image, placement, settings.resize)
        if settings.color_order == "BGR":
            planes = planes[::-1]

        width, height = placement.canvas
        dtype = np.uint8 if settings.dtype == "uint8" else np.float32
        if settings.layout == "NCHW":
            tensor = canvas = np.empty((3, height, width), dtype)
        else:
            tensor = np.empty((height, width, 3), dtype)
            canvas = tensor.transpose(2, 0, 1)
        if planes.shape[1:] != (height, width):
            self._write(pad, canvas[:, :1])
            canvas[:, 1:] = canvas[:, :1]
            x, y = placement.offset
            canvas = canvas[:, y : y + planes.shape[1], x : x + planes.shape[2]]
        self._write(planes, canvas)
        return tensor.astype(settings.dtype, copy=False), placement

    def _deep(self, image: Image.Image) -> tuple[Image.Image, NDArray[Any]]:
        """A 16-bit picture in float32, and the padding on the same scale."""
        samples = np.asarray(image).astype(np.float32)
        step = np.float32(self._white / 255)
        if self._settings.high_bit_depth_mode == "raw":
            return Image.fromarray(samples), self._pad * step
        samples /= step
        return Image.fromarray(np.minimum(samples, 255, out=samples)), self._pad

    def _write(self, planes: NDArray[Any], canvas: NDArray[Any]) -> None:
        if canvas.dtype == np.uint8 and planes.dtype != np.uint8:
            planes = np.rint(planes).clip(0, 255)
        for part in self._parts:
            target = canvas[part]
            target[...] = planes[part] if len(planes) > 1 else planes
            if self._scales:
                target *= self._gain[part]
            if self._shifts:
                target += self._bias[part]


def _column(value: PerChannel) -> NDArray[np.float64]:
    return np.array(per_channel(value), np.float64).reshape(3, 1, 1)
