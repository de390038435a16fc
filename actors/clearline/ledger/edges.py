"""Every change of a job's state but its result, in the order of its life."""

import errno
import os
from collections.abc import Iterable, Sequence

from clearline.ledger import jobs
from clearline.ledger.database import LISTED, Database, listed
from clearline.ledger.generations import Generation
from clearline.ledger.jobs import Job
from clearline.results import Failure
from clearline.states import State

_TIMERS = ("due_ms", "deadline_ms")


def deadline(generation: Generation, now: int) -> int | None:
    return generation.route.deadline_ms and now + generation.route.deadline_ms


def next_in_line(db: Database, generation: int, most: int) -> list[Job]:
    clauses = "WHERE state = 'READY' AND generation = ? AND strikes < 2 ORDER BY id LIMIT ?"
    return jobs.select(db, clauses, generation, most)


def suspects(db: Database) -> list[Job]:
    """Jobs that more than one cell has died with, the least suspected first."""
    clauses = "INDEXED BY jobs_suspected WHERE strikes > 1 AND state = 'READY' ORDER BY strikes, id"
    return jobs.select(db, clauses)


def claim(db: Database, claimed: Iterable[Job], token: int) -> None:
    update = f"UPDATE jobs SET state = 'INFERENCING', token = ? WHERE id IN {LISTED}"
    db.execute(update, (token, listed(job.id for job in claimed)))


def still_claimed(db: Database, claimed: Iterable[Job], token: int, now: int) -> set[int]:
    """Not those whose deadline has passed, even if no pass has failed them yet."""
    query = f"""SELECT id FROM jobs WHERE id IN {LISTED} AND token = ?
        AND (deadline_ms IS NULL OR deadline_ms > ?)"""
    return {job for (job,) in db.execute(query, (listed(job.id for job in claimed), token, now))}


def hand_back(db: Database, owed: Iterable[int], now: int, why: str, *, strike: bool) -> None:
    """At the same attempt."""
    update = "UPDATE jobs SET state = 'READY', token = NULL, strikes = strikes + ? WHERE id = ?"
    for job in owed:
        db.execute(update, (strike, job))
        jobs.note_incident(db, job, now, f"handed back: {why}")


def recover(db: Database, now: int) -> None:
    """The cells died with the last scheduler. Every later step is simply ordered again."""
    rows = db.execute("SELECT id FROM jobs WHERE state = 'INFERENCING'").fetchall()
    hand_back(db, (job for (job,) in rows), now, "the scheduler restarted", strike=False)
    db.execute("UPDATE jobs SET due_ms = ? WHERE state = 'CLEANUP_FAILED'", (now,))
    # The clock has been set back since these were admitted, and nobody knows how far.
    for timer in _TIMERS:
        db.execute(f"UPDATE jobs SET {timer} = ?1 WHERE {timer} > ?1 AND admitted_ms > ?1", (now,))


def postpone(db: Database, job: Job, failure: Failure, now: int, due: int, *, spent: bool) -> None:
    error = str(failure)
    db.execute(
        """UPDATE jobs SET state = 'RETRY_WAIT', token = NULL, attempts = attempts + ?, due_ms = ?,
        error_code = ?, last_error = ? WHERE id = ?""",
        (spent, due, failure.code, error, job.id),
    )
    if spent or error != job.last_error:
        jobs.note_incident(db, job.id, now, f"to be tried again: {error}")


def release_due(db: Database, now: int) -> None:
    due = "INDEXED BY jobs_due SET due_ms = NULL"
    db.execute(
        f"""UPDATE jobs {due}, state = CASE
            WHEN state = 'RETRY_WAIT' THEN 'READY'
            WHEN id IN (SELECT job FROM outbox) THEN 'RESULT_COMMITTED'
            ELSE 'CLEANUP_PENDING' END
        WHERE due_ms <= ? AND state IN ('RETRY_WAIT', 'CLEANUP_FAILED')""",
        (now,),
    )
    db.execute(f"UPDATE jobs {due} WHERE due_ms <= ?", (now,))


def overdue(db: Database, now: int, most: int) -> list[Job]:
    return jobs.select(db, "WHERE deadline_ms <= ? LIMIT ?", now, most)


