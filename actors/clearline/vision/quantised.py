"""Exact sampling and power-of-two quantisation, as `bundle.json` models were validated with."""

import sys
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from clearline.errors import ModelError
from clearline.records import Document, Record

Layout = Literal["NHWC", "NCHW", "HWC", "CHW"]
Color = Literal["RGB", "BGR", "GRAY"]
Resize = Literal["stretch", "letterbox"]
_Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_Scale = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
_Level = Annotated[int, Meta(ge=0, le=255)]
_Pixels = Annotated[int, Meta(ge=0, lt=2**32)]

_GRAY_WEIGHTS = np.array([77, 150, 29], np.uint16)


class ImageOptions(Document, frozen=True):
    layout: Layout
    color: Color
    resize: Resize
    mean: tuple[_Finite, ...] = (0,)  # these three: one value, or one for each output channel
    std: tuple[_Scale, ...] = (1,)
    pad: tuple[_Level, ...] = (0,)
    x: _Pixels = 0  # the crop; a size of 0 runs to the edge
    y: _Pixels = 0
    width: _Pixels = 0
    height: _Pixels = 0

    @property
    def channels(self) -> int:
        return 1 if self.color == "GRAY" else 3


class Transform(Record, frozen=True, rename=None):
    """Where the source lies in the model's input."""

    source_width: int
    source_height: int
    input_width: int
    input_height: int
    crop_x: int
    crop_y: int
    crop_width: int
    crop_height: int
    resized_width: int
    resized_height: int
    pad_left: int
    pad_top: int

    def to_source(self, corners: NDArray[np.float64]) -> NDArray[np.float64]:
        """Map rows of x1, y1, x2, y2 from the input to the source."""
        pad = np.array([self.pad_left, self.pad_top] * 2)
        crop = np.array([self.crop_width, self.crop_height] * 2)
        resized = np.array([self.resized_width, self.resized_height] * 2)
        origin = np.array([self.crop_x, self.crop_y] * 2)
        return np.asarray((corners - pad) * crop / resized + origin)


class Sampler:
    """Turns RGB pixels into one port's tensor."""

    def __init__(
        self, options: ImageOptions, dtype: str, shape: tuple[int, ...], exponents: tuple[int, ...]
    ) -> None:
        self.options = options
        self._shape = shape
        self._width, self._height = (shape[options.layout.index(axis)] for axis in "WH")
        self._tables = _stored_values(options, dtype, exponents)

    def __call__(self, pixels: NDArray[np.uint8]) -> tuple[NDArray[Any], Transform]:
        place = self._place(pixels.shape[1], pixels.shape[0])
        content = _sample(pixels, place, self.options.color)
        tensor = np.empty(self._shape, self._tables.dtype)
        planes = np.moveaxis(tensor, self.options.layout.index("C"), 0)
        rows = slice(place.pad_top, place.pad_top + place.resized_height)
        columns = slice(place.pad_left, place.pad_left + place.resized_width)
        pads = np.broadcast_to(self.options.pad, len(planes))
        for channel, (plane, table) in enumerate(zip(planes, self._tables, strict=True)):
            plane[...] = table[pads[channel]]
            plane[..., rows, columns] = table.take(content[..., channel])
        return tensor, place

    def _place(self, source_width: int, source_height: int) -> Transform:
        x, y = self.options.x, self.options.y
        crop_width = self.options.width or source_width - x
        crop_height = self.options.height or source_height - y
        if not (0 < crop_width <= source_width - x and 0 < crop_height <= source_height - y):
            raise ModelError(  # the image is sound, so it must not be quarantined
                "INPUT_SHAPE_MISMATCH",
                f"the crop of {self.options.width}x{self.options.height} at ({x}, {y}) leaves "
                f"the {source_width}x{source_height} image",
            )
        width, height = self._width, self._height
        if self.options.resize == "letterbox":
            if width * crop_height <= height * crop_width:
                height = max(1, crop_height * width // crop_width)
            else:
                width = max(1, crop_width * height // crop_height)
        return Transform(
            source_width=source_width,
            source_height=source_height,
            input_width=self._width,
            input_height=self._height,
            crop_x=x,
            crop_y=y,
            crop_width=crop_width,
            crop_height=crop_height,
            resized_width=width,
            resized_height=height,
            pad_left=(self._width - width) // 2,
            pad_top=(self._height - height) // 2,
        )


def dequantise(stored: NDArray[Any], exponents: tuple[int, ...]) -> NDArray[np.float64]:
    """Real values of a tensor with one exponent, or of a float tensor, which has none."""
    return np.asarray(np.ldexp(stored.astype(np.float64), exponents[0] if exponents else 0))


def _sample(pixels: NDArray[np.uint8], place: Transform, color: Color) -> NDArray[Any]:
    """Nearest neighbour with no half-pixel shift, which no image library offers."""
    rows = np.arange(place.resized_height) * place.crop_height // place.resized_height
    columns = np.arange(place.resized_width) * place.crop_width // place.resized_width
    content = pixels.take(rows + place.crop_y, axis=0).take(columns + place.crop_x, axis=1)
    if color == "GRAY":
        return np.asarray(content @ _GRAY_WEIGHTS >> 8)[..., None]
    return content[..., ::-1] if color == "BGR" else content


def _stored_values(options: ImageOptions, dtype: str, exponents: tuple[int, ...]) -> NDArray[Any]:
    """For each channel, what is stored for each of the 256 levels."""
    levels = np.tile(np.arange(256.0)[:, None], options.channels)
    with np.errstate(over="ignore"):
        values = (levels - options.mean) / options.std
        if exponents:
            limits = np.iinfo(dtype)
            values = np.floor(values / np.exp2(exponents) + 0.5).clip(limits.min, limits.max)
        return np.ascontiguousarray(values.T, dtype)
