"""Verbs and limits that need no real cell."""

import asyncio

import pytest

from clearline.errors import ClearlineError
from clearline.ledger import jobs, outbox
from clearline.ledger.results import ResultFilter
from clearline.messages import Admission, Admit, Capture, Known
from clearline.scheduler.clients.holds import Held
from clearline.scheduler.planner.planning import LoadModel, plan
from clearline.scheduler.routing.catalog import Listing
from clearline.site.config import ModelEntry
from clearline.states import State
from tests.support.sites import spool_route
from tests.support.still_site import facts, in_a_loop, still_site

MIB = 1 << 20


def list_models(site, *listings):
    site.scheduler.catalog.listings = {each.entry.reference: each for each in listings}


def listing(name, version=None, staged=None):
    return Listing(ModelEntry(id=name, uri=f"/{name}", version=version), staged)


@pytest.mark.parametrize(
    "name", ["bottles", "bottles@1", "sha256:" + "a" * 64, "a" * 12, "sha256:" + "a" * 12]
)
@in_a_loop
async def test_a_model_answers_to_each_name_that_a_table_shows(tmp_path, name):
    async with still_site(tmp_path) as site:
        list_models(site, listing("unstaged"), bottles := listing("bottles", staged=facts("a")))
        assert site.scheduler.catalog.named(name) is bottles


@pytest.mark.parametrize(
    ("name", "why"),
    [("caps", "BAD_ARGS.*caps@VERSION"), ("", "NOT_FOUND"), ("a" * 11, "NOT_FOUND")],
)
@in_a_loop
async def test_a_name_that_is_not_one_models_is_refused_by_every_verb(tmp_path, name, why):
    async with still_site(tmp_path) as site:
        list_models(site, listing("caps", "1", facts("a")), listing("caps", "2"))
        with pytest.raises(ClearlineError, match=why):
            await site.verbs.load_model(name)
        with pytest.raises(ClearlineError, match=why):
            await site.verbs.replay(ResultFilter("line"), name, 0)


@pytest.mark.parametrize("name", ["\udcff", "a\0b", "x" * 10**6], ids=["Latin-1", "NUL", "long"])
@in_a_loop
async def test_a_name_that_nothing_could_have_is_simply_not_found(tmp_path, name):
    async with still_site(tmp_path) as site:
        for verb in (site.verbs.explain, site.verbs.get_queue):
            with pytest.raises(ClearlineError, match="NOT_FOUND"):
                verb(name)
        assert not site.verbs.results(ResultFilter(name, capture=name), 0, 10).results


@pytest.mark.parametrize(("limit", "interval_ms"), [(-1, 0), (2**32, 0), (0, 60_001), (0, 0.5)])
@in_a_loop
async def test_a_pipelines_settings_are_checked_before_anything_loads(tmp_path, limit, interval_ms):
    async with still_site(tmp_path) as site:
        with pytest.raises(ClearlineError, match="BAD_ARGS"):
            await site.verbs.start_pipeline("/no/bundle", __file__, limit, interval_ms)


@in_a_loop
async def test_a_site_keeps_64_pipelines_and_has_room_again_when_one_is_destroyed(tmp_path):
    async with still_site(tmp_path) as site:
        pipelines, held = site.scheduler.pipelines, Held(1, "/bundle", facts())
        for _ in range(64):
            await pipelines.start(held, __file__, 0, 0)
        with pytest.raises(ClearlineError, match=r"TOO_MANY_PIPELINES.*64"):
            await site.verbs.start_pipeline("/no/bundle", __file__, 0, 0)

        await site.verbs.destroy_pipeline(7)
        assert (await pipelines.start(held, __file__, 0, 0)).id == 65


@in_a_loop
async def test_a_page_has_500_models_at_most(tmp_path):
    async with still_site(tmp_path) as site:
        list_models(site, *(listing(f"m{n}") for n in range(700)))
        first = site.verbs.get_models(max=10**9)
        rest = site.verbs.get_models(first.next_cursor, max=10**9)
        assert (len(first.models), len(rest.models), rest.next_cursor) == (
            500,
            201,
            None,
        )  # and the route's own


@pytest.mark.parametrize(("mib", "taken"), [(0, 32), (10, 6), (1000, 1)])
@in_a_loop
async def test_a_batch_is_bounded_in_jobs_and_bytes_and_is_never_empty(tmp_path, mib, taken):
    async with still_site(tmp_path) as site:
        site.enqueue(100, size=mib * MIB)
        lanes = site.scheduler.lanes
        [line] = lanes.lines(lanes.backlogs(), site.now).values()
        assert len(lanes.take(line, 32)) == taken


