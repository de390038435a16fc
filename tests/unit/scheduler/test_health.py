"""Statuses, alarms, reports and readings, on a clock that the tests move."""

import logging
import shutil
from collections import Counter
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

from clearline.errors import ClearlineError
from clearline.results import Timings
from clearline.scheduler.events import event
from clearline.scheduler.monitoring.readings import Readings
from tests.support.sites import spool_route, trigger_route
from tests.support.still_site import facts, in_a_loop, still_site

MIB = 1 << 20

BUS = {"url": "mqtt://127.0.0.1:1"}


def changes(site):
    """The alarms that were raised (+) and cleared (-) since the last look."""
    found = [f"{'+' if e.active else '-'}{e.type}" for e in site.events if e.active is not None]
    site.events.clear()
    return sorted(found)


def fill_outbox(site, count, state, size):
    site.enqueue(count, state=state)
    insert = "INSERT OR IGNORE INTO outbox SELECT id, 0, 0, 'topic', zeroblob(?) FROM jobs"
    site.db.execute(insert, (size,))


async def after(site, secs=1):
    await site.beat(secs)
    return changes(site)


@in_a_loop
async def test_silence_rings_after_the_expected_time_and_an_image_ends_it(tmp_path):
    async with still_site(tmp_path, [spool_route(expectInputEverySecs=60)]) as site:
        assert await after(site, 60) == []
        assert await after(site, 1) == ["+input-silent"]
        assert await after(site, 1000) == []
        site.routes["line"].record_input("a", site.now)
        assert await after(site) == ["-input-silent"]


@pytest.mark.parametrize("off", [{"paused": True}, {"override": False}])
@in_a_loop
async def test_a_route_that_is_off_rings_nothing_and_its_silence_starts_afresh(tmp_path, off):
    async with still_site(tmp_path, [spool_route(expectInputEverySecs=60)]) as site:
        await site.routes.remember(site.routes["line"], **off)
        assert await after(site, 1000) == []
        status = site.verbs.status()
        assert status.ready and not status.instances[0].connected
        await site.routes.remember(site.routes["line"], paused=False, override=None)
        assert await after(site, 59) == []
        assert await after(site, 2) == ["+input-silent"]


@in_a_loop
async def test_five_images_with_the_same_bytes_ring_for_a_spool_only(tmp_path):
    async with still_site(tmp_path, [spool_route(), trigger_route()]) as site:
        for count in range(1, 7):
            for state in site.routes.values():
                state.record_input("same", site.now)
            assert await after(site) == ["+input-repeating"] * (count == 5)
        site.routes["line"].record_input("other", site.now)
        assert await after(site) == ["-input-repeating"]


@in_a_loop
async def test_an_old_job_degrades_its_own_route_until_it_runs(tmp_path):
    routes = [spool_route(), spool_route("other")]
    async with still_site(tmp_path, routes, scheduler={"queueAgeWarningSecs": 40}) as site:
        site.enqueue(3)
        assert await after(site, 40) == []
        assert await after(site, 1) == ["+queue-age-exceeded", "+route-degraded"]
        status = site.verbs.status()
        assert [each.state for each in status.instances] == ["DEGRADED", "ONLINE"]
        assert {"oldestSecs": 41, "thresholdSecs": 40, "queued": 3} in [
            alarm.context for alarm in status.alarms
        ]
        site.db.execute("UPDATE jobs SET state = 'INFERENCING'")
        assert await after(site) == ["-queue-age-exceeded", "-route-degraded"]


@in_a_loop
async def test_an_unreachable_root_rings_on_through_a_restart_of_its_source(tmp_path):
    async with still_site(tmp_path, [spool_route(), spool_route("other")]) as site:
        site.source.unreachable["line"] = "the mount is gone"
        assert await after(site) == ["+root-unreachable", "+route-degraded"]
        assert site.verbs.status().problems == ["route line: the mount is gone"]
        site.source.up = False
        assert await after(site) + await after(site, 30) == []
        site.source.up = True
        assert await after(site) == []
        site.source.unreachable.clear()
        assert await after(site) == ["-root-unreachable", "-route-degraded"]


@in_a_loop
async def test_a_source_that_does_not_come_back_is_an_outage(tmp_path):
    async with still_site(tmp_path) as site:
        site.source.up = False
        assert await after(site) + await after(site, 59) == []
        assert await after(site) == ["+root-unreachable", "+route-degraded"]


@in_a_loop
async def test_a_cell_rings_only_if_its_restart_takes_too_long(tmp_path):
    async with still_site(tmp_path) as site:
        fleet = site.scheduler.fleet
        site.cell.up = False
        fleet.recycle(fleet.cells[site.cell.id], "its process ended")
        assert await after(site) + await after(site, 59) == []
        assert not site.verbs.status().ready
        assert await after(site) == ["+executor-unavailable", "+route-degraded"]
        site.cell.up, site.cell.started = True, 2
        await site.until(fleet.live)
        assert changes(site) == ["-executor-unavailable", "-route-degraded"]


