"""`clearline infer` as users call it, and the live reader against a real RTSP server."""

import hashlib
import json
import os
import signal
import threading
import time
from base64 import b64encode
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from subprocess import PIPE, Popen

import av.logging
import numpy as np
import pytest
from PIL import Image

from clearline.errors import ClearlineError
from clearline.sources.frames import LiveFrames
from clearline.vision.decode import decode
from tests.support.bundle_json import adder, colour_classifier
from tests.support.cli import COMMAND, clearline, clearline_here
from tests.support.graphs import anomaly_bundle, colour_bundle, segmentation_bundle
from tests.support.pictures import encode, picture
from tests.support.rtsp import PASSWORD, RtspServer, camera
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def no_site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("CLEARLINE_SITE", raising=False)


@pytest.fixture
def server(tmp_path):
    with RtspServer(tmp_path) as running:
        yield running


def records(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def infer(*arguments):
    return records(clearline_here("infer", *arguments))


def test_the_street_scene_has_the_vendors_three_people(data):
    folder = data / "espdl"
    arguments = "--count", 2, "--mode", "dual", "--annotate", "drawn"
    first, second = infer(folder / "bundle.json", folder / "pedestrian.jpg", *arguments)

    published = json.loads((folder / "expected.json").read_text())["published"]
    found = sorted(first["result"]["detections"], key=lambda one: one["box"])
    for ours, theirs in zip(found, published, strict=True):
        assert ours["box"] == pytest.approx(theirs["box"], abs=8)
        assert ours["score"] == pytest.approx(theirs["score"], abs=0.03)
    assert (
        first.items()
        >= {
            "schema": 1,
            "event": "inference",
            "model_id": "street-people",
            "model_version": "1.0",
            "model_handle": 1,
            "sequence": 0,
            "frame": None,
            "stale_frames_dropped": 0,
            "decode_errors": 0,
        }.items()
    )
    assert first["transforms"]["input"]["crop_width"] == 640
    stages = "input", "inference", "output", "elapsed", "preprocess", "postprocess"
    assert set(first["timings"]) == {f"{stage}_us" for stage in stages} | {
        "postprocess_ms",
        "call_ms",
        "decode_ms",
    }
    assert first["timings"]["decode_ms"] > second["timings"]["decode_ms"] == 0
    assert (second["sequence"], second["result"]) == (1, first["result"])
    assert [first["annotated"], second["annotated"]] == [
        "drawn/pedestrian.png",
        "drawn/pedestrian-1.png",
    ]
    left, top, _, bottom = found[0]["box"]
    edge = np.asarray(Image.open(first["annotated"]))[top + 5 : bottom - 5, left + 1]
    assert len(np.unique(edge, axis=0)) == 1


@pytest.mark.parametrize("length", [1024, 1025])
def test_a_map_names_each_input_and_raw_tensors_are_spelled_out(tmp_path, length):
    values = np.arange(length, dtype=np.int32)
    Path("in").mkdir()
    values.tofile("in/première.bin")
    names = {"a": "première.bin", "b": str(tmp_path / "in/première.bin")}
    Path("in/map.json").write_text(json.dumps(names, ensure_ascii=False), "utf-8-sig")

    (record,) = infer(adder(tmp_path / "adder", length), "in/map.json")

    total = (2 * values).tobytes()
    spelled = (
        ("hex", total.hex()) if length == 1024 else ("sha256", hashlib.sha256(total).hexdigest())
    )
    port = {"dtype": "int32", "shape": [length], "exponents": [0], "bytes": 4 * length}
    tensor = port | dict(zip(("encoding", "data"), spelled, strict=True))
    assert record["result"] == {"kind": "raw", "tensors": {"sum": tensor}}


def test_a_bad_picture_in_a_folder_is_reported_and_the_rest_go_on(tmp_path):
    Path("line/late").mkdir(parents=True)
    Path("line/a.PNG").write_bytes(picture())
    Path("line/b.jpg").write_bytes(picture(format="JPEG")[:-40])
    Path("line/notes.txt").write_text("not a picture")
    Path(os.fsdecode(b"line/late/caf\xe9.png")).write_bytes(picture((255, 0, 0)))

    done = clearline("infer", colour_bundle(tmp_path / "colours"), "line", expect=1)

    assert "IMAGE_UNDECODABLE: line/b.jpg" in done.stderr
    assert [
        (
            one["source"],
            one["result"]["classes"][0]["label"],
            one["decision"]["outcome"],
            one["decode_errors"],
        )
        for one in records(done)
    ] == [
        ("line/a.PNG", "green", "CLEAR", 0),
        ("line/late/caf%E9.png", "red", "FAIL", 1),
    ]


@pytest.mark.parametrize("build", [segmentation_bundle, anomaly_bundle])
def test_annotation_tints_what_the_model_marked(tmp_path, build):
    pixels = np.full((200, 200, 3), (0, 90, 0), np.uint8)
    pixels[100:, 100:] = (200, 90, 90)
    Path("line/drawn").mkdir(parents=True)
    Path("line/part.png").write_bytes(encode(pixels))
    Path("line/drawn/part.png").write_bytes(b"someone's file")

    (record,) = infer(build(tmp_path / "model"), "line", "--annotate", "line/drawn")

    drawn = np.asarray(Image.open(record["annotated"]))
    assert (drawn[150, 150] != pixels[150, 150]).any()
    assert Path("line/drawn/part.png").read_bytes() == b"someone's file"


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["colours", "absent.png"], 1, "INPUT_MISSING"),
        (["colours", "colours"], 2, "no pictures"),
        (["adder", "colours/model.bin"], 2, "not a JSON map"),
        (["adder", "stream:camera0"], 2, "one input is an image"),
        (["7", "absent.png"], 1, "HANDLE_UNKNOWN"),
        (["colours", "stream:camera9999"], 1, "STREAM_UNAVAILABLE: stream:camera9999: No such"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(tmp_path, arguments, status, cause):
    colour_classifier(tmp_path / "colours")
    adder(tmp_path / "adder")
    assert cause in clearline_here("infer", *arguments, expect=status).stderr


@pytest.mark.parametrize("codec", ["mjpeg", "h264", "hevc"])
def test_a_live_stream_is_judged_frame_by_frame(tmp_path, server, codec):
    with camera(server.url(), codec):
        done = clearline("infer", colour_bundle(tmp_path / "colours"), server.url(), "--count", 3)

    assert [one["decision"]["outcome"] for one in records(done)] == ["CLEAR"] * 3
    assert PASSWORD not in done.stdout + done.stderr
    first, _, last = records(done)
    assert last["source"] == f"rtsp://***@127.0.0.1:{server.port}/camera"
    assert last["frame"].items() >= {"width": 128, "height": 96, "codec": codec}.items()
    assert first["frame"]["timestamp_us"] < last["frame"]["timestamp_us"] < time.time() * 1e6
    assert last["timings"]["source_latency_ms"] >= last["timings"]["call_ms"]
    assert last["decode_errors"] == 0


@pytest.mark.parametrize("codec", ["mjpeg", "h264"])
def test_a_slow_reader_gets_the_newest_frame_and_a_count_of_the_rest(server, codec):
    with camera(server.url(), codec), LiveFrames(server.url(), max_age_ms=0) as frames:
        _, first = islice(frames, 2)
        dropped = frames.dropped
        eventually(lambda: frames.dropped >= dropped + 6)
        (later,) = islice(frames, 1)
    assert later.info.rtp_timestamp - first.info.rtp_timestamp >= 6 * 3000


def test_a_frame_that_has_grown_old_is_dropped(server):
    with camera(server.url(), "mjpeg", rate=2), LiveFrames(server.url(), max_age_ms=100) as frames:
        eventually(lambda: frames.dropped)
        time.sleep(0.15)
        asked = time.monotonic()
        (frame,) = islice(frames, 1)
    assert frame.born >= asked - 0.1


def spoil(data):
    """Sound headers, and then half a picture."""
    return data[: len(data) // 2].ljust(len(data), b"\xff")


NOISE = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)


def test_four_bad_frames_are_skipped_and_the_fifth_in_a_row_fails(server, monkeypatch):
    # Spoilt as they are opened, since which frames are dropped before that is a matter of timing.
    fates = iter(([spoil] * 4 + [bytes]) * 2 + [spoil] * 5)
    monkeypatch.setattr("clearline.sources.frames.decode", lambda data: decode(next(fates)(data)))
    with (
        camera(server.url(), "mjpeg", NOISE),
        LiveFrames(server.url(), max_age_ms=0, silence=90) as frames,
    ):
        assert [frames.decode_errors for _ in islice(frames, 2)] == [4, 8]
        with pytest.raises(ClearlineError, match="STREAM_UNDECODABLE"):
            next(iter(frames))
    assert frames.decode_errors == 13


def test_frames_built_on_a_damaged_one_are_withheld_until_a_key_frame(server):
    def damage(number, data):
        return spoil(data) if number % 20 == 10 else data

    with camera(server.url(), "h264", NOISE, 30, damage), LiveFrames(server.url()) as frames:
        errors = [
            np.abs(frame.pixels.mean(2) - NOISE.mean(2)).mean() for frame in islice(frames, 22)
        ]
    assert frames.decode_errors
    assert max(errors) < 25


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_a_reader_reconnects_after_silence_and_after_a_restart(server, caplog):
    with LiveFrames(server.url(), reconnect=True, silence=1) as frames:
        with camera(server.url()):
            assert next(iter(frames))
            with frozen(server):
                eventually(lambda: frames.last_error == "it has gone silent")
            eventually(lambda: frames.last_error is None)
            server.stop()
        eventually(lambda: frames.last_error == "Connection refused")
        restarted = time.monotonic()
        server.start()
        with camera(server.url()):
            assert next(iter(frames)).born > restarted
    assert frames.reconnects >= 2
    assert "retrying" in caplog.text and PASSWORD not in caplog.text


def test_without_reconnecting_a_lost_stream_is_an_error(server):
    with camera(server.url()), LiveFrames(server.url()) as frames:
        assert next(iter(frames))
        server.stop()
        with pytest.raises(ClearlineError, match="STREAM_UNAVAILABLE"):
            list(frames)


def test_closing_releases_a_reader_that_waits_on_a_silent_server(server):
    with frozen(server):
        frames = LiveFrames(server.url(), silence=3600)
        threading.Timer(0.05, frames.close).start()
        assert list(frames) == []


def test_a_refused_password_reaches_no_error_and_no_log(server, caplog, capfd):
    caplog.set_level(1)
    av.logging.set_level(av.logging.TRACE)
    try:
        with (
            LiveFrames(server.url(password="wr0ng")) as frames,
            pytest.raises(ClearlineError, match="401") as caught,
        ):
            list(frames)
    finally:
        av.logging.set_level(None)
    said = f"{caught.value} {caught.value.__context__} {caplog.text} {capfd.readouterr()}"
    assert "wr0ng" not in said and b64encode(b"line:wr0ng").decode() not in said


@pytest.mark.parametrize(
    "leave", [lambda run: run.send_signal(signal.SIGINT), lambda run: run.stdout.close()]
)
def test_an_endless_run_ends_quietly_on_ctrl_c_or_a_closed_pipe(tmp_path, server, leave):
    command = [*COMMAND, "infer", colour_classifier(tmp_path / "colours"), server.url()]
    with camera(server.url()), Popen(command, stdout=PIPE, stderr=PIPE) as run:
        assert json.loads(run.stdout.readline())["result"]["classes"][0]["label"] == "green"
        leave(run)
        assert run.wait() in (1, 130)
        assert run.stderr.read() == b""
