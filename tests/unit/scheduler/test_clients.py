"""Clients call cells directly, so the scheduler sees only what that does to a cell."""

import pytest

from clearline.errors import ClearlineError
from tests.support.still_site import facts, in_a_loop, still_site

MODEL = facts("1")
SETTINGS = {"maxRestarts": 2, "restartWindowSecs": 300}


async def lease(site, holder="client", model=MODEL):
    await site.until(site.scheduler.fleet.live)
    site.make_resident(model)
    site.scheduler.leases.begin(holder, model)
    return await site.scheduler.leases.grant(holder)


def kill_cell(site):
    site.cell.started += 1
    site.scheduler.fleet.process_started(site.cell.id, site.cell.started)


async def kill_cells_through_a_lease(site):
    for _ in range(SETTINGS["maxRestarts"] + 1):
        assert await lease(site)
        kill_cell(site)


@pytest.mark.parametrize("way_out", ["time", "retry"])
@in_a_loop
async def test_a_client_that_kills_cells_is_barred_and_the_device_stays_up(tmp_path, way_out):
    async with still_site(tmp_path, scheduler=SETTINGS) as site:
        await lease(site, "bystander", facts("2"))
        await kill_cells_through_a_lease(site)

        assert not site.scheduler.fleet.cells[site.cell.id].down
        with pytest.raises(ClearlineError, match=r"LEASE_REFUSED.*keep dying.*300 s"):
            await lease(site, "the same model under another name")
        assert await lease(site, "bystander", facts("2"))

        if way_out == "time":
            site.now += 300
        else:
            await site.verbs.retry()
        assert await site.scheduler.leases.grant("client")


@in_a_loop
async def test_a_cell_that_goes_on_dying_without_its_clients_stays_down(tmp_path):
    async with still_site(tmp_path, scheduler=SETTINGS) as site:
        await kill_cells_through_a_lease(site)
        for _ in range(SETTINGS["maxRestarts"] + 1):
            await site.until(site.scheduler.fleet.live)
            kill_cell(site)
        assert "stays down" in site.verbs.status().problems[0]


@in_a_loop
async def test_a_cell_is_replaced_once_it_says_that_a_run_has_hung(tmp_path):
    async with still_site(tmp_path, scheduler={"batchTimeoutSecs": 60}) as site:
        site.cell.stuck_secs = 61
        await site.until(lambda: site.context.events.counters["recycles"])
        site.cell.started, site.cell.stuck_secs = 2, 59
        await site.until(site.scheduler.fleet.live)

        [why] = [e.context["reason"] for e in site.events if e.type == "executor-recycled"]
        assert why == "a run has hung for 61 s"


@in_a_loop
async def test_clients_models_take_only_their_share_of_the_budget(tmp_path):
    keys = {"scheduler": {"leasedMemoryPercent": 5}, "gpu": {"residentMemoryBudgetPercent": 50}}
    async with still_site(tmp_path, **keys) as site:  # 5% of 4,000 MiB is two of these models
        for holder, digit in (("a", "1"), ("b", "2"), ("c", "2")):
            site.scheduler.leases.admit(holder, facts(digit))
        with pytest.raises(ClearlineError, match=r"LEASE_REFUSED.*300 MiB, and may have 200"):
            site.scheduler.leases.admit("d", facts("3"))


@in_a_loop
async def test_a_holder_that_goes_silent_loses_its_lease_and_its_model(tmp_path):
    async with still_site(tmp_path) as site:
        leases = site.scheduler.leases
        await lease(site)
        leases.renew("client")
        site.now += 9
        leases.end_lapsed()
        assert MODEL.digest in site.scheduler.models.wanted

        site.now += 2
        leases.end_lapsed()
        assert not site.scheduler.models.wanted
        with pytest.raises(ClearlineError, match="LEASE_REVOKED"):
            await leases.grant("client")
