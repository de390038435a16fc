"""Changing a route's model while it serves."""

import hashlib
import itertools
import json
import threading

import pytest

from clearline.bundles.pack import pack
from clearline.executor.cell import has_working_gpu
from tests.support.graphs import colour_bundle
from tests.support.pictures import picture
from tests.support.sites import evidence_of, files_in, spool_route
from tests.support.waiting import eventually

SIGNED_ONLY = {"required": True, "trustedKeys": [{"keyId": "plant", "publicKey": "ab" * 32}]}
RED, GREEN = (255, 0, 0), (0, 255, 0)
RED_PASSES = {"pass": {"path": "$.classes[0].label", "op": "==", "value": "red"}}
NO_SUCH_LABEL = {"pass": {"path": "$.classes[0].label", "op": "!=", "value": "purple"}}


@pytest.fixture
def versions(site):
    """The digests of v1.tar, which clears green, and v2.tar, which clears red."""
    one = colour_bundle(site.directory / "one", version="1")
    two = colour_bundle(site.directory / "two", version="2", decisionRules=RED_PASSES)
    return pack(one, site.directory / "v1.tar"), pack(two, site.directory / "v2.tar")


def serving(uri):
    return [{"id": "colour", "uri": uri}]


def test_a_switch_a_failed_switch_and_a_rollback_under_load_lose_no_job(site, versions):
    one, two = versions
    (site.directory / "broken.tar").write_bytes((site.directory / "v1.tar").read_bytes()[:700])
    site.configure(models=serving("v1.tar")).start()
    dropped, enough = [], threading.Event()

    def camera():
        for seed in itertools.takewhile(lambda _: not enough.wait(0.01), itertools.count()):
            dropped.append(site.drop(f"{seed:05}.png", picture(GREEN, seed=seed)).name)

    def wait_for_results_of(digest):
        fresh = site.client.results(follow=True, since="0s")
        assert any(result.model.digest == digest for result in itertools.islice(fresh, 2000))

    feeder = threading.Thread(target=camera)
    feeder.start()
    try:
        wait_for_results_of(one)
        site.configure(models=serving("v2.tar"))
        assert json.loads(site.command("reload", "--json").stdout)["routesSwitched"] == ["line"]
        wait_for_results_of(two)

        site.configure(models=serving("broken.tar"))
        assert "model colour" in site.command("reload", expect=1).stderr
        site.file.write_text('{"routes": 3}')
        assert "routes" in site.command("reload", expect=2).stderr
        site.file.write_text("{")
        assert "line" in site.command("status").stdout
        site.configure(models=serving("v2.tar"), runtime={})
        assert has_working_gpu() or "NO_GPU" in site.command("reload", expect=2).stderr
        site.configure([spool_route(decisionRules=NO_SUCH_LABEL)], serving("v2.tar"))
        assert "RULES_INVALID" in site.command("reload", expect=1).stderr
        site.configure(models=serving("broken.tar"))
        status = site.route_status()
        assert (status.state, status.connected, status.active_generation) == ("STAGING", True, two)
        wait_for_results_of(two)

        site.configure(models=serving("v2.tar"))
        assert site.client.reload().routes_switched == []
        site.command("model", "rollback", "colour")
        wait_for_results_of(one)
        assert site.client.reload().routes_switched == []
    finally:
        enough.set()
        feeder.join()

    site.wait_for_state("COMPLETED", len(dropped))
    assert files_in(site.spool()) == []
    assert sorted(result["source"]["relativePath"] for result in site.results()) == dropped
    evidence = [evidence_of(site.done() / name) for name in dropped]
    made_by = [
        (
            each["configGeneration"],
            each["result"]["model"]["digest"],
            each["result"]["decision"]["outcome"],
        )
        for each in evidence
    ]
    assert sorted(set(made_by)) == [(1, one, "CLEAR"), (2, two, "HOLD"), (3, one, "CLEAR")]

    site.stop()
    site.start()
    assert site.route_status().active_generation == one
    assert site.client.load_model("colour").routes_switched == ["line"]
    listed = {model.digest: model for model in site.client.get_models().models}
    assert (listed[two].active_routes, listed[one].rollback) == (["line"], True)

    site.configure(models=serving("v2.tar"), signing=SIGNED_ONLY)
    assert "SIGNATURE_MISSING" in site.client.reload().models[0].error
    assert "SIGNATURE_MISSING" in site.command("model", "rollback", "line", expect=1).stderr


