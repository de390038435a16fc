"""Long backlogs, many routes, and starting up."""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import time

import psutil

from tests.benchmarks.harness import Figure, bench, median_seconds, timed
from tests.support.sites import spool_route

RAY_START = """
import pathlib, sys, time
from clearline.site.embedded import embedded_ray
with embedded_ray(pathlib.Path(sys.argv[1])) as ray:
    print(ray.dashboard_url, flush=True)
"""


def backlog(workloads):
    small = workloads["small"]
    usual, large = (_drain_backlog(small, jobs) for jobs in (10_000, 100_000))
    rates = f"{large['rate']:.0f} a second against {usual['rate']:.0f} with 10,000"
    yield Figure(
        "A backlog of 100,000 jobs", rates, "within 15%", large["rate"] >= 0.85 * usual["rate"]
    )
    queue_ms, mib, rescan = large["queue"] * 1000, large["mib"], large["rescan"]
    yield Figure("`get-queue` with that backlog", f"{queue_ms:.1f} ms", "50 ms", queue_ms <= 50)
    yield Figure("The scheduler's peak memory with it", f"{mib} MiB", "400 MB", mib * 1.049 < 400)
    value = f"{rescan:.2f} s, {large['read'] >> 10} KiB read"
    met = rescan <= 2 and large["read"] < 1 << 20
    yield Figure("Rescan of 100,000 judged files kept in place", value, "2 s, nothing hashed", met)


def _drain_backlog(small, jobs):
    with bench(small) as site:
        site.serve(small, [spool_route("r0", "m0", completion={})])
        site.client.pause()
        for number, image in enumerate(itertools.islice(itertools.cycle(small.images), jobs)):
            shutil.copyfile(image, target := site.spool("r0") / f"{number:06}.jpg")
            target.with_suffix(".jpg.done").touch()
        site.wait_until_counted("READY", jobs)
        os.sync()
        queue = median_seconds(site.client.get_queue, 9)
        seconds = timed(lambda: (site.client.resume(), site.wait_until_counted("COMPLETED", jobs)))
        (source,), (scheduler,) = site.actors("Source"), site.actors("SchedulerActor")
        read = source.io_counters().read_chars
        rescan = median_seconds(site.client.rescan, 3)
        read = source.io_counters().read_chars - read
        return {
            "rate": jobs / seconds,
            "queue": queue,
            "rescan": rescan,
            "read": read,
            "mib": _peak_mib(scheduler),
        }


def idle_routes(workloads):
    small = workloads["small"]
    (_, one), (share, many) = (_idle(small, routes) for routes in (1, 300))
    value = f"{share:.1%} of a core; {many} processes, against {one} with one route"
    yield Figure("300 idle routes", value, "15%, no more processes", share < 0.15 and many <= one)


def _idle(small, routes):
    with bench(small) as site:
        site.serve(small, [spool_route(f"r{number}", "m0") for number in range(routes)])
        time.sleep(10)
        family = [psutil.Process(site.process.pid), *site.processes()]
        before = sum(map(_cpu_seconds, family))
        time.sleep(20)
        return (sum(map(_cpu_seconds, family)) - before) / 20, len(family)


def start(workloads):
    fleet = workloads["fleet"]
    with bench(fleet) as site:
        first = site.serve(fleet)
        ours, rays = [], []
        for _ in range(3):
            site.stop()
            command = [sys.executable, "-c", RAY_START, site.directory / "bare"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as bare:
                rays.append(timed(bare.stdout.readline))
            ours.append(timed(site.start))
    cached, ray = statistics.median(ours), statistics.median(rays)
    value = f"{cached:.1f} s against Ray's own {ray:.1f} s; {first:.1f} s the first time"
    yield Figure("Start to `ready`, 24 models cached", value, "3 s more", cached - ray <= 3)


def _cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def _peak_mib(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) >> 10 for line in status if line.startswith("VmHWM"))
