"""Small encoded pictures."""

import io

import numpy as np
from PIL import Image


def picture(colour=(0, 255, 0), size=(64, 48), seed=0, format="PNG"):
    """A nearly flat picture. Its noise gives each seed its own digest, in JPEG too."""
    noise = np.random.default_rng(seed).integers(-4, 5, (size[1], size[0], 3))
    options = {"comment": str(seed)} if format == "JPEG" else {}
    return encode((noise + colour).clip(0, 255).astype(np.uint8), format, **options)


def encode(pixels, format="PNG", **options):
    """An array or a Pillow image, as a file's bytes."""
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
