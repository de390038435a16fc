"""A job's row, and the questions that are asked about jobs."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from clearline.errors import ClearlineError
from clearline.ledger.database import LISTED, Database, as_text, listed
from clearline.results import ResultSource
from clearline.states import LEFT_BY_FAULT, UNFINISHED, State


class Job(msgspec.Struct, frozen=True, gc=False):
    source: ResultSource
    id: int
    inference_id: str
    generation: int
    state: State
    path: bytes
    stat: str
    admitted_ms: int
    attempts: int
    strikes: int
    due_ms: int | None
    error_code: str | None
    last_error: str | None
    ending: State | None
    ended_ms: int | None
    location: bytes | None


COLUMNS = ", ".join(f"jobs.{name}" for name in Job.__struct_fields__)

_decode_source = msgspec.json.Decoder(ResultSource).decode


def from_row(source: bytes, *columns: Any) -> Job:
    return Job(_decode_source(source), *columns)


def select(db: Database, clauses: str, *parameters: object) -> list[Job]:
    rows = db.execute(f"SELECT {COLUMNS} FROM jobs {clauses}", parameters)
    return [from_row(*row) for row in rows]


def named(db: Database, inference_id: str) -> Job | None:
    return next(iter(select(db, "WHERE inference_id = ?", as_text(inference_id))), None)


def required(db: Database, inference_id: str) -> Job:
    if job := named(db, inference_id):
        return job
    raise ClearlineError("NOT_FOUND", f"no job has the inferenceId {inference_id!r}")


def numbered(db: Database, ids: Iterable[int]) -> list[Job]:
    return select(db, f"WHERE id IN {LISTED}", listed(ids))


def in_state(db: Database, state: State, generations: Iterable[int], most: int = -1) -> list[Job]:
    clauses = f"WHERE state = ? AND generation IN {LISTED} LIMIT ?"
    return select(db, clauses, state, listed(generations), most)


def tallies(db: Database, states: Iterable[State] = State) -> list[tuple[State, int, int]]:
    """State, generation and number of jobs, wherever there are any."""
    query = f"SELECT * FROM tallies WHERE state IN {LISTED} AND jobs > 0"
    return db.execute(query, (listed(states),)).fetchall()


def counts(db: Database, generations: Iterable[int] | None = None) -> Counter[State]:
    wanted = None if generations is None else set(generations)
    total: Counter[State] = Counter()
    for state, generation, jobs in tallies(db):
        if wanted is None or generation in wanted:
            total[State(state)] += jobs
    return total


def any_due(db: Database, state: State, generation: int) -> bool:
    query = "SELECT 1 FROM jobs WHERE state = ? AND generation = ? AND due_ms IS NULL"
    return db.execute(query, (state, generation)).fetchone() is not None


def backlogs(db: Database) -> list[tuple[int, int, int]]:
    """For each generation with jobs that are ready: how many, and when the first was admitted."""
    return db.execute(
        """SELECT generation, jobs, (
            SELECT admitted_ms FROM jobs
            WHERE state = 'READY' AND generation = tallies.generation ORDER BY id LIMIT 1
        ) FROM tallies WHERE state = 'READY' AND jobs > 0"""
    ).fetchall()


def page(
    db: Database, states: Iterable[State], generations: Iterable[int], after: int, most: int
) -> list[Job]:
    """In order of admission. It reads only the head of each line, however long that is."""
    wanted = set(generations)
    head = "SELECT id FROM jobs WHERE state = ? AND generation = ? AND id > ? AND id < ? LIMIT ?"
    ids: list[int] = []
    for state, generation, _ in tallies(db, states):
        if generation in wanted:
            before = ids[-1] if len(ids) == most else 1 << 62
            rows = db.execute(head, (state, generation, after, before, most))
            ids = sorted(ids + [job for (job,) in rows])[:most]
    return sorted(numbered(db, ids), key=lambda job: job.id)


def left_by_fault(db: Database, generations: Iterable[int]) -> list[Job]:
    """Jobs that failed through no fault of their image, which is still where it was."""
    return select(
        db,
        f"""JOIN generations ON generations.id = generation
        JOIN files ON (files.route, files.path, files.job) = (generations.route, jobs.path, jobs.id)
        WHERE state IN {LISTED}
        AND generation IN {LISTED}""",
        listed(LEFT_BY_FAULT),
        listed(generations),
    )


def shared_paths(db: Database, generations: Iterable[int]) -> list[bytes]:
    rows = db.execute(
        f"""SELECT path FROM jobs WHERE state IN {LISTED}
        AND generation IN {LISTED} GROUP BY path HAVING count(*) > 1""",
        (listed(UNFINISHED), listed(generations)),
    )
    return [path for (path,) in rows]


def note_incident(db: Database, job: int, now: int, what: str) -> None:
    db.execute("INSERT INTO incidents VALUES (?, ?, ?)", (job, now, what))