def next_timer(db: Database) -> int | None:
    timers = db.execute(
        """SELECT (SELECT min(due_ms) FROM jobs WHERE due_ms IS NOT NULL),
        (SELECT min(deadline_ms) FROM jobs WHERE deadline_ms IS NOT NULL)"""
    ).fetchone()
    return min((timer for timer in timers if timer is not None), default=None)


def move_timers_back(db: Database, step_ms: int) -> None:
    for timer in _TIMERS:
        db.execute(f"UPDATE jobs SET {timer} = {timer} - ? WHERE {timer} IS NOT NULL", (step_ms,))


def to_settle(
    db: Database, state: State, generation: int, most: int
) -> list[tuple[Job, bytes | None]]:
    """Jobs whose source has work to do, each with the sidecar to install."""
    rows = db.execute(
        f"""SELECT iif(evidence.sha256 IS NULL, NULL, document), {jobs.COLUMNS}
        FROM jobs JOIN evidence USING (result)
        WHERE state = ? AND generation = ? AND (state = 'RESULT_COMMITTED' OR due_ms IS NULL)
        ORDER BY id LIMIT ?""",
        (state, generation, most),
    )
    return [(jobs.from_row(*columns), evidence) for evidence, *columns in rows]


def evidence_installed(db: Database, installed: Sequence[int]) -> None:
    db.execute(
        f"""UPDATE jobs SET state = iif(id IN (SELECT job FROM outbox),
        'PUBLISH_PENDING', 'CLEANUP_PENDING') WHERE id IN {LISTED}""",
        (listed(installed),),
    )


def cleanup_failed(db: Database, job: Job, error: str, now: int, due: int) -> None:
    update = "UPDATE jobs SET state = 'CLEANUP_FAILED', last_error = ?, due_ms = ? WHERE id = ?"
    db.execute(update, (error, due, job.id))
    if error != job.last_error:
        jobs.note_incident(db, job.id, now, f"could not be completed: {error}")


def hasten(db: Database, waiting: Iterable[Job], now: int) -> None:
    update = f"UPDATE jobs SET due_ms = ? WHERE id IN {LISTED} AND due_ms IS NOT NULL"
    db.execute(update, (now, listed(job.id for job in waiting)))


def hasten_for_room(db: Database, generations: Iterable[int], now: int) -> None:
    """Jobs whose evidence found their root full."""
    db.execute(
        f"""UPDATE jobs SET due_ms = ? WHERE state = 'CLEANUP_FAILED' AND generation IN {LISTED}
        AND (instr(last_error, ?) OR instr(last_error, ?)) AND id IN (SELECT job FROM outbox)""",
        (now, listed(generations), os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)),
    )


def end(db: Database, ended: Iterable[tuple[State, bytes | None, int]], now: int) -> None:
    """Each row is the last state, where the image went, and the job."""
    db.executemany(
        f"""UPDATE jobs SET state = ?, location = ?, ended_ms = {now:d},
        last_error = iif(error_code IS NULL, NULL, last_error) WHERE id = ?""",
        ended,
    )


def run_again(db: Database, job: Job, generation: Generation, now: int, why: str) -> None:
    db.execute(
        """UPDATE jobs SET state = 'READY', generation = ?, admitted_ms = ?, deadline_ms = ?,
        attempts = 0, strikes = 0, error_code = NULL, ending = NULL, ended_ms = NULL,
        location = NULL WHERE id = ?""",
        (generation.id, now, deadline(generation, now), job.id),
    )
    jobs.note_incident(db, job.id, now, f"queued again: {why}")


def complete_again(db: Database, job: Job, generation: Generation, now: int) -> None:
    """Under today's root and actions. The result stays the one that it was."""
    update = (
        "UPDATE jobs SET state = 'CLEANUP_PENDING', generation = ?, ended_ms = NULL WHERE id = ?"
    )
    db.execute(update, (generation.id, job.id))
    again = "the same image arrived again"
    if not db.execute(
        "SELECT 1 FROM incidents WHERE job = ? AND what = ?", (job.id, again)
    ).fetchone():
        jobs.note_incident(db, job.id, now, again)


def repin(db: Database, job: Job, generation: Generation) -> None:
    """Its state stays, so no trigger moves its tally."""
    db.execute("UPDATE jobs SET generation = ? WHERE id = ?", (generation.id, job.id))
    db.executemany(
        "INSERT INTO tallies VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET jobs = jobs + ?3",
        [(job.state, job.generation, -1), (job.state, generation.id, 1)],
    )
