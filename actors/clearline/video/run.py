"""Running a pipeline over a video, to a result that is named after its identity."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from threading import Event

from clearline.bundles.cache import open_bundle
from clearline.errors import InvalidInput, UsageError
from clearline.video.contract import changed
from clearline.video.coordinator import Coordinator, Tally
from clearline.video.identity import Identity, identify, pipeline_for
from clearline.video.jobs import open_recording
from clearline.video.pipelines import Pipeline
from clearline.video.ranges import RANGE_FRAMES, peak_memory_mib, plan_ranges
from clearline.video.results import MANIFEST, Report, open_result, write_lines, write_manifest
from clearline.video.runner import LocalRunner, Runner
from clearline.video.staging import publish, scratch, workspace

Progress = Callable[[int, int], None]  # frames done, frames in all


def run_video(
    video: str | os.PathLike[str],
    bundle: str | os.PathLike[str],
    results: str | os.PathLike[str],
    *,
    pipeline: str | None = None,
    every: int = 1,
    range_frames: int = RANGE_FRAMES,
    runner: Runner | None = None,
    progress: Progress | None = None,
    cancel: Event | None = None,
) -> Path:
    """The result's directory for a job, a session or a file. The runner is closed at the end."""
    started = time.monotonic()
    with closing(runner or LocalRunner()) as runner:
        if every < 1:
            raise UsageError("SAMPLING_INVALID", f"`every` is {every}, and must be 1 or more")
        model = open_bundle(bundle)
        chosen = pipeline_for(model, pipeline)
        with open_recording(Path(video), Path(results)) as (job, epoch):
            identity = identify(job, chosen, model, every)
            target = Path(results, identity.result_id)
            if _is_published(target):
                return target
            with workspace(target) as work:
                if _is_published(target):  # by the process that we waited for
                    return target
                coordinator = Coordinator(
                    work / "checkpoints",
                    runner,
                    open_model=lambda: runner.open(os.fspath(bundle), model),
                    progress=lambda done: progress(done, identity.frames) if progress else None,
                    cancel=cancel or Event(),
                )
                try:
                    coordinator.run(plan_ranges(epoch, every, range_frames))
                except InvalidInput:
                    coordinator.forget()  # it would only fail again
                    raise
                _publish(coordinator, chosen, identity, started, target)
                coordinator.forget()
    return target


def _is_published(target: Path) -> bool:
    if not target.exists():
        return False
    if open_result(target).result_id != target.name:
        raise changed(target / MANIFEST)
    return True


def _publish(
    coordinator: Coordinator, pipeline: Pipeline, identity: Identity, started: float, target: Path
) -> None:
    with scratch(coordinator.checkpoints.with_name("staged")) as staged:
        write_lines(staged / pipeline.identity.artifact, pipeline.lines(coordinator.answers()))
        write_manifest(staged, identity, _report(coordinator.tally, time.monotonic() - started))
        publish(staged, target)


def _report(tally: Tally, seconds: float) -> Report:
    return Report(
        frames=tally.inferred + tally.resumed,
        resumed_frames=tally.resumed,
        seconds=round(seconds, 3),
        frames_per_second=round(tally.inferred / seconds, 1),
        peak_memory_mib=peak_memory_mib(),
        peak_cell_memory_mib=tally.peak_cell_memory_mib,
        devices=tuple(sorted(tally.devices)),
        providers=tally.loaded.providers if tally.loaded else (),
        runtime_version=tally.loaded.runtime_version if tally.loaded else None,
    )
