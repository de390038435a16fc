"""How long one image waits: on an idle site, beside loads, after an eviction and after a kill."""

import itertools
import statistics
import threading
import time
from contextlib import closing

import numpy as np

from clearline.ledger import results
from tests.benchmarks.harness import Figure, arrive, bench, median_seconds, timed
from tests.benchmarks.peers import infer, open_session
from tests.support.sites import spool_route, trigger_route


def until_result(site, action):
    """The milliseconds from `action` until the ledger has one more result."""
    with closing(site.ledger()) as db:
        before, started = results.newest_cursor(db), time.perf_counter()
        action()
        while results.newest_cursor(db) == before:
            time.sleep(0.0005)
        return (time.perf_counter() - started) * 1000


def lone_image(workloads):
    small = workloads["small"]
    with bench(small) as site:
        site.serve(small)
        waits = []
        for move in site.prepare(small.images[:300], "lone"):
            time.sleep(0.03)
            waits.append(until_result(site, lambda move=move: arrive(*move)))
    median, worst = np.percentile(waits, [50, 99]).tolist()
    value = f"median {median:.1f} ms, 99th percentile {worst:.1f} ms"
    yield Figure(
        "A lone small image, marker to result", value, "25 ms, 60 ms", median <= 25 and worst <= 60
    )


def busy_route(workloads):
    """A hundred small images a second, alone and then beside ten loads of ResNet-18 a second."""
    small, fleet = workloads["small"], workloads["fleet"]
    with bench(small) as site:
        bundles = [*small.bundles, *fleet.bundles]
        models = [{"id": f"m{n}", "uri": str(path)} for n, path in enumerate(bundles)]
        routes = [spool_route(f"r{n}", f"m{n}") for n in range(len(bundles))]
        site.configure(routes, models, scheduler={"maxResidentModels": 4}).start()
        site.routes = [route["id"] for route in routes[1:]]
        others = site.prepare(fleet.images[:48], "other")
        site.routes = ["r0"]
        medians = []
        for tag, beside in (("alone", []), ("beside", others)):
            moves, done = site.prepare(small.images[:480], tag), site.counted("COMPLETED")
            loader = threading.Thread(target=_steadily, args=(beside, 0.1))
            loader.start()
            _steadily(moves, 0.01)
            loader.join()
            site.wait_until_counted("COMPLETED", done + len(moves) + len(beside))
            totals = [r.timings_ms.total for r in site.client.results(route="r0")][-len(moves) :]
            medians.append(statistics.median(totals))
        loads = site.client.get_queue().scheduler.counters["loads"] - len(bundles)
    alone, beside = medians
    value = f"median {alone:.0f} ms alone, {beside:.0f} ms beside {loads} loads"
    yield Figure(
        "A busy route while other models load", value, "at most double", beside <= 2 * alone
    )


def reload(workloads):
    from clearline.bundles.cache import temporary_cache
    from clearline.executor.cell import local_cell
    from clearline.site.config import ModelEntry
    from clearline.work import Work

    fleet = workloads["fleet"]
    image, bundle = fleet.images[0], fleet.bundles[0]
    graph, sessions = str(bundle / "model.onnx"), []

    def plain_cold():
        sessions.append(open_session(graph, fleet.gpu))
        infer(sessions[-1], image, fleet.side)

    plain = median_seconds(plain_cold, 9)
    plain -= median_seconds(lambda: infer(sessions[-1], image, fleet.side), 9)
    with temporary_cache() as cache, local_cell() as cell:
        model = cache.stage(ModelEntry(id="model", uri=str(bundle)))
        digest, work = model.facts.digest, [Work({"input": image.read_bytes()})]

        def first_result():
            cell.load(model).result()
            cell.submit(digest, work).result()

        differences = []
        for _ in range(16):
            cell.unload(digest)
            differences.append(timed(first_result) - timed(first_result))
    ours = statistics.median(differences[1:])
    value = f"{ours * 1000:.1f} ms against {plain * 1000:.0f} ms: {plain / ours:.0f}×"
    yield Figure("Reloading ResNet-18, against a plain session", value, "8×", plain / ours >= 8)


def executor_killed(workloads):
    small = workloads["small"]
    with bench(small) as site:
        site.serve(small)
        waits = []
        for move in site.prepare(small.images[:5], "kill"):
            (executor,) = site.actors("Executor")
            waits.append(until_result(site, lambda e=executor, m=move: (e.kill(), arrive(*m))))
            time.sleep(2)
    median = statistics.median(waits) / 1000
    yield Figure("Executor killed to next result", f"{median:.2f} s", "2 s", median <= 2)


def leased_call(workloads):
    import clearline

    small = workloads["small"]
    inputs = {"input": small.images[0].read_bytes()}
    with bench(small) as site:
        site.serve(small, [trigger_route(model="m0")])
        medians = []
        for where in (None, site.client):
            with clearline.ModelBundle(small.bundles[0], site=where) as model:
                medians.append(median_seconds(lambda model=model: model.run(inputs), 300) * 1000)
        images = iter(small.images)
        durable = median_seconds(lambda: site.client.infer("adhoc", next(images)), 200) * 1000
    local, remote = medians
    value = f"{remote:.1f} ms against {local:.1f} ms in process"
    yield Figure("`ModelBundle.run` through a site", value, "5 ms more", remote - local <= 5)
    yield Figure("`site.infer` of a small image, with its evidence", f"{durable:.1f} ms")


def _steadily(moves, interval):
    for due, move in zip(itertools.count(time.perf_counter(), interval), moves):
        time.sleep(max(0, due - time.perf_counter()))
        arrive(*move)
