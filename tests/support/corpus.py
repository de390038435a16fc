"""Bundles of chosen sizes, so that a site can be given more than its device holds."""

import math
import time
from random import Random

import numpy as np
from onnx.helper import make_node

from clearline.bundles.facts import CUDA
from clearline.executor.devices import Card
from tests.support.graphs import COLOURS, SIDE, make_graph, write_bundle
from tests.support.pictures import picture
from tests.support.sites import evidence_of, files_in, spool_route
from tests.support.waiting import eventually

CARD_SESSION_MIB = 128  # what a session takes on a card beside its weights

_CARD_BUDGET_MIB = 13 * 1024
_FEATURES_PER_MIB = 2**20 // (4 * 3 * SIDE * SIDE)


def sizes_past(budget_mib, smallest=50, largest=1500, count=40):
    """At least `count` sizes in MiB, evenly spread by ratio, and 1.75 times the budget in all."""
    while sum(sizes := np.geomspace(smallest, largest, count).round()) < 1.75 * budget_mib:
        count += 1
    return [int(size) for size in sizes]


def sized_bundle(directory, mib, seed, estimate_mib):
    """A colour classifier whose answer passes through `mib` MiB of weights of its own."""
    width = mib * _FEATURES_PER_MIB
    channel = np.eye(3, dtype=np.float32)[np.arange(width) % 3]
    wide = np.random.default_rng(seed).random((width, 3, SIDE, SIDE), np.float32)
    wide *= channel[:, :, None, None] / SIDE**2
    constants = {"wide": wide, "narrow": channel.T[:, :, None, None] * np.float32(60 / width)}
    nodes = [
        make_node("Conv", ["input", "wide"], ["features"]),
        make_node("Conv", ["features", "narrow"], ["scores"]),
        make_node("Flatten", ["scores"], ["logits"]),
    ]
    graph = make_graph(directory.name, nodes, {"logits": ["N", 3]}, constants)
    return write_bundle(directory, graph, estimatedDeviceMiB=estimate_mib)


def serve_corpus(site, sizes, total_mib, percent, *, images, rate, session_mib, **keys):
    """Run a site with a route for each size, and check that it stays in budget and loses nothing.

    `session_mib` is what a session takes beside its weights.
    """
    names = [f"m{number}" for number in range(len(sizes))]
    for seed, (name, mib) in enumerate(zip(names, sizes, strict=True)):
        sized_bundle(site.directory / name, mib, seed, math.ceil(1.1 * mib) + session_mib)
    site.configure(
        [spool_route(name, name) for name in names],
        [{"id": name, "uri": name} for name in names],
        gpu={"residentMemoryBudgetPercent": percent} | keys.pop("gpu", {}),
        **keys,
    ).start()

    def queue_within_budget():
        queue = site.client.get_queue()
        [cell] = queue.scheduler.cells
        assert sum(cell.resident_mib.values()) <= total_mib * percent / 100
        return queue

    random = Random(0)
    routes = [*names, *random.choices(names, k=images - len(names))]
    for number, route in enumerate(routes):
        colour = 255 * np.eye(3, dtype=int)[number % 3]
        site.drop(f"{number}.png", picture(colour, seed=number), route)
        queue_within_budget()
        time.sleep(random.expovariate(rate))
    eventually(lambda: queue_within_budget().counts.get("COMPLETED") == images, 90 + images)

    scheduler = site.client.get_queue().scheduler
    assert scheduler.recycle_count == 0
    assert not scheduler.counters.get("retried")
    assert not scheduler.counters.get("loadFailures")
    assert scheduler.counters["loads"] > len(names)
    assert files_in(site.directory / "spool") == []
    evidence = [evidence_of(site.done(route) / f"{n}.png") for n, route in enumerate(routes)]
    labels = [each["result"]["outputs"]["classes"][0]["label"] for each in evidence]
    assert labels == [COLOURS[number % 3] for number in range(images)]


def serve_corpus_on_card(site, **runtime):
    """About 23 GiB of bundles, which the cache takes twice more. Gives the budget in MiB."""
    total_mib = Card(0).device.total_mib
    percent = min(80, 100 * _CARD_BUDGET_MIB // total_mib)
    budget_mib = total_mib * percent // 100
    sizes = sizes_past(budget_mib, largest=min(1500, budget_mib // 4))
    keys = {"runtime": {"providers": [CUDA], **runtime}, "gpu": {"devices": ["0"]}}
    serve_corpus(
        site, sizes, total_mib, percent, images=960, rate=8, session_mib=CARD_SESSION_MIB, **keys
    )
    return budget_mib
