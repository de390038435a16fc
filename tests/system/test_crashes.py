"""Whatever ends a site or one of its actors, the end state is that of an undisturbed run."""

import itertools
import signal

import psutil

from clearline.ledger import jobs
from clearline.ledger.database import read_ledger
from tests.support import cli
from tests.support.broker import DEVICE, Broker, Peer
from tests.support.faults import BLUE, Faults, assert_each_judged_once, burst
from tests.support.pictures import picture
from tests.support.sites import files_in
from tests.support.waiting import eventually

LIFE = [
    "READY",
    "INFERENCING",
    "RESULT_COMMITTED",
    "PUBLISH_PENDING",
    "CLEANUP_PENDING",
    "COMPLETED",
]


def counts(site):
    """From the ledger itself, which answers while the scheduler is down."""
    db = read_ledger(site.directory / "state/ledger.db")
    try:
        return jobs.counts(db)
    finally:
        db.close()


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_site_killed_in_mid_burst_judges_each_image_once_and_leaves_no_process(site, tmp_path):
    faults = Faults(tmp_path)
    faults.arm("run", "hold")  # so that the burst cannot be over before the kill
    expected = burst(site.configure(), range(600))
    site.drop("00300-held.png", picture(BLUE))
    site.start(env=faults.env)
    eventually(lambda: not faults.left("run") and counts(site)["COMPLETED"])
    processes = site.processes()

    site.kill()
    assert counts(site)["INFERENCING"]
    site.run_until_idle()

    assert_each_judged_once(site, expected | {"00300-held.png": "FAIL"})
    eventually(lambda: all(map(is_gone, processes)), 10)


def test_a_second_owner_is_refused_and_a_signal_finishes_what_is_in_flight(site, tmp_path):
    faults, expected = Faults(tmp_path), {}
    site.configure()
    for number, how in enumerate([signal.SIGTERM, signal.SIGINT]):
        faults.arm("run", "hold")
        site.start(env=faults.env)
        refusal = cli.clearline("run", site.file, expect=1).stderr
        assert "STATE_LOCKED" in refusal and str(tmp_path / "state") in refusal
        expected[site.drop(f"{number}.png", picture(BLUE, seed=number)).name] = "FAIL"
        eventually(lambda: not faults.left("run"))
        processes = site.processes()

        site.process.send_signal(how)
        eventually(lambda: '"STOPPING"' in status_of(site))
        faults.release()

        assert site.process.wait(60) == 0
        assert_each_judged_once(site, expected)
        eventually(lambda: all(map(is_gone, processes)), 10)  # noqa: B023
    assert "Traceback" not in site.log.read_text()


def status_of(site):
    return site.command("status", "--json", expect=1).stdout


def test_a_scheduler_killed_on_either_side_of_each_commit_recovers_by_itself(site, tmp_path):
    faults = Faults(tmp_path)
    places = [f"{side} {state}" for state in LIFE for side in ("before", "after")]
    with Broker(tmp_path) as broker, Peer(broker, "json") as consumer:
        bus = {"url": broker.url, "device": DEVICE, "format": "json"}
        site.configure(bus=bus, scheduler={"maxRestarts": len(places)}).start(env=faults.env)
        site.client.pause()  # or else one commit both admits and claims
        for place in places:
            faults.arm(place, "kill")
        expected = burst(site, [1])
        eventually(lambda: not faults.left("after READY"))
        assert eventually(lambda: site.client.get_queue().scheduler).paused
        site.client.resume()
        for place in places:
            eventually(lambda: not faults.left(place))  # noqa: B023
        eventually(lambda: site.client.status().ready)

        assert_each_judged_once(site, expected)
        [job] = site.client.get_queue(states=["COMPLETED"]).jobs
        assert job.attempts == 1
        published = [data for _, data in consumer.packets if job.inference_id.encode() in data]
        assert len({data for data in published if b'"SUCCEEDED"' in data}) == 1
        assert len(site.actors("Executor")) == len(site.actors("Source")) == 1


def test_a_source_killed_after_each_change_to_a_file_recovers_by_itself(site, tmp_path):
    faults, expected = Faults(tmp_path), {}
    site.configure().start(env=faults.env)
    [scheduler] = site.actors("SchedulerActor")
    for step in itertools.count():
        faults.arm("file", *["pass"] * step, "kill")
        expected |= burst(site, [step])
        site.wait_for_state("COMPLETED", step + 1)
        assert files_in(site.spool()) == []
        if faults.left("file"):
            break

    assert step >= 5  # the image, its marker and its evidence move, and two folders are synced
    assert_each_judged_once(site, expected)
    assert site.actors("SchedulerActor") == [scheduler]
