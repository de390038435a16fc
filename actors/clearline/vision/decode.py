"""Encoded files to pixels. Content decides the format, and limits are read from the header."""

import io
import re
import struct
import warnings
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from clearline.errors import InvalidInput
from clearline.vision.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from clearline.vision.picture import Picture, Size, view

_SIGNATURES = {
    "JPEG": (b"\xff\xd8\xff",),
    "PNG": (b"\x89PNG",),
    "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "BMP": (b"BM",),
    "WEBP": (b"RIFF",),
    "GIF": (b"GIF8",),
}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_PIXEL_LIMITS = f"the limits are {MAX_IMAGE_SIDE:,} a side and {MAX_IMAGE_PIXELS:,} pixels"
_PNG_END = b"IEND\xaeB`\x82"
_MOST_TIFF_PARTS = 32
_TIFF_THUMBNAIL_OR_MASK = 0b101

# Some cameras leave a few stray bytes between segments. Any other corruption has cost pixels.
_JPEG_DAMAGE = re.compile(r"Premature end|Corrupt JPEG data: (?!\d\d? extraneous)")

# Pillow's parsers report a damaged file with any of these.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, struct.error)

# Pillow warns of huge sizes and broken metadata. The first are refused here; the rest is not read.
warnings.filterwarnings("ignore", module=r"PIL\.")


def decode(data: bytes, *, upright: bool = True, at_least: Size | None = None) -> Picture:
    """With `at_least`, a JPEG may come out at 1/2, 1/4 or 1/8 size, but no smaller than that."""
    kind = _format_of(data)
    try:
        image = _open(data, kind)
        narrowed = kind in ("PNG", "TIFF") and _has_16_bit_colour(image)
        if kind != "JPEG":
            image.load()  # Pillow turns a TIFF upright here, and finds a PNG's trailing EXIF
        orientation = _orientation(image) if upright else 1
        size = _turned(image.size, orientation)
        if kind == "JPEG":
            image = _read_jpeg(data, image, _reduction(size, at_least))
        image = _in_working_mode(image)
    except (*_DAMAGE, Image.DecompressionBombError) as error:
        raise _refusal(kind, error) from error
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    return Picture(image, size, narrowed=narrowed)


def jpeg_size(data: bytes, *, upright: bool = True) -> Size | None:
    """What `Picture.size` will be, from the header alone. None unless it is a sound JPEG's."""
    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG"])
    except (*_DAMAGE, Image.DecompressionBombError):
        return None
    return _turned(image.size, _orientation(image) if upright else 1)


def _format_of(data: bytes) -> str:
    if len(data) > MAX_IMAGE_BYTES:
        raise _too_large(f"the file has {len(data):,} bytes; the limit is {MAX_IMAGE_BYTES:,}")
    for kind, signatures in _SIGNATURES.items():
        if data.startswith(signatures) and (kind != "WEBP" or data[8:12] == b"WEBP"):
            return kind
    if not data:
        raise _undecodable("the file is empty")
    raise _undecodable("the file is not an image in JPEG, PNG, TIFF, BMP, WebP or GIF format")


def _open(data: bytes, kind: str) -> Image.Image:
    """The file's one image, within the limits and not yet decoded."""
    image = Image.open(io.BytesIO(data), formats=[kind])
    if not _select_only_frame(image, kind):
        raise InvalidInput("MULTI_FRAME_IMAGE", f"the {kind} file has several pages or frames")
    width, height = image.size
    if max(width, height) > MAX_IMAGE_SIDE or width * height > MAX_IMAGE_PIXELS:
        raise _too_large(f"the image is {width}x{height}; {_PIXEL_LIMITS}")
    if image.mode in ("I", "F"):
        raise _undecodable("signed, 32-bit and floating-point samples are not supported")
    if kind == "PNG":  # decoding alone notices neither a missing end nor a wrong checksum
        if data.rfind(_PNG_END) < 0:
            raise EOFError("it has no end marker")
        Image.open(io.BytesIO(data), formats=[kind]).verify()
    return image


def _select_only_frame(image: Any, kind: str) -> bool:
    """Move to the main image, past any thumbnails. False if there are several."""
    if kind == "JPEG":  # further pictures are previews, depth or gain maps of the first
        return True
    if kind != "TIFF":
        return not getattr(image, "is_animated", False)
    pages: list[int] = []
    for part in range(_MOST_TIFF_PARTS):
        try:
            image.seek(part)
        except EOFError:
            image.seek(pages[0] if pages else 0)
            return len(pages) == 1 or part == 1
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_THUMBNAIL_OR_MASK:
            pages.append(part)
    return False


def _has_16_bit_colour(image: Any) -> bool:
    return image.mode in ("RGB", "RGBA", "CMYK") and ";16" in str(image.tile[0].args)


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info:
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except _DAMAGE:
        return 1  # viewers show such a picture as it is stored
    return orientation if isinstance(orientation, int) else 1


def _turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation in _SIDEWAYS else size


def _reduction(size: Size, at_least: Size | None) -> int:
    room = min(size[0] / max(at_least[0], 1), size[1] / max(at_least[1], 1)) if at_least else 1
    return 8 if room >= 8 else 4 if room >= 4 else 2 if room >= 2 else 1


def _read_jpeg(data: bytes, header: Image.Image, reduction: int) -> Image.Image:
    """Decode strictly: Pillow would paint the missing part of a damaged JPEG grey."""
    width, height = (-(-side // reduction) for side in header.size)
    colours = {"L": "GRAY", "CMYK": "CMYK"}.get(header.mode, "RGBA")
    buffer = _misaligned_buffer(width * height * (1 if colours == "GRAY" else 4))
    try:
        pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(
            data, colours, min_width=width, min_height=height, buffer=buffer
        )
    except ValueError as error:
        if _JPEG_DAMAGE.search(str(error)):
            raise
        header.load()  # merely unusual, such as a rare chroma subsampling
        return header
    if colours == "CMYK":
        return view("CMYK", ~pixels)  # JPEG stores inks inverted
    return view("L" if colours == "GRAY" else "RGBA", pixels)


def _misaligned_buffer(size: int) -> NDArray[np.uint8]:
    """libjpeg-turbo bypasses the cache for rows aligned to 32 bytes, which slows the resizer."""
    spare = np.empty(size + 32, np.uint8)
    start = (16 - spare.ctypes.data) % 32
    return spare[start : start + size]


def _in_working_mode(image: Image.Image) -> Image.Image:
    if image.mode in ("RGB", "RGBA", "L", "I;16"):
        return image
    if image.mode.startswith("I;16"):  # `convert` would clip these to white
        return Image.fromarray(np.asarray(image).astype(np.uint16))
    return image.convert("L" if image.mode in ("1", "LA") else "RGB")


def _refusal(kind: str, error: Exception) -> InvalidInput:
    if isinstance(error, Image.DecompressionBombError):
        return _too_large(f"the image has too many pixels; {_PIXEL_LIMITS}")
    cause = "its header cannot be read" if isinstance(error, UnidentifiedImageError) else error
    return _undecodable(f"the {kind} file is truncated or damaged: {cause}")


def _undecodable(message: str) -> InvalidInput:
    return InvalidInput("IMAGE_UNDECODABLE", message)


def _too_large(message: str) -> InvalidInput:
    return InvalidInput("IMAGE_TOO_LARGE", message)
