"""Evidence sidecars. The plain name beside an image always describes that very image."""

import hashlib
import os
from collections.abc import Callable

import msgspec

from clearline.errors import ClearlineError, InvalidInput
from clearline.records import Record
from clearline.sources import content
from clearline.sources.durable import Changes
from clearline.sources.paths import EVIDENCE_SUFFIX, shown, working_name

_MAX_BYTES = 16 << 20


class _Sidecar(Record, frozen=True):
    inference_id: str


def plain_name(image: bytes) -> bytes:
    return image + EVIDENCE_SUFFIX


def qualified_name(image: bytes, inference_id: str) -> bytes:
    """For evidence of a version that is no longer there, or of an earlier inference."""
    return b"%s.%s%s" % (image, inference_id.encode(), EVIDENCE_SUFFIX)


class Sidecars:
    """Deals with a sidecar that is already there. One that the ledger does not know is left be."""

    def __init__(self, ledger_knows: Callable[[str, str], bool]) -> None:
        self._ledger_knows = ledger_knows

    def owner(self, image: bytes) -> str | None:
        """The `inferenceId` of the sidecar beside `image`, if we wrote it."""
        try:
            data = content.read(plain_name(image), _MAX_BYTES)
            inference_id = msgspec.json.decode(data, type=_Sidecar).inference_id
        except (OSError, ValueError, RecursionError, InvalidInput, msgspec.DecodeError):
            return None
        ours = self._ledger_knows(inference_id, hashlib.sha256(data).hexdigest())
        return inference_id if ours else None

    def set_aside(self, image: bytes) -> bool:
        """Free the plain name, unless a stranger's file has it."""
        if not content.exists(plain_name(image)):
            return True
        if inference_id := self.owner(image):
            changes = Changes()
            partial = working_name(image, inference_id, b"partial")
            changes.move(plain_name(image), qualified_name(image, inference_id), partial)
            changes.sync()
        return inference_id is not None

    def make_way(self, image: bytes) -> None:
        if not self.set_aside(image):
            name = shown(os.path.basename(plain_name(image)))
            raise ClearlineError(
                "SIDECAR_COLLISION", f"{name} was not written by this site; move it away"
            )
