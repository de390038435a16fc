"""Cells that die, hang or go bad, and whose fault it is."""

import signal

import pytest

from tests.support.faults import ALWAYS, BLUE, Faults, assert_each_judged_once, burst, job_of
from tests.support.graphs import anomaly_bundle, colour_bundle
from tests.support.pictures import picture
from tests.support.sites import files_in, spool_route
from tests.support.waiting import eventually


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


def recycles(site):
    return site.client.get_queue().scheduler.recycle_count


def test_a_cell_that_dies_freezes_or_is_contaminated_owes_its_job_back(site, faults):
    site.configure(scheduler={"batchTimeoutSecs": 2, "maxRestarts": 100}).start(env=faults.env)
    expected = {}
    for number, fault in enumerate(["kill", "contaminate", "freeze"]):
        [cell] = site.actors("Executor")
        faults.arm("run", fault)
        expected[site.drop(f"{fault}.png", picture(BLUE, seed=number)).name] = "FAIL"

        job = eventually(lambda: job_of(site, f"{fault}.png", "COMPLETED"))  # noqa: B023

        assert job.attempts == 1
        history = site.client.explain(job.inference_id).history
        assert any(step.what.startswith("handed back") for step in history)
        eventually(lambda: not cell.is_running())  # noqa: B023
    assert recycles(site) >= 3

    [idle] = site.actors("Executor")
    idle.send_signal(signal.SIGSTOP)
    eventually(lambda: not idle.is_running())
    expected |= burst(site, [1])
    site.wait_for_state("COMPLETED", len(expected))
    assert_each_judged_once(site, expected)


def test_an_image_that_kills_cells_is_held_and_harms_nothing_else(site, faults):
    site.configure(scheduler={"maxRestarts": 3}).start(env=faults.env)
    faults.arm("run", *["kill"] * ALWAYS)

    site.drop("alone.png", picture(BLUE))
    site.wait_for_state("PROCESSING_EXHAUSTED")
    site.client.pause()
    site.drop("00002-in-company.png", picture(BLUE, seed=1))
    innocent = burst(site, range(40))
    site.wait_for_state("READY", 41)
    site.client.resume()
    site.wait_for_state("PROCESSING_EXHAUSTED", 2)
    site.wait_for_state("COMPLETED", len(innocent))

    results = {result.source.relative_path: result for result in site.client.results()}
    for name in ("alone.png", "00002-in-company.png"):
        killer = results.pop(name)
        assert (killer.decision.outcome, killer.error.code) == ("HOLD", "EXECUTOR_KILLED")
        assert name in files_in(site.spool())
    assert {name: result.decision.outcome for name, result in results.items()} == innocent
    assert {job.attempts for job in site.client.get_queue(states=["COMPLETED"]).jobs} == {1}
    eventually(lambda: site.client.status().ready)


def test_a_killer_model_is_blocked_and_a_cell_that_cannot_stay_up_stays_down(site, faults):
    colour_bundle(site.directory / "colour")
    anomaly_bundle(site.directory / "killer")
    models = [{"id": name, "uri": name} for name in ("colour", "killer")]
    routes = [spool_route(), spool_route("other", "killer")]
    faults.arm("load", *["kill"] * ALWAYS)
    site.configure(routes, models, scheduler={"maxRestarts": 1}).start(env=faults.env)

    assert "EXECUTOR_KILLED" in site.route_status("other").detail
    expected = burst(site, [1])
    site.wait_for_state("COMPLETED")

    faults.arm("load")
    faults.arm("start", *["kill"] * ALWAYS)
    site.actors("Executor")[0].kill()
    eventually(lambda: "stays down" in " ".join(site.client.status().problems))
    expected |= burst(site, [2])
    site.wait_for_state("READY")
    assert "stays down" in site.command("status", expect=1).stdout
    eventually(lambda: not site.actors("Executor"))

    faults.arm("start")
    site.command("retry")
    site.wait_for_state("COMPLETED", 2)
    eventually(lambda: site.client.status().ready)
    assert_each_judged_once(site, expected)
