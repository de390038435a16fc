"""Frames a second and peak memory of `clearline video run`, beside a plain PyAV loop.

Each side is a whole process, timed from its start to its end. Clearline also seals and verifies
the file, reads the detections and writes the result; the peer does not.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from clearline.bundles.cache import open_bundle
from tests.benchmarks.harness import Figure
from tests.support.cli import COMMAND
from tests.support.clips import loop_clip
from tests.support.recipes import recipe_bundle

EPOCH_SECS = 206
PEER = """
import os, sys
import clearline  # switches off the runtime's telemetry
import av, numpy as np, onnxruntime
from PIL import Image

video, graph = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = len(os.sched_getaffinity(0))
session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
[port] = session.get_inputs()
side = port.shape[-1]
with av.open(video) as container:
    for frame in container.decode(video=0):
        image = Image.fromarray(frame.to_ndarray(format="bgr24"))
        size = [length * side // max(image.size) for length in image.size]
        canvas = np.full((side, side, 3), 114, np.uint8)
        canvas[: size[1], : size[0]] = image.resize(size, Image.Resampling.BILINEAR)
        session.run(None, {port.name: canvas.transpose(2, 0, 1)[None].astype(np.float32, "C")})
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024)
"""


def timed(*command):
    """Its seconds, and what it printed as JSON."""
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - started, json.loads(done.stdout)


def run_clearline(video, bundle, results, *options):
    arguments = ("--bundle", bundle, "--results", results, "--json", *options)
    seconds, printed = timed(*COMMAND, "video", "run", video, *arguments)
    return seconds, printed["report"]["peak_memory_mib"]


def recorded_video(workloads):
    if not (data := os.environ.get("CLEARLINE_TEST_DATA")):
        yield Figure("Recorded video", "not measured: CLEARLINE_TEST_DATA is not set")
        return
    clip = Path(data, "formats/video/bottle-detection.mp4")
    bundle = recipe_bundle("yolox-nano", Path(data))
    with tempfile.TemporaryDirectory(dir=workloads["small"].folder) as scratch:
        folder = Path(scratch)
        frames = loop_clip(clip, video := folder / "epoch.mp4", EPOCH_SECS)
        run_clearline(clip, bundle, folder / "warm", "--every", 10**9)  # optimises the graph once
        ours, mib = run_clearline(video, bundle, folder / "epoch")
        theirs, _ = timed(sys.executable, "-c", PEER, video, open_bundle(bundle).graph)
        loop_clip(clip, longer := folder / "longer.mp4", 10 * EPOCH_SECS)
        _, longer_mib = run_clearline(longer, bundle, folder / "longer")
    what = f"Recorded video: YOLOX-Nano on {EPOCH_SECS} s, {frames:,} frames of 640×360"
    rates = (
        f"{frames / ours:.0f} frames a second against {frames / theirs:.0f}: {theirs / ours:.2f}×"
    )
    yield Figure(what, rates, "1.3×", theirs / ours >= 1.3)
    memory = f"{longer_mib} MiB against {mib} MiB"
    yield Figure(
        "Its peak memory at ten times the length", memory, "no growth", longer_mib <= 1.1 * mib
    )
