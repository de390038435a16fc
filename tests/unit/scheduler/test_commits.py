import asyncio
import sqlite3

import pytest

from clearline.ledger import notes
from clearline.ledger.database import open_ledger, read_ledger
from clearline.scheduler.commits import Commits
from tests.support.faults.bench import on_a_loop


def running(directory, decide=lambda: 60):
    db = open_ledger(directory / "ledger.db")
    commits = Commits(db)
    return db, commits, asyncio.create_task(commits.run(decide))


@on_a_loop
async def test_waiting_changes_share_a_commit_and_their_effects_follow_it(tmp_path):
    db, commits, _ = running(tmp_path)
    reader, seen = read_ledger(tmp_path / "ledger.db"), []

    def change(key):
        notes.write(db, key, 1)
        commits.afterwards(lambda: seen.append(len(notes.starting(reader, "key"))))
        return len(notes.starting(reader, "key"))

    answers = [commits.submit(lambda key=f"key{n}": change(key)) for n in range(3)]

    assert await asyncio.gather(*answers) == [0, 0, 0]
    assert seen == [3, 3, 3]


@on_a_loop
async def test_a_change_that_is_submitted_inside_a_pass_is_made_in_the_next(tmp_path):
    later = []

    def decide():
        if not later:
            later.append(commits.submit(lambda: "made"))
        return 60

    _, commits, _ = running(tmp_path, decide)
    await commits.submit(lambda: None)

    assert await later[0] == "made"


@on_a_loop
async def test_a_change_is_made_even_if_its_caller_has_given_up(tmp_path):
    db, commits, _ = running(tmp_path)
    commits.submit(lambda: notes.write(db, "key", 1)).cancel()

    assert await commits.submit(lambda: notes.read(db, "key", int)) == 1


@on_a_loop
async def test_a_full_ledger_keeps_every_change_until_there_is_room(tmp_path):
    db, commits, _ = running(tmp_path)
    db.execute("PRAGMA max_page_count = 1")
    effects = []

    def small_change():
        notes.write(db, "small", 1)
        commits.afterwards(lambda: effects.append("done"))

    commits.submit(small_change)
    large = commits.submit(lambda: notes.write_bytes(db, "large", bytes(100_000)))
    while not commits.fault:
        await asyncio.sleep(0)
    assert "full" in commits.fault
    assert (effects, notes.read(db, "small", int)) == ([], None)

    db.execute("PRAGMA max_page_count = 1000")
    await large
    assert (effects, notes.read(db, "small", int), commits.fault) == (["done"], 1, None)


@on_a_loop
async def test_a_mistake_in_a_change_ends_the_passes_and_commits_nothing(tmp_path):
    db, commits, passes = running(tmp_path)
    commits.submit(lambda: notes.write(db, "key", 1))
    commits.submit(lambda: db.execute("SELECT * FROM nowhere"))

    with pytest.raises(sqlite3.OperationalError):
        await passes
    assert notes.read(db, "key", int) is None
