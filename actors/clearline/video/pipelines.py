"""The pipelines, each of which turns a model's answers into the lines of a result."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module, metadata
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from clearline.errors import UsageError
from clearline.video.contract import Contract, Count
from clearline.video.ranges import FrameAnswer
from clearline.vision.outputs import Decision, Detection, Family, Outputs, Segment

_TRACKER = "edgefirst-tracker"
_BYTE_TRACK: dict[str, Any] = {"high_conf": 0.5, "iou": 0.25, "update": 0.25, "lifespan_ns": 10**9}


class FrameLine(Contract, frozen=True, omit_defaults=True):
    """A line of detections.jsonl or segments.jsonl. Which lists it has depends on the pipeline."""

    frame: Count
    session_seconds: float
    decision: Decision
    truncated: bool
    detections: list[Detection] | None = None
    track_ids: list[int | None] | None = None  # one for each detection
    segments: dict[str, Segment] | None = None


class PipelineIdentity(Contract, frozen=True):
    """`version` changes whenever the same input could give other lines."""

    id: str
    version: str
    settings: dict[str, str | int | float]

    @property
    def artifact(self) -> str:
        return "segments.jsonl" if self.id == "segmentation" else "detections.jsonl"


class Pipeline(NamedTuple):
    identity: PipelineIdentity
    family: Family
    lines: Callable[[Iterable[FrameAnswer]], Iterator[FrameLine]]


def pipeline_named(name: str) -> Pipeline:
    if name == "detection":
        return Pipeline(PipelineIdentity(name, "1", {}), "detection", _detected)
    if name == "tracking":
        require_extra("edgefirst.tracker", "tracking")
        settings = {"library": f"{_TRACKER} {metadata.version(_TRACKER)}", **_BYTE_TRACK}
        identity = PipelineIdentity(name, "1", settings)
        return Pipeline(identity, "detection", _tracked)
    if name == "segmentation":
        return Pipeline(PipelineIdentity(name, "1", {}), "segmentation", _segmented)
    message = f"no pipeline is called {name!r}; there are detection, tracking and segmentation"
    raise UsageError("PIPELINE_UNKNOWN", message)


def require_extra(module: str, extra: str) -> None:
    try:
        import_module(module)
    except ImportError as error:
        message = f"{error}; install it with: pip install 'clearline[{extra}]'"
        raise UsageError("EXTRA_MISSING", message) from None


def _detected(answers: Iterable[FrameAnswer]) -> Iterator[FrameLine]:
    for answer in answers:
        yield replace(_line(answer), detections=_outputs(answer).detections)


def _segmented(answers: Iterable[FrameAnswer]) -> Iterator[FrameLine]:
    for answer in answers:
        yield replace(_line(answer), segments=_outputs(answer).segments)


def _tracked(answers: Iterable[FrameAnswer]) -> Iterator[FrameLine]:
    """Runs over the whole job in order, so that tracks cross the borders between ranges."""
    numbers = count(1)
    classes: dict[int, _Tracks] = {}  # ByteTrack would let a bottle's track pass to a hand
    for line in _detected(answers):
        detections = line.detections or []
        for found in detections:
            if found.index not in classes:
                classes[found.index] = _Tracks(numbers)
        followed = {
            index: iter(
                tracks.follow([d for d in detections if d.index == index], line.session_seconds)
            )
            for index, tracks in classes.items()
        }
        yield replace(line, track_ids=[next(followed[found.index]) for found in detections])


def _line(answer: FrameAnswer) -> FrameLine:
    moment = answer.moment
    truncated = _outputs(answer).truncated
    return FrameLine(moment.frame, moment.session_seconds, answer.decision, truncated)


def _outputs(answer: FrameAnswer) -> Outputs:
    assert answer.outputs is not None  # a range of another family is never accepted
    return answer.outputs


class _Tracks:
    """ByteTrack for one class, its random names replaced by numbers so that runs agree."""

    def __init__(self, numbers: Iterator[int]) -> None:
        from edgefirst.tracker import ByteTrack

        self._tracker = ByteTrack(**_BYTE_TRACK)
        self._numbers: defaultdict[str, int] = defaultdict(numbers.__next__)

    def follow(self, detections: list[Detection], seconds: float) -> list[int | None]:
        scores = np.array([detection.score for detection in detections], np.float32)
        boxes = np.array([detection.box for detection in detections], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = np.zeros(len(detections), np.uintp)
        found = self._tracker.update(boxes, scores, labels, round(seconds * 1e9))
        numbers = [self._numbers[track.uuid] if track else None for track in found]
        alive = {track.info.uuid for track in self._tracker.get_active_tracks()}
        for ended in self._numbers.keys() - alive:
            del self._numbers[ended]
        return numbers
