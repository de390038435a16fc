"""Images a second on each workload, for Clearline and its peers."""

import json
import statistics
import subprocess
import sys
import tempfile

from tests.benchmarks.harness import bench
from tests.support.sites import EVIDENCE

PEERS = ("Ray Serve", "Serial", "Bare")


def measure_clearline(workload, runs, **site_keys):
    with bench(workload) as site:
        ready_secs = site.serve(workload, **site_keys)
        site.burst(workload.images[:64], "warm")
        seconds = [site.burst(workload.images, f"run{run}") for run in range(runs)]
        sidecars = sum(1 for _ in (site.directory / "done").rglob(f"run*{EVIDENCE}"))
        assert sidecars == runs * len(workload.images)
        return _summary(workload, seconds, site.memory_mib()) | {"readySecs": round(ready_secs, 1)}


def measure_peer(peer, workload, runs):
    graphs = [str(bundle / "model.onnx") for bundle in workload.bundles]
    with tempfile.TemporaryDirectory(dir=workload.folder) as scratch:
        task = {
            "jobs": [
                (str(path), graphs[n % len(graphs)]) for n, path in enumerate(workload.images)
            ],
            "side": workload.side,
            "resident": workload.shape.resident,
            "gpu": workload.gpu,
            "runs": runs,
            "scratch": scratch,
        }
        command = [sys.executable, "-m", "tests.benchmarks.peers", peer]
        done = subprocess.run(command, input=json.dumps(task), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    measured = json.loads(done.stdout.splitlines()[-1])
    return _summary(workload, measured["seconds"], measured["mib"])


def _summary(workload, seconds, mib):
    rates = sorted(round(len(workload.images) / each, 1) for each in seconds)
    return {"rate": statistics.median(rates), "rates": rates, "mib": mib}
