"""Background pipelines on a real site, from files and from a real RTSP server."""

import json
import subprocess
import sys

import numpy as np
from onnx import helper

from tests.support.archives import refused
from tests.support.bundle_json import adder, colour_classifier, graph_of, port, write_bundle_json
from tests.support.faults import ALWAYS, BLUE, GREEN, RED, Faults, burst
from tests.support.pictures import picture
from tests.support.rtsp import PASSWORD, RtspServer, camera
from tests.support.waiting import eventually

STARTER = """
import sys, clearline
with clearline.connect(sys.argv[1]) as site:
    print(site.pipelines.start(sys.argv[2], sys.argv[3]))
"""


def best_class(latest):
    return latest and latest.result["result"]["classes"][0]["label"]


def ended(pipelines, number):
    eventually(lambda: pipelines.status(number).done)
    return pipelines.status(number)


def mirror(directory, side):
    """Its raw output is the picture that it is given."""
    options = {"layout": "NHWC", "color": "RGB", "resize": "stretch"}
    inputs = {"picture": port("uint8", [1, side, side, 3], [0], "image", **options)}
    outputs = {"copy": port("uint8", [1, side, side, 3], [0])}
    graph = graph_of([helper.make_node("Identity", ["picture"], ["copy"])], inputs, outputs)
    return write_bundle_json(directory, graph, inputs=inputs, outputs=outputs)


def test_a_pipeline_outlives_its_script_its_server_its_actor_and_the_scheduler(site, tmp_path):
    site.configure().start()
    bundle, pipelines = colour_classifier(tmp_path / "hues"), site.client.pipelines
    with RtspServer(tmp_path) as server:
        with camera(server.url(), rate=10):
            script = [sys.executable, "-c", STARTER, site.file, bundle, server.url()]
            number = int(subprocess.run(script, capture_output=True, check=True).stdout)
            first = eventually(lambda: pipelines.result(number))
            assert best_class(first) == "green" and first.source_timestamp_us > 0
            assert pipelines.result(number, after=first.sequence + 10**6) is None
            with refused("CONFLICT", f"busy: pipeline {number}"):
                site.client.unload_model("hues")
            site.wait_for_state("COMPLETED", len(burst(site, range(20))))
            server.stop()
        eventually(lambda: pipelines.status(number).last_error)
        listing = site.command("pipeline", "list").stdout
        assert "reconnecting" in listing and "rtsp://***@127.0.0.1" in listing

        server.start()
        with camera(server.url(), pixels=np.full((96, 128, 3), RED, np.uint8), rate=10):
            eventually(lambda: best_class(pipelines.result(number)) == "red")
            assert pipelines.status(number).reconnects > 0
            for kind in ("Streams", "SchedulerActor"):
                seen = pipelines.result(number).sequence
                [actor] = site.actors(kind)
                actor.kill()
                assert pipelines.result(number).sequence >= seen
                eventually(lambda seen=seen: pipelines.result(number, after=seen + 5))
            with refused("CONFLICT", "busy"):
                site.client.unload_model("hues")
            stopped = pipelines.stop(number)

    printed = site.command("pipeline", "result", number).stdout
    assert (stopped.done, stopped.last_error) == (True, None)
    assert json.loads(printed)["sequence"] == stopped.sequence
    holding = files_with(PASSWORD, site.directory / "state")
    assert [(path.name, path.stat().st_mode & 0o777) for path in holding] == [(str(number), 0o600)]
    assert PASSWORD not in listing + printed + site.log.read_text()
    site.client.unload_model("hues")
    pipelines.destroy(number)
    assert pipelines.list() == [] and not holding[0].exists()


def files_with(text, folder):
    return [p for p in folder.rglob("*") if p.is_file() and text.encode() in p.read_bytes()]


def test_a_pipeline_ends_at_its_limit_or_its_error_and_harms_no_other(site, tmp_path):
    faults = Faults(tmp_path)
    site.configure().start(env=faults.env)
    pipelines, colour = site.client.pipelines, tmp_path / "colour"
    green, blue, broken = (tmp_path / f"{name}.png" for name in ("green", "blue", "broken"))
    green.write_bytes(picture(GREEN))
    blue.write_bytes(picture(BLUE))
    broken.write_bytes(picture()[:100])
    endless = pipelines.start(colour, green, limit=10**9, interval_ms=200)

    number = int(site.command("pipeline", "start", colour, green, "--limit", 3).stdout)
    assert ended(pipelines, number).sequence == 3
    latest = pipelines.result(number)
    assert (best_class(latest), latest.result["decision"]["outcome"]) == ("green", "CLEAR")
    assert pipelines.result(number, after=2) == latest and not pipelines.result(number, after=3)
    pipelines.restart(number)
    assert ended(pipelines, number).sequence == 6

    raw = ended(pipelines, pipelines.start(mirror(tmp_path / "small", 8), green))
    copy = pipelines.result(raw.id).result["outputs"]["copy"]
    pixels = np.frombuffer(bytes.fromhex(copy["data_hex"]), np.uint8).reshape(copy["shape"])
    assert raw.sequence == 1 and np.allclose(pixels, GREEN, atol=40)

    faults.arm("run", *["kill"] * ALWAYS)
    for bundle, source, code in [
        (mirror(tmp_path / "large", 90), green, "RESULT_TOO_LARGE"),
        (colour, broken, "IMAGE_UNDECODABLE"),
        (colour, blue, "CELL_LOST"),
    ]:
        failed = ended(pipelines, pipelines.start(bundle, source))
        assert failed.last_error.startswith(code) and pipelines.result(failed.id) is None
    faults.arm("run")
    seen = pipelines.status(endless).sequence
    eventually(lambda: pipelines.result(endless, after=seen))

    before = pipelines.list()
    for bundle, source, keys, code in [
        (colour, f"rtsp://line:{PASSWORD}/x@127.0.0.1/", {}, "SOURCE_INVALID"),
        (colour, f"line:{PASSWORD}@127.0.0.1/camera", {}, "INPUT_MISSING"),
        (colour, green, {"interval_ms": 60_001}, "BAD_ARGS"),
        (adder(tmp_path / "adder"), green, {}, "MODEL_TAKES_NO_IMAGE"),
        (99, green, {}, "HANDLE_UNKNOWN"),
    ]:
        with refused(code) as raised:
            pipelines.start(bundle, source, **keys)
        assert PASSWORD not in str(raised.value)
    assert len(pipelines.list()) == len(before)
    with refused("NOT_FOUND"):
        pipelines.result(99)