@in_a_loop
async def test_a_cell_that_stays_down_rings_at_once_and_is_named_once(tmp_path):
    async with still_site(tmp_path, scheduler={"maxRestarts": 0}) as site:
        fleet = site.scheduler.fleet
        fleet.recycle(fleet.cells[site.cell.id], "its process ended")
        assert await after(site) == ["+executor-unavailable", "+route-degraded"]
        (problem,) = site.verbs.status().problems
        assert "stays down" in problem


@in_a_loop
async def test_a_model_that_waits_for_memory_rings_until_there_is_some(tmp_path):
    async with still_site(tmp_path) as site:
        (cell,) = site.scheduler.fleet.live()
        site.enqueue()
        site.cell.free_mib = cell.spare_mib = 0
        assert await after(site) == ["+gpu-pressure"]
        site.cell.free_mib = cell.spare_mib = 8000
        assert await after(site) == ["-gpu-pressure"]


@in_a_loop
async def test_a_low_disk_holds_intake_until_it_is_well_above_the_floor(tmp_path, monkeypatch):
    disk = SimpleNamespace(total=2000 * MIB, free=2000 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    async with still_site(tmp_path, retention={"minFreeDiskMiB": 1000}) as site:
        alarms = ["disk-pressure", "route-degraded"]
        for free_mib, sign in [(1000, ""), (999, "+"), (1001, ""), (999, ""), (1101, "-")]:
            disk.free = free_mib * MIB
            assert await after(site) == [sign + alarm for alarm in alarms if sign]
        disk.free = 101 * MIB
        site.reconfigure()  # the default floor is at most a twentieth of the disk
        assert await after(site) == []


@pytest.mark.parametrize(
    ("limit", "size"), [({"outboxCapacity": 10}, 1), ({"outboxReserveBudgetMiB": 10}, MIB)]
)
@in_a_loop
async def test_the_outbox_warns_at_four_fifths_and_holds_intake_when_full(tmp_path, limit, size):
    async with still_site(tmp_path, publish=limit, bus=BUS) as site:
        expected = {8: ["+publish-backlog"], 10: ["+route-degraded"]}
        for job in range(1, 11):
            fill_outbox(site, 1, "PUBLISH_PENDING", size)
            assert await after(site) == expected.get(job, [])
        site.db.execute("DELETE FROM outbox")
        assert await after(site) == ["-publish-backlog", "-route-degraded"]


@pytest.mark.parametrize(("state", "bus"), [("CLEANUP_FAILED", BUS), ("PUBLISH_PENDING", None)])
@in_a_loop
async def test_results_that_no_broker_is_holding_up_leave_intake_open(tmp_path, state, bus):
    async with still_site(tmp_path, publish={"outboxCapacity": 10}, bus=bus) as site:
        fill_outbox(site, 10, state, 1)
        await site.beat()
        assert site.scheduler.sources.held is None


@in_a_loop
async def test_a_route_is_staging_until_the_model_it_asks_for_serves(tmp_path):
    async with still_site(tmp_path) as site:
        state = site.routes["line"]
        state.desired = facts("1").digest
        (status,) = site.verbs.status().instances
        assert (status.state, status.connected) == ("STAGING", True)
        state.active = None
        assert await after(site) == []
        state.error = "model colour: BUNDLE_NOT_FOUND"
        assert await after(site) == ["+route-degraded"]
        site.activate("line", facts("1"))
        state.error = None
        assert await after(site) == ["-route-degraded"]


@in_a_loop
async def test_a_flood_of_events_reaches_the_bus_whole_and_the_log_in_short(tmp_path, caplog):
    async with still_site(tmp_path) as site:
        with caplog.at_level(logging.INFO):
            for number in range(1000):
                site.context.events.emit(event("input-rejected", "line", f"file\n{number}"))
            site.context.events.emit(event("cleanup-failed", "line", "another kind"))
            await site.beat(60)
        assert len(site.events) == 1001
        assert caplog.messages == [
            *(f"line: 'file\\n{number}'" for number in range(20)),
            "line: another kind",
            "980 more input-rejected events were not logged",
        ]


@in_a_loop
async def test_the_queue_pages_through_every_job_once_in_order_of_admission(tmp_path):
    async with still_site(tmp_path, [spool_route(), spool_route("other")]) as site:
        random, admitted = Random(0), []
        for _ in range(60):
            route = random.choice(["line", "other"])
            state = random.choice(["READY", "RETRY_WAIT", "COMPLETED"])
            site.enqueue(1, route, state)
            admitted.append((route, state))
        listed, cursor = [], ""
        while cursor is not None:
            page = site.verbs.get_queue(cursor=cursor, max=7)
            listed, cursor = listed + page.jobs, page.next_cursor
        waiting = [job for job in admitted if job[1] != "COMPLETED"]
        assert [(job.route, job.state) for job in listed] == waiting
        of_other = site.verbs.get_queue("other", ["COMPLETED"])
        assert of_other.counts == Counter(state for route, state in admitted if route == "other")
        assert len(of_other.jobs) == of_other.counts["COMPLETED"]
        assert page.scheduler.lanes[0].queued == page.scheduler.queued == page.counts["READY"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"route": "nowhere"}, "NOT_FOUND"),
        ({"states": ["ASLEEP"]}, "BAD_ARGS"),
        ({"cursor": "1; DROP"}, "BAD_ARGS"),
        ({"max": 0}, "BAD_ARGS"),
    ],
)
@in_a_loop
async def test_the_queue_refuses_what_makes_no_sense(tmp_path, arguments, code):
    async with still_site(tmp_path) as site:
        with pytest.raises(ClearlineError, match=code):
            site.verbs.get_queue(**arguments)


