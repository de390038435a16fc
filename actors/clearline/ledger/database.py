"""Opening the ledger, and bringing an older one up to date."""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from clearline.errors import ClearlineError, UsageError
from clearline.files import is_on_network_share
from clearline.records import to_json

Database = sqlite3.Connection

LISTED = "(SELECT value FROM json_each(?))"

# Step n takes a ledger from format n - 1 to format n. A released step is never edited.
_STEPS = ("schema.sql",)


def open_ledger(path: Path) -> Database:
    """For the one writer."""
    refuse_network_share(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with _naming(path):
        db = sqlite3.connect(path, isolation_level=None, cached_statements=256)
        version = _format_of(db, path)
        db.executescript(
            """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;
            PRAGMA cache_size = -32768; PRAGMA journal_size_limit = 33554432;"""
        )
        for number, step in enumerate(_STEPS[version:], version + 1):
            script = files("clearline.ledger").joinpath(step).read_text()
            db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
    return db


def read_ledger(path: Path) -> Database:
    """For anyone else, whether or not the site is running."""
    if path.exists():
        with _naming(path):
            db = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, isolation_level=None)
            if _format_of(db, path):
                return db
            db.close()
    raise ClearlineError("NO_LEDGER", f"there is no ledger at {path}: the site has never run")


def refuse_network_share(path: Path) -> None:
    if is_on_network_share(path.parent):
        raise UsageError(
            "LEDGER_ON_NETWORK_SHARE",
            f"{path} is on a network share, where SQLite cannot keep its promises; "
            "set paths.state to a directory on a local disk",
        )


@contextmanager
def transaction(db: Database) -> Iterator[None]:
    db.execute("BEGIN")
    try:
        yield
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")


def listed(values: Iterable[int | str]) -> str:
    """The one parameter of `IN {LISTED}`."""
    return to_json(list(values)).decode()


def as_text(given: str) -> str:
    """SQLite refuses an argument that was not UTF-8. Like this it merely matches nothing."""
    return given.encode(errors="backslashreplace").decode()


def position_of(cursor: str | None) -> int:
    """A cursor is opaque to users, and a row's id or a place in a list to us."""
    if cursor and not re.fullmatch("[0-9]{1,18}", cursor):
        raise UsageError("BAD_ARGS", f"{cursor!r} is not a cursor that this site gave")
    return int(cursor or 0)


def _format_of(db: Database, path: Path) -> int:
    query = "SELECT user_version, (SELECT count(*) FROM sqlite_schema) FROM pragma_user_version"
    version, objects = db.execute(query).fetchone()
    if version > len(_STEPS):
        raise ClearlineError("LEDGER_TOO_NEW", f"{path} was written by a newer Clearline")
    if not version and objects:
        raise ClearlineError("LEDGER_UNUSABLE", f"{path} is another program's database")
    return int(version)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise ClearlineError("LEDGER_UNUSABLE", f"cannot open {path}: {error}") from None
