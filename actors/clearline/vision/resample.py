"""Resizing with SIMD, within one 8-bit level of Pillow's float32 result. It releases the GIL."""

from functools import lru_cache
from typing import Any

import numpy as np
from cykooz_resizer import Algorithm, FilterType
from cykooz_resizer.rust_lib import PilImageWrapper, RustResizeOptions, RustResizer
from numpy.typing import NDArray
from PIL import Image

from clearline.vision.picture import Size, view
from clearline.vision.placement import Placement
from clearline.vision.preprocess_types import Resize

Window = tuple[int, int, int, int]  # left, top, width, height

_FILTERS = {
    "bilinear": FilterType.bilinear,
    "bicubic": FilterType.catmull_rom,
    "lanczos": FilterType.lanczos3,
}
_STEPPED = {"nearest": Image.Resampling.NEAREST, "box": Image.Resampling.BOX}
_MOST_DRAWN_PER_KEPT = 16


def resample(image: Image.Image, placement: Placement, resize: Resize) -> NDArray[Any]:
    """The part of the resized image that lands on the canvas, as 1 (grey) or 3 planes."""
    drawn, canvas, (x, y) = placement.drawn, placement.canvas, placement.offset
    window = (max(-x, 0), max(-y, 0), min(drawn[0], canvas[0]), min(drawn[1], canvas[1]))
    if image.size == drawn:
        return _planes(_cut(np.asarray(image), window))
    if resize.interpolation in _STEPPED:
        return _planes(_stepped(image, drawn, window, _STEPPED[resize.interpolation]))
    options = _options(image.size, drawn, window, resize.interpolation, resize.antialias)
    if image.mode == "F" or resize.interpolation != "bilinear":
        return _in_float(image, window[2:], options)  # these overshoot, and 8 bits would clip
    grey = image.mode == "L"
    pixels = np.empty((window[3], window[2], 1 if grey else 4), np.uint8)
    _convolve(image, view("L" if grey else "RGBA", pixels), options)
    return _planes(pixels)


def _convolve(source: Image.Image, target: Image.Image, options: RustResizeOptions) -> None:
    # The library's Python class would copy the source, or weigh it by its alpha.
    RustResizer().resize_pil(PilImageWrapper(source), PilImageWrapper(target), options)


def _in_float(image: Image.Image, size: Size, options: RustResizeOptions) -> NDArray[np.float32]:
    planes = np.empty((1 if image.mode in ("L", "F") else 3, size[1], size[0]), np.float32)
    target = Image.new("F", size)
    for channel, plane in enumerate(planes):
        source = image if len(planes) == 1 else image.getchannel(channel)
        _convolve(source if source.mode == "F" else source.convert("F"), target, options)
        plane[:] = np.asarray(target)
    return planes


def _stepped(
    image: Image.Image, drawn: Size, window: Window, method: Image.Resampling
) -> NDArray[Any]:
    """At a step, rounding decides which pixel is taken, so only Pillow's arithmetic will do."""
    if image.mode == "RGBA" and method != Image.Resampling.NEAREST:
        image = image.convert("RGB")
    if drawn[0] * drawn[1] <= _MOST_DRAWN_PER_KEPT * window[2] * window[3]:
        return _cut(np.asarray(image.resize(drawn, method)), window)
    left, top, width, height = _on_source(image.size, drawn, window)  # a sliver, blown up
    return np.asarray(image.resize(window[2:], method, (left, top, left + width, top + height)))


@lru_cache(maxsize=1024)
def _options(
    source: Size, drawn: Size, window: Window, interpolation: str, antialias: bool
) -> RustResizeOptions:
    algorithm = Algorithm.convolution if antialias else Algorithm.interpolation
    options = RustResizeOptions().set_use_alpha(False)
    options = options.set_resize_alg(algorithm.value, _FILTERS[interpolation].value, 2)
    return options.set_crop_box(*_on_source(source, drawn, window))


def _on_source(source: Size, drawn: Size, window: Window) -> tuple[float, float, float, float]:
    left, top = (window[axis] * source[axis] / drawn[axis] for axis in (0, 1))
    width, height = (window[axis + 2] * source[axis] / drawn[axis] for axis in (0, 1))
    return left, top, width, height


def _cut(pixels: NDArray[Any], window: Window) -> NDArray[Any]:
    left, top, width, height = window
    return pixels[top : top + height, left : left + width]


def _planes(pixels: NDArray[Any]) -> NDArray[Any]:
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)[:3]
