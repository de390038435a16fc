"""Models that clients keep resident in a site, and call directly."""

import json
import shutil

import numpy as np
import pytest

import clearline
from clearline.bundles.cache import BundleCache
from clearline.client.hosts import LocalHost
from tests.support.archives import refused
from tests.support.bundle_json import adder, colour_classifier
from tests.support.faults import BLUE, GREEN, Faults
from tests.support.graphs import colour_bundle, detection_bundle
from tests.support.pictures import picture
from tests.support.sites import trigger_route
from tests.support.waiting import eventually

NUMBERS = np.arange(4, dtype=np.int32)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def handles(site):
    return {model.id: model.handle for model in site.client.get_models().models if model.handle}


def resident(site):
    return [digest for cell in site.client.get_queue().scheduler.cells for digest in cell.resident]


def cache_on_another_machine(root):
    return BundleCache(root / "absent")


def doubled(model):
    return model.run({"a": NUMBERS, "b": NUMBERS}).outputs["sum"]


def test_a_clients_model_keeps_its_handle_through_restarts_until_it_is_unloaded(site, tmp_path):
    faults = Faults(tmp_path)
    site.configure([trigger_route()]).start(env=faults.env)
    thirds, green = detection_bundle(tmp_path / "thirds"), tmp_path / "green.png"
    green.write_bytes(picture(GREEN))
    record = json.loads(site.command("infer", thirds, green).stdout)
    assert [found["label"] for found in record["result"]["detections"]] == ["green"]
    assert (record["model_handle"], handles(site)) == (1, {"thirds": 1})

    loaded = site.command("model", "load", adder(tmp_path / "adder"), "--json")
    assert json.loads(loaded.stdout)["handle"] == 2
    shutil.rmtree(tmp_path / "adder")
    model = clearline.ModelBundle(2, site=site.client, timeout=90_000)
    total = doubled(model)
    total += 1  # the caller owns it
    assert (total == 2 * NUMBERS + 1).all()
    for kind in ("Executor", "SchedulerActor"):
        [actor], [cell] = site.actors(kind), site.actors("Executor")
        actor.kill()
        eventually(lambda cell=cell: cell not in site.actors("Executor"))
        assert (doubled(model) == 2 * NUMBERS).all()
    assert handles(site) == {"thirds": 1, "adder": 2}

    again = clearline.ModelBundle(thirds, site=site.client, timeout=90_000)
    [cell] = site.actors("Executor")
    faults.arm("run", "contaminate")
    assert again.run({"input": picture(BLUE)}).result.detections[0].label == "blue"
    assert again.handle == 1 and site.actors("Executor") != [cell]

    [cell] = site.actors("Executor")
    site.configure([trigger_route()], scheduler={"batchTimeoutSecs": 2}).client.reload()
    faults.arm("run", "hang")
    assert again.run({"input": picture(BLUE)}).result.detections[0].label == "blue"
    assert site.actors("Executor") != [cell]
    site.configure([trigger_route()]).client.reload()

    site.command("model", "unload", "1")
    with refused("HANDLE_UNKNOWN"):
        again.run({"input": green})
    again.close()
    assert handles(site) == {"adder": 2} and again.model.facts.digest not in resident(site)

    shared = clearline.ModelBundle(tmp_path / "colour", site=site.client, timeout=90_000)
    assert shared.run({"input": green}).decision.outcome == "CLEAR"
    assert handles(site) == {"colour": 3, "adder": 2}
    site.client.unload_model(shared.model.facts.digest)
    assert site.client.infer("adhoc", green).decision.outcome == "CLEAR"  # which loads it again
    with refused("HANDLE_UNKNOWN"):
        shared.run({"input": green})
    site.client.unload_model("adder")
    assert handles(site) == {}


def test_clients_keep_to_the_sites_rules_and_to_their_share(site, tmp_path, monkeypatch):
    allowed = tmp_path / "allowed"
    keys = {"routes": [], "models": [], "scheduler": {"maxResidentModels": 4}}
    site.configure(**keys, modelSources={"allowedUriPrefixes": [f"{allowed}/"]}).start()
    client = site.client
    with refused("MODEL_URI_NOT_ALLOWED"):
        clearline.ModelBundle(adder(tmp_path / "outside"), site=client)
    large = colour_bundle(allowed / "large", estimatedDeviceMiB=1_000_000)
    with refused("LEASE_REFUSED", "MiB"):
        client.hold_model(large)
    assert handles(site) == {}

    custom = adder(allowed / "custom", adapter="reversed")
    with refused("MANIFEST_INVALID", "'reversed'"):
        clearline.ModelBundle(custom, site=client)
    monkeypatch.setitem(clearline.INPUT_ADAPTERS, "reversed", lambda *a: (a[2][::-1], None, 0))
    model = clearline.ModelBundle(custom, site=client, native=False)
    assert (doubled(model) == 2 * NUMBERS[::-1]).all()

    client.hold_model(adder(allowed / "second"))
    with refused("LEASE_REFUSED", "maxResidentModels"):
        client.hold_model(adder(allowed / "third"))
    assert client.reload().collected and handles(site) == {"custom": 1, "second": 2}

    site.stop()
    site.start()
    monkeypatch.setattr("clearline.client.site_host.BundleCache", cache_on_another_machine)
    with clearline.ModelBundle(2, site=site.client, timeout=90_000) as model:
        assert (doubled(model) == 2 * NUMBERS).all()
        assert model.model.directory.is_relative_to(tmp_path / "cache")
    site.configure(**keys, modelSources={"allowedUriPrefixes": [f"{allowed}/second/"]})
    site.client.reload()
    eventually(lambda: handles(site) == {"second": 2})


def test_a_bundle_json_model_serves_a_route_as_it_does_a_client(site, tmp_path, data):
    street = data / "espdl/pedestrian.jpg"
    custom = colour_classifier(tmp_path / "custom")
    custom.write_text(custom.read_text().replace('"classification"', '"tally"'))
    models = [{"id": "people", "uri": str(data / "espdl")}, {"id": "custom", "uri": "custom"}]
    rules = {"pass": {"path": "$.detections[*]", "op": "absent"}, "outcomeOnFail": "FAIL"}
    routes = [trigger_route("door", "people", decisionRules=rules), trigger_route("odd", "custom")]
    site.configure(routes, models).start()

    alone = clearline.ModelBundle(data / "espdl", host=LocalHost()).run({"input": street})
    leased = clearline.ModelBundle(data / "espdl", site=site.client).run({"input": street})
    assert leased.result == alone.result and len(alone.result["detections"]) == 3
    result = site.client.infer("door", street)
    assert result.decision.outcome == "FAIL"
    for ours, theirs in zip(result.outputs.detections, alone.result["detections"], strict=True):
        assert (ours.label, ours.score) == ("person", pytest.approx(theirs["score"]))
        assert [ours.box[0] * 640, ours.box[1] * 480] == pytest.approx(theirs["box"][:2], abs=0.1)
    assert site.client.infer("door", picture(size=(640, 480))).decision.outcome == "CLEAR"
    assert "result.type" in site.route_status("odd").detail
    assert "'tally'" in site.route_status("odd").detail
