"""Results and their evidence: stored in one commit, and read back while the site is up or down."""

import hashlib
import os
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from clearline.ledger import jobs
from clearline.ledger.database import LISTED, Database, as_text, listed
from clearline.ledger.generations import Generation, Generations
from clearline.ledger.jobs import Job
from clearline.names import current_name, shown
from clearline.records import Record
from clearline.results import Artifacts, Evidence, Result
from clearline.states import State
from clearline.views import Explanation, JobSource, JobView, Step
from clearline.vision.outputs import Verdict

_decode_evidence = msgspec.json.Decoder(Evidence).decode


class Conclusion(NamedTuple):
    job: Job
    result: Result
    evidence: bytes
    ending: State
    attempted: bool  # a cell answered, so an attempt has ended
    publication: tuple[str, bytes] | None  # topic and payload
    complete_at: int | None  # if the file must stay for a while


class ResultFilter(Record, frozen=True):
    route: str | None = None
    outcome: Verdict | None = None
    model: str | None = None  # an id, `id@version` or a digest
    capture: str | None = None
    since_ms: int | None = None


class StoredResult(Record, frozen=True):
    cursor: int
    at_ms: int
    result: Result


class ResultPage(Record, frozen=True):
    results: list[StoredResult]
    cursor: int  # everything up to here has been considered


def with_artifacts(result: Result, evidence: bytes, sha256: str | None = None) -> Result:
    name = current_name(result.source.relative_path.encode(), result.inference_id).decode()
    sha256 = sha256 or hashlib.sha256(evidence).hexdigest()
    return replace(result, artifacts=Artifacts(result.inference_id, name, sha256, len(evidence)))


def store(db: Database, conclusion: Conclusion, now: int) -> None:
    job, result, evidence, ending, attempted, publication, complete_at = conclusion
    error, outcome = result.error, result.decision.outcome
    number = db.execute(
        "INSERT INTO results VALUES (NULL, ?, ?, ?, ?, ?, ?)",
        (job.id, None if error else 1, job.generation, outcome, job.source.capture_id, now),
    ).lastrowid
    sha256 = result.artifacts and result.artifacts.sha256
    db.execute("INSERT INTO evidence VALUES (?, ?, ?)", (number, sha256, evidence))
    if publication:
        db.execute("INSERT INTO outbox VALUES (?, 0, ?, ?, ?)", (job.id, now, *publication))
    if publication and job.source.kind != "spool":
        db.execute("INSERT INTO answers VALUES (?, ?, ?)", (number, *publication))
    state = "RESULT_COMMITTED" if publication or complete_at else "CLEANUP_PENDING"
    code, words = (error.code, str(error)) if error else (None, None)
    db.execute(
        """UPDATE jobs SET state = ?, result = ?, ending = ?, attempts = attempts + ?, due_ms = ?,
        error_code = ?, last_error = ?, token = NULL, deadline_ms = NULL WHERE id = ?""",
        (state, number, ending.value, attempted, complete_at, code, words, job.id),
    )


def knows_evidence(db: Database, inference_id: str, sha256: str) -> bool:
    query = """SELECT 1 FROM jobs JOIN results ON results.job = jobs.id
        JOIN evidence ON evidence.result = results.id WHERE inference_id = ? AND sha256 = ?"""
    return db.execute(query, (inference_id, sha256)).fetchone() is not None


def select(db: Database, clauses: str, *parameters: object) -> list[StoredResult]:
    rows = db.execute(
        f"""SELECT results.id, at_ms, sha256, document
        FROM results JOIN evidence ON evidence.result = results.id {clauses}""",
        parameters,
    )
    found = []
    for cursor, at_ms, sha256, document in rows:
        result = _decode_evidence(document).result
        if sha256:
            result = with_artifacts(result, document, sha256)
        found.append(StoredResult(cursor, at_ms, result))
    return found


def of_job(db: Database, job: Job) -> list[StoredResult]:
    return select(db, "WHERE job = ? ORDER BY results.id", job.id)


def newest_cursor(db: Database) -> int:
    query = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'results'"
    return int(db.execute(query).fetchone()[0])


def outcomes_after(db: Database, cursor: int) -> dict[str, int]:
    return dict(
        db.execute("SELECT outcome, count(*) FROM results WHERE id > ? GROUP BY 1", (cursor,))
    )


def conditions(generations: Generations, wanted: ResultFilter) -> tuple[str, list[object]]:
    """The filter as SQL over `results`."""
    numbers = None
    if wanted.route or wanted.model:
        chosen = map(generations.__getitem__, generations.numbers(wanted.route))
        numbers = listed(each.id for each in chosen if each.model.answers_to(wanted.model))
    tests = {
        f"results.generation IN {LISTED}": numbers,
        "outcome = ?": wanted.outcome,
        "capture_id = ?": wanted.capture and as_text(wanted.capture),
        "at_ms >= ?": wanted.since_ms,
    }
    given = {test: value for test, value in tests.items() if value is not None}
    return " AND ".join(given) or "TRUE", list(given.values())


def page(
    db: Database, generations: Generations, wanted: ResultFilter, after: int, most: int
) -> ResultPage:
    newest = newest_cursor(db)  # read first, so that a result stored meanwhile is not skipped
    tests, values = conditions(generations, wanted)
    clauses = f"WHERE results.id > ? AND results.id <= ? AND {tests} ORDER BY results.id LIMIT ?"
    found = select(db, clauses, after, newest, *values, most)
    return ResultPage(found, found[-1].cursor if len(found) == most else max(newest, after))


def view(job: Job, generation: Generation) -> JobView:
    source = job.source
    return JobView(
        job.inference_id,
        generation.route.id,
        State(job.state),
        job.attempts,
        job.due_ms,
        generation.id,
        JobSource(
            source.kind, source.relative_path, source.bytes, source.sha256, source.capture_id
        ),
        generation.model,
        job.last_error,
    )


def whereabouts(job: Job, generation: Generation) -> bytes:
    """Where the image was last known to be, on its source's node."""
    return job.location or os.path.join(os.fsencode(generation.route.root), job.path)


def explain(db: Database, generations: Generations, inference_id: str) -> Explanation:
    job = jobs.required(db, inference_id)
    generation, stored = generations[job.generation], of_job(db, job)
    admitted_ms = job.admitted_ms
    if stored:  # a retry starts the job's clock again
        admitted_ms = stored[0].at_ms - round(stored[0].result.timings_ms.total)
    incidents = db.execute("SELECT at_ms, what FROM incidents WHERE job = ?", (job.id,))
    steps = [
        Step(admitted_ms, f"admitted on route {generation.route.id}"),
        *(Step(*incident) for incident in incidents),
        *(Step(each.at_ms, _in_words(each.result)) for each in stored),
        *([Step(job.ended_ms, f"ended {job.state}")] if job.ended_ms else []),
    ]
    return Explanation(
        view(job, generation),
        sorted(steps, key=lambda step: step.at_ms),
        [each.result for each in stored],
        shown(whereabouts(job, generation)),
    )


def _in_words(result: Result) -> str:
    why = str(result.error) if result.error else result.decision.rule
    return f"decided {result.decision.outcome} ({why})"
