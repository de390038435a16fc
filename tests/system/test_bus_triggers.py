"""Triggers that arrive before their model does, and triggers that arrive twice."""

import json

from clearline.bus.formats import Message
from tests.support.broker import DEVICE, OWN, Broker, Peer
from tests.support.graphs import colour_bundle
from tests.support.pictures import picture
from tests.support.sites import trigger_route
from tests.support.waiting import eventually

RED = (255, 0, 0)
MIRROR = {"decisionSignals": [{"id": "pass", "value": "$.decision.pass"}]}


def test_a_trigger_waits_for_a_missing_model_and_a_repeat_moves_the_mirror(site):
    route = trigger_route(source={"subscribe": ["inspect"]}, outputs=MIRROR)
    with Broker(site.directory) as broker, Peer(broker) as peer:
        uri = f"https://127.0.0.1:{broker.port}/m.tar?key=hunter2"
        far = {"id": "far", "uri": uri, "digest": f"sha256:{0:064}"}
        models = [{"id": "colour", "uri": "late"}, far]
        bus, quickly = {"url": broker.url, "device": DEVICE}, {"maxRetryBackoffSecs": 0.2}
        site.configure([route], models, bus=bus, scheduler=quickly).start()
        reply = peer.request("inspect", Message("x", picture(RED), "opaque"))
        assert "hunter2" not in json.dumps(peer.command("get-models"))
        assert "BUNDLE_NOT_FOUND" in site.route_status("adhoc").detail
        colour_bundle(site.directory / "written").rename(site.directory / "late")
        assert reply()["decision"]["outcome"] == "FAIL"

        for done, image in enumerate([picture(), picture(RED)], 1):
            site.wait_for_state("COMPLETED", done)
            peer.trigger("inspect", image)
        eventually(lambda: len(peer.payloads(f"{OWN}/adhoc/data/#")) == 3)
        mirrored = [body["samples"][0]["value"] for body in peer.bodies(f"{OWN}/adhoc/data/#")]
    assert mirrored == [False, True, False]
    assert "hunter2" not in site.log.read_text()
