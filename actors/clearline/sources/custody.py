"""Taking an image and its companions out of their writer's reach before they are moved."""

import os

from clearline.errors import ClearlineError, InvalidInput
from clearline.files import rename_no_replace
from clearline.messages import Order
from clearline.sources import content
from clearline.sources.camera_record import read_camera_record
from clearline.sources.paths import CAMERA_SUFFIX, alternatives, working_name

IMAGE = b""  # the suffix of the image itself


def hidden_image(image: bytes, inference_id: str) -> bytes:
    return working_name(image, inference_id, b"taken")


class Custody:
    """A file that has been renamed can no longer be replaced, so what is checked is what moves."""

    def __init__(self, image: bytes, order: Order, marker_suffix: bytes | None) -> None:
        self._image = image
        self._order = order
        self._hidden = hidden_image(image, order.inference_id)
        self._marker_suffix = marker_suffix
        self._signature: str | None = None
        self.companions = (marker_suffix, CAMERA_SUFFIX) if marker_suffix else (CAMERA_SUFFIX,)
        self.held: dict[bytes, bytes] = {}  # hidden paths by suffix, the image last

    def take(self) -> bool:
        """Whether the image that was judged is now held. If not, nothing is."""
        size, sha256 = self._order.source.bytes, self._order.source.sha256
        resumed = content.exists(self._hidden)
        in_place = not resumed and content.holds(self._image, size, sha256, self._order.stat)
        # Companions go first: a marker taken after its image could be the next version's.
        for suffix in self.companions:
            taken = in_place and self._belongs(suffix) and self._hide(suffix)
            if taken or content.exists(self._hidden + suffix):
                self.held[suffix] = self._hidden + suffix
        if resumed or (in_place and self._hide(IMAGE)):
            self.held[IMAGE] = self._hidden
            self._signature = content.signature_at_rest(self._hidden, size, sha256)
        if not self._signature:
            names = alternatives(self._image, self._order.inference_id)
            self._put_back(next(filter(self._may_return_as, names)))
        return bool(self.held)

    def require_unchanged(self) -> None:
        """Not every writer that has the image open can be seen, but what it writes can."""
        if self.held and content.signature(os.lstat(self._hidden)) != self._signature:
            raise ClearlineError("FILE_IN_USE", "a writer changed the image as it was taken")

    def release(self) -> None:
        """After a failure. If a newer image has the name, this one stays for the next try."""
        self.held = {suffix: path for suffix, path in self.held.items() if content.exists(path)}
        if self._may_return_as(self._image):
            self._put_back(self._image)

    def _put_back(self, name: bytes) -> None:
        # A repeat looks for companions only under the image's own name, so elsewhere they lead.
        held = self.held.items()
        for suffix, hidden in reversed(held) if name == self._image else held:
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
        try:
            rename_no_replace(self._image + suffix, self._hidden + suffix)
        except (FileNotFoundError, FileExistsError):
            return False
        return True

    def _belongs(self, suffix: bytes) -> bool:
        """A camera writes the next capture's sidecar before it replaces the image."""
        if suffix == self._marker_suffix:
            return content.is_plain_file(self._image + suffix)
        try:
            claim = read_camera_record(self._image + suffix)
        except InvalidInput:
            return False
        source = self._order.source
        return (
            claim is not None
            and claim.sha256.lower() == source.sha256
            and source.capture_id in (None, claim.capture.capture_id)
        )
