"""Retention and backups, on real files and a real ledger, with a clock that the tests move."""

import asyncio
import hashlib
import os
from contextlib import closing
from random import Random

import pytest

from clearline.errors import ClearlineError
from clearline.ledger import jobs, notes, retention
from clearline.ledger.backup import back_up
from clearline.ledger.database import open_ledger
from clearline.records import to_json
from clearline.results import ResultSource
from clearline.sources.expiry import Expired, expire
from tests.support.sites import EVIDENCE, files_in, spool_route, trigger_route
from tests.support.still_site import facts, in_a_loop, still_site

DAY = 86400
ROUTES = [spool_route(), trigger_route()]


def digest(data):
    return hashlib.sha256(data).hexdigest()


def insert(db, table, **row):
    marks = ", ".join("?" * len(row))
    statement = f"INSERT OR REPLACE INTO {table} ({', '.join(row)}) VALUES ({marks})"
    return db.execute(statement, [*row.values()]).lastrowid


def record(site, name, route="line", state="COMPLETED", moved_to=None, data=b"image", files=True):
    """A job that has ended just now, and what it left on disk. Gives its image."""
    db, now, generation = site.db, site.context.now_ms(), site.routes[route].active
    inference_id, kind = os.urandom(13).hex(), "inline" if route == "adhoc" else "spool"
    image, evidence = (moved_to or generation.route.root) / name, inference_id.encode() * 40
    job = insert(
        db,
        "jobs",
        inference_id=inference_id,
        generation=generation.id,
        state=state,
        path=name.encode(),
        stat="",
        source=to_json(ResultSource(kind, name, len(data), digest(data))),
        admitted_ms=now,
        ended_ms=None if state in ("READY", "PUBLISH_EXHAUSTED") else now,
        location=moved_to and bytes(image),
    )
    result = insert(db, "results", job=job, generation=generation.id, outcome="CLEAR", at_ms=now)
    insert(db, "evidence", result=result, sha256=digest(evidence), document=evidence)
    jobs.note_incident(db, job, now, "something")
    if not moved_to:
        insert(db, "files", route=route, path=name.encode(), stat="", sha256=digest(data), job=job)
    if files:
        image.parent.mkdir(parents=True, exist_ok=True)
        image.write_bytes(data)
        plain = image.with_name(name + EVIDENCE)
        if plain.exists():
            plain.rename(image.with_name(f"{name}.{plain.read_text()[:26]}{EVIDENCE}"))
        plain.write_bytes(evidence)
    return image


def names(site):
    return [job.path.decode() for job in jobs.select(site.db, "ORDER BY id")]


def rows(site, table):
    return site.db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


async def after(site, days):
    await site.beat(days * DAY)
    await site.scheduler.housekeeping.prune()


@in_a_loop
async def test_a_job_goes_with_all_its_rows_after_ledger_days_and_its_archive_stays(tmp_path):
    async with still_site(tmp_path, ROUTES) as site:
        record(site, "old", moved_to=site.done())
        written_at = site.context.now_ms()
        record(site, "unpublished", state="PUBLISH_EXHAUSTED")
        await after(site, 89)
        record(site, "new", moved_to=site.done())
        assert names(site) == ["old", "unpublished", "new"]
        assert not retention.was_pruned(site.db, written_at)
        await after(site, 2)
        assert names(site) == ["unpublished", "new"]
        assert [rows(site, table) for table in ("results", "evidence", "incidents")] == [2, 2, 2]
        assert site.verbs.get_queue().counts == {"COMPLETED": 1, "PUBLISH_EXHAUSTED": 1}
        assert len(files_in(site.done())) == 4
        dates = (written_at - 1, written_at, written_at + 1)
        assert [retention.was_pruned(site.db, date) for date in dates] == [False, True, False]


