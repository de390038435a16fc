"""Reading a file that a caller names, with no root to hold it and no job to record it."""

import os

from clearline.errors import InvalidInput
from clearline.files import read_within
from clearline.sources.stream_address import without_secrets
from clearline.vision.limits import MAX_IMAGE_BYTES


def read_input(path: str | os.PathLike[str], most: int = MAX_IMAGE_BYTES) -> bytes:
    """Raises INPUT_MISSING, or IMAGE_TOO_LARGE past `most` bytes."""
    try:
        data = read_within(path, most)
    except OSError as error:
        name = without_secrets(os.fspath(path))  # it may be a mistyped address
        raise InvalidInput("INPUT_MISSING", f"{name}: {error.strerror}") from None
    if data is None:
        raise InvalidInput("IMAGE_TOO_LARGE", f"{path} is over {most >> 20} MiB")
    return data
