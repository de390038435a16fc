"""Results that the broker has yet to confirm."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from clearline.ledger import jobs
from clearline.ledger.database import LISTED, Database, listed
from clearline.ledger.jobs import Job
from clearline.vision.outputs import Verdict


class Outgoing(NamedTuple):
    """A result whose evidence is installed and which the broker has not confirmed."""

    job: int
    inference_id: str
    route: str
    committed_ms: int
    topic: str
    payload: bytes
    outcome: Verdict
    arrived_ms: int  # when the image last did, by its filesystem's clock


def pending(db: Database, most: int) -> list[Outgoing]:
    rows = db.execute(
        """SELECT outbox.job, inference_id, route, queued_ms, topic, payload, outcome, stat
        FROM outbox CROSS JOIN jobs ON jobs.id = outbox.job
        JOIN results ON results.id = jobs.result
        JOIN generations ON generations.id = jobs.generation
        WHERE state = 'PUBLISH_PENDING' ORDER BY outbox.job LIMIT ?""",
        (most,),
    )
    return [Outgoing._make((*row, _changed_ms(stat))) for *row, stat in rows]


def _changed_ms(stat: str) -> int:
    """A walk admits in order of name, so only a file's ctime says which came first."""
    return int(stat.rpartition(":")[2] or 0) // 10**6


def publish_again(db: Database, repeated: Sequence[int], now: int) -> None:
    """Triggers whose result has been confirmed once, and whose file is about to be completed."""
    queued = db.execute(
        f"""INSERT INTO outbox SELECT id, 0, ?, topic, payload FROM jobs JOIN answers USING (result)
        WHERE id IN {LISTED} AND +state = 'CLEANUP_PENDING' RETURNING job""",
        (now, listed(repeated)),
    ).fetchall()
    db.executemany("UPDATE jobs SET state = 'RESULT_COMMITTED' WHERE id = ?", queued)


def size(db: Database) -> tuple[int, int]:
    """Rows and bytes that wait for the broker, and not for a route's folder to take evidence."""
    query = """SELECT count(*), coalesce(sum(length(payload)), 0)
        FROM jobs CROSS JOIN outbox ON outbox.job = jobs.id
        WHERE state IN ('PUBLISH_PENDING', 'PUBLISH_EXHAUSTED')"""
    rows, size = db.execute(query).fetchone()
    return rows, size


def confirm(db: Database, confirmed: Sequence[int]) -> None:
    """A result that was given up meanwhile keeps its row, for `revive`."""
    update = f"""UPDATE jobs SET state = 'CLEANUP_PENDING'
        WHERE id IN {LISTED} AND +state = 'PUBLISH_PENDING' RETURNING id"""
    published = listed(job for (job,) in db.execute(update, (listed(confirmed),)))
    db.execute(f"DELETE FROM outbox WHERE job IN {LISTED}", (published,))


def count_attempt(
    db: Database, attempted: Sequence[int], most: int, error: str, now: int
) -> list[Job]:
    """Gives the jobs for which it was the last."""
    update = f"""UPDATE outbox SET attempts = attempts + 1 WHERE job IN {LISTED}
        AND (SELECT state FROM jobs WHERE id = job) = 'PUBLISH_PENDING' RETURNING job, attempts"""
    spent = [job for job, attempts in db.execute(update, (listed(attempted),)) if attempts >= most]
    for job in spent:
        update = "UPDATE jobs SET state = 'PUBLISH_EXHAUSTED', last_error = ? WHERE id = ?"
        db.execute(update, (error, job))
        jobs.note_incident(db, job, now, f"publication given up: {error}")
    return jobs.numbered(db, spent)


def revive(db: Database, exhausted: Iterable[Job]) -> None:
    these = (listed(job.id for job in exhausted),)
    db.execute(f"UPDATE jobs SET state = 'PUBLISH_PENDING' WHERE id IN {LISTED}", these)
    db.execute(f"UPDATE outbox SET attempts = 0 WHERE job IN {LISTED}", these)
