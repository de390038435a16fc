"""Keeping a runner busy with ranges, and checkpointing each one that it finishes."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import NoReturn

from clearline.errors import ClearlineError, InvalidInput, ModelError
from clearline.files import write_atomically
from clearline.records import from_json, to_json
from clearline.results import Failure
from clearline.video.contract import content_of
from clearline.video.ranges import CANCELLED, FrameAnswer, RangeResult, VideoRange
from clearline.video.runner import Runner
from clearline.work import Loaded

_ATTEMPTS = 3
_CANCEL_POLL_SECONDS = 0.1


@dataclass
class Tally:
    inferred: int = 0
    resumed: int = 0
    peak_cell_memory_mib: int = 0
    devices: set[str] = field(default_factory=set)
    loaded: Loaded | None = None


@dataclass
class Coordinator:
    checkpoints: Path
    runner: Runner
    open_model: Callable[[], Loaded]
    progress: Callable[[int], None]
    cancel: Event
    tally: Tally = field(default_factory=Tally, init=False)
    _paths: list[Path] = field(default_factory=list, init=False)
    _running: dict[Future[RangeResult], tuple[VideoRange, int]] = field(
        default_factory=dict, init=False
    )

    def run(self, ranges: Iterable[VideoRange]) -> None:
        for video_range in ranges:
            self._stop_if_cancelled()
            self._paths.append(self._path(video_range))
            if result := _read_checkpoint(self._paths[-1]):
                self.tally.resumed += len(result.frames)
                self._count(result)
                continue
            self.tally.loaded = self.tally.loaded or self.open_model()
            while len(self._running) >= max(1, self.runner.capacity):
                self._collect()
            self._running[self.runner.submit(video_range)] = video_range, 1
        while self._running:
            self._collect()

    def answers(self) -> Iterator[FrameAnswer]:
        """Of a finished run, in order, with one range in memory at a time."""
        for path in self._paths:
            self._stop_if_cancelled()
            result = _read_checkpoint(path)
            if result is None:
                raise ClearlineError("CHECKPOINT_LOST", f"{path} was changed during the run")
            yield from result.frames

    def forget(self) -> None:
        shutil.rmtree(self.checkpoints, ignore_errors=True)

    def _collect(self) -> None:
        done, _ = wait(self._running, _CANCEL_POLL_SECONDS, FIRST_COMPLETED)
        for future in done:
            video_range, attempt = self._running.pop(future)
            result = future.result()
            if result.failure is None:
                self._keep(video_range, result)
            elif result.failure.class_ != "permanent" and attempt < _ATTEMPTS:
                self._running[self.runner.submit(video_range)] = video_range, attempt + 1
            else:
                _fail(result.failure)
        self._stop_if_cancelled()

    def _keep(self, video_range: VideoRange, result: RangeResult) -> None:
        if tuple(frame.moment for frame in result.frames) != video_range.wanted:
            message = f"the range at {video_range.name} came back with other frames than were sent"
            raise ClearlineError("RANGE_INCOMPLETE", message)
        body = to_json(result)
        self.checkpoints.mkdir(exist_ok=True)
        write_atomically(self._path(video_range), content_of(body).sha256.encode() + b"\n" + body)
        self.tally.inferred += len(result.frames)
        self._count(result)

    def _count(self, result: RangeResult) -> None:
        tally = self.tally
        tally.peak_cell_memory_mib = max(tally.peak_cell_memory_mib, result.peak_memory_mib)
        tally.devices.add(f"{result.gpu.class_} {result.gpu.device_id}" if result.gpu else "CPU")
        self.progress(tally.inferred + tally.resumed)

    def _path(self, video_range: VideoRange) -> Path:
        first, last = video_range.wanted[0], video_range.wanted[-1]
        return self.checkpoints / f"frames-{first.frame}-{last.frame}"

    def _stop_if_cancelled(self) -> None:
        if self.cancel.is_set():
            _fail(CANCELLED)


def _read_checkpoint(path: Path) -> RangeResult | None:
    """None if it is missing or damaged, since the range can simply run again."""
    digest, _, body = (path.read_bytes() if path.exists() else b"").partition(b"\n")
    return from_json(body, RangeResult) if digest == content_of(body).sha256.encode() else None


def _fail(failure: Failure) -> NoReturn:
    if failure.code == CANCELLED.code:
        raise ClearlineError(failure.code, failure.message)
    kind = InvalidInput if failure.code.startswith("VIDEO_") else ModelError
    raise kind(failure.code, failure.message)
