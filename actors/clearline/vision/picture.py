"""A decoded image, kept in the memory that its decoder wrote so that resizing copies nothing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clearline.errors import InvalidInput

Size = tuple[int, int]  # width, height


class Picture:
    __slots__ = ("_pixels", "image", "narrowed", "size")

    def __init__(self, image: Image.Image, size: Size, *, narrowed: bool = False) -> None:
        self.image = image  # RGB, RGBA (whose alpha is never read), L or I;16
        self.size = size  # of the upright source; a reduced decode leaves `image` smaller
        self.narrowed = narrowed  # it had 16-bit colour, of which only the high bytes were read
        self._pixels: NDArray[Any] | None = None

    @classmethod
    def of(cls, pixels: NDArray[Any]) -> "Picture":
        """From 8-bit RGB or RGBA, or grey of 8 or 16 bits. RGBA and grey are not copied."""
        shape, dtype = pixels.shape, pixels.dtype
        if dtype == np.uint16 and shape[2:] == (3,) and (pixels == pixels[..., :1]).all():
            pixels = pixels[..., 0]
        grey = pixels.ndim == 2 and dtype in (np.uint8, np.uint16)
        colour = shape[2:] in ((3,), (4,)) and dtype == np.uint8
        if not pixels.size or not (grey or colour):
            message = f"pixels must be uint8 shaped (height, width, 3), not {dtype} shaped {shape}"
            raise InvalidInput("IMAGE_UNDECODABLE", message)
        image = Image.fromarray(pixels)
        return cls(image, image.size)

    @property
    def deep(self) -> bool:
        """Whether samples have 16 bits."""
        return self.image.mode == "I;16"

    @property
    def pixels(self) -> NDArray[Any]:
        """RGB shaped (height, width, 3): uint8, or uint16 for 16-bit grey."""
        if self._pixels is None:
            image = self.image
            if image.mode in ("RGB", "RGBA"):
                packed = np.frombuffer(image.tobytes("raw", "RGB"), np.uint8)
                self._pixels = packed.reshape(image.height, image.width, 3)
            else:
                self._pixels = np.stack([np.asarray(image)] * 3, axis=-1)
        return self._pixels

    def rgb8(self) -> NDArray[np.uint8]:
        if not self.deep:
            return self.pixels
        return ((self.pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)


def view(mode: str, pixels: NDArray[Any]) -> Image.Image:
    """An image that shares the array's memory. The mode is L, RGBA or CMYK."""
    height, width = pixels.shape[:2]
    return Image.frombuffer(mode, (width, height), pixels, "raw", mode, 0, 1)