@in_a_loop
async def test_results_from_a_clock_that_ran_ahead_do_not_stop_the_pruning(tmp_path):
    async with still_site(tmp_path, ROUTES) as site:
        site.db.execute("PRAGMA synchronous = OFF")
        site.now += 5000 * DAY
        for number in range(300):
            record(site, f"{number}", moved_to=site.done(), files=False)
        site.now -= 5000 * DAY
        record(site, "after", moved_to=site.done(), files=False)
        await after(site, 91)
        assert names(site) == [f"{number}" for number in range(300)]


@in_a_loop
async def test_every_job_that_judged_the_bytes_in_a_spool_stays_as_long_as_they_do(tmp_path):
    async with still_site(tmp_path, ROUTES) as site:
        record(site, "latest.png", data=b"overwritten since")
        record(site, "latest.png")
        record(site, "latest.png")  # by another model
        await after(site, 1000)
        assert [job.id for job in jobs.select(site.db, "ORDER BY id")] == [2, 3]
        assert rows(site, "files") == 1
        site.db.execute("DELETE FROM files")
        await after(site, 1)
        assert names(site) == []


@in_a_loop
async def test_a_staged_copy_goes_with_its_sidecars_once_no_job_needs_it(tmp_path):
    async with still_site(tmp_path, ROUTES) as site:
        staging = record(site, "alone", "adhoc").parent
        record(site, "shared", "adhoc")
        record(site, "shared", "adhoc", "READY", files=False)
        record(site, "failed", "adhoc", "PROCESSING_EXHAUSTED")
        record(site, "twice", "adhoc")
        await after(site, 4)
        record(site, "twice", "adhoc")
        assert len(files_in(staging)) == 9
        await after(site, 4)
        assert files_in(staging) == [
            name + suffix for name in ("failed", "shared", "twice") for suffix in ("", EVIDENCE)
        ]
        assert len(names(site)) == 6
        advance = "UPDATE jobs SET state = ?, ended_ms = admitted_ms WHERE state = ?"
        site.db.execute(advance, ("CLEANUP_PENDING", "READY"))
        site.db.execute(advance, ("COMPLETED", "CLEANUP_PENDING"))
        await after(site, 4)
        assert files_in(staging) == ["failed", "failed" + EVIDENCE]
        await after(site, 90)
        assert (files_in(staging), names(site), rows(site, "files")) == ([], [], 0)


@in_a_loop
async def test_only_archived_files_that_are_unchanged_and_ours_are_deleted(tmp_path):
    async with still_site(tmp_path, ROUTES, retention={"archiveDays": 30}) as site:
        done = site.done()
        for name in ("plain", "edited", "annotated", "linked", "gone", "noted"):
            record(site, name, moved_to=done)
        record(site, "invalid", state="QUARANTINED", moved_to=site.failed())
        (done / "plain.done").touch()
        (done / "plain.json").write_text("the camera's")
        (done / "edited").write_bytes(b"IMAGE")
        (done / f"annotated{EVIDENCE}").write_text("an operator's")
        (done / "linked").rename(done / "stranger")
        (done / "linked").symlink_to("stranger")
        (done / "gone").unlink()
        (done / "noted.json").write_text("written later")
        os.utime(done / "noted.json", (site.now + 60, site.now + 60))
        before = files_in(done)
        await after(site, 29)
        assert files_in(done) == before
        await after(site, 2)
        removed = {"plain", "plain.done", "plain.json", "noted"}
        removed |= {name + EVIDENCE for name in ("plain", "gone", "noted")}
        assert set(files_in(done)) == set(before) - removed
        assert files_in(site.failed()) == ["invalid", "invalid" + EVIDENCE]


@in_a_loop
async def test_a_job_outlasts_its_files_however_long_they_take_to_go(tmp_path):
    async with still_site(tmp_path, ROUTES, retention={"archiveDays": 200}) as site:
        record(site, "archived", moved_to=site.done())
        await after(site, 199)
        site.source.up = False
        await after(site, 2)
        assert names(site) == ["archived"]
        site.source.up = True
        await after(site, 1)
        assert (names(site), files_in(site.done())) == ([], [])


