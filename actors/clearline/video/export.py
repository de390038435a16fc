"""A result as an annotated video, or as a Rerun recording on the session's timeline."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING

import av
import numpy as np
import simplejpeg
from av.video.stream import VideoStream

from clearline.errors import UsageError
from clearline.files import rename_no_replace
from clearline.video.contract import Media
from clearline.video.jobs import open_recording
from clearline.video.pictures import Pixels
from clearline.video.pipelines import FrameLine, require_extra
from clearline.video.ranges import decode_range, plan_ranges
from clearline.video.results import VideoResult, open_result, read_lines
from clearline.video.run import Progress
from clearline.video.staging import scratch, workspace
from clearline.vision.annotate import annotate
from clearline.vision.outputs import Detection, Outputs

if TYPE_CHECKING:
    from rerun import Boxes2D

_TIMELINE = "session_time"


def export_annotated(
    directory: Path, output: Path, video: Path, *, progress: Progress | None = None
) -> Path:
    """An H.264 MP4 of the frames that were inferred, at their own times."""
    result = open_result(directory)
    media = result.identity.job.input.media
    tick = Fraction(1, media.timescale)
    rate = Fraction(result.frames * media.timescale, max(media.duration, 1)).limit_denominator(1001)
    with _new_file(output) as partial, av.open(str(partial), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, {"preset": "veryfast"}, time_base=tick)
        assert isinstance(stream, VideoStream)
        # Players expect halved colour planes, which need an even size.
        stream.codec_context.width = media.width + media.width % 2
        stream.codec_context.height = media.height + media.height % 2
        start = None
        for line, pixels in _shown(directory, result, video, partial.parent, progress):
            assert pixels is not None
            start = line.session_seconds if start is None else start
            frame = av.VideoFrame.from_ndarray(_annotated(pixels, line), format="rgb24")
            frame.pts, frame.time_base = round((line.session_seconds - start) / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return output


def export_rerun(
    directory: Path, output: Path, video: Path | None = None, *, progress: Progress | None = None
) -> Path:
    """Its recording id is the session's, so that several results open as layers of one."""
    os.environ["TELEMETRY_ENABLED"] = "false"  # Rerun reads this when it is imported
    require_extra("rerun", "rerun")
    import rerun

    result = open_result(directory)
    given = result.identity.job.input
    camera = f"camera/{given.camera.source_id}"
    layer = f"{camera}/{result.identity.pipeline.id}/{result.result_id[:19]}"
    with _new_file(output) as partial:
        recording = rerun.RecordingStream("clearline", recording_id=given.session_id)
        recording.set_log_time_enabled(False)
        recording.save(partial)
        try:
            for line, pixels in _shown(directory, result, video, partial.parent, progress):
                recording.set_time(_TIMELINE, duration=line.session_seconds)
                recording.log(layer, _boxes(line, given.media), strict=True)
                if pixels is not None:
                    jpeg = simplejpeg.encode_jpeg(pixels, colorsubsampling="420")
                    image = rerun.EncodedImage(contents=jpeg, media_type="image/jpeg")
                    recording.log(camera, image, strict=True)
            recording.flush()
        finally:
            recording.disconnect()
    return output


@contextmanager
def _new_file(output: Path) -> Iterator[Path]:
    """Where to write what becomes `output` once it is whole."""
    if output.exists():
        raise UsageError("OUTPUT_EXISTS", f"{output} exists; name a new file")
    with workspace(output.absolute()) as work, scratch(work / "staged") as staged:
        yield staged / "export"
        rename_no_replace(staged / "export", output)


def _shown(
    directory: Path, result: VideoResult, video: Path | None, spare: Path, progress: Progress | None
) -> Iterator[tuple[FrameLine, Pixels | None]]:
    pictures = _pictures(result, video, spare) if video else repeat(None, result.frames)
    for done, pair in enumerate(zip(read_lines(directory, result), pictures, strict=True), 1):
        yield pair
        if progress:
            progress(done, result.frames)


def _pictures(result: VideoResult, video: Path, spare: Path) -> Iterator[Pixels]:
    with open_recording(video, spare) as (job, epoch):
        if job != result.identity.job:
            message = f"{video} is {job.job_id}; the result is of {result.identity.job.job_id}"
            raise UsageError("VIDEO_MISMATCH", message)
        for video_range in plan_ranges(epoch, result.identity.every):
            yield from (pixels for _, pixels in decode_range(video_range))


def _annotated(pixels: Pixels, line: FrameLine) -> Pixels:
    if line.segments is None:
        outputs = Outputs("detection", line.truncated, detections=_named(line))
    else:
        outputs = Outputs("segmentation", line.truncated, segments=line.segments)
    return np.asarray(annotate(pixels, outputs, line.decision))


def _named(line: FrameLine) -> list[Detection]:
    """The detections, with their track's number in the label."""
    return [
        Detection(f"{found.label} #{track}", found.index, found.score, found.box)
        if track
        else found
        for found, track in zip(line.detections or [], line.track_ids or repeat(None), strict=False)
    ]


def _boxes(line: FrameLine, media: Media) -> "Boxes2D":
    import rerun

    boxes = [(f"{found.label} {found.score:.2f}", found.index, found.box) for found in _named(line)]
    for index, (label, segment) in enumerate((line.segments or {}).items()):
        if segment.bbox:
            boxes.append((f"{label} {segment.fraction:.1%}", index, segment.bbox))
    pixels = np.reshape([box for _, _, box in boxes], (-1, 2, 2)) * (media.width, media.height)
    return rerun.Boxes2D(
        mins=pixels[:, 0],
        sizes=pixels[:, 1],
        labels=[label for label, _, _ in boxes],
        class_ids=[index for _, index, _ in boxes],
    )
