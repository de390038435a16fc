"""What Clearline is compared with. Each hashes the file, uses stock Pillow and runs ONNX Runtime.

This runs as a process of its own: it reads a task as JSON and prints each run's seconds.
"""

import asyncio
import hashlib
import io
import json
import os
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import clearline  # noqa: F401  (switches off telemetry)

CORES = len(os.sched_getaffinity(0))
IN_FLIGHT = 64
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def open_session(graph, gpu, threads=1):
    import onnxruntime

    if gpu:
        onnxruntime.preload_dlls()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    provider = "CUDAExecutionProvider" if gpu else "CPUExecutionProvider"
    session = onnxruntime.InferenceSession(graph, options, [provider])
    assert session.get_providers()[0] == provider
    return session


def infer(session, path, side):
    data = Path(path).read_bytes()
    sha256 = hashlib.sha256(data).hexdigest()
    image = Image.open(io.BytesIO(data))
    image = image if image.mode == "RGB" else image.convert("RGB")
    pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR), np.float32)
    tensor = np.ascontiguousarray(((pixels / 255 - MEAN) / STD).transpose(2, 0, 1)[None])
    (logits,) = session.run(None, {"input": tensor})
    return {"sha256": sha256, "best": int(logits.argmax())}


def timings(task, run):
    """The first run warms up, and is not counted."""
    seconds = []
    for jobs in [task["jobs"][:IN_FLIGHT]] + [task["jobs"]] * task["runs"]:
        started = time.perf_counter()
        run(jobs)
        seconds.append(time.perf_counter() - started)
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    mib = sum(process.memory_full_info().pss for process in family) >> 20
    return {"seconds": seconds[1:], "mib": mib}


def bare(task):
    sessions = {graph: open_session(graph, task["gpu"]) for graph in {g for _, g in task["jobs"]}}
    with ThreadPoolExecutor(CORES) as pool:

        def one(job):
            return infer(sessions[job[1]], job[0], task["side"])

        return timings(task, lambda jobs: list(pool.map(one, jobs)))


def serial(task):
    """One job at a time, grouped by model, with a commit for each edge and a synced sidecar."""
    folder = Path(task["scratch"])
    db = sqlite3.connect(folder / "serial.db", isolation_level=None)
    db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE jobs (state)")
    session_of = lru_cache(task["resident"])(lambda graph: open_session(graph, task["gpu"], CORES))

    def run(jobs):
        for path, graph in sorted(jobs, key=lambda job: job[1]):
            job = db.execute("INSERT INTO jobs VALUES ('READY')").lastrowid
            advance(job, "CLAIMED", "WAITING_MODEL", "INFERENCING")
            result = infer(session_of(graph), path, task["side"])
            with (folder / f"{job}.json").open("w") as sidecar:
                json.dump(result, sidecar)
                sidecar.flush()
                os.fsync(sidecar)
            advance(job, "RESULT_COMMITTED", "CLEANUP_PENDING", "COMPLETED")

    def advance(job, *states):
        for state in states:
            db.execute("UPDATE jobs SET state = ? WHERE rowid = ?", (state, job))

    return timings(task, run)


def ray_serve(task):
    os.environ["RAY_SERVE_THROUGHPUT_OPTIMIZED"] = "1"
    os.environ["RAY_SERVE_ENABLE_HA_PROXY"] = "0"  # it is called by handle, so nothing listens
    from clearline.site.embedded import embedded_ray

    with embedded_ray(Path(task["scratch"])):
        from ray import serve

        serve.start(proxy_location="Disabled")
        serve.run(deployment(serve, task), name="peer", route_prefix=None)
        with asyncio.Runner() as loop:
            handles = loop.run(make_handles(serve, task))
            return timings(task, lambda jobs: loop.run(call_all(handles, jobs)))


def deployment(serve, task):
    side, gpu, resident = task["side"], task["gpu"], task["resident"]

    class Single:
        def __init__(self):
            self.session = open_session(task["jobs"][0][1], gpu)

        async def __call__(self, path):
            return infer(self.session, path, side)

    class Multiplexed:
        @serve.multiplexed(max_num_models_per_replica=max(1, (resident or 1) // CORES))
        async def session(self, graph):
            return open_session(graph, gpu)

        async def __call__(self, path):
            return infer(await self.session(serve.get_multiplexed_model_id()), path, side)

    return serve.deployment(
        Multiplexed if resident else Single,
        num_replicas=CORES,
        max_ongoing_requests=max(2, IN_FLIGHT // CORES),
        ray_actor_options={"num_cpus": 0, "num_gpus": int(1000 / CORES) / 1000 * gpu},
        logging_config={"enable_access_log": False, "log_level": "ERROR"},
    ).bind()


async def make_handles(serve, task):
    handle = serve.get_app_handle("peer")
    graphs = {graph for _, graph in task["jobs"]}
    return {
        g: handle.options(multiplexed_model_id=g) if task["resident"] else handle for g in graphs
    }


async def call_all(handles, jobs):
    waiting = iter(jobs)

    async def caller():
        for path, graph in waiting:
            await handles[graph].remote(path)

    await asyncio.gather(*(caller() for _ in range(IN_FLIGHT)))


if __name__ == "__main__":
    peer = {"Ray Serve": ray_serve, "Serial": serial, "Bare": bare}[sys.argv[1]]
    print(json.dumps(peer(json.load(sys.stdin))))
