"""Telling an image file by its first bytes."""

import re

UNKNOWN_SUFFIX = ".img"

_SIGNATURES = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<png>\x89PNG\r\n\x1a\n)|(?P<tif>II\*\0|MM\0\*)"
    rb"|(?P<bmp>BM)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)",
    re.DOTALL,
)


def image_suffix(data: bytes) -> str:
    found = _SIGNATURES.match(data)
    return f".{found.lastgroup}" if found else UNKNOWN_SUFFIX
