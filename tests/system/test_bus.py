"""One site on a real Mosquitto, as cameras, requesters and operators see it."""

import hashlib
import io
import json
import os
import signal
from collections import Counter
from contextlib import closing
from random import Random
from types import SimpleNamespace

import pytest

from clearline.bus.formats import Message
from clearline.bus.verbs import VERBS
from clearline.demo.model import write_demo_bundle
from clearline.demo.scenes import render_tray
from tests.support.broker import DEVICE, OWN, Broker, Peer
from tests.support.camera import SimulatedCamera
from tests.support.graphs import colour_bundle
from tests.support.pictures import picture
from tests.support.sites import SiteFolder, spool_route, trigger_route
from tests.support.waiting import eventually

RED = (255, 0, 0)
MIRROR = {"decisionSignals": [{"id": "line/pass", "value": "$.decision.pass"}]}


def camera_route(id, mode, root, instance, sweep_secs=0.3):
    camera = {"instance": instance, "reconcileCaptureStatusSecs": sweep_secs}
    return spool_route(id, "trays", mode, source={"root": root, "camera": camera})


ROUTES = [
    camera_route("by-sidecar", "cameraSidecar", "spool-1/cam-01", "cam-01"),
    camera_route("by-status", "cameraStatus", "spool-2", "cam-02"),
    camera_route("by-hint", "cameraStatus", "spool-3/cam-03", "cam-03", sweep_secs=0),
    trigger_route(source={"subscribe": ["inspect/#"], "fileRoot": "shared"}),
    spool_route("burst", outputs=MIRROR),
]


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    root = tmp_path_factory.mktemp("plant")
    write_demo_bundle(root / "trays")
    colour_bundle(root / "colour")
    for folder in "spool-1/cam-01", "spool-2", "spool-3/cam-03", "shared", "spool/burst":
        (root / folder).mkdir(parents=True)
    with (
        Broker(root) as broker,
        SimulatedCamera(broker, root / "spool-1", "cam-01") as first_camera,
        SimulatedCamera(broker, root / "spool-2", "cam-02") as second_camera,
        closing(SiteFolder(root)) as site,
    ):
        bus = {"url": broker.url, "device": DEVICE, "username": "line", "password": "hunter2"}
        site.configure(
            ROUTES,
            [{"id": name, "uri": name} for name in ("trays", "colour")],
            bus=bus | {"stateEverySecs": 0.2, "metricsEverySecs": 0.5},
            publish={"confirmationTimeoutSecs": 60, "maxAttempts": 1, "outboxCapacity": 50},
        )
        with Peer(broker) as first:
            retained = Message("InspectRequest", picture(seed=999), "opaque")
            first.send("inspect/retained", retained, retain=True)
            first.send(f"{OWN}/cmd/pause", Message("pause", {}), retain=True).wait_for_publish()
            site.start()
            config = eventually(lambda: first.bodies(f"{OWN}/cfg"))[0]["config"]
        cameras = {"by-sidecar": first_camera, "by-status": second_camera}
        yield SimpleNamespace(root=root, broker=broker, site=site, config=config, cameras=cameras)
        site.stop()
    assert "hunter2" not in site.log.read_text()
    assert "Traceback" not in site.log.read_text()


@pytest.fixture
def peer(plant):
    """It hears no result of an earlier test, whose reply may have come first."""
    unpublished = ["RESULT_COMMITTED", "PUBLISH_PENDING"]
    eventually(lambda: not plant.site.client.get_queue(states=unpublished).jobs)
    with Peer(plant.broker) as listening:
        eventually(lambda: listening.payloads(f"{OWN}/state"))
        yield listening


def results(peer, route, at_least=0):
    topic = f"{OWN}/{route}/app/inference/result"
    eventually(lambda: len(peer.payloads(topic)) >= at_least)
    return peer.bodies(topic)


def counts(peer, route):
    return peer.command("get-queue", route)["result"]["counts"]


