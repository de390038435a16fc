"""Whole lives of jobs under the real pass, while everything around it goes wrong at random."""

import asyncio
import errno
import os
import sqlite3
from collections import Counter
from random import Random

import pytest

from clearline import supervised
from clearline.executor.failures import failure
from clearline.ledger import jobs, results
from clearline.messages import Admission, Admit, Capture, Known, LoadOutcome, Outcomes, Settled
from clearline.scheduler import commits
from clearline.scheduler.cells import fleet
from clearline.scheduler.routing.switching import Switching
from clearline.states import UNFINISHED
from tests.support.faults.bench import ANSWER, MEMORY, loaded
from tests.support.sites import spool_route, trigger_route
from tests.support.still_site import StandIn, StillSite, facts, in_a_loop

ROUTES = [
    spool_route("moving", deadlineMs=20_000),
    spool_route("keeping", completion={}, reprocessExistingOnModelChange=True),
    trigger_route(),
]
FAILURES = ("INFERENCE_FAILED", "IMAGE_UNDECODABLE", "INPUT_MISSING", "INPUT_CHANGED")


class Outbox:
    """A bus that leaves the publishing to the test."""

    def problem(self):
        return None

    def wake(self):
        pass

    def needs_evidence(self, result):
        return False

    def encode(self, result):
        return "topic", result.inference_id.encode()


class Unreliable(StandIn):
    def __init__(self, condition, site):
        super().__init__(condition)
        self._site = site

    async def call(self, method, *arguments):
        await self._site.dawdle()
        return await super().call(method, *arguments)

    def load(self, message):
        refusal = self._site.is_unlucky() and failure("MODEL_LOAD_FAILED", "no")
        return LoadOutcome(refusal or loaded(message.digest), MEMORY)

    def run(self, message):
        site, files = self._site, [file for part in message.parts for file in part.files]
        failures = [failure(site.chance.choice(FAILURES), "no") for _ in files]
        return Outcomes([each if site.is_unlucky() else ANSWER for each in failures])

    def settle(self, message):
        return [self._carry_out(order) for order in message.orders]

    def _carry_out(self, order):
        if self._site.is_unlucky():
            return Settled(order.job, error="no room")
        moves = order.action in ("archive", "quarantine")
        return Settled(order.job, gone=moves, location=b"/elsewhere" if moves else None)


class UnluckySite(StillSite):
    def __init__(self, directory, seed):
        settings = {"maxAttempts": 2, "maxRestarts": 1000, "batchTimeoutSecs": 10**6}
        super().__init__(directory, ROUTES, {"scheduler": settings, "publish": {"maxAttempts": 2}})
        self.chance, self.bad_luck, self.accepted = Random(seed), 0.2, set()
        self.context.bus = Outbox() if seed % 2 else None

    def is_unlucky(self):
        return self.chance.random() < self.bad_luck

    async def dawdle(self):
        for _ in range(self.chance.randrange(12)):
            await asyncio.sleep(0)

    async def start_executor(self, cell, *_, gpu):
        self.cell.id = cell
        return Unreliable(self.cell, self)

    async def start_source(self, *_):
        return Unreliable(self.source, self)

    def decide(self):
        rest = self.scheduler._pass()
        if self.is_unlucky():
            full = sqlite3.OperationalError("database or disk is full")
            full.sqlite_errorname = "SQLITE_FULL"
            raise full
        return rest

    async def arrive(self):
        """Names, bytes and captures are few, so that they come again in every combination."""
        pick = self.chance.choice
        route, name, sha256 = pick(list(self.routes.values())).config, pick("abcde"), pick("12")
        spool = bool(route.readiness)
        capture = Capture(pick([None, None, "x", "y"]) if spool else None)
        source = capture.source("spool" if spool else "inline", name, 1, sha256)
        admission = Admission((name if spool else sha256).encode(), Known("", sha256, None), source)
        vanished = [name.encode()] if self.is_unlucky() else []
        message = Admit(1, route.id, route.root, [admission], [], vanished)
        self.accepted.update(filter(None, await self.scheduler.intake.admit(message)))

    async def kill_cell(self):
        self.cell.started += 1
        self.scheduler.fleet.process_started(self.cell.id, self.cell.started)

    async def switch_model(self):
        state = self.chance.choice(list(self.routes.values()))
        switching = Switching(self.context, self.routes, self.scheduler.sources)
        await switching.switch(state, state.config, facts(self.chance.choice("012")))

    async def publish(self):
        waiting = [each.job for each in self.verbs.outbox(10)]
        if self.is_unlucky():
            await self.verbs.count_attempt(waiting, "no acknowledgement")
        else:
            await self.verbs.confirm(waiting)

    async def wait(self):
        await self.beat(self.chance.uniform(0, 10))
        self.context.commits.wake()


