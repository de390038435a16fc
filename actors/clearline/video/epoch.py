"""Reading and checking an epoch: a summary, an index, init.mp4 and the segments."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from clearline.errors import InvalidInput
from clearline.video.contract import (
    MAX_GROUP_FRAMES,
    MAX_SEGMENT_BYTES,
    CatalogEntry,
    Content,
    IndexEntry,
    Summary,
    check_frame_size,
    invalid,
    parse,
    read_bound,
    too_large,
)
from clearline.video.fragments import Sample, read_samples, read_track


class Segment(NamedTuple):
    path: Path
    data: bytes
    samples: list[Sample]


@dataclass
class Group:
    """The segments from one keyframe to the next."""

    segments: list[Segment] = field(default_factory=list)
    size: int = 0  # in bytes
    pts: list[int] = field(default_factory=list)  # of its packets, in decoding order
    shown: list[int] = field(default_factory=list)  # of its frames, in presentation order
    # In an open group the last frames to be shown are stored after the next keyframe.
    borrowed: list[Segment] = field(default_factory=list)

    def add(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.size += len(segment.data)
        self.pts += (sample.pts for sample in segment.samples)
        if self.size > MAX_SEGMENT_BYTES or len(self.pts) > MAX_GROUP_FRAMES:
            limits = f"{MAX_SEGMENT_BYTES >> 20} MiB or {MAX_GROUP_FRAMES:,} frames"
            raise too_large(segment.path, f"over {limits} have passed without a keyframe")


def segment_name(sequence: int) -> str:
    return f"segments/{sequence:06}.m4s"


class Epoch:
    """Every byte that it hands out has just been checked against its recorded digest."""

    def __init__(self, directory: Path, summary: Content) -> None:
        self.directory = directory
        self._summary_path = directory / "summary.json"
        self._summary = read_bound(self._summary_path, summary)
        self.summary = parse(self._summary, Summary, self._summary_path)
        self._index = read_bound(directory / "index.jsonl", self.summary.index)
        self.init = read_bound(directory / "init.mp4", self.summary.init)
        with _reading_boxes(directory / "init.mp4"):
            self._track = read_track(self.init)

    def verify(self, session_id: str, clock_origin_ns: int, entry: CatalogEntry) -> None:
        """Check the summary against the catalog that lists it, and against the stream."""
        summary, media = self.summary, self.summary.media
        check_frame_size(self._summary_path, media.width, media.height)
        stream, size = hashlib.sha256(self.init), len(self.init)
        segments = frames = duration = 0
        ends: list[int] = []  # each group's first and last pts
        for group in self.groups():
            frames += len(group.shown)
            ends += group.shown[:1] + group.shown[-1:]
            for segment in group.segments:
                stream.update(segment.data)
                size += len(segment.data)
                segments += 1
                duration += sum(sample.duration for sample in segment.samples)
        claims = {
            "session_id": (summary.session_id, session_id),
            "source_id": (summary.source_id, entry.source_id),
            "epoch": (summary.epoch, entry.epoch),
            "session_start_ns": (summary.session_start_ns, summary.host_start_ns - clock_origin_ns),
            "segments": (summary.segments, segments),
            "stream": (summary.stream, Content(size, stream.hexdigest())),
            "timescale": (media.timescale, self._track.timescale),
            "duration": (media.duration, duration),
            "frames": (media.frames, frames),
            "first_pts": (media.first_pts, min(ends, default=None)),
            "last_pts": (media.last_pts, max(ends, default=None)),
        }
        for key, (claimed, found) in claims.items():
            if claimed != found:
                raise invalid(self._summary_path, f"{key} is {claimed}, but should be {found}")
        self._refuse_unlisted_segments()

    def files(self) -> Iterator[tuple[Path, bytes]]:
        """Each file's relative path and content."""
        yield Path("summary.json"), self._summary
        yield Path("index.jsonl"), self._index
        yield Path("init.mp4"), self.init
        for segment in self._segments():
            yield segment.path.relative_to(self.directory), segment.data

    def groups(self) -> Iterator[Group]:
        media = self.summary.media
        latest = media.first_pts - 1
        for number, (group, following) in enumerate(pairwise(chain(self._cut(), [Group()]))):
            own, later = group.pts, following.pts
            leading = [pts for pts in later if pts < later[0]]
            held = [pts for pts in own if number == 0 or pts >= own[0]] + leading
            group.shown = sorted(pts for pts in held if media.first_pts <= pts <= media.last_pts)
            group.borrowed = following.segments if leading else []
            for pts in group.shown:
                if pts <= latest:
                    raise _broken(group.segments[0].path, f"timestamp {pts} does not increase")
                latest = pts
            yield group

    def session_seconds(self, pts: int) -> float:
        media = self.summary.media
        start = Fraction(self.summary.session_start_ns, 10**9)
        return float(start + Fraction(pts - media.first_pts, media.timescale))

    def _cut(self) -> Iterator[Group]:
        group = None
        for segment in self._segments():
            if segment.samples[0].keyframe:
                if group:
                    yield group
                group = Group()
            if group is None:
                raise _broken(segment.path, "the stream does not start with a keyframe")
            group.add(segment)
        if group:
            yield group

    def _segments(self) -> Iterator[Segment]:
        index = self.directory / "index.jsonl"
        due = None
        for sequence, line in enumerate(self._index.splitlines(), 1):
            entry = parse(line, IndexEntry, index)
            if entry.sequence != sequence:
                raise invalid(index, f"line {sequence} lists segment {entry.sequence}")
            path = self.directory / segment_name(sequence)
            data = read_bound(path, entry.content, MAX_SEGMENT_BYTES)
            with _reading_boxes(path):
                samples = list(islice(read_samples(data, self._track), MAX_GROUP_FRAMES + 1))
            if not 0 < len(samples) <= len(data):
                raise _broken(path, "it declares no frame, or more frames than it has bytes")
            for sample in samples:
                if due not in (None, sample.dts):
                    raise _broken(path, f"the decode timeline jumps from {due} to {sample.dts}")
                due = sample.dts + sample.duration
            yield Segment(path, data, samples)

    def _refuse_unlisted_segments(self) -> None:
        listed = {segment_name(sequence + 1) for sequence in range(self.summary.segments)}
        for path in self.directory.glob("segments/[!.]*.m4s"):
            if f"segments/{path.name}" not in listed:
                raise invalid(path, "index.jsonl does not list this segment")


@contextmanager
def _reading_boxes(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise _broken(path, str(error)) from None


def _broken(path: Path, reason: str) -> InvalidInput:
    return InvalidInput("TIMELINE_BROKEN", f"{path}: {reason}")