def scene(seed):
    buffer = io.BytesIO()
    render_tray(seed, foreign=seed % 3 == 0, size=(320, 240)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def reference(path, image):
    return {"relativePath": path, "sha256": hashlib.sha256(image).hexdigest(), "bytes": len(image)}


def drop(plant, prefix, count):
    names = [f"{prefix}-{number}.png" for number in range(count)]
    for name in names:
        plant.site.drop(name, picture(), "burst")
    return set(names)


def archived(plant):
    return {path.name for path in plant.site.done("burst").glob("*.png")}


def test_retained_triggers_and_commands_are_ignored(peer):
    assert peer.trigger("inspect/a", picture(seed=1))["decision"]["outcome"] == "CLEAR"
    jobs = peer.command("get-queue", "adhoc", states=["COMPLETED", "READY"])["result"]["jobs"]
    retained = hashlib.sha256(picture(seed=999)).hexdigest()
    assert retained not in [job["source"]["sha256"] for job in jobs]


@pytest.mark.parametrize("route", ["by-sidecar", "by-status"])
def test_each_capture_gets_one_result_whatever_becomes_of_its_hint(plant, peer, route):
    random, camera = Random(route), plant.cameras[route]
    records = [camera.capture(scene(n), sidecar=route == "by-sidecar") for n in range(30)]
    hints = [record for record in records for _ in range(random.choice([0, 1, 2]))]
    random.shuffle(hints)
    for hint in hints:
        camera.announce(hint)
    eventually(lambda: counts(peer, route) == {"COMPLETED": 30})
    for hint in hints:
        camera.announce(hint)
    camera.questions.clear()
    eventually(lambda: sum("cursor" not in question for question in camera.questions) >= 2)

    assert counts(peer, route) == {"COMPLETED": 30}
    heard = results(peer, route, 30)
    by_capture = {result["source"]["captureId"]: result for result in heard}
    assert len(heard) == len(by_capture) == 30
    for number, record in enumerate(records):
        result = by_capture[record["captureId"]]
        assert result["decision"]["pass"] == (number % 3 != 0)
        assert result["source"]["sha256"] == record["image"]["sha256"]
        assert result["source"]["correlationId"] == record["correlationId"]
        assert (plant.root / "done" / route / result["source"]["relativePath"]).exists()


def test_a_hint_is_enough_but_only_if_the_file_bears_it_out(plant, peer):
    elsewhere = plant.root / "elsewhere.jpg"
    elsewhere.write_bytes(scene(2))
    with SimulatedCamera(plant.broker, plant.root / "spool-3", "cam-03") as camera:
        false, true = (camera.capture(scene(n), sidecar=False) for n in (2, 4))
        for lie in (
            {"sha256": "0" * 64},
            {"relativePath": "../../elsewhere.jpg"},
            {"relativePath": "missing.jpg", "absolutePath": str(elsewhere)},
            {"bytes": "many"},
        ):
            camera.announce(false | {"image": false["image"] | lie})
        camera.announce(true)
        eventually(lambda: counts(peer, "by-hint") == {"COMPLETED": 1})
    assert [r["source"]["captureId"] for r in results(peer, "by-hint", 1)] == [true["captureId"]]


def test_every_form_of_trigger_is_answered_and_published(plant, peer):
    original, image = plant.root / "shared/lot 7/prüfung.png", picture(RED, seed=2)
    original.parent.mkdir()
    original.write_bytes(image)
    bodies = picture(seed=3), {"image": picture(seed=4)}, reference(r"lot 7\./prüfung.png", image)

    replies = [peer.trigger("inspect/a", body) for body in bodies]

    assert [reply["decision"]["outcome"] for reply in replies] == ["CLEAR", "CLEAR", "FAIL"]
    assert [reply["source"]["kind"] for reply in replies] == ["inline", "inline", "reference"]
    assert replies[2]["source"]["relativePath"] == "lot 7/prüfung.png"
    assert results(peer, "adhoc", 3) == replies
    eventually(lambda: counts(peer, "adhoc").keys() == {"COMPLETED"})
    assert peer.trigger("inspect/again", bodies[0]) == replies[0]
    results(peer, "adhoc", 4)
    first, *_, again = peer.payloads(f"{OWN}/adhoc/app/inference/result")
    assert again == first
    assert original.read_bytes() == image


def test_a_bad_trigger_gets_its_reason_in_a_reply_and_an_event(plant, peer):
    image, shared = picture(seed=5), plant.root / "shared"
    (shared / "real.png").write_bytes(image)
    (shared / "link.png").symlink_to("real.png")
    (shared / "folder").mkdir()
    os.mkfifo(shared / "pipe.png")
    cases = [
        ({"hello": 1}, "MALFORMED_BODY"),
        (b"", "EMPTY_BODY"),
        (bytes(2**16 + 1), "INLINE_TOO_LARGE"),
        (reference("real.png", image) | {"bytes": 1}, "SIZE_MISMATCH"),
        (reference("real.png", image) | {"sha256": "0" * 64}, "DIGEST_MISMATCH"),
        (reference("", image), "MALFORMED_RELATIVE_PATH"),
        (reference("a\0.png", image), "MALFORMED_RELATIVE_PATH"),
        (reference(str(shared / "real.png"), image), "ABSOLUTE_PATH"),
        (reference("../shared/real.png", image), "PATH_ESCAPE"),
        (reference("gone.png", image), "MISSING"),
        (reference("link.png", image), "SYMLINK"),
        (reference("folder", image), "DIRECTORY"),
        (reference("pipe.png", image), "NOT_REGULAR_FILE"),
    ]
    codes = [code for _, code in cases]

    assert [peer.trigger("inspect/a", body)["error"]["code"] for body, _ in cases] == codes
    peer.send("inspect/a", b'{"plain": "json"}')

    topic = f"{OWN}/adhoc/evt/warning/input-rejected"
    eventually(lambda: len(peer.payloads(topic)) > len(cases))
    reasons = [event["context"]["reason"] for event in peer.bodies(topic)]
    assert reasons == [*codes, "MALFORMED_BODY"]


def test_an_undecodable_image_is_a_failed_result(peer):
    reply = peer.trigger("inspect/a", b"not an image")
    assert (reply["status"], reply["decision"]["outcome"]) == ("FAILED", "HOLD")
    assert reply["error"]["code"] == "IMAGE_UNDECODABLE"
    assert results(peer, "adhoc", 1) == [reply]


def test_no_reply_goes_where_it_could_pass_for_something_else(peer):
    targets = (
        f"{OWN}/by-hint/app/inference/result",
        "ecv1/plc/valve/cmd/open",
        "inspect/loop",
        "a/#",
    )
    for seed, target in enumerate(targets, 10):
        peer.send("inspect/a", Message("x", picture(seed=seed), "opaque", reply_to=target))
        peer.send(f"{OWN}/cmd/ping", Message("ping", {}, reply_to=target))
    results(peer, "adhoc", len(targets))
    assert peer.trigger("inspect/a", picture(seed=20))["status"] == "SUCCEEDED"
    assert not [topic for topic, _ in peer.packets if topic in targets]


def test_triggers_for_a_paused_route_are_answered_after_resume(peer):
    assert peer.command("pause", "adhoc")["result"] == {"paused": True, "routes": ["adhoc"]}
    requests = [Message("x", picture(seed=seed), "opaque") for seed in range(100, 130)]
    replies = [peer.request("inspect/a", request) for request in requests]
    assert peer.command("status", "adhoc")["result"]["instances"][0]["attributes"]["paused"]
    assert results(peer, "adhoc") == []
    assert peer.command("resume", route="adhoc")["ok"]
    assert len({reply()["inferenceId"] for reply in replies}) == len(requests)


def test_a_disabled_route_refuses_triggers(peer):
    verb = "set-route-activation-override"
    answer = peer.command(verb, "adhoc", enabled=False)["result"]
    assert answer == {"route": "adhoc", "configured": True, "override": False, "effective": False}
    assert peer.trigger("inspect/a", picture(seed=6))["error"]["code"] == "CONFLICT"
    assert peer.command(verb, instance="adhoc", enabled=None)["result"]["effective"]


def test_every_verb_answers(peer):
    page = peer.command("get-models", max=1)["result"]
    (model,) = peer.command("get-models", cursor=page["nextCursor"])["result"]["models"]
    arguments = {
        "preload-model": {"id": model["id"], "digest": model["digest"]},
        "evict-model": {"digest": model["digest"]},
        "set-route-activation-override": {"route": "burst", "enabled": None},
    }
    order = sorted(VERBS, key=lambda verb: verb == "evict-model")
    replies = {verb: peer.command(verb, **arguments.get(verb, {})) for verb in order}
    assert {verb: reply["error"] for verb, reply in replies.items() if not reply["ok"]} == {}

    described = replies["describe"]["result"]
    assert [command["verb"] for command in described["commands"]] == sorted(VERBS)
    offer = {key: described[key] for key in ("commands", "panels")}
    text = json.dumps(offer, sort_keys=True, separators=(",", ":"))
    assert described["digest"] == f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
    typed = Message("get-queue", {"verb": "get-queue", "payload": {"route": "burst"}}, "command")
    assert peer.request(f"{OWN}/cmd/get-queue", typed)()["result"]["route"] == "burst"


@pytest.mark.parametrize(
    ("verb", "on", "arguments", "code"),
    [
        ("no/such", None, {}, "UNKNOWN_VERB"),
        ("get-queue", None, {"max": 0}, "BAD_ARGS"),
        ("get-queue", None, {"states": ["NAPPING"]}, "BAD_ARGS"),
        ("get-queue", None, {"cursor": "nonsense"}, "BAD_ARGS"),
        ("get-queue", "adhoc", {"instance": "burst"}, "BAD_ARGS"),
        ("get-models", "adhoc", {}, "BAD_ARGS"),
        ("pause", None, {"rout": "adhoc"}, "BAD_ARGS"),
        ("pause", "nowhere", {}, "NOT_FOUND"),
        ("status", "nowhere", {}, "NOT_FOUND"),
        ("preload-model", None, {}, "BAD_ARGS"),
        ("preload-model", None, {"id": "nothing"}, "NOT_FOUND"),
        ("set-route-activation-override", None, {"enabled": False}, "BAD_ARGS"),
    ],
)
def test_a_bad_command_gets_its_code(plant, verb, on, arguments, code):
    with Peer(plant.broker) as peer:
        reply = peer.command(verb, on, **arguments)
    assert (reply["ok"], reply["error"]["code"]) == (False, code)


def test_a_command_whose_header_names_another_verb_does_nothing(peer):
    peer.send(f"{OWN}/cmd/pause", Message("ping", {}, reply_to="mismatch"))
    assert not peer.command("get-queue")["result"]["scheduler"]["paused"]
    assert not peer.payloads("mismatch")


def test_the_site_reports_its_state_metrics_and_configuration_without_secrets(plant, peer):
    peer.send(f"ecv1/{DEVICE}/_bcast/cmd/republish-cfg", Message("republish-cfg", {}))
    assert eventually(lambda: peer.bodies(f"{OWN}/cfg")) == [{"config": plant.config}]
    assert peer.command("get-configuration")["result"] == {"config": plant.config}
    assert plant.config["bus"]["password"] == "***"

    instances = peer.bodies(f"{OWN}/state")[-1]["instances"]
    assert [(each["state"], each["connected"]) for each in instances] == [("ONLINE", True)] * 5
    queue = eventually(lambda: peer.bodies(f"{OWN}/metric/ImageProcessorQueue"))[-1]
    units = {m["Name"]: m["Unit"] for m in queue["_aws"]["CloudWatchMetrics"][0]["Metrics"]}
    assert (units["queued"], units["oldestAgeSecs"]) == ("Count", "Seconds")
    assert (queue["coreName"], queue["queued"]) == (DEVICE, 0.0)


def test_a_fresh_decision_is_mirrored(plant, peer):
    drop(plant, "fresh", 1)
    (signal_,) = eventually(lambda: peer.bodies(f"{OWN}/burst/data/line/pass"))
    assert signal_["signal"] == {"id": "line/pass"}
    assert [(s["value"], s["quality"]) for s in signal_["samples"]] == [(True, "GOOD")]


def test_a_broker_killed_in_a_burst_and_brought_back_empty_loses_nothing(plant, peer):
    names = drop(plant, "early", 60)
    results(peer, "burst", 5)
    plant.broker.kill()
    stranded = drop(plant, "late", 120)
    client = plant.site.client
    eventually(lambda: "publish-backlog" in [alarm.type for alarm in client.status().alarms])
    waiting = client.get_queue(route="burst", states=["PUBLISH_PENDING"], max=500).jobs
    unconfirmed = {job.source.relative_path for job in waiting} | stranded
    assert all((plant.site.spool("burst") / name).exists() for name in unconfirmed)

    # The site waits, so that a subscriber is there before anything is sent to the empty broker.
    (scheduler,) = plant.site.actors("SchedulerActor")
    scheduler.suspend()
    plant.broker.start()
    with Peer(plant.broker) as later:
        scheduler.resume()
        eventually(lambda: archived(plant) >= names | stranded)
        assert later.trigger("inspect/a", picture(seed=7))["status"] == "SUCCEEDED"
        heard = results(later, "burst")
        mirrored = later.payloads(f"{OWN}/burst/data/#")
    assert {result["source"]["relativePath"] for result in heard} >= unconfirmed
    assert len(mirrored) <= len(heard) - len(waiting)
    topic = f"{OWN}/burst/app/inference/result"
    distinct = {*peer.payloads(topic), *later.payloads(topic)}
    versions = Counter(peer.format.decode(payload).body["inferenceId"] for payload in distinct)
    assert set(versions.values()) == {1}


def test_a_result_that_is_never_acknowledged_keeps_its_file_until_a_retry(plant, peer):
    document = json.loads(plant.site.file.read_text())
    document["publish"]["confirmationTimeoutSecs"] = 3
    plant.site.configure(**document).client.reload()
    plant.broker.process.send_signal(signal.SIGSTOP)
    (name,) = drop(plant, "unheard", 1)
    plant.site.wait_for_state("PUBLISH_EXHAUSTED")
    plant.broker.process.send_signal(signal.SIGCONT)

    (event,) = eventually(lambda: peer.bodies(f"{OWN}/burst/evt/critical/publish-exhausted"))
    assert (plant.site.spool("burst") / name).exists()
    returned = peer.command("retry-publication")["result"]["returned"]
    assert returned == [event["context"]["inferenceId"]]
    eventually(lambda: name in archived(plant))
