"""The site files in routes/, changed in nothing but the broker's port."""

import json
import subprocess
from pathlib import Path

import pytest

from clearline.bus.formats import Message
from clearline.demo.model import write_demo_bundle
from clearline.demo.scenes import render_tray
from tests.support.broker import OWN, Broker, Peer
from tests.support.camera import SimulatedCamera
from tests.support.programs import program
from tests.support.waiting import eventually

ROUTES = Path(__file__).parents[2] / "routes"


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path) as running:
        yield running


@pytest.fixture
def install(tmp_path, broker, site):
    def copy(name):
        write_demo_bundle(tmp_path / "model")
        site.file = tmp_path / name
        site.file.write_text((ROUTES / name).read_text().replace(":1883", f":{broker.port}"))
        return site

    return copy


def photograph(path, seed, foreign=False):
    path.parent.mkdir(exist_ok=True)
    render_tray(seed, foreign=foreign, size=(1280, 960)).save(path, quality=95)
    return path


def test_the_marker_folder_needs_no_broker(tmp_path, install):
    photograph(tmp_path / "inbox/part.jpg", 1).with_suffix(".jpg.done").touch()
    unfinished = photograph(tmp_path / "inbox/unfinished.jpg", 2)
    install("marker-folder.toml").run_until_idle()
    evidence = json.loads((tmp_path / "done/part.jpg.inference.json").read_text())
    assert evidence["result"]["decision"]["outcome"] == "CLEAR"
    assert list((tmp_path / "inbox").iterdir()) == [unfinished]


def test_the_camera_route_publishes_mirrors_and_archives(tmp_path, broker, install):
    (tmp_path / "spool/cam-01").mkdir(parents=True)
    image = photograph(tmp_path / "tray.jpg", 1).read_bytes()
    with Peer(broker) as peer, SimulatedCamera(broker, tmp_path / "spool") as camera:
        site = install("camera.toml").start()
        camera.announce(camera.capture(image))
        eventually(lambda: list(site.done("cam-01").rglob("*.jpg")))
        site.stop()
        eventually(lambda: peer.bodies(f"{OWN}/state")[-1] == {"status": "STOPPED"})
        (result,) = peer.bodies(f"{OWN}/line-clear/app/inference/result")
        signals = peer.bodies(f"{OWN}/line-clear/data/line/+")
    assert result["source"]["cameraId"] == "cam-01"
    assert [signal["samples"][0]["value"] for signal in signals] == [True, "CLEAR"]


def test_mosquittos_own_tools_get_a_decision_and_a_crash_loses_no_request(
    tmp_path, broker, install
):
    (tmp_path / "shared").mkdir()
    address = "-h", "127.0.0.1", "-p", str(broker.port), "-q", "1"
    results = f"{OWN}/adhoc/app/inference/result"
    subscribe = program("mosquitto_sub", required=True), *address, "-c", "-i", "hmi", "-t", results
    publish = program("mosquitto_pub", required=True), *address, "-t", "inspect/request", "-f"
    good, bad = photograph(tmp_path / "good.jpg", 1), photograph(tmp_path / "bad.jpg", 2, True)
    assert good.stat().st_size > 2**16

    with Peer(broker, "json") as peer:
        site = install("trigger.toml").start()
        subprocess.run([*subscribe, "-E"], check=True)
        subprocess.run([*publish, good], check=True)
        heard = subprocess.check_output([*subscribe, "-C", "1", "-W", "60"])
        assert json.loads(heard)["decision"]["outcome"] == "CLEAR"

        assert peer.command("pause")["ok"]
        waiting = peer.request("inspect/request", Message(None, {"image": bad.read_bytes()}))
        assert peer.command("ping")["ok"]
        site.kill()
        eventually(lambda: peer.bodies(f"{OWN}/state")[-1].get("reason") == "CONNECTION_LOST")
        meanwhile = peer.request("inspect/request", Message(None, {"image": good.read_bytes()}))

        site.start()
        assert peer.command("resume")["ok"]
        assert not waiting()["decision"]["pass"]
        assert meanwhile()["inferenceId"] == json.loads(heard)["inferenceId"]
