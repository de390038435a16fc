"""The camera's capture record, which is its sidecar, its announcement and its catalog entry."""

import os
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from clearline.errors import InvalidInput
from clearline.messages import Capture, Claim
from clearline.records import Record, from_saved_json
from clearline.sources import content
from clearline.sources.paths import require_regular

_MAX_BYTES = 1 << 20

_Id = Annotated[str, msgspec.Meta(max_length=128)]


class _Image(Record, frozen=True):
    bytes: int
    sha256: str
    relative_path: str = ""


class _Timestamps(Record, frozen=True):
    persisted_at: datetime | None = None


class CameraRecord(Record, frozen=True):
    image: _Image
    capture_id: _Id | None = None
    camera_id: _Id | None = None
    correlation_id: _Id | None = None
    timestamps: _Timestamps = _Timestamps()

    def claim(self) -> Claim:
        at = self.timestamps.persisted_at
        at_ms = round(at.replace(tzinfo=at.tzinfo or UTC).timestamp() * 1000) if at else None
        capture = Capture(self.capture_id or None, self.camera_id, self.correlation_id, at_ms)
        return Claim(self.image.relative_path, self.image.bytes, self.image.sha256, capture)


def read_camera_record(path: bytes) -> Claim | None:
    """None if there is no such file."""
    if not content.exists(path):
        return None
    try:
        status = os.lstat(path)
        require_regular(status)
        if status.st_size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES:,} bytes")
        return from_saved_json(content.read(path, _MAX_BYTES), CameraRecord).claim()
    except (PermissionError, ValueError, InvalidInput) as error:
        raise InvalidInput("SIDECAR_INVALID", f"its camera sidecar is unusable: {error}") from None
