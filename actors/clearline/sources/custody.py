"""Taking an image and its companions out of their writer's reach before they are moved."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress

from clearline.errors import ClearlineError, InvalidInput
from clearline.files import rename_no_replace
from clearline.messages import Order
from clearline.sources import content
from clearline.sources.camera_record import read_camera_record
from clearline.sources.paths import CAMERA_SUFFIX, working_name

IMAGE = b""  # the suffix of the image itself


def hidden_image(image: bytes, inference_id: str) -> bytes:
    return working_name(image, inference_id, b"taken")


def alternatives(path: bytes, tag: str) -> Iterator[bytes]:
    """Names for a file whose own is taken. They keep its extension."""
    stem, extension = os.path.splitext(path)
    yield b"%s.%s%s" % (stem, tag.encode(), extension)
    for number in itertools.count(2):
        yield b"%s.%s-%d%s" % (stem, tag.encode(), number, extension)


class Custody:
    """A file that has been renamed can no longer be replaced, so what is checked is what moves."""

    def __init__(self, image: bytes, order: Order, marker_suffix: bytes | None) -> None:
        self._image = image
        self._order = order
        self._hidden = hidden_image(image, order.inference_id)
        self._marker_suffix = marker_suffix
        self._companions = (marker_suffix, CAMERA_SUFFIX) if marker_suffix else (CAMERA_SUFFIX,)
        self.held: dict[bytes, bytes] = {}  # hidden paths by suffix, the image last

    def take(self) -> bool:
        """Whether the image that was judged is now held. If not, everything is back in place."""
        source = self._order.source
        resumed = content.exists(self._hidden)
        judged = resumed or content.holds(
            self._image, source.bytes, source.sha256, self._order.stat
        )
        # Companions go first: a marker taken after its image could be the next version's.
        for suffix in self._companions:
            if judged and not resumed and self._belongs(suffix):
                self._hide(suffix)
            if content.exists(self._hidden + suffix):
                self.held[suffix] = self._hidden + suffix
        if resumed or (judged and self._hide(IMAGE)):
            self.held[IMAGE] = self._hidden
            if content.is_being_written(self._hidden):
                raise ClearlineError("FILE_IN_USE", "a writer still has the image open")
            if content.holds(self._hidden, source.bytes, source.sha256):
                return True
        self.put_back()
        return False

    def put_back(self) -> None:
        """Return what is held. If a newer image has the name, this one arrives under another."""
        self.held = {suffix: path for suffix, path in self.held.items() if content.exists(path)}
        names = itertools.chain([self._image], alternatives(self._image, self._order.inference_id))
        name = next(name for name in names if self._may_return_as(name))
        for suffix, hidden in reversed(self.held.items()):
            try:
                rename_no_replace(hidden, name + suffix)
            except FileExistsError:
                if suffix == IMAGE and not content.same(hidden, name):
                    raise
                os.unlink(hidden)  # a newer companion has replaced it
        self.held.clear()

    def _may_return_as(self, name: bytes) -> bool:
        return (
            IMAGE not in self.held or not content.exists(name) or content.same(self._hidden, name)
        )

    def _hide(self, suffix: bytes) -> bool:
        with suppress(FileNotFoundError, FileExistsError):
            rename_no_replace(self._image + suffix, self._hidden + suffix)
            return True
        return False

    def _belongs(self, suffix: bytes) -> bool:
        if suffix == self._marker_suffix:
            return os.path.isfile(self._image + suffix)
        try:
            record = read_camera_record(self._image + suffix)
        except InvalidInput:
            return False
        return record is not None and record.sha256.lower() == self._order.source.sha256
