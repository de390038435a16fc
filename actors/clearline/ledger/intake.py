"""Admission: whether a proved file is a new job, or one that the ledger has already."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from clearline.ledger import edges, identity, jobs
from clearline.ledger.database import Database
from clearline.ledger.generations import Generation, Generations
from clearline.ledger.jobs import Job
from clearline.messages import Admission, Known
from clearline.records import to_json
from clearline.states import LEFT_BY_FAULT, UNFINISHED, UNSEEN_INPUT


class Admitted(NamedTuple):
    job: int
    inference_id: str
    new: bool
    capture_reused: bool = False  # its captureId already names other bytes


def admit(
    db: Database, generation: Generation, admission: Admission, now: int, settling: Container[int]
) -> Admitted | None:
    """None if its job's file is being completed just now, so that the source must ask again."""
    in_place = _judged_in_place(db, generation, admission)
    if in_place and in_place.ended_ms and in_place.error_code in UNSEEN_INPUT:
        # No model has seen these bytes, so they get the id that today's gives them.
        admission, in_place = replace(admission, source=in_place.source), None
    earlier: Job | None
    if in_place:
        inference_id, earlier, reused = in_place.inference_id, in_place, False
    else:
        inference_id, earlier, reused = _identify(db, generation, admission)
    if not earlier:
        job = _insert(db, generation, admission, inference_id, now)
        admitted = Admitted(job, inference_id, new=True, capture_reused=reused)
    elif earlier.id in settling:
        return None
    else:
        _repeat(db, generation, admission, earlier, now, arrived_anew=not in_place)
        admitted = Admitted(earlier.id, inference_id, new=False)
    file = admission.file
    db.execute(
        "INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?)",
        (generation.route.id, admission.path, file.stat, file.sha256, file.marker, admitted.job),
    )
    return admitted


def admit_again(db: Database, generation: Generation, job: Job, now: int) -> None:
    """Have another generation judge a file that is still in place."""
    removed = "DELETE FROM files WHERE route = ? AND path = ? RETURNING stat, sha256, marker"
    file = Known(*db.execute(removed, (generation.route.id, job.path)).fetchone())
    admit(db, generation, Admission(job.path, file, job.source), now, ())


def judged_files(db: Database, route: str) -> list[Job]:
    """The jobs that ended with their image still in the root."""
    clauses = """JOIN files ON files.job = jobs.id
        WHERE route = ? AND ended_ms IS NOT NULL AND location IS NULL"""
    return jobs.select(db, clauses, route)


def known_files(db: Database, route: str) -> list[tuple[bytes, str, str, str | None]]:
    query = "SELECT path, stat, sha256, marker FROM files WHERE route = ?"
    return db.execute(query, (route,)).fetchall()


def forget_files(db: Database, route: str, paths: Iterable[bytes]) -> None:
    delete = "DELETE FROM files WHERE route = ? AND path = ?"
    db.executemany(delete, ((route, path) for path in paths))


def forget_judged(db: Database, route: str, gone: Iterable[Job]) -> None:
    """Unless a later version has been admitted under the same name."""
    delete = "DELETE FROM files WHERE route = ? AND path = ? AND job = ?"
    db.executemany(delete, ((route, job.path, job.id) for job in gone))


def doubt_files(db: Database, route: str, doubted: Iterable[Job]) -> None:
    """Whatever is at their paths now, the next walk must not take it for dealt with."""
    update = "UPDATE files SET stat = '' WHERE route = ? AND path = ?"
    db.executemany(update, ((route, job.path) for job in doubted))


def forget_root(db: Database, route: str) -> None:
    db.execute("DELETE FROM files WHERE route = ?", (route,))


def _judged_in_place(db: Database, generation: Generation, admission: Admission) -> Job | None:
    """A spool file whose stat changed and whose bytes did not keeps its job, whatever the model."""
    source = admission.source
    if source.kind != "spool":
        return None
    clauses = "JOIN files ON files.job = jobs.id WHERE route = ? AND files.path = ? AND sha256 = ?"
    found = jobs.select(db, clauses, generation.route.id, admission.path, source.sha256)
    return next((job for job in found if source.capture_id in (None, job.source.capture_id)), None)


def _identify(
    db: Database, generation: Generation, admission: Admission
) -> tuple[str, Job | None, bool]:
    route, source = generation.route.id, admission.source
    reused = False
    if source.capture_id:
        inference_id = identity.capture_key(route, source.capture_id, *generation.judge)
        earlier = jobs.named(db, inference_id)
        reused = earlier is not None and earlier.source.sha256 != source.sha256
        # A copy under another name is another file to judge and complete.
        if not earlier or (not reused and earlier.path == admission.path):
            return inference_id, earlier, False
    path = admission.path if source.kind == "spool" else source.relative_path.encode()
    inference_id = identity.content_key(route, path, source.sha256, *generation.judge)
    return inference_id, jobs.named(db, inference_id), reused


def _insert(
    db: Database, generation: Generation, admission: Admission, inference_id: str, now: int
) -> int:
    source, deadline = to_json(admission.source), edges.deadline(generation, now)
    inserted = db.execute(
        """INSERT INTO jobs (inference_id, generation, path, stat, source, admitted_ms, deadline_ms)
        VALUES (?, ?, ?, ?, ?, ?, ?)""",
        (inference_id, generation.id, admission.path, admission.file.stat, source, now, deadline),
    )
    return inserted.lastrowid or 0


def _repeat(
    db: Database,
    generation: Generation,
    admission: Admission,
    earlier: Job,
    now: int,
    *,
    arrived_anew: bool,
) -> None:
    db.execute("UPDATE jobs SET stat = ? WHERE id = ?", (admission.file.stat, earlier.id))
    if earlier.state in UNFINISHED:
        if _root_has_changed(db, earlier, generation):  # or it would wait where no image is
            edges.repin(db, earlier, generation)
    elif earlier.error_code in UNSEEN_INPUT or (earlier.ending in LEFT_BY_FAULT and arrived_anew):
        edges.run_again(db, earlier, generation, now, "the image arrived again")
    else:
        edges.complete_again(db, earlier, generation, now)


def _root_has_changed(db: Database, job: Job, generation: Generation) -> bool:
    if job.generation == generation.id:
        return False
    return Generations(db)[job.generation].route.root != generation.route.root
