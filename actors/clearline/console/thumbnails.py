"""The judged image, drawn again as a small JPEG. No file's own bytes ever reach a browser."""

import hashlib
import io
import threading

import numpy as np
from PIL import Image

from clearline.console.line import Line
from clearline.errors import ClearlineError
from clearline.scheduler.monitoring.console_views import ImageAddress
from clearline.vision.decode import decode

_AT_ONCE = 2  # images in memory


class Thumbnails:
    def __init__(self, line: Line) -> None:
        self._line = line
        self._turns = threading.Semaphore(_AT_ONCE)

    def of(self, inference_id: str, side: int) -> bytes:
        with self._turns:
            address: ImageAddress = self._line.ask("image_address", inference_id)
            data = self._line.read(address)
            if hashlib.sha256(data).hexdigest() != address.file.sha256:
                raise ClearlineError("INPUT_CHANGED", "the file is no longer the one judged")
            return thumbnail(data, side, upright=address.upright)


def thumbnail(data: bytes, side: int, *, upright: bool) -> bytes:
    picture = decode(data, upright=upright, at_least=(side, side))
    scale = min(1, side / max(picture.size))
    width, height = (max(1, round(length * scale)) for length in picture.size)
    image = picture.image
    if image.mode == "RGBA":  # the model never saw the alpha
        image = image.convert("RGB")
    image = image.resize((width, height), Image.Resampling.HAMMING)
    if picture.deep:  # a 12-bit camera's picture would otherwise be nearly black
        levels = np.asarray(image)
        image = Image.fromarray((levels >> max(0, int(levels.max()).bit_length() - 8)).astype("u1"))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85, comment=b"")
    return file.getvalue()
