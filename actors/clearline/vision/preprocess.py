"""From an image to the tensor that a model takes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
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
        self.settings = settings
        std = _column(settings.std)
        self.gain = (settings.scale / std).astype(np.float32)
        self.bias = (-_column(settings.mean) / std).astype(np.float32)
        self._scales, self._shifts = bool((self.gain != 1).any()), bool(self.bias.any())
        self._pad = _column(settings.resize.pad_color).astype(np.float32)
        self._pad_fits_8_bits = bool(np.isin(self._pad, range(256)).all())
        self._white = (1 << settings.significant_bits) - 1  # of a 16-bit picture
        # A channels-last canvas is written plane by plane, or NumPy would loop over threes.
        one_by_one = [slice(channel, channel + 1) for channel in range(3)]
        self._parts = [slice(None)] if settings.layout == "NCHW" else one_by_one

    def picture(self, source: bytes | NDArray[Any]) -> Picture:
        """The image as the model is to see it, before resizing."""
        if isinstance(source, np.ndarray):
            return Picture.of(source)
        settings, at_least = self.settings, None
        upright = settings.exif_orientation == "apply"
        if settings.reduced_decode and (size := jpeg_size(source, upright=upright)):
            width, height = place(size, settings.resize).drawn
            at_least = (2 * width, 2 * height)
        return decode(source, upright=upright, at_least=at_least)

    def tensor(
        self, picture: Picture, *, as_pixels: bool = False
    ) -> tuple[NDArray[Any], Placement]:
        """The tensor, without a batch axis, and where the source lies in it.

        With `as_pixels`, one that fits 8 bits exactly is uint8, and still lacks `gain` and `bias`.
        """
        settings = self.settings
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
        fits_8_bits = planes.dtype == np.uint8 and self._pad_fits_8_bits
        if settings.dtype == "uint8" or (as_pixels and fits_8_bits):
            return self._draw(planes, pad, placement, np.uint8), placement
        tensor = self._draw(planes, pad, placement, np.float32)
        return tensor.astype(settings.dtype, copy=False), placement

    def _draw(
        self, planes: NDArray[Any], pad: NDArray[Any], placement: Placement, dtype: DTypeLike
    ) -> NDArray[Any]:
        width, height = placement.canvas
        if self.settings.layout == "NCHW":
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
        return tensor

    def _deep(self, image: Image.Image) -> tuple[Image.Image, NDArray[Any]]:
        """A 16-bit picture in float32, and the padding on the same scale."""
        samples = np.asarray(image).astype(np.float32)
        step = np.float32(self._white / 255)
        if self.settings.high_bit_depth_mode == "raw":
            return Image.fromarray(samples), self._pad * step
        samples /= step
        return Image.fromarray(np.minimum(samples, 255, out=samples)), self._pad

    def _write(self, planes: NDArray[Any], canvas: NDArray[Any]) -> None:
        """Only a canvas of floats is normalised."""
        in_floats = canvas.dtype != np.uint8
        if not in_floats and planes.dtype != np.uint8:
            planes = np.rint(planes).clip(0, 255)
        for part in self._parts:
            target = canvas[part]
            target[...] = planes[part] if len(planes) > 1 else planes
            if in_floats and self._scales:
                target *= self.gain[part]
            if in_floats and self._shifts:
                target += self.bias[part]


def _column(value: PerChannel) -> NDArray[np.float64]:
    return np.array(per_channel(value), np.float64).reshape(3, 1, 1)