@in_a_loop
async def test_a_page_of_the_queue_costs_the_same_however_long_the_queue_is(tmp_path):
    async with still_site(tmp_path) as site:
        steps = []
        site.db.set_progress_handler(lambda: steps.append(1) and False, 10)
        costs = []
        for count in (600, 20_000):
            site.enqueue(count, state="COMPLETED")
            site.enqueue(count)
            steps.clear()
            assert len(site.verbs.get_queue(max=9999).jobs) == 500
            costs.append(len(steps))
        assert costs[1] < 1.1 * costs[0]


@in_a_loop
async def test_the_measures_have_the_groups_and_names_of_the_bus(tmp_path):
    expected = {
        "Discovery": "discovered rejected rescans nudges hintsAccepted hintsRejected hintsUnmapped "
        "captureRecords triggersAccepted triggersRejected",
        "Queue": "admitted queued retryWaiting dispatched oldestAgeSecs pausedRoutes",
        "ModelCache": "staged activated stagingFailures warmupFailures rollbacks cachedBundles "
        "routesStaging",
        "Gpu": "residentModels residentMiB loads evictions recycles healthyCells",
        "Inference": "succeeded failed retried exhausted blocked queueMs inferenceMs totalMs",
        "Outbox": "pending published attempted failed exhausted reservedBytes",
        "Completion": "completed archived deleted quarantined retained failed mirrored",
        "Disk": "stateDbBytes modelCacheBytes stagingBytes freeMiB",
    }
    async with still_site(tmp_path) as site:
        site.enqueue(3)
        await site.beat(7)
        site.context.events.counters.update(succeeded=4, totalMs=10)
        measures = site.verbs.measures()
        assert {group: set(names) for group, names in measures.items()} == {
            group: set(names.split()) for group, names in expected.items()
        }
        assert (measures["Queue"]["queued"], measures["Queue"]["oldestAgeSecs"]) == (3, 7)
        assert measures["Inference"]["totalMs"] == 2.5


@in_a_loop
async def test_each_latency_bucket_counts_the_results_up_to_its_bound(tmp_path):
    async with still_site(tmp_path) as site:
        readings, random = Readings(site.scheduler), Random(0)
        times = [0, 1, 1e9, *(10 ** random.uniform(-1, 6) for _ in range(500))]
        clear = SimpleNamespace(outcome="CLEAR")
        for ms in times:
            readings.observe(SimpleNamespace(route_id="a", decision=clear, timings_ms=Timings(ms)))
        buckets = [each for each in readings if each.name == "stage_seconds_bucket"]
        for _, count, labels in buckets:
            below = sum(ms / 1000 <= float(labels["le"]) for ms in times)
            assert count == (below if labels["stage"] == "total" else 0)


@in_a_loop
async def test_idle_routes_add_no_series_and_every_series_is_in_the_manual(tmp_path):
    async with still_site(tmp_path, [spool_route(expectInputEverySecs=1)]) as site:
        readings = Readings(site.scheduler)
        with_one = len(list(readings))
        site.enqueue()
        await site.beat(2)
        manual = (Path(__file__).parents[3] / "docs/tasks/monitoring.md").read_text()
        assert {each.name for each in readings if f"`{each.name}`" not in manual} == set()
    (tmp_path / "many").mkdir()
    async with still_site(tmp_path / "many", [spool_route(f"r{n}") for n in range(50)]) as site:
        assert len(list(Readings(site.scheduler))) == with_one
