"""What proves that a file in a spool is finished."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from clearline.errors import InvalidInput
from clearline.messages import Claim, Known
from clearline.site.config import Readiness
from clearline.sources import content
from clearline.sources.camera_record import read_camera_record
from clearline.sources.paths import CAMERA_SUFFIX

_QUIET_AFTER_EARLY_MARKER_SECS = 1.0


class Proof(NamedTuple):
    claim: Claim | None = None  # still to be checked against the bytes
    marker: str | None = None

    def check(self, size: int, sha256: str) -> None:
        if self.claim and self.claim.bytes != size:
            raise InvalidInput("SIZE_MISMATCH", f"it has {size} bytes, not {self.claim.bytes}")
        if self.claim and self.claim.sha256.lower() != sha256:
            raise InvalidInput("DIGEST_MISMATCH", "its SHA-256 is not the declared one")


class Prover:
    """Proves nothing by looking, which is `cameraStatus`: only the camera's word counts."""

    suffix: bytes | None = None  # of the file beside an image that proves it

    def prove(self, image: bytes, status: os.stat_result, earlier: Known | None) -> Proof | None:
        return None

    def waiting(self) -> int:
        """How many files time alone will prove."""
        return 0

    def next_due(self) -> float | None:
        return None

    def due(self) -> Iterator[bytes]:
        return iter(())


class CameraSidecar(Prover):
    suffix = CAMERA_SUFFIX

    def prove(self, image: bytes, status: os.stat_result, earlier: Known | None) -> Proof | None:
        claim = read_camera_record(image + CAMERA_SUFFIX)
        return Proof(claim) if claim else None


class Stability(Prover):
    def __init__(self, quiet_secs: float, clock: Callable[[], float]) -> None:
        self._quiet_secs = quiet_secs
        self._clock = clock
        self._watched: dict[bytes, tuple[str, float]] = {}  # the signature, and when it is proved
        self._timers: deque[tuple[float, bytes]] = deque()
        self._ripe: tuple[bytes, str] | None = None

    def prove(self, image: bytes, status: os.stat_result, earlier: Known | None) -> Proof | None:
        signature, now = content.signature(status), self._clock()
        if self._ripe == (image, signature):
            return Proof()
        if image not in self._watched or self._watched[image][0] != signature:
            self._watched[image] = (signature, now + self._quiet_secs)
            self._timers.append((now + self._quiet_secs, image))
        return None

    def waiting(self) -> int:
        return len(self._watched)

    def next_due(self) -> float | None:
        return self._timers[0][0] if self._timers else None

    def due(self) -> Iterator[bytes]:
        while self._timers and self._timers[0][0] <= self._clock():
            at, image = self._timers.popleft()
            if image in self._watched and self._watched[image][1] == at:
                self._ripe = image, self._watched.pop(image)[0]
                yield image


class Marker(Stability):
    """A marker that came before its image, as when a folder is copied, needs a quiet moment too."""

    def __init__(self, suffix: str, clock: Callable[[], float]) -> None:
        super().__init__(_QUIET_AFTER_EARLY_MARKER_SECS, clock)
        self.suffix: bytes = os.fsencode(suffix)

    def prove(self, image: bytes, status: os.stat_result, earlier: Known | None) -> Proof | None:
        if not content.exists(image + self.suffix):
            return None
        marker = os.lstat(image + self.suffix)
        identity = f"{marker.st_ino}:{marker.st_mtime_ns}"  # which our own renames leave alone
        early = marker.st_ctime_ns < min(status.st_mtime_ns, status.st_ctime_ns)
        if earlier and (early or identity == earlier.marker):
            return None  # it spoke for the earlier version
        if (early or not status.st_size) and not super().prove(image, status, earlier):
            return None
        return Proof(marker=identity)


def prover_for(readiness: Readiness, clock: Callable[[], float]) -> Prover:
    match readiness.mode:
        case "cameraSidecar":
            return CameraSidecar()
        case "marker":
            return Marker(readiness.marker_suffix, clock)
        case "stability":
            return Stability(readiness.quiet_secs, clock)
        case "cameraStatus":
            return Prover()
