"""The timing of fragmented MP4 (ISO/IEC 14496-12), read from its boxes.

FFmpeg's demuxer smooths over gaps and shifts timestamps, so it cannot prove a timeline.
Malformed boxes raise `ValueError`.
"""

import io
from collections.abc import Iterator
from typing import IO, NamedTuple

_NOT_SYNC = 0x10000
_LATEST_TICK = 2**62  # the format's timestamps are unsigned, and a decoder's are not


class Track(NamedTuple):
    timescale: int
    default_duration: int
    default_flags: int


class Sample(NamedTuple):
    dts: int
    pts: int
    duration: int
    keyframe: bool


def read_boxes(file: IO[bytes]) -> Iterator[tuple[bytes, bytes, bytes]]:
    """The type, header and body of each box."""
    while header := file.read(8):
        size = int.from_bytes(header[:4])
        if size == 1:
            header += file.read(8)
            size = int.from_bytes(header[8:])
        body = file.read(min(size - len(header), 2**31) if size else -1)
        if len(header) < 8 or size not in (0, len(header) + len(body)):
            raise ValueError("a box is cut short")
        yield header[4:8], header, body


def read_track(init: bytes) -> Track:
    media = _Fields(_only(init, b"moov", b"trak", b"mdia", b"mdhd"))
    media.take(16 if media.version else 8)
    defaults = _Fields(_only(init, b"moov", b"mvex", b"trex"))
    _track, _description, duration, _size, flags = (defaults.take() for _ in range(5))
    return Track(media.take(), duration, flags)


def read_samples(segment: bytes, track: Track) -> Iterator[Sample]:
    """In decoding order. A few bytes can declare billions, so take no more than can be held."""
    for fragment in _children(segment, b"moof"):
        traf = _only(fragment, b"traf")
        defaults = _fragment_defaults(_Fields(_only(traf, b"tfhd")), track)
        start = _Fields(_only(traf, b"tfdt"))
        dts = start.take(8 if start.version else 4)
        for run in _children(traf, b"trun"):
            for duration, offset, flags in _run(_Fields(run), defaults):
                if dts > _LATEST_TICK:
                    raise ValueError(f"the timestamp {dts} is out of range")
                yield Sample(dts, dts + offset, duration, not flags & _NOT_SYNC)
                dts += duration


class _Fields:
    """The big-endian integers of a box that starts with a version and flags."""

    def __init__(self, body: bytes) -> None:
        self._body = io.BytesIO(body)
        self.version = self.take(1)
        self._flags = self.take(3)

    def take(self, size: int = 4, *, signed: bool = False) -> int:
        data = self._body.read(size)
        if len(data) < size:
            raise ValueError("a box is cut short")
        return int.from_bytes(data, signed=signed)

    def optional(self, flag: int, default: int = 0, size: int = 4, *, signed: bool = False) -> int:
        return self.take(size, signed=signed) if self._flags & flag else default


def _fragment_defaults(header: _Fields, track: Track) -> Track:
    header.take()  # the track
    header.optional(0x1, size=8)  # where the data is
    header.optional(0x2)  # the sample description
    duration = header.optional(0x8, track.default_duration)
    header.optional(0x10)  # the sample size
    return Track(track.timescale, duration, header.optional(0x20, track.default_flags))


def _run(run: _Fields, defaults: Track) -> Iterator[tuple[int, int, int]]:
    """Each sample's duration, presentation offset and flags."""
    count = run.take()
    run.optional(0x1)  # where the data is
    first_flags = run.optional(0x4, defaults.default_flags)
    for number in range(count):
        duration = run.optional(0x100, defaults.default_duration)
        run.optional(0x200)  # the sample size
        flags = run.optional(0x400, defaults.default_flags if number else first_flags)
        yield duration, run.optional(0x800, signed=True), flags


def _children(data: bytes, kind: bytes) -> list[bytes]:
    return [body for found, _, body in read_boxes(io.BytesIO(data)) if found == kind]


def _only(data: bytes, *path: bytes) -> bytes:
    for kind in path:
        found = _children(data, kind)
        if len(found) != 1:
            raise ValueError(f"it has {len(found)} {kind.decode()} boxes where one belongs")
        data = found[0]
    return data
