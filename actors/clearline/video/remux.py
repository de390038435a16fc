"""Rewriting an ordinary video file as one fragmented MP4 track, with its timing made regular."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import dropwhile
from pathlib import Path
from typing import IO, NamedTuple

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.video.frame import PictureType
from av.video.stream import VideoStream

from clearline.video.contract import (
    MAX_GROUP_FRAMES,
    MAX_SEGMENT_BYTES,
    check_frame_size,
    undecodable,
)
from clearline.video.pictures import ANY_TITLE, Upright

# Playlists are left out: they would make FFmpeg open other files and addresses.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpegts", "protocol_whitelist": "file"}
_COPIED_CODECS = {"h264", "hevc", "av1", "vp9", "mpeg4"}
_FRAGMENTED = {
    "movflags": "frag_keyframe+empty_moov+default_base_moof+skip_trailer",
    "min_frag_duration": "900000",  # microseconds; many streams have nothing but keyframes
    "use_editlist": "0",
    "fflags": "+bitexact",
}
_NEARLY_LOSSLESS = {"crf": "10", "preset": "veryfast", "g": "60", "bf": "0", "threads": "4"}


class Remuxed(NamedTuple):
    codec: str
    size: tuple[int, int]  # upright
    first: Fraction  # seconds, on the new track, of the first frame to be shown
    last: Fraction
    frames: int
    reencoded: bool


class _Survey(NamedTuple):
    pts: "array[int]"  # of each packet, in decoding order
    hidden: set[int]  # the pts that an edit list cuts out
    copyable: bool


def remux(path: Path, output: IO[bytes]) -> Remuxed:
    """Copy the packets where that gives a sound track, and encode the frames again elsewhere."""
    try:
        with _opened(path) as (container, stream):
            first = next(container.decode(stream), None)
        if first is None:
            raise undecodable(path, "it holds no frame")
        height, width, _ = Upright(first)(first).shape
        survey = _survey(path)
        with av.open(output, "w", format="mp4", options=_FRAGMENTED) as target:
            if first.pts is not None and survey.copyable:
                return _copy(path, target, survey, first.pts, (width, height))
            return _encode(path, target, (width, height))
    except av.FFmpegError as error:
        reason = f"not a whole MP4, MOV, MKV, WebM, AVI or TS video ({error.strerror})"
        raise undecodable(path, reason) from None


@contextmanager
def _opened(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    name = str(path.absolute())  # a relative name with a colon would be taken for an address
    with av.open(name, container_options=_CONTAINERS, **ANY_TITLE) as container:
        stream = container.streams.best("video")
        if not isinstance(stream, VideoStream) or stream.codec_context is None:
            raise undecodable(path, "it has no video track that can be decoded")
        check_frame_size(path, stream.codec_context.width, stream.codec_context.height)
        yield container, stream


def _packets(container: InputContainer, stream: VideoStream) -> Iterator["av.Packet[VideoStream]"]:
    packets = (packet for packet in container.demux(stream) if packet.size)
    return dropwhile(lambda packet: not packet.is_keyframe, packets)


def _survey(path: Path) -> _Survey:
    _refuse_if_cut_short(path)
    times, hidden = array("q"), set[int]()
    keyframes = size = frames = 0
    with _opened(path) as (container, stream):
        # AVI has no presentation times, so FFmpeg makes them up.
        copyable = _codec(stream) in _COPIED_CODECS and container.format.name != "avi"
        for packet in _packets(container, stream):
            if packet.is_keyframe:
                keyframes, size, frames = keyframes + 1, 0, 0
            size, frames = size + packet.size, frames + 1
            far_from_keyframe = size > MAX_SEGMENT_BYTES // 2 or frames > MAX_GROUP_FRAMES // 2
            if not copyable or packet.pts is None or far_from_keyframe:
                return _Survey(times, hidden, False)
            if packet.is_keyframe and keyframes == 2:
                copyable = _stands_alone(packet, stream)
            times.append(packet.pts)
            if packet.is_discard:
                hidden.add(packet.pts)
    shown = np.setdiff1d(times, list(hidden))
    spliced = not shown.size or any(shown[0] < pts < shown[-1] for pts in hidden)
    repeats = len(np.unique(times)) < len(times)
    return _Survey(times, hidden, copyable and not spliced and not repeats)


def _stands_alone(packet: "av.Packet[VideoStream]", stream: VideoStream) -> bool:
    """False with gradual refresh, where a so-called keyframe gives no whole picture."""
    frames = stream.decode(packet) + stream.decode(None)
    return bool(frames) and frames[0].pict_type == PictureType.I


def _refuse_if_cut_short(path: Path) -> None:
    """FFmpeg stops quietly at the end of a file that was only partly copied."""
    with _opened(path) as (container, stream):
        size = path.stat().st_size
        short = any(entry.pos + entry.size > size for entry in stream.index_entries)
        if container.format.name.startswith("matroska") and container.duration:
            timed = (packet for packet in container.demux() if packet.pts is not None)
            end = max((p.pts + (p.duration or 0)) * p.time_base for p in timed)  # type: ignore[operator]
            short = end < container.duration / av.time_base - 1
    if short:
        raise undecodable(path, "it ends before the last frame that it declares")


def _copy(
    path: Path, target: OutputContainer, survey: _Survey, first: int, size: tuple[int, int]
) -> Remuxed:
    # Containers guess or omit decoding times. The sorted presentation times, moved back until
    # no frame is shown before it is decoded, are always a valid and continuous timeline.
    ordered = np.sort(survey.pts)
    origin = int(ordered[0] - (ordered - survey.pts).max())
    shown = np.setdiff1d(ordered[ordered >= first], list(survey.hidden)).astype(np.int64)
    steps = np.diff(ordered)
    with _opened(path) as (container, stream):
        copy = target.add_stream_from_template(stream, opaque=True)
        for number, packet in enumerate(_packets(container, stream)):
            packet.pts = survey.pts[number] - origin
            packet.dts = int(ordered[number] - ordered[0])
            packet.duration = int(steps[number]) if number < len(steps) else packet.duration or 1
            packet.stream = copy
            target.mux(packet)
        start, end = ((int(pts) - origin) * _tick(stream) for pts in (shown[0], shown[-1]))
        return Remuxed(_codec(stream), size, start, end, len(shown), False)


def _encode(path: Path, target: OutputContainer, size: tuple[int, int]) -> Remuxed:
    with _opened(path) as (container, stream):
        rate = stream.guessed_rate or Fraction(25)
        tick = _tick(stream)
        step = max(1, round(1 / (rate * tick)))
        encoder = target.add_stream("libx264", rate, _NEARLY_LOSSLESS, time_base=tick)
        assert isinstance(encoder, VideoStream)
        encoder.codec_context.width, encoder.codec_context.height = size
        encoder.codec_context.pix_fmt = "yuv444p"  # keeps all the colour, and takes odd sizes
        untimed = container.format.name == "avi" and stream.codec_context.has_b_frames
        upright, origin, latest, frames = None, 0, -step, 0
        for frame in container.decode(stream):
            if frame.is_corrupt:
                raise undecodable(path, f"frame {frames} is damaged")
            if upright is None:
                upright, origin = Upright(frame), frame.pts or 0
            picture = av.VideoFrame.from_ndarray(upright(frame), format="rgb24")
            due = latest + step if untimed or frame.pts is None else frame.pts - origin
            latest = max(due, latest + 1)
            picture.pts, picture.time_base = latest, tick
            picture.duration = step
            target.mux(encoder.encode(picture))
            frames += 1
        target.mux(encoder.encode(None))
    return Remuxed("h264", size, Fraction(0), latest * tick, frames, True)


def _codec(stream: VideoStream) -> str:
    return stream.codec_context.codec.canonical_name


def _tick(stream: VideoStream) -> Fraction:
    assert stream.time_base is not None  # a demuxer always sets it
    return stream.time_base
