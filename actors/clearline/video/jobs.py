"""A job is a verified copy of one epoch, named after everything in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from clearline.errors import InvalidInput, UsageError
from clearline.files import sha256_of, write_synced
from clearline.records import to_pretty_json
from clearline.video.contract import (
    CatalogEntry,
    Job,
    JobInput,
    Session,
    canonical_sha256,
    changed,
    parse,
    read_file,
    read_published,
    require_file,
)
from clearline.video.epoch import Epoch
from clearline.video.seal import write_session
from clearline.video.staging import publish, scratch, workspace


class Recording(NamedTuple):
    """A job whose every file has been verified."""

    job: Job
    epoch: Epoch


def prepare_camera_job(
    session: Path, jobs: Path, *, source: str | None = None, epoch: int | None = None
) -> Path:
    """Publish the job, or verify the one that is there. The session is only read."""
    job, original = _open_session(session, source, epoch)
    target = jobs / job.job_id
    with workspace(target) as work, scratch(work / "staged") as staged:
        if not target.exists():
            for name, data in original.files():
                write_synced(staged / "input" / job.input.camera.path / name, data)
            write_synced(staged / "job.json", to_pretty_json(job))
            open_job(staged)
            publish(staged, target)
        elif open_job(target).job.input_sha256 != job.input_sha256:
            raise InvalidInput("JOB_COLLISION", f"{target} holds a job with another input_sha256")
    return target


def open_job(directory: Path) -> Recording:
    path = directory / "job.json"
    job = read_published(path, Job)
    given = job.input
    if job != _job_for(given):
        raise changed(path)
    recording = _verify(directory / "input", given.session_id, given.clock_origin_ns, given.camera)
    if recording.job != job:
        raise changed(path)
    return recording


@contextmanager
def open_recording(video: Path, spare: Path) -> Iterator[Recording]:
    """A job, a session with one epoch, or a file, which is sealed under `spare` for the while."""
    if video.is_dir():
        is_session = (video / "session.json").exists()
        yield _open_session(video, None, None) if is_session else open_job(video)
        return
    require_file(video)
    with workspace(spare / sha256_of(video)) as work, scratch(work / "session") as session:
        write_session(video, session)
        yield _open_session(session, None, None)


def _open_session(directory: Path, source: str | None, epoch: int | None) -> Recording:
    path = directory / "session.json"
    session = parse(read_file(path), Session, path)
    if not session.sealed:
        raise InvalidInput("SESSION_NOT_SEALED", f"{path}: the session is still being recorded")
    chosen = [
        entry
        for entry in session.epochs
        if source in (None, entry.source_id) and epoch in (None, entry.epoch)
    ]
    if len(chosen) != 1:
        held = "; ".join(f"--source {e.source_id} --epoch {e.epoch}" for e in session.epochs)
        message = f"prepare-camera-job takes one epoch of {directory}, which has: {held or 'none'}"
        raise UsageError("EPOCH_NOT_CHOSEN", message)
    return _verify(directory, session.session_id, session.clock_origin_ns, chosen[0])


def _verify(root: Path, session_id: str, clock_origin_ns: int, camera: CatalogEntry) -> Recording:
    epoch = Epoch(root / camera.path, camera.summary)
    epoch.verify(session_id, clock_origin_ns, camera)
    described = JobInput(
        session_id=session_id,
        clock_origin_ns=clock_origin_ns,
        camera=camera,
        media=epoch.summary.media,
        index=epoch.summary.index,
        init=epoch.summary.init,
        stream=epoch.summary.stream,
    )
    return Recording(_job_for(described), epoch)


def _job_for(described: JobInput) -> Job:
    digest = canonical_sha256(described)
    return Job(
        schema="clearline.compute-job/v1",
        job_id=f"job-{digest[:24]}",
        input_sha256=digest,
        input=described,
    )
