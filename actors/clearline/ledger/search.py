"""Looking back through the results, newest first, a bounded stretch at a time."""

import re
import unicodedata
from typing import Annotated

from msgspec import Meta

from clearline.ledger import jobs, results
from clearline.ledger.database import Database
from clearline.ledger.generations import Generations
from clearline.ledger.results import ResultFilter, StoredResult
from clearline.records import Document, Record
from clearline.vision.outputs import Verdict

PAGE = 24
STRETCH = 100_000  # results that one search looks at

_NAMES = """(SELECT capture_id LIKE ? ESCAPE '\\'
    OR json_extract(CAST(source AS TEXT), '$.relativePath') LIKE ? ESCAPE '\\'
    FROM jobs WHERE jobs.id = results.job)"""

Cursor = Annotated[int, Meta(ge=0, le=1 << 62)]


class Search(Document, frozen=True):
    # Part of a file's name or of a `captureId`, or a whole `inferenceId`.
    text: Annotated[str, Meta(max_length=1024)] = ""
    route: str | None = None
    outcome: Verdict | None = None
    after: Cursor = 0  # only results between these two
    before: Cursor | None = None


class Found(Record, frozen=True):
    results: list[StoredResult]
    newest: int  # the `after` of a search for what has come since
    older: int | None  # the `before` of a search that goes on; None once there is no more


def search(db: Database, asked: Search) -> Found:
    newest = results.newest_cursor(db)
    top = _newest_before(db, min(asked.before or newest + 1, newest + 1))
    floor = max(asked.after, _pruned_up_to(db))
    tests, values = results.conditions(Generations(db), ResultFilter(asked.route, asked.outcome))
    if job := jobs.named(db, asked.text):
        bottom, tests, values = floor, f"{tests} AND job = ?", [*values, job.id]
    else:
        bottom = max(floor, top - STRETCH)
        if asked.text:
            patterns = _patterns(asked.text)
            tests += f" AND ({' OR '.join([_NAMES] * len(patterns))})"
            values += [pattern for pattern in patterns for _ in ("capture", "file")]
    matching = f"""SELECT id FROM results WHERE id > ? AND id <= ? AND {tests}
        ORDER BY id DESC LIMIT {PAGE + 1}"""
    clauses = f"WHERE results.id IN ({matching}) ORDER BY results.id DESC"
    found = results.select(db, clauses, bottom, top, *values)
    if len(found) > PAGE:
        return Found(found[:PAGE], newest, found[PAGE - 1].cursor)
    return Found(found, newest, bottom + 1 if bottom > floor else None)


def _newest_before(db: Database, cursor: int) -> int:
    query = "SELECT coalesce(max(id), 0) FROM results WHERE id < ?"
    return int(db.execute(query, (cursor,)).fetchone()[0])


def _pruned_up_to(db: Database) -> int:
    return int(db.execute("SELECT coalesce(min(id) - 1, 0) FROM results").fetchone()[0])


def _patterns(text: str) -> set[str]:
    """An accent may be stored as part of its letter or, as macOS does, after it."""
    escaped = re.sub(r"[\\%_]", r"\\\g<0>", text)
    return {f"%{unicodedata.normalize(form, escaped)}%" for form in ("NFC", "NFD")}