@in_a_loop
async def test_a_cell_gets_the_site_files_settings_and_keeps_its_reserve_free(tmp_path):
    runtime = {"allowCpuOnly": True, "loadConcurrencyPerGpu": 3}
    keys = {"runtime": runtime, "scheduler": {"maxBatchSize": 7}, "gpu": {"reserveMiB": 500}}
    async with still_site(tmp_path, **keys) as site:
        [cell] = site.scheduler.fleet.cells.values()
        assert (cell.seat.settings.max_batch_size, cell.seat.settings.load_concurrency) == (7, 3)
        assert cell.state.spare_mib == site.cell.free_mib - 500


@in_a_loop
async def test_a_stop_waits_30_seconds_for_a_job_in_flight_and_leaves_it_in_the_ledger(tmp_path):
    async with still_site(tmp_path) as site:
        site.enqueue(state="INFERENCING")
        stop = asyncio.create_task(site.verbs.stop())
        await site.until(lambda: site.context.stopping)
        site.now += 29
        assert not (await asyncio.wait([stop], timeout=0.05))[0]

        site.now += 1
        await stop
        assert jobs.counts(site.db) == {State.INFERENCING: 1}


@in_a_loop
async def test_the_overview_shows_a_model_that_is_still_loading(tmp_path):
    async with still_site(tmp_path) as site:
        site.make_resident(facts("1"))
        [cell], model = site.scheduler.fleet.live(), site.scheduler.models.of(facts())
        cell.begin_load(model.facts.digest, model.price, 1, first_copy=True)
        [device] = site.verbs.overview().devices
        assert [resident.loading for resident in device.residents] == [False, True]


@in_a_loop
async def test_news_of_a_result_that_was_given_up_leaves_it_for_a_retry(tmp_path):
    async with still_site(tmp_path, publish={"maxAttempts": 1}) as site:
        site.enqueue(state="PUBLISH_PENDING")
        site.db.execute("INSERT INTO results VALUES (1, 1, 1, 1, 'CLEAR', NULL, 0)")
        site.db.execute("UPDATE jobs SET result = 1")
        site.db.execute("INSERT INTO outbox VALUES (1, 0, 0, 'topic', x'00')")
        for _ in range(2):
            await site.verbs.count_attempt([1], "no acknowledgement")
        await site.verbs.confirm([1])
        await site.verbs.retry_publication()
        assert [each.job for each in outbox.pending(site.db, 10)] == [1]


@pytest.mark.parametrize("root", ["spool/line", "moved"])
@in_a_loop
async def test_a_waiting_job_changes_generation_only_to_follow_its_image(tmp_path, root):
    admission = Admission(b"a", Known("", "0", None), Capture().source("spool", "a", 1, "0"))
    async with still_site(tmp_path) as site:
        state = site.routes["line"]
        await site.scheduler.intake.admit(Admit(1, "line", state.config.root, [admission], [], []))
        site.reconfigure([spool_route(source={"root": root}, priority=5)])
        site.activate("line", facts())
        await site.scheduler.intake.admit(Admit(1, "line", state.config.root, [admission], [], []))
        [job] = jobs.select(site.db, "")
        assert job.generation == (2 if root == "moved" else 1)
        assert jobs.tallies(site.db) == [(State.READY, job.generation, 1)]


@pytest.mark.parametrize(
    ("completion", "model", "generation"),
    [
        ({"archiveDir": "spare"}, "0", 2),
        ({"archiveDir": "spare"}, "1", 1),
        ({"onSuccess": "delete"}, "0", 1),
    ],
)
@in_a_loop
async def test_a_retry_sends_a_failed_move_to_todays_folder_and_changes_nothing_else(
    tmp_path, completion, model, generation
):
    async with still_site(tmp_path) as site:
        site.enqueue(state="CLEANUP_FAILED")
        site.db.execute("UPDATE jobs SET ending = 'COMPLETED'")
        site.reconfigure([spool_route(completion=completion)])
        site.activate("line", facts(model))
        await site.verbs.retry_cleanup()
        assert jobs.tallies(site.db) == [(State.CLEANUP_FAILED, generation, 1)]


@in_a_loop
async def test_a_clock_that_is_set_back_does_not_starve_a_cold_lane(tmp_path):
    routes = [spool_route("busy"), spool_route("cold")]
    async with still_site(tmp_path, routes, scheduler={"maxResidentModels": 1}) as site:
        lanes, settings = site.scheduler.lanes, site.context.config.scheduler
        site.activate("cold", cold := facts("1"))
        site.enqueue(route="cold")
        lanes.take(lanes.lines(lanes.backlogs(), site.now)[cold.digest], 1)
        site.now -= 3600
        site.make_resident(facts())
        site.now += settings.hot_ttl_secs + 1
        site.enqueue(route="busy")

        lines = lanes.lines(lanes.backlogs(), site.now)
        waiting = [
            line.lane(1, 100, site.now, resident=digest != cold.digest)
            for digest, line in lines.items()
        ]
        actions, _ = plan(waiting, site.scheduler.fleet.live(), settings, site.now, 1)
        assert [each.digest for each in actions if isinstance(each, LoadModel)] == [cold.digest]
