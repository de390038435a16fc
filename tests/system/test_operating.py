"""Failures that leave the cell standing, and what an operator does about them."""

import json
import subprocess

import pytest

from clearline.errors import ClearlineError
from tests.support.faults import ALWAYS, BLUE, Faults, assert_each_judged_once, burst, job_of
from tests.support.pictures import picture
from tests.support.sites import EVIDENCE, evidence_of, files_in, spool_route
from tests.support.waiting import eventually


def answer(site, *command):
    return json.loads(site.command(*command, "--json").stdout)


def ended(site, name, state):
    """The job once it is in that state, and its latest result."""
    job = eventually(lambda: job_of(site, name, state))
    return job, site.client.explain(job.inference_id).results[-1]


def test_each_kind_of_failure_ends_as_it_should_and_retry_gives_another_chance(site, tmp_path):
    faults = Faults(tmp_path)
    strict = spool_route("strict")
    strict["completion"] |= {"onInvalidInput": "delete", "onOperationalFailure": "quarantine"}
    routes = [spool_route(), strict, spool_route("hasty", deadlineMs=1500)]
    site.configure(routes, scheduler={"maxAttempts": 3, "retryBackoffSecs": 0.1})
    site.start(env=faults.env)

    faults.arm("run", "busy", "busy")
    site.drop("passing.png", picture(BLUE))
    job, result = ended(site, "passing.png", "COMPLETED")
    assert (job.attempts, result.status) == (3, "SUCCEEDED")

    for fault, attempts, code in [
        ("busy", 3, "DEVICE_UNAVAILABLE"),
        ("refuse", 1, "GRAPH_REFUSED"),
        ("nan", 1, "OUTPUT_NOT_FINITE"),
    ]:
        faults.arm("run", *[fault] * ALWAYS)
        site.drop(f"{fault}.png", picture(BLUE))
        job, result = ended(site, f"{fault}.png", "PROCESSING_EXHAUSTED")
        assert (job.attempts, result.error.code) == (attempts, code)
        assert result.decision.outcome == "HOLD"
        assert (site.spool() / f"{fault}.png").exists()

    site.drop("broken.png", b"no picture")
    site.drop("garbage.png", b"no picture", "strict")
    site.drop("unlucky.png", picture(BLUE), "strict")
    site.wait_for_state("QUARANTINED", 2)
    site.wait_for_state("INPUT_INVALID")
    broken = evidence_of(site.failed() / "broken.png")["result"]
    assert broken["error"]["code"] == "IMAGE_UNDECODABLE"
    assert files_in(site.spool("strict")) == []
    assert {name.split(".")[0] for name in files_in(site.failed("strict"))} == {"unlucky"}

    faults.arm("run", "hold")
    site.drop("late.png", picture(BLUE), "hasty")
    late, result = ended(site, "late.png", "RETAINED_FAILED")
    assert (result.decision.outcome, result.error.code) == ("HOLD", "DEADLINE_EXCEEDED")
    faults.release()
    eventually(lambda: not site.client.get_queue().scheduler.cells[0].leased)
    assert len(site.client.explain(late.inference_id).results) == 1  # the late answer is dropped
    assert files_in(site.spool("hasty")) == ["late.png", "late.png.done"]

    faults.arm("run")
    assert answer(site, "retry", job.inference_id)["requeued"] == [job.inference_id]
    site.wait_for_state("COMPLETED", 2)
    assert len(site.client.retry("line").requeued) == 2
    site.wait_for_state("COMPLETED", 4)
    assert files_in(site.spool()) == []
    story = answer(site, "explain", job.inference_id)
    assert [result["status"] for result in story["results"]] == ["FAILED", "SUCCEEDED"]
    assert story["location"] == str(site.done() / "nan.png")
    assert site.client.get_queue().scheduler.recycle_count == 0


def test_an_operator_pauses_rescans_and_reconciles(site):
    line = spool_route()
    line["completion"]["onCollision"] = "fail"
    site.configure([line, spool_route("other")], scheduler={"retryBackoffSecs": 300}).start()

    assert answer(site, "pause", "line") == {"paused": True, "routes": ["line"]}
    expected = burst(site, range(3))
    assert answer(site, "rescan", "line")["route"] == "line"
    site.client.rescan()
    site.drop("a.png", picture(), "other")
    site.wait_for_state("COMPLETED", route="other")
    assert site.client.get_queue("line").counts == {"READY": 3}
    assert site.route_status().paused

    in_the_way = [site.done() / name for name in list(expected)[:2]]
    site.done().mkdir(parents=True, exist_ok=True)
    for stranger in in_the_way:
        stranger.write_bytes(b"a stranger's file")
    assert answer(site, "resume") == {"paused": False, "routes": ["line", "other"]}
    site.wait_for_state("CLEANUP_FAILED", 2)
    first, second = (job_of(site, path.name, "CLEANUP_FAILED") for path in in_the_way)
    assert "COLLISION" in first.last_error
    assert (site.spool() / (in_the_way[0].name + EVIDENCE)).exists()
    assert "2 still failing" in site.command("retry", expect=1).stdout

    in_the_way[0].unlink()
    cleanup = site.client.retry().cleanup
    assert (cleanup.repaired, cleanup.still_failed) == ([first.inference_id], [second.inference_id])
    in_the_way[1].unlink()
    assert answer(site, "reconcile", "line") == {
        "reconciled": {second.inference_id: "COMPLETED"},
        "counts": {"COMPLETED": 3},
    }
    assert files_in(site.spool()) == []

    for verb in ("pause", "resume", "rescan", "retry", "reconcile", "explain"):
        with pytest.raises(ClearlineError, match="NOT_FOUND"):
            getattr(site.client, verb)("unheard-of")


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", disk]).returncode:
        pytest.skip("mounting is not allowed here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_under_the_ledger_pauses_the_site_until_there_is_room(
    small_disk, site, tmp_path
):
    faults = Faults(tmp_path)
    faults.arm("run", "hold")
    site.configure(paths={"stateDb": str(small_disk / "ledger.db")}).start(env=faults.env)
    [scheduler] = site.actors("SchedulerActor")
    site.drop("held.png", picture(BLUE))
    eventually(lambda: not faults.left("run"))

    with pytest.raises(OSError, match="No space"):
        (small_disk / "ballast").write_bytes(bytes(40 << 20))
    faults.release()  # its result has nowhere to go
    eventually(lambda: not site.client.get_queue().scheduler.cells[0].leased)
    eventually(lambda: "disk is nearly full" in " ".join(site.client.status().problems))
    expected = burst(site, range(20))
    assert "disk is nearly full" in site.command("status", expect=1).stdout
    assert site.client.get_queue().counts == {"INFERENCING": 1}
    assert files_in(site.done()) == []

    (small_disk / "ballast").unlink()
    site.wait_for_state("COMPLETED", 21)
    eventually(lambda: site.client.status().ready)
    assert_each_judged_once(site, expected | {"held.png": "FAIL"})
    assert site.actors("SchedulerActor") == [scheduler]