def test_a_copy_that_was_staged_again_a_moment_ago_is_left_for_later(tmp_path):
    image = tmp_path / "staged"
    image.write_bytes(b"image")
    source = ResultSource("inline", "staged", 5, digest(b"image"))
    order = Expired(7, "id", bytes(image), source, [], [], 0)
    assert (expire([order], 3600), image.exists()) == ([], True)
    assert (expire([order], -1), image.exists()) == ([7], False)
    assert expire([order], 3600) == [7]


@in_a_loop
async def test_generations_and_notes_go_once_nothing_names_them(tmp_path):
    async with still_site(tmp_path, [spool_route(), spool_route("removed")]) as site:
        model_of = {}
        for role, digit in zip(
            ["result", "job", "unused", "previous", "now"], "12345", strict=True
        ):
            site.activate("line", facts(digit))
            model_of[role] = site.routes["line"].active
            notes.write(site.db, f"model/{facts(digit).digest}", {})
            if role == "result":
                record(site, "judged", moved_to=site.done())
        site.db.execute("UPDATE jobs SET generation = ?", (model_of["job"].id,))
        site.db.execute("UPDATE tallies SET generation = ?", (model_of["job"].id,))
        await site.routes.remember(site.routes["line"], previous=model_of["previous"].id)
        site.reconfigure()
        await after(site, 1)
        del model_of["unused"]
        assert site.context.generations.numbers() == [each.id for each in model_of.values()]
        assert list(notes.starting(site.db, "route/")) == ["route/line"]
        kept = [f"model/{each.facts.digest}" for each in model_of.values()]
        assert list(notes.starting(site.db, "model/")) == kept


@in_a_loop
async def test_the_ledger_stops_growing_and_other_work_goes_on_between_steps(tmp_path):
    async with still_site(tmp_path, ROUTES, retention={"ledgerDays": 2.5}) as site:
        random, pages = Random(0), []
        for _ in range(20):
            site.db.execute("BEGIN")
            for _ in range(400):
                record(site, f"{random.random():.9f}.png", moved_to=site.done(), files=False)
            site.db.execute("COMMIT")
            await after(site, 1)
            pages.append(site.db.execute("PRAGMA page_count").fetchone()[0])
        assert rows(site, "jobs") == 800
        assert pages[-1] < 1.03 * pages[5]

        pruning, seen = asyncio.create_task(after(site, 3)), set()
        while not pruning.done():
            seen.add(rows(site, "jobs"))
            await asyncio.sleep(0)
        assert seen == {*range(800, 0, -128), 0}


def test_a_backup_holds_what_was_committed_and_nothing_of_an_open_transaction(tmp_path):
    ledger, target = tmp_path / "ledger.db", tmp_path / os.fsdecode(b"it's \xff.db")
    with closing(open_ledger(ledger)) as db:
        notes.write(db, "committed", 1)
        db.execute("BEGIN")
        notes.write(db, "open", 2)
        back_up(ledger, target)
    with closing(open_ledger(target)) as copy:
        assert notes.starting(copy, "") == {"committed": b"1"}
        assert copy.execute("PRAGMA integrity_check").fetchone() == ("ok",)


@pytest.mark.parametrize(
    ("ledger", "target", "code"),
    [
        ("ledger.db", "ledger.db", "OUTPUT_EXISTS"),
        ("ledger.db", "dangling", "OUTPUT_EXISTS"),
        ("ledger.db", "", "OUTPUT_EXISTS"),
        ("ledger.db", "nowhere/copy.db", "BACKUP_FAILED"),
        ("never-run.db", "copy.db", "NO_LEDGER"),
    ],
)
def test_a_backup_that_cannot_be_made_says_why_and_leaves_nothing(tmp_path, ledger, target, code):
    with closing(open_ledger(tmp_path / "ledger.db")):
        (tmp_path / "dangling").symlink_to("elsewhere")
        before = files_in(tmp_path)
        with pytest.raises(ClearlineError, match=code):
            back_up(tmp_path / ledger, tmp_path / target)
        assert files_in(tmp_path) == before
