"""Each interface and family on inputs that nothing was tuned to, at one size and ten times that."""

import statistics
import subprocess
import urllib.request
from contextlib import closing

import numpy as np

import clearline
from clearline.ledger.database import open_ledger, transaction
from tests.benchmarks.harness import Figure, arrive, bench, median_seconds, timed
from tests.benchmarks.latency import until_result
from tests.benchmarks.workloads import photographs
from tests.support import cli, graphs
from tests.support.sites import spool_route, trigger_route

SIZES = {"2 MP": (1728, 1152), "20 MP": (5472, 3648)}
FORMATS = ("JPEG", "PNG", "TIFF", "BMP")
MILLION = 1_000_000
CONSOLE_PAGES = {
    "newest results": "/api/search",
    "search for an absent name, one turn": "/api/search?text=absent",
    "plots": "/api/trend?secs=900",
}


def formats(workloads):
    small = workloads["small"]
    with bench(small) as site, clearline.ModelBundle(small.bundles[0]) as model:
        site.serve(small, [spool_route("r0", "m0"), trigger_route(model="m0")])
        for format in FORMATS:
            for name, size in SIZES.items():
                files = [site.directory / f"{name}-{n}.{format}" for n in range(3)]
                for file, data in zip(files, photographs(small.seed, 3, size, format), strict=True):
                    file.write_bytes(data)
                moves = site.prepare(files, name)
                times = {
                    "spool": [until_result(site, lambda m=m: arrive(*m)) / 1000 for m in moves],
                    "`site.infer`": [
                        timed(lambda f=f: site.client.infer("adhoc", f)) for f in files
                    ],
                    "`ModelBundle`": [timed(lambda f=f: model.run({"input": f})) for f in files],
                    "`clearline infer`": [
                        timed(lambda f=f: cli.clearline("infer", small.bundles[0], f))
                        for f in files
                    ],
                }
                value = ", ".join(
                    f"{way} {statistics.median(each) * 1000:.0f} ms" for way, each in times.items()
                )
                yield Figure(f"{format}, {name}", value)


def families(workloads):
    small = workloads["small"]
    random = np.random.default_rng(small.seed)
    cases = {
        "2,000 and 20,000 detections": [_detections(random, count) for count in (2000, 20_000)],
        "A 21-class mask of 0.25 and 2.5 MP": [_mask(random, side) for side in (500, 1580)],
        "An anomaly map of 0.25 and 2.5 MP": [_heat(random, side) for side in (500, 1580)],
    }
    pairs = [case for pair in cases.values() for case in pair]
    with bench(small) as site:
        for number, (outputs, keys) in enumerate(pairs):
            graphs.write_bundle(
                site.directory / f"m{number}", graphs.constant_graph(outputs), **keys
            )
        names = [f"m{number}" for number in range(len(pairs))]
        site.configure(
            [trigger_route(name, name) for name in names], [{"id": n, "uri": n} for n in names]
        ).start()
        images = iter(small.images)
        times = [
            median_seconds(lambda n=n: site.client.infer(n, next(images))) * 1000 for n in names
        ]
    for what, usual, large in zip(cases, times[::2], times[1::2], strict=True):
        yield Figure(f"{what}, by `site.infer`", f"{usual:.0f} ms and {large:.0f} ms")


def long_ledger(workloads):
    small = workloads["small"]
    with bench(small) as site:
        site.serve(small)
        site.burst(small.images[:1000], "seed")
        site.stop()
        _multiply(site.directory / "state" / "ledger.db", MILLION)
        ready = timed(site.start)
        queue = median_seconds(site.client.get_queue)
        rate = len(small.images) / site.burst(small.images, "later")
        rare = median_seconds(lambda: site.command("results", "--outcome", "FAIL"), 3)
        command = [*cli.COMMAND, "results", "--json", "--site", site.file]
        everything = timed(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))
        console = _console_seconds(site)
    yield Figure("A million results: start to `ready`", f"{ready:.1f} s")
    yield Figure("A million results: `get-queue`", f"{queue * 1000:.1f} ms")
    yield Figure("A million results: the small workload", f"{rate:.0f} a second")
    yield Figure("A million results: `results --outcome`, matching none", f"{rare:.2f} s")
    yield Figure("A million results: `results --json`, all of them", f"{everything:.1f} s")
    for page, seconds in console.items():
        yield Figure(f"A million results: the console's {page}", f"{seconds * 1000:.0f} ms")


def command_line(workloads):
    small, fleet = workloads["small"], workloads["fleet"]
    with bench(small) as site:
        site.serve(small)
        helped = median_seconds(lambda: cli.clearline("--help"))
        status = median_seconds(lambda: site.command("status"))
    inferred = median_seconds(lambda: cli.clearline("infer", fleet.bundles[0], fleet.images[0]))
    yield Figure("`clearline --help`", f"{helped:.2f} s")
    yield Figure("`clearline status`", f"{status:.2f} s")
    yield Figure(
        "`clearline infer`, ResNet-18 on one picture", f"{inferred:.2f} s", "1 s", inferred < 1
    )


def _detections(random, count):
    corners = random.uniform(0, 30, (count, 2))
    rows = np.c_[
        corners, np.full((count, 2), 1.0), np.ones(count), random.uniform(0.5, 1, (count, 3))
    ]
    params = {"labels": graphs.COLOURS, "decode": "yolov5"}
    return {"output": rows[None]}, {
        "family": "detection",
        "familyParams": params,
        "maxResultItems": 1000,
    }


def _mask(random, side):
    logits = random.standard_normal((1, 21, side, side), np.float32)
    return {"mask": logits}, {"family": "segmentation", "familyParams": {"numClasses": 21}}


def _heat(random, side):
    params = {"source": "mapMax", "threshold": 0.9}
    return {"map": random.random((1, 1, side, side))}, {"family": "anomaly", "familyParams": params}


def _multiply(ledger, rows):
    """Copy the finished jobs, with their results and evidence, until there are that many."""
    with closing(open_ledger(ledger)) as db, transaction(db):
        while (have := db.execute("SELECT max(id) FROM jobs").fetchone()[0]) < rows:
            more = min(have, rows - have)
            changes = {
                "jobs": {
                    "id": f"id + {have}",
                    "result": f"result + {have}",
                    "inference_id": "hex(randomblob(13))",
                },
                "results": {"id": f"id + {have}", "job": f"job + {have}"},
                "evidence": {"result": f"result + {have}"},
            }
            for table, changed in changes.items():
                columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
                values = ", ".join(changed.get(column, column) for column in columns)
                db.execute(
                    f"INSERT INTO {table} SELECT {values} FROM {table} WHERE rowid <= {more}"
                )


def _console_seconds(site):
    command = [*cli.COMMAND, "console", "--port", "0", "--site", site.file]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as console:
        try:
            address = console.stdout.readline().split()[-1].rstrip("/")
            return {
                page: median_seconds(
                    lambda path=path: urllib.request.urlopen(address + path).read()
                )
                for page, path in CONSOLE_PAGES.items()
            }
        finally:
            console.terminate()
