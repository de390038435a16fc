"""Timers keep their length when the clock is set back."""

from clearline.executor.failures import failure
from clearline.ledger import edges, jobs
from tests.support.sites import spool_route
from tests.support.still_site import StillSite, facts, in_a_loop, still_site

HOUR = 3600


def set_back(site, seconds):
    site.context.clock = lambda: site.now - seconds


def start(site):
    """With no cell, so that jobs stay where their timers put them."""
    site.cell.up = site.source.up = False
    site.scheduler.catalog.apply = lambda: None
    site.scheduler.start(resumed=True)


async def after(site, seconds):
    site.now += seconds
    await site.context.commits.submit(lambda: None)
    return [job.state for job in jobs.select(site.db, "ORDER BY id")]


def admit_with_timers(site, retry_secs, deadline_secs):
    now = site.context.now_ms()
    site.enqueue(2)
    retried, limited = jobs.select(site.db, "ORDER BY id DESC LIMIT 2")[::-1]
    edges.claim(site.db, [retried], 1)
    why = failure("INFERENCE_FAILED", "no")
    edges.postpone(site.db, retried, why, now, now + retry_secs * 1000, spent=True)
    update = "UPDATE jobs SET deadline_ms = ? WHERE id = ?"
    site.db.execute(update, (now + deadline_secs * 1000, limited.id))


def is_overdue(site, job):
    return jobs.numbered(site.db, [job])[0].error_code == "DEADLINE_EXCEEDED"


@in_a_loop
async def test_a_retry_and_a_deadline_come_neither_later_nor_sooner(tmp_path):
    start(site := StillSite(tmp_path, None, {}))
    admit_with_timers(site, retry_secs=10, deadline_secs=20)
    await after(site, 1)
    set_back(site, HOUR)
    site.context.commits.submit(lambda: admit_with_timers(site, 10, 20))  # in the very next pass
    await after(site, 0)

    assert await after(site, 8.5) == ["RETRY_WAIT", "READY", "RETRY_WAIT", "READY"]
    assert await after(site, 1) == ["READY", "READY", "RETRY_WAIT", "READY"]
    assert await after(site, 9) == ["READY"] * 4
    await after(site, 1)
    assert (is_overdue(site, 2), is_overdue(site, 4)) == (True, False)


@in_a_loop
async def test_timers_of_unknown_length_are_up_when_the_site_starts(tmp_path):
    site = StillSite(tmp_path, None, {})
    site.now -= 2 * HOUR
    admit_with_timers(site, retry_secs=3 * HOUR, deadline_secs=3 * HOUR)
    site.now += 2 * HOUR
    admit_with_timers(site, retry_secs=10, deadline_secs=20)
    set_back(site, HOUR)
    start(site)

    assert (await after(site, 0))[:3] == ["RETRY_WAIT", "READY", "READY"]
    assert is_overdue(site, 4)


@in_a_loop
async def test_a_load_that_failed_is_tried_again_in_time(tmp_path):
    start(site := StillSite(tmp_path, None, {}))
    model = site.scheduler.models.of(facts())
    model.retries_at["cell"] = site.now + 10
    await after(site, 1)
    set_back(site, HOUR)
    await after(site, 0)
    assert model.retry_at <= site.context.clock() + 9


@in_a_loop
async def test_a_silent_camera_is_missed_in_time(tmp_path):
    async with still_site(tmp_path, [spool_route(expectInputEverySecs=60)]) as site:
        set_back(site, HOUR)
        await site.beat(61)
        assert [alarm.type for alarm in site.verbs.status().alarms] == ["input-silent"]
