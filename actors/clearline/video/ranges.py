"""A range is a stretch of video that carries all it needs to be decoded and inferred anywhere."""

import io
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

import av

from clearline.errors import InvalidInput
from clearline.records import Record
from clearline.results import Failure, Gpu
from clearline.video.contract import check_frame_size, undecodable
from clearline.video.epoch import Epoch, Group
from clearline.video.pictures import ANY_TITLE, Pixels, Upright
from clearline.vision.outputs import Decision, Outputs
from clearline.work import Answer, Outcome, Work

if TYPE_CHECKING:
    from clearline.executor.cell import Cell

RANGE_FRAMES = 120
_RANGE_BYTES = 16 * 2**20
_WAITING_FRAMES = 16
_WAITING_BYTES = 64 * 2**20

CANCELLED = Failure("CANCELLED", "the run was cancelled; run it again to resume", "permanent")


class Moment(Record, frozen=True):
    frame: int  # counted from 0 over the whole epoch, in presentation order
    pts: int
    session_seconds: float


class VideoRange(Record, frozen=True):
    name: str  # of its first segment, for messages
    stream: bytes  # init.mp4 and then whole segments, from a keyframe on
    pts: tuple[int, ...]  # of each packet, in decoding order
    wanted: tuple[Moment, ...]  # the frames to infer, in presentation order; never none


class FrameAnswer(Record, frozen=True):
    moment: Moment
    outputs: Outputs | None
    decision: Decision


class RangeResult(Record, frozen=True):
    """An answer for every wanted frame, or none and the reason."""

    frames: tuple[FrameAnswer, ...] = ()
    failure: Failure | None = None
    gpu: Gpu | None = None
    peak_memory_mib: int = 0  # of the process that ran it


def plan_ranges(epoch: Epoch, every: int = 1, frames: int = RANGE_FRAMES) -> Iterator[VideoRange]:
    """Ranges that hold one frame in `every`, and about `frames` of them or one keyframe's worth."""
    groups: list[Group] = []
    wanted: list[Moment] = []
    passed = 0
    for group in epoch.groups():
        numbered = enumerate(group.shown, passed)
        moments = [
            Moment(n, pts, epoch.session_seconds(pts)) for n, pts in numbered if n % every == 0
        ]
        passed += len(group.shown)
        if moments:
            groups.append(group)
            wanted += moments
        full = len(wanted) >= frames or sum(each.size for each in groups) >= _RANGE_BYTES
        if wanted and (full or not moments):
            yield _range_of(epoch, groups, wanted)
            groups, wanted = [], []
    if wanted:
        yield _range_of(epoch, groups, wanted)


def decode_range(video_range: VideoRange) -> Iterator[tuple[Moment, Pixels]]:
    """Every wanted frame. One that is missing or damaged raises `InvalidInput`."""
    frames = _decode(video_range)
    upright = None
    for moment in video_range.wanted:
        frame = next((frame for frame in frames if frame.pts == moment.pts), None)
        if frame is None or frame.is_corrupt:
            raise undecodable(video_range.name, f"frame {moment.frame} is missing or damaged")
        check_frame_size(video_range.name, frame.width, frame.height)
        upright = upright or Upright(frame)
        yield moment, upright(frame)


def run_range(
    cell: "Cell",
    digest: str,
    input_name: str,
    video_range: VideoRange,
    cancel: Event | None = None,
) -> RangeResult:
    """Decode on this thread while the cell infers the frames before. The model must be resident."""
    frames = []
    try:
        for moment, future in _submitted(cell, digest, input_name, video_range):
            [outcome] = future.result()
            if not isinstance(outcome, Answer):
                return RangeResult(failure=outcome)
            if cancel and cancel.is_set():
                return RangeResult(failure=CANCELLED)
            frames.append(FrameAnswer(moment, outcome.outputs, outcome.decision))
    except InvalidInput as error:
        return RangeResult(failure=Failure(error.code, error.message, "permanent"))
    return RangeResult(tuple(frames), gpu=cell.device.gpu, peak_memory_mib=peak_memory_mib())


def ranges_at_once(threads: int) -> int:
    """How many decoders keep a cell with this many threads busy."""
    return min(8, max(2, threads // 2))


def peak_memory_mib() -> int:
    # getrusage would count the parent that this process was forked from.
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) // 1024


def _range_of(epoch: Epoch, groups: list[Group], wanted: list[Moment]) -> VideoRange:
    segments = [segment for group in groups for segment in group.segments] + groups[-1].borrowed
    return VideoRange(
        name=str(segments[0].path.relative_to(epoch.directory)),
        stream=b"".join([epoch.init, *(segment.data for segment in segments)]),
        pts=tuple(sample.pts for segment in segments for sample in segment.samples),
        wanted=tuple(wanted),
    )


def _decode(video_range: VideoRange) -> Iterator[av.VideoFrame]:
    try:
        with av.open(io.BytesIO(video_range.stream), "r", format="mp4", **ANY_TITLE) as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise undecodable("init.mp4", "it has no video track that can be decoded")
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1  # ranges run side by side, which wastes less
            for pts, packet in zip(video_range.pts, container.demux(stream), strict=False):
                packet.pts = pts
                yield from stream.decode(packet)
            yield from stream.decode(None)
    except av.FFmpegError as error:
        raise undecodable(video_range.name, error.strerror) from None


def _submitted(
    cell: "Cell", digest: str, input_name: str, video_range: VideoRange
) -> Iterator[tuple[Moment, Future[list[Outcome]]]]:
    """Each frame's future, held back so that a bounded number of later ones are under way."""
    waiting: deque[tuple[Moment, Future[list[Outcome]]]] = deque()
    for moment, pixels in decode_range(video_range):
        waiting.append((moment, cell.submit(digest, [Work({input_name: pixels})], background=True)))
        if len(waiting) >= max(2, min(_WAITING_FRAMES, _WAITING_BYTES // pixels.nbytes)):
            yield waiting.popleft()
    yield from waiting
