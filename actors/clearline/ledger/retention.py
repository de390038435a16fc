"""Letting go of old jobs, and of the rows that only they needed."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from clearline.ledger import intake, jobs, notes
from clearline.ledger.database import LISTED, Database, listed
from clearline.ledger.generations import Generation
from clearline.ledger.jobs import Job
from clearline.states import State

_FILES_EXPIRED = "its stored files expired"
_PRUNED = "pruned"  # the note with the times of the first and the last result to be pruned


class Window(NamedTuple):
    jobs: list[Job]
    cursor: int  # the last result that was looked at


def ended_before(db: Database, moment_ms: int, now: int, after: int, most: int) -> Window | None:
    """Jobs from the next few results, which stand in order of time. None once they are newer.

    Results dated after `now` came from a clock that ran ahead, and are passed over.
    """
    rows = db.execute(
        """SELECT id, job FROM (SELECT * FROM results WHERE id > ? ORDER BY id LIMIT ?)
        WHERE at_ms NOT BETWEEN ? AND ? ORDER BY id""",
        (after, most, moment_ms, now),
    ).fetchall()
    if not rows:
        return None
    found = jobs.numbered(db, (job for _, job in rows))
    return Window([job for job in found if job.ended_ms and job.ended_ms < moment_ms], rows[-1][0])


def is_in_spool(db: Database, route: str, job: Job) -> bool:
    """Whether the bytes that it judged, or a sidecar for them, are still where they arrived."""
    query = "SELECT 1 FROM files WHERE route = ? AND path = ? AND sha256 = ?"
    return bool(db.execute(query, (route, job.path, job.source.sha256)).fetchone())


def paths_in_use(
    db: Database, states: Iterable[State], generations: Iterable[int], ended_since_ms: int
) -> set[bytes]:
    rows = db.execute(
        f"""SELECT path FROM jobs WHERE state IN {LISTED} AND generation IN {LISTED}
        AND (ended_ms IS NULL OR ended_ms >= ?)""",
        (listed(states), listed(generations), ended_since_ms),
    )
    return {path for (path,) in rows}


def sidecar_digests(db: Database, job: Job) -> list[str]:
    query = """SELECT sha256 FROM results JOIN evidence ON evidence.result = results.id
        WHERE job = ? AND sha256 IS NOT NULL"""
    return [sha256 for (sha256,) in db.execute(query, (job.id,))]


def files_have_expired(db: Database, job: Job) -> bool:
    """Since it last ended: the same image may have arrived again."""
    query = "SELECT 1 FROM incidents WHERE job = ? AND what = ? AND at_ms > ?"
    return bool(db.execute(query, (job.id, _FILES_EXPIRED, job.ended_ms)).fetchone())


def note_files_expired(db: Database, route: str, expired: Sequence[Job], now: int) -> None:
    """But not for a job whose image has arrived again meanwhile."""
    as_then = {(job.id, job.ended_ms) for job in expired}
    for job in jobs.numbered(db, (job.id for job in expired)):
        if (job.id, job.ended_ms) in as_then:
            jobs.note_incident(db, job.id, now, _FILES_EXPIRED)
            if not job.location:
                intake.forget_judged(db, route, [job])


def prune(db: Database, old: Sequence[tuple[Job, Generation]]) -> None:
    these = (listed(job.id for job, _ in old),)
    for job, generation in old:
        intake.forget_judged(db, generation.route.id, [job])
    their_results = f"(SELECT id FROM results WHERE job IN {LISTED})"
    db.execute(f"DELETE FROM evidence WHERE result IN {their_results}", these)
    db.execute(f"DELETE FROM answers WHERE result IN {their_results}", these)
    removed = db.execute(f"DELETE FROM results WHERE job IN {LISTED} RETURNING at_ms", these)
    if times := [at_ms for (at_ms,) in removed]:
        times += notes.read(db, _PRUNED, list[int]) or []
        notes.write(db, _PRUNED, [min(times), max(times)])
    db.execute(f"DELETE FROM incidents WHERE job IN {LISTED}", these)
    db.execute(f"DELETE FROM jobs WHERE id IN {LISTED}", these)


def was_pruned(db: Database, written_at_ms: int) -> bool:
    """Whether a sidecar of that date may be one that this ledger wrote, and has forgotten."""
    span = notes.read(db, _PRUNED, list[int])
    return span is not None and span[0] <= written_at_ms <= span[1]


def jobless_generations(db: Database) -> set[int]:
    """Never the newest, or its number would be given out again."""
    query = """SELECT id FROM generations WHERE id < (SELECT max(id) FROM generations)
        AND id NOT IN (SELECT generation FROM tallies WHERE jobs > 0)"""
    return {number for (number,) in db.execute(query)}


def generations_with_results(db: Database) -> set[int]:
    """It reads every result, so it is not for the scheduler's own connection."""
    return {number for (number,) in db.execute("SELECT DISTINCT generation FROM results")}


def prune_generations(db: Database, unused: Collection[int]) -> None:
    db.execute(f"DELETE FROM generations WHERE id IN {LISTED}", (listed(unused),))
    db.execute("DELETE FROM tallies WHERE jobs = 0")


def routes_with_jobs(db: Database) -> set[str]:
    query = "SELECT route FROM tallies JOIN generations ON id = generation WHERE jobs > 0"
    return {route for (route,) in db.execute(query)}
