import hashlib
import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Event

import av
import jsonschema
import msgspec
import numpy as np
import pytest
from PIL import Image

from clearline.errors import ClearlineError, InvalidInput, ModelError, UsageError
from clearline.results import Failure
from clearline.video.jobs import prepare_camera_job
from clearline.video.ranges import RangeResult, VideoRange
from clearline.video.run import run_video
from clearline.video.runner import LocalRunner
from clearline.video.schemas import schemas
from clearline.video.seal import seal
from tests.support.cli import clearline
from tests.support.clips import colour_picture, write_clip
from tests.support.graphs import (
    COLOURS,
    STRETCH,
    colour_bundle,
    constant_graph,
    detection_bundle,
    segmentation_bundle,
    write_bundle,
)

SCHEMAS = Path(__file__).parents[3] / "docs/schemas"
PARAMS = {"labels": COLOURS, "decode": "endToEnd", "scoreThreshold": 0.5}
KILLED_AFTER_TWO_RANGES = """
import os, sys
from clearline.video.run import run_video
def progress(done, total):
    if done > 10:
        os.kill(os.getpid(), 9)
run_video(*sys.argv[1:], range_frames=1, progress=progress)
"""


class FarRunner(LocalRunner):
    """Sends ranges as bytes, like a runner on another node, and can lose the first few."""

    def __init__(self, losses=0):
        super().__init__()
        self.losses, self.opened = losses, False

    def open(self, bundle, model):
        self.opened = True
        return super().open(bundle, model)

    def submit(self, video_range):
        self.losses -= 1
        if self.losses >= 0:
            lost = Future()
            lost.set_result(RangeResult(failure=Failure("CELL_LOST", "it died", "transient")))
            return lost
        sent = msgspec.msgpack.encode(video_range)
        return super().submit(msgspec.msgpack.decode(sent, type=VideoRange))


def lines_of(result, name="detections.jsonl"):
    return [json.loads(line) for line in (result / name).read_text().splitlines()]


def report_of(result):
    return json.loads((result / "report.json").read_text())


@pytest.fixture(scope="module")
def straight(clip, bundle, tmp_path_factory):
    return run_video(clip, bundle, tmp_path_factory.mktemp("results"), range_frames=10**6)