def test_pinned_models_that_fill_a_cell_are_upgraded_together(site):
    def configure(version):
        models = [{"id": name, "uri": f"{name}{version}", "pinned": True} for name in "ab"]
        for model in models:
            colour_bundle(site.directory / model["uri"], modelId=model["id"], version=version)
        routes = [spool_route(name, name) for name in "ab"]
        return site.configure(routes, models, scheduler={"maxResidentModels": 2})

    configure("1").start()
    reloaded = configure("2").client.reload()

    assert sorted(reloaded.routes_switched) == ["a", "b"]
    (cell,) = site.client.get_queue().scheduler.cells
    assert set(cell.resident) == {model.digest for model in reloaded.models if model.version == "2"}


def test_queued_jobs_keep_their_model_and_a_removed_route_drains(site, versions):
    one, _ = versions
    routes = [spool_route(), spool_route("gone")]
    site.configure(routes, serving("v1.tar")).start()
    site.client.pause()
    site.drop("a.png", picture(GREEN))
    site.drop("b.png", picture(GREEN), route="gone")
    site.wait_for_state("READY", 2)

    site.configure(
        routes[:1], [{"id": "colour", "uri": "v2.tar", "activation": {"retainForRollback": False}}]
    )
    assert site.client.reload().collected == []
    site.client.resume()
    site.wait_for_state("COMPLETED", 2)

    for image in (site.done() / "a.png", site.done("gone") / "b.png"):
        assert evidence_of(image)["result"]["model"]["digest"] == one
    assert site.client.reload().collected == [one]
    assert "no earlier model" in site.command("model", "rollback", "line", expect=1).stderr
    site.configure(routes[:1], serving("v2.tar"), paths={"modelCache": "elsewhere"})
    assert "IMMUTABLE_PATH_CHANGED" in site.command("reload", expect=2).stderr


def test_kept_files_are_judged_again_only_if_asked_and_replay_changes_nothing(site, versions):
    one, two = versions
    routes = [
        spool_route("again", completion={}, reprocessExistingOnModelChange=True),
        spool_route("once", completion={}),
        spool_route(),
    ]
    site.configure(routes, serving("v1.tar")).start()
    for route in ("again", "once", "line"):
        site.drop("red.png", picture(RED), route)
    site.drop("blue.png", picture((0, 0, 255)))
    site.drop("lost.png", picture(GREEN))
    site.wait_for_state("COMPLETED", 5)
    (site.done() / "lost.png").unlink()

    before = files_in(site.done()), site.results()
    replayed = site.command(
        "replay", "--route", "line", "--model", site.directory / "v2.tar", "--json"
    )
    report = json.loads(replayed.stdout)
    changes = [
        (c["relativePath"], c["before"]["outcome"], c["after"]["outcome"])
        for c in report["changed"]
    ]
    now = {"red.png": "CLEAR", "blue.png": "HOLD"}
    decided = [result["source"]["relativePath"] for result in site.results("--route", "line")]
    assert changes == [(name, "FAIL", now[name]) for name in decided if name in now]
    assert len(changes) == 2
    assert (report["replayed"], report["skipped"][0]["relativePath"]) == (2, "lost.png")
    assert (
        "0 of 0"
        in site.command("replay", "--route", "line", "--model", "colour", "--since", "0s").stdout
    )
    assert (files_in(site.done()), site.results()) == before

    site.configure(routes, serving("v2.tar"))
    site.client.reload()
    site.wait_for_state("COMPLETED", 6)
    (site.spool("once") / "red.png").touch()
    site.client.rescan()
    eventually(lambda: site.client.get_queue().counts.keys() == {"COMPLETED"})

    assert evidence_of(site.spool("again") / "red.png")["result"]["model"]["digest"] == two
    assert evidence_of(site.spool("once") / "red.png")["result"]["model"]["digest"] == one
    earlier = site.results("--route", "again")[0]["inferenceId"]
    assert f"red.png.{earlier}.inference.json" in files_in(site.spool("again"))
    assert len(site.results()) == 6


def test_a_reused_capture_id_stays_hold_under_a_new_model(site, versions):
    route = spool_route(mode="cameraSidecar", completion={}, reprocessExistingOnModelChange=True)
    site.configure([route], serving("v1.tar")).start()
    for seed, state in enumerate(["COMPLETED", "INPUT_INVALID"]):
        image = picture(RED, seed=seed)
        declared = {"bytes": len(image), "sha256": hashlib.sha256(image).hexdigest()}
        record = json.dumps({"captureId": "one", "image": declared}).encode()
        site.drop(f"{seed}.png.json", record, marker=False)
        site.drop(f"{seed}.png", image, marker=False)
        site.wait_for_state(state)

    site.configure([route], serving("v2.tar")).client.reload()
    site.wait_for_state("COMPLETED", 2)

    assert site.client.get_queue().counts == {"COMPLETED": 2, "INPUT_INVALID": 1}
    decided = [(r.source.relative_path, r.decision.outcome) for r in site.client.results()]
    assert decided == [("0.png", "FAIL"), ("1.png", "HOLD"), ("0.png", "CLEAR")]
