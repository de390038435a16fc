"""Evidence sidecars. The plain name beside an image always describes that very image."""

import hashlib
import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import msgspec

from clearline.errors import ClearlineError
from clearline.names import plain_name, qualified_name, shown
from clearline.records import Record
from clearline.sources import content
from clearline.sources.durable import Changes
from clearline.sources.paths import working_name

_MAX_BYTES = 16 << 20


class _Sidecar(Record, frozen=True):
    inference_id: Annotated[str, msgspec.Meta(pattern=r"^[a-z2-7]{26}\Z")]  # goes into a name
    written_at_ms: int


class Sidecars:
    """Deals with a sidecar that is already there. One that the ledger does not know is left be."""

    def __init__(self, ledger_knows: Callable[[str, str, int], bool]) -> None:
        self._ledger_knows = ledger_knows

    def owner(self, image: bytes) -> str | None:
        """The `inferenceId` of the sidecar beside `image`, if we wrote it."""
        if not content.is_plain_file(plain_name(image)):
            return None
        try:
            data = content.read(plain_name(image), _MAX_BYTES)
            sidecar = msgspec.json.decode(data, type=_Sidecar)
        except (PermissionError, ValueError, RecursionError):
            return None
        sha256 = hashlib.sha256(data).hexdigest()
        ours = self._ledger_knows(sidecar.inference_id, sha256, sidecar.written_at_ms)
        return sidecar.inference_id if ours else None

    def set_aside(self, image: bytes) -> bool:
        """Free the plain name, unless a stranger's file has it."""
        sidecar = plain_name(image)
        if not content.exists(sidecar):
            return True
        if inference_id := self.owner(image):
            tags = itertools.chain(
                [inference_id], (f"{inference_id}-{n}" for n in itertools.count(2))
            )
            names = (qualified_name(image, tag) for tag in tags)
            aside = next(n for n in names if not content.exists(n) or content.same(sidecar, n))
            changes = Changes()
            changes.move(sidecar, aside, working_name(image, inference_id, b"partial"))
            changes.sync()
        return inference_id is not None

    def set_aside_unless_of(self, image: bytes, sha256: str) -> None:
        """A sidecar states the digest of the bytes that it judged."""
        with suppress(OSError, ClearlineError):  # the next install tries again, and says why not
            if sha256.encode() not in content.read(plain_name(image), _MAX_BYTES):
                self.set_aside(image)

    def make_way(self, image: bytes) -> None:
        if not self.set_aside(image):
            name = shown(os.path.basename(plain_name(image)))
            raise ClearlineError(
                "SIDECAR_COLLISION", f"{name} was not written by this site; move it away"
            )
