import sqlite3

import pytest

from clearline.errors import ClearlineError
from clearline.ledger import notes
from clearline.ledger.database import open_ledger, position_of, read_ledger


def test_a_ledger_is_synced_and_keeps_what_it_was_given(tmp_path):
    path = tmp_path / "état #1?" / "ledger.db"
    db = open_ledger(path)
    notes.write(db, "key", 7)
    assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    assert db.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL
    db.close()

    assert notes.read(open_ledger(path), "key", int) == 7
    assert notes.read(read_ledger(path), "key", int) == 7
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        notes.write(read_ledger(path), "key", 8)


@pytest.mark.parametrize("opener", [open_ledger, read_ledger])
@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("PRAGMA user_version = 999", "LEDGER_TOO_NEW"),
        ("CREATE TABLE invoices (total)", "LEDGER_UNUSABLE"),
        (None, "LEDGER_UNUSABLE"),
    ],
)
def test_a_file_that_is_not_our_ledger_is_refused_and_left_alone(tmp_path, opener, script, code):
    path = tmp_path / "ledger.db"
    if script:
        sqlite3.connect(path).executescript(script).connection.close()
    else:
        path.write_text("not a database at all " * 100)
    before = path.read_bytes()

    with pytest.raises(ClearlineError, match=code):
        opener(path)
    assert path.read_bytes() == before


def test_reading_a_site_that_has_never_run_creates_nothing(tmp_path):
    with pytest.raises(ClearlineError, match="NO_LEDGER"):
        read_ledger(tmp_path / "ledger.db")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("cursor", ["-1", "1e3", "١", "9" * 30, "1; DROP TABLE jobs"])
def test_a_made_up_cursor_is_refused(cursor):
    with pytest.raises(ClearlineError, match="BAD_ARGS"):
        position_of(cursor)
