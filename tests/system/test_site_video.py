"""Recorded video on a site's cells."""

import json
import os
import subprocess
import sys
from pathlib import Path
from threading import Event

from clearline.video.ranges import ranges_at_once
from clearline.video.run import run_video
from tests.support.archives import refused
from tests.support.clips import colour_picture, write_clip
from tests.support.faults import Faults
from tests.support.graphs import detection_bundle
from tests.support.waiting import eventually

FRAMES = 400
DIES_IN_MID_RUN = """
import os, sys, clearline
clearline.connect(sys.argv[1]).run_video(*sys.argv[2:], progress=lambda *_: os.kill(os.getpid(), 9))
"""


def leased(site):
    return [cell.leased for cell in site.client.get_queue().scheduler.cells]


def has_decoded(process):
    return any("libavcodec" in mapped.path for mapped in process.memory_maps())


def detections(result):
    return (Path(result) / "detections.jsonl").read_bytes()


def test_a_site_gives_the_same_detections_whatever_is_lost_on_the_way(site, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    faults = Faults(tmp_path)
    site.configure(routes=[], runtime={"allowCpuOnly": True, "cpuCells": 2}).start(env=faults.env)
    clip = write_clip(tmp_path / "clip.mp4", range(0, FRAMES * 100, 100), picture=colour_picture)
    bundle = detection_bundle(tmp_path / "thirds")
    alone = run_video(clip, bundle, tmp_path / "alone")

    script = [sys.executable, "-c", DIES_IN_MID_RUN, site.file, clip, bundle, tmp_path / "killed"]
    assert not any(leased(site))  # and attaching is over before the lease's term begins
    assert subprocess.run(script).returncode == -9
    assert any(leased(site))
    eventually(lambda: not any(leased(site)))
    resumed = site.command(
        "video", "run", clip, "--bundle", bundle, "--results", tmp_path / "killed", "--json"
    )
    answer = json.loads(resumed.stdout)
    assert 0 < answer["report"]["resumed_frames"] < FRAMES
    assert detections(answer["directory"]) == detections(alone)

    cancel = Event()
    with refused("CANCELLED"):
        site.client.run_video(
            clip, bundle, tmp_path / "cancelled", cancel=cancel, progress=lambda *_: cancel.set()
        )
    assert not any(leased(site))

    faults.arm("run", "contaminate")
    cells, reports = set(site.actors("Executor")), []
    result = site.client.run_video(
        clip, bundle, tmp_path / "lost", progress=lambda *report: reports.append(report)
    )
    assert (result.name, detections(result)) == (alone.name, detections(alone))
    assert reports == sorted(reports) and reports[-1] == (FRAMES, FRAMES)
    assert len(cells - set(site.actors("Executor"))) == 1

    def kill_the_scheduler_half_way(done, total):
        if done < FRAMES // 2:
            eventually(lambda: runner.capacity == 2 * one_cell)
        elif schedulers:
            assert [has_decoded(cell) for cell in site.actors("Executor")] == [True, True]
            schedulers.pop().kill()

    schedulers = site.actors("SchedulerActor")
    one_cell = ranges_at_once(len(os.sched_getaffinity(0)) // 2)
    runner = site.client.video_runner()
    options = {"runner": runner, "range_frames": 1, "progress": kill_the_scheduler_half_way}
    assert detections(run_video(clip, bundle, tmp_path / "again", **options)) == detections(alone)
    assert not schedulers