@pytest.mark.parametrize("seed", range(4))
@in_a_loop
async def test_every_accepted_job_ends_with_one_success_at_most(tmp_path, monkeypatch, seed):
    crashes = []
    monkeypatch.setattr(supervised, "crash", lambda why, error: crashes.append(error))
    monkeypatch.setattr(commits, "_RETRY_SECS", 0)
    monkeypatch.setattr(fleet, "_FIRST_PING_PAUSE_SECS", 0)
    site = UnluckySite(tmp_path, seed)
    site.db.execute("PRAGMA synchronous = OFF")
    supervised.spawn(site.context.commits.run(site.decide))

    async def happen(mishap):
        task = supervised.spawn(mishap())
        await site.dawdle()
        assert not crashes
        return task

    await site.until(site.scheduler.fleet.live)
    mishaps = [site.arrive, site.publish, site.wait, site.kill_cell, site.switch_model]
    mishaps.append(site.verbs.retry)
    tasks = [await happen(m) for m in site.chance.choices(mishaps, [12, 6, 4, 1, 1, 1], k=400)]
    site.bad_luck = 0
    for _ in range(5000):
        if all(task.done() for task in tasks) and not jobs.tallies(site.db, UNFINISHED):
            break
        for step in (site.wait, site.publish, site.verbs.retry_publication):
            await happen(step)

    every = jobs.select(site.db, "")
    assert not jobs.tallies(site.db, UNFINISHED)
    assert jobs.counts(site.db) == Counter(job.state for job in every)
    assert site.accepted <= {job.inference_id for job in every}
    assert site.verbs.outbox(1) == []
    for job in every:
        *earlier, last = [stored.result for stored in results.of_job(site.db, job)]
        assert all(result.error for result in earlier)
        assert (job.state == "COMPLETED") == (last.status == "SUCCEEDED")


class FullSpool(Unreliable):
    """Evidence takes one block, and an image that leaves frees two. One name is always blocked."""

    def _carry_out(self, order):
        site = self._site
        if order.path == b"blocked":
            site.blocked_tries += 1
            return Settled(order.job, error="SIDECAR_COLLISION")
        if not (order.action or site.room):
            return Settled(order.job, error=f"{os.strerror(errno.ENOSPC)}: a.png")
        site.room += 2 if order.action else -1
        return super()._carry_out(order)


@in_a_loop
async def test_room_for_one_sidecar_drains_a_full_spool_with_no_more_waiting(tmp_path):
    site = UnluckySite(tmp_path, seed=1)
    site.bad_luck = site.room = site.blocked_tries = 0
    site.start_source = lambda *_: asyncio.sleep(0, FullSpool(site.source, site))
    supervised.spawn(site.context.commits.run(site.decide))
    await site.until(lambda: site.verbs.status().ready)
    names = [*"abcdefghijklmnopqrst", "blocked"]
    admissions = [
        Admission(name.encode(), Known("", "1", None), Capture().source("spool", name, 1, "1"))
        for name in names
    ]
    root = site.routes["moving"].config.root
    await site.scheduler.intake.admit(Admit(1, "moving", root, admissions, [], []))

    async def counts_at_rest():
        while jobs.tallies(site.db, set(UNFINISHED) - {"CLEANUP_FAILED"}):
            await site.publish()
        return jobs.counts(site.db)

    assert await counts_at_rest() == {"CLEANUP_FAILED": 21}
    site.room = 1
    await site.verbs.retry_cleanup(inference_id=jobs.numbered(site.db, [1])[0].inference_id)
    assert await counts_at_rest() == {"COMPLETED": 20, "CLEANUP_FAILED": 1}
    assert site.blocked_tries == 1
