"""File names: those of an image's evidence, and how any is shown as text."""

import re

EVIDENCE_SUFFIX = b".inference.json"

_MAX_NAME_BYTES = 255


def plain_name(image: bytes) -> bytes:
    return image + EVIDENCE_SUFFIX


def qualified_name(image: bytes, inference_id: str) -> bytes:
    """For evidence of a version that is no longer there, or of an earlier inference."""
    return extended(image, b"." + inference_id.encode() + EVIDENCE_SUFFIX)


def current_name(image: bytes, inference_id: str) -> bytes:
    """The plain name, unless the image's own leaves no room for the suffix."""
    fits = extended(image, EVIDENCE_SUFFIX) == plain_name(image)
    return plain_name(image) if fits else qualified_name(image, inference_id)


def extended(path: bytes, suffix: bytes, spare: int = 0) -> bytes:
    """`path + suffix`, with the name cut short if it must be to leave `spare` bytes."""
    room = max(0, _MAX_NAME_BYTES - len(suffix) - spare)
    directory, slash, name = path.rpartition(b"/")
    if len(name) > room:
        path = directory + slash + name[:room].decode(errors="ignore").encode()
    return path + suffix


def shown(path: bytes) -> str:
    """The name as text, with any byte that is not UTF-8 percent-encoded."""
    text = path.decode(errors="surrogateescape")
    if text.isascii():
        return text
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) - 0xDC00:02X}", text)
