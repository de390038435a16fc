"""Writers that stall, repeat themselves or rewrite their files, beside a real site."""

import random
import time

from tests.support.desk import assert_evidence_is_true, camera_record, sha256, tree
from tests.support.pictures import picture
from tests.support.sites import EVIDENCE, evidence_of, files_in, spool_route
from tests.support.waiting import eventually


def results(site, route):
    return list(site.client.results(route=route))


def test_stalled_writers_and_repeated_captures(site):
    quick = {"quietSecs": 0.2}
    routes = [
        spool_route("patient", mode="stability", readiness=quick | {"graceSecs": 600}),
        spool_route("strict", mode="stability", readiness=quick | {"graceSecs": 0.5}),
        spool_route("camera", mode="cameraSidecar"),
    ]
    site.configure(routes).start()
    whole = picture()
    stalled = site.drop("a.png", whole[:500], "patient", marker=False)
    site.drop("a.png", whole[:500], "strict", marker=False)

    [held] = eventually(lambda: results(site, "patient"))
    assert (held.decision.outcome, held.error.code) == ("HOLD", "IMAGE_UNDECODABLE")
    site.wait_for_state("QUARANTINED", route="strict")
    assert evidence_of(site.failed("strict") / "a.png")["result"]["status"] == "FAILED"
    with stalled.open("ab") as writer:
        writer.write(whole[500:])
    site.wait_for_state("COMPLETED", route="patient")
    assert evidence_of(site.done("patient") / "a.png")["result"]["decision"]["outcome"] == "CLEAR"

    for name, data in [("a.png", whole), ("a.png", whole), ("b.png", picture(seed=1))]:
        site.drop(f"{name}.json", camera_record(data, "cap-1").encode(), "camera", marker=False)
        site.drop("next.tmp", data, "camera", marker=False).replace(site.spool("camera") / name)
        eventually(lambda: not files_in(site.spool("camera")))
    first, reused = results(site, "camera")
    assert (first.decision.outcome, reused.decision.outcome) == ("CLEAR", "HOLD")
    assert reused.error.code == "CAPTURE_ID_REUSED"


def test_a_writer_that_keeps_rewriting_its_files_loses_none(site):
    routes = [spool_route("moved"), spool_route("kept", completion={})]
    site.configure(routes).start()
    chance, last = random.Random(1), {}

    def write(route, name, seed):
        data = last[route, name] = picture(chance.choice([(0, 255, 0), (255, 0, 0)]), seed=seed)
        if chance.random() < 0.5:
            site.drop(name, data, route)
        else:
            site.drop("next.tmp", data, route, marker=False).replace(site.spool(route) / name)
            (site.spool(route) / f"{name}.done").write_bytes(b"")

    site.client.pause()
    write("moved", "queued.png", 1000)
    site.wait_for_state("READY")
    write("moved", "queued.png", 1001)
    site.client.resume()
    for seed in range(1000):
        write(chance.choice(["moved", "kept"]), f"{chance.randrange(8)}.png", seed)
        time.sleep(chance.random() / 200)

    def all_judged():
        judged = {r.source.sha256 for r in site.client.results() if r.status == "SUCCEEDED"}
        unfinished = set(site.client.get_queue().counts) - {
            "COMPLETED",
            "INPUT_INVALID",
            "QUARANTINED",
        }
        drained = not any(site.spool("moved").glob("*.png"))
        return judged >= set(map(sha256, last.values())) and drained and not unfinished

    eventually(all_judged)
    site.stop()
    assert_evidence_is_true(site.done("moved"), site.failed("moved"), site.spool("kept"))
    for (route, _), data in last.items():
        files = tree(site.done(route) if route == "moved" else site.spool(route))
        assert any(held == data and name + EVIDENCE in files for name, held in files.items())
    everything = site.results()
    queued = [r for r in everything if r["source"]["relativePath"] == "queued.png"]
    assert [r.get("error", {}).get("code") for r in queued] == ["INPUT_CHANGED", None]
    succeeded = [r["inferenceId"] for r in everything if r["status"] == "SUCCEEDED"]
    assert len(succeeded) == len(set(succeeded))
