"""Frames a second and peak memory of `clearline video run`, beside a plain PyAV loop.

    python -m tests.benchmarks.video CLIP BUNDLE [--seconds 206] [--runs 3]

BUNDLE is a YOLOX bundle. Each side is a whole process, timed from its start to its end. Clearline
also seals and verifies the file, reads the detections and writes the result; the peer does not.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from clearline.bundles.cache import open_bundle
from tests.support.cli import COMMAND
from tests.support.clips import loop_clip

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
    seconds, printed = timed(
        *COMMAND,
        "video",
        "run",
        video,
        "--bundle",
        bundle,
        "--results",
        results,
        "--json",
        *options,
    )
    return seconds, printed["report"]["peak_memory_mib"]


def summarise(runs, frames):
    seconds, memory = zip(*runs, strict=True)
    rate = frames / statistics.median(seconds)
    return {"framesPerSecond": round(rate, 1), "peakMemoryMiB": max(memory)}


def compare(clip, bundle, seconds, runs, with_peer, folder):
    video = folder / "looped.mp4"
    frames = loop_clip(clip, video, seconds)
    graph = open_bundle(bundle).graph
    run_clearline(clip, bundle, folder / "warm", "--every", 10**9)  # optimises the graph once
    ours, theirs = [], []
    for number in range(runs):
        ours.append(run_clearline(video, bundle, folder / str(number)))
        if with_peer:
            theirs.append(timed(sys.executable, "-c", PEER, video, graph))
    figures = {"seconds": seconds, "frames": frames, "clearline": summarise(ours, frames)}
    if with_peer:
        figures["peer"] = summarise(theirs, frames)
        ratio = figures["clearline"]["framesPerSecond"] / figures["peer"]["framesPerSecond"]
        figures["ratio"] = round(ratio, 2)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clip", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--seconds", type=float, default=206)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="for memory at other lengths")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="clearline-video-") as folder:
        figures = compare(
            given.clip, given.bundle, given.seconds, given.runs, not given.no_peer, Path(folder)
        )
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