def test_every_frame_gets_its_own_detections_and_decision(straight):
    lines = lines_of(straight)
    assert [(line["frame"], line["session_seconds"]) for line in lines] == [
        (n, n / 10) for n in range(45)
    ]
    for n, line in enumerate(lines):
        [found] = line["detections"]
        assert found["label"] == COLOURS[n // 15]
        assert found["score"] == pytest.approx(colour_picture(n).max() / 255, abs=0.02)
        assert found["box"] == pytest.approx([n // 15 / 3, 0, 1 / 3, 1], abs=1e-6)
        assert line["decision"]["outcome"] == ("FAIL" if n < 15 else "CLEAR")


def test_a_result_is_named_by_its_identity_and_binds_its_artifacts(straight):
    result = json.loads((straight / "result.json").read_text())
    canonical = json.dumps(result["identity"], sort_keys=True, separators=(",", ":")).encode()
    assert straight.name == f"result-{hashlib.sha256(canonical).hexdigest()}"
    assert result["identity"]["thresholds"]["iouThreshold"] == 0.45
    for name in ["detections.jsonl", "report.json"]:
        data = (straight / name).read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        assert result["artifacts"][name] == {"bytes": len(data), "sha256": digest}
    assert list(straight.parent.iterdir()) == [straight]
    report = report_of(straight)
    assert report["frames_per_second"] == pytest.approx(45 / report["seconds"], rel=0.05)
    assert report["peak_memory_mib"] > 10
    assert report["providers"]


def test_ranges_that_travel_and_get_lost_give_the_same_lines(clip, bundle, straight, tmp_path):
    seen = []
    result = run_video(
        clip,
        bundle,
        tmp_path,
        range_frames=1,
        runner=FarRunner(losses=2),
        progress=lambda *counts: seen.append(counts),
    )
    assert (result.name, lines_of(result)) == (straight.name, lines_of(straight))
    assert len(seen) == 5
    assert seen == sorted(seen)
    assert seen[-1] == (45, 45)


def test_a_range_that_keeps_getting_lost_ends_the_run(clip, bundle, tmp_path):
    with pytest.raises(ModelError, match="CELL_LOST"):
        run_video(clip, bundle, tmp_path, runner=FarRunner(losses=3))
    assert not list(tmp_path.iterdir())


def test_a_killed_run_resumes_and_repeats_a_damaged_checkpoint(clip, bundle, straight, tmp_path):
    command = [sys.executable, "-c", KILLED_AFTER_TWO_RANGES, clip, bundle, tmp_path]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert not list(tmp_path.glob("result-*"))
    damaged, _ = sorted(tmp_path.glob(".*/checkpoints/*"))
    damaged.write_bytes(damaged.read_bytes().replace(b"FAIL", b"HOLD"))
    result = run_video(clip, bundle, tmp_path, range_frames=1)
    assert lines_of(result) == lines_of(straight)
    assert report_of(result)["resumed_frames"] == 10
    assert list(tmp_path.iterdir()) == [result]


def test_a_cancelled_run_publishes_nothing_and_resumes(clip, bundle, straight, tmp_path):
    cancel = Event()
    options = {"range_frames": 1, "progress": lambda *_: cancel.set()}
    with pytest.raises(ClearlineError, match="CANCELLED"):
        run_video(clip, bundle, tmp_path, cancel=cancel, **options)
    assert not list(tmp_path.glob("result-*"))
    result = run_video(clip, bundle, tmp_path, **options)
    assert lines_of(result) == lines_of(straight)
    assert 0 < report_of(result)["resumed_frames"] < 45


def test_a_repeat_opens_no_model(clip, bundle, straight):
    runner = FarRunner()
    assert run_video(clip, bundle, straight.parent, runner=runner) == straight
    assert not runner.opened


def test_runs_at_the_same_time_do_the_work_once(clip, bundle, tmp_path):
    job = prepare_camera_job(seal(clip, tmp_path / "session"), tmp_path / "jobs")
    runners = [FarRunner() for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        found = set(pool.map(lambda r: run_video(job, bundle, tmp_path / "r", runner=r), runners))
    assert found == set((tmp_path / "r").iterdir())
    assert sum(runner.opened for runner in runners) == 1


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("detections.jsonl", b"FAIL", b"HOLD"),
        ("report.json", b"45", b"46"),
        ("result.json", b'"every": 1', b'"every": 2'),
        ("result.json", b'"frames": 45,\n  "art', b'"frames": 44,\n  "art'),
        ("result.json", b"\n}", b"\n} "),
    ],
)
def test_a_tampered_result_is_refused_and_left_alone(
    clip, bundle, straight, tmp_path, name, old, new
):
    path = shutil.copytree(straight, tmp_path / straight.name) / name
    tampered = path.read_bytes().replace(old, new, 1)
    path.write_bytes(tampered)
    with pytest.raises(InvalidInput, match=name):
        run_video(clip, bundle, tmp_path)
    assert path.read_bytes() == tampered


def test_another_result_under_this_name_is_refused(clip, bundle, straight, tmp_path):
    run_video(clip, bundle, tmp_path, every=9).rename(tmp_path / straight.name)
    with pytest.raises(InvalidInput, match=r"result\.json"):
        run_video(clip, bundle, tmp_path)


def test_each_part_of_the_identity_gives_a_new_directory(clip, bundle, straight, tmp_path):
    variants = [
        {"version": "2"},
        {"transformVersion": "2"},
        {"familyParams": PARAMS | {"scoreThreshold": 0.6}},
        {"familyParams": PARAMS | {"iouThreshold": 0.6}},
        {"preprocess": STRETCH | {"colorOrder": "BGR"}},
    ]
    bundles = [detection_bundle(tmp_path / str(n), **keys) for n, keys in enumerate(variants)]
    results = [run_video(clip, each, tmp_path / "r") for each in bundles]
    results.append(run_video(clip, bundle, tmp_path / "r", every=2))
    results.append(run_video(write_clip(tmp_path / "b.mp4", [0]), bundle, tmp_path / "r"))
    assert len({result.name for result in [straight, *results]}) == 8


def test_sampling_keeps_the_frames_own_numbers_and_times(clip, bundle, straight, tmp_path):
    assert lines_of(run_video(clip, bundle, tmp_path, every=22)) == lines_of(straight)[::22]


def test_tracks_cross_ranges_and_are_the_same_in_every_run(clip, bundle, straight, tmp_path):
    pytest.importorskip("edgefirst.tracker")
    result = run_video(clip, bundle, tmp_path, pipeline="tracking", range_frames=1)
    lines = lines_of(result)
    assert [line.pop("track_ids") for line in lines] == [[1 + n // 15] for n in range(45)]
    assert lines == lines_of(straight)
    assert result.name != straight.name


def test_a_missing_extra_is_named_before_any_work(clip, bundle, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "edgefirst.tracker", None)
    with pytest.raises(UsageError, match=r"pip install 'clearline\[tracking\]'"):
        run_video(clip, bundle, tmp_path, pipeline="tracking")


def test_a_segmentation_model_gives_each_class_its_share(clip, tmp_path):
    result = run_video(clip, segmentation_bundle(tmp_path / "bundle"), tmp_path / "results")
    for n, line in enumerate(lines_of(result, "segments.jsonl")):
        shares = [line["segments"][colour]["fraction"] for colour in COLOURS]
        assert shares == [index == n // 15 for index in range(3)]
    assert n == 44


def test_a_model_of_another_family_is_refused(clip, tmp_path):
    with pytest.raises(UsageError, match=r"needs a detection model.*is for classification"):
        run_video(clip, colour_bundle(tmp_path / "bundle"), tmp_path / "results")


def test_a_model_that_gives_nan_publishes_nothing(clip, tmp_path):
    graph = constant_graph({"output": np.full((1, 3, 6), np.nan)})
    bundle = write_bundle(tmp_path / "bundle", graph, family="detection", familyParams=PARAMS)
    with pytest.raises(ModelError, match="OUTPUT_NOT_FINITE"):
        run_video(clip, bundle, tmp_path / "results")
    assert not list((tmp_path / "results").iterdir())


def test_damaged_pictures_in_a_sound_container_publish_nothing(bundle, tmp_path):
    video = write_clip(tmp_path / "damaged.mp4")
    with av.open(str(video)) as container:
        packet = list(container.demux())[35]
    data = bytearray(video.read_bytes())
    data[packet.pos + 4 : packet.pos + packet.size] = bytes(packet.size - 4)
    video.write_bytes(data)
    with pytest.raises(InvalidInput, match="VIDEO_UNDECODABLE"):
        run_video(video, bundle, tmp_path / "results", range_frames=1)
    assert not list((tmp_path / "results").iterdir())


def test_the_commands_take_a_file_through_a_job_to_the_same_result(
    clip, bundle, straight, tmp_path
):
    def video(*arguments, **options):
        return clearline("video", *arguments, cwd=tmp_path, **options)

    video("seal", clip, "-o", "session")
    job = video("prepare-camera-job", "session", "--jobs", "jobs").stdout.strip()
    done = video("run", job, "--bundle", bundle, "--results", "results")
    assert done.stdout == f"results/{straight.name}\n"
    assert "peak memory" in done.stderr
    next((tmp_path / job).rglob("000003.m4s")).unlink()
    refused = video("run", job, "--bundle", bundle, "--results", "other", expect=1)
    assert "000003.m4s is missing" in refused.stderr
    assert not (tmp_path / "other").exists()


def test_the_published_schemas_are_current():
    published = {path.name: path.read_bytes() for path in SCHEMAS.glob("video-*")}
    assert published == schemas(), "run: python -m clearline.video.schemas docs/schemas"


def test_every_document_matches_its_schema(clip, straight, tmp_path):
    job = prepare_camera_job(seal(clip, tmp_path / "session"), tmp_path / "jobs")
    epoch = job / "input/camera/main/epoch-1"
    documents = {
        "session": (tmp_path / "session/session.json").read_text(),
        "summary": (epoch / "summary.json").read_text(),
        "index-line": (epoch / "index.jsonl").read_text().splitlines()[0],
        "job": (job / "job.json").read_text(),
        "result": (straight / "result.json").read_text(),
        "frame-line": (straight / "detections.jsonl").read_text().splitlines()[0],
        "report": (straight / "report.json").read_text(),
    }
    for name, text in documents.items():
        schema = json.loads((SCHEMAS / f"video-{name}.schema.json").read_text())
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("option", "code"),
    [({"every": 0}, "SAMPLING_INVALID"), ({"pipeline": "x"}, "PIPELINE_UNKNOWN")],
)
def test_a_wrong_option_is_refused_before_any_work(clip, bundle, tmp_path, option, code):
    with pytest.raises(UsageError, match=code):
        run_video(clip, bundle, tmp_path / "results", **option)
    assert not (tmp_path / "results").exists()


def test_a_bundle_json_detector_finds_the_vendors_three_people(data, tmp_path):
    street = np.asarray(Image.open(data / "espdl/pedestrian.jpg"))
    video = write_clip(tmp_path / "street.mp4", [0], picture=lambda _: street, options={"crf": "5"})
    [line] = lines_of(run_video(video, data / "espdl/bundle.json", tmp_path))
    assert [found["label"] for found in line["detections"]] == ["person"] * 3
