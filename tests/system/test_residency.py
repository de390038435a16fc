"""More models than a real site can hold, and models that it cannot hold at all."""

import json
import math

import numpy as np
import psutil
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from clearline.errors import ClearlineError
from clearline.executor.devices import MIB, Host
from tests.support.corpus import serve_corpus, sized_bundle, sizes_past
from tests.support.graphs import SIDE, colour_bundle, make_graph, write_bundle
from tests.support.pictures import picture
from tests.support.sites import files_in, spool_route
from tests.support.waiting import eventually


def unloadable_graph():
    """Valid ONNX, but ONNX Runtime has no convolution in float64."""
    nodes = [
        make_node("Cast", ["input"], ["wide"], to=TensorProto.DOUBLE),
        make_node("Conv", ["wide", "kernel"], ["scores"]),
        make_node("Cast", ["scores"], ["narrow"], to=TensorProto.FLOAT),
        make_node("Flatten", ["narrow"], ["logits"]),
    ]
    kernel = np.ones((3, 3, SIDE, SIDE))
    return make_graph("unloadable", nodes, {"logits": ["N", 3]}, {"kernel": kernel})


def greedy_graph():
    """A pure red image makes it ask for more memory than an address space has."""
    nodes = [
        make_node("ReduceMean", ["input"], ["means"], axes=[2, 3], keepdims=0),
        make_node("MatMul", ["means", "red"], ["redness"]),
        make_node("ReduceMax", ["redness"], ["reddest"], axes=[0], keepdims=0),
        make_node("Greater", ["reddest", "threshold"], ["is_red"]),
        make_node("Where", ["is_red", "vast", "one"], ["length"]),
        make_node("ConstantOfShape", ["length"], ["zeros"]),
        make_node("ReduceSum", ["zeros"], ["zero"]),
        make_node("Add", ["means", "zero"], ["logits"]),
    ]
    constants = {
        "red": np.float32([[1], [-1], [-1]]),
        "threshold": np.float32(0.9),
        "vast": np.int64([2**46]),
        "one": np.int64([1]),
    }
    return make_graph("greedy", nodes, {"logits": ["N", 3]}, constants)


def configure(site, names, entries=None, **keys):
    """A route for each model, of the same name. Those with no bundle yet classify colours."""
    for name in names:
        if not (site.directory / name).exists():
            colour_bundle(site.directory / name, modelId=name)
    models = [{"id": name, "uri": name} | (entries or {}).get(name, {}) for name in names]
    return site.configure([spool_route(name, name) for name in names], models, **keys)


def fill(site, route, count, first=0):
    for number in range(first, first + count):
        site.drop(f"{number}.png", picture(seed=number), route)


def digests(site):
    return {model.id: model.digest for model in site.client.get_models().models}


def scheduler_of(site):
    return site.client.get_queue().scheduler


def test_two_places_serve_a_pin_and_four_models_while_two_others_are_blocked(site):
    served = ["a", "b", "c", "d", "pinned"]
    colour_bundle(site.directory / "huge", modelId="huge", estimatedDeviceMiB=10**8)
    write_bundle(site.directory / "broken", unloadable_graph())
    entries = {"pinned": {"pinned": True}, "broken": {"activation": {"requireWarmup": False}}}
    configure(site, [*served, "huge", "broken"], entries, scheduler={"maxResidentModels": 2})
    fill(site, "huge", 1)
    site.start()
    named = digests(site)

    site.client.pause()
    for route in (*served, "broken"):
        fill(site, route, 6)
    site.wait_for_state("READY", 36)
    waiting = scheduler_of(site)
    assert {lane.digest: lane.queued for lane in waiting.lanes} == {
        named[name]: 6 for name in (*served, "broken")
    }
    assert all(lane.oldest_ms > 0 and not lane.blocked_reason for lane in waiting.lanes)

    def all_completed():
        queue = site.client.get_queue()
        [cell] = queue.scheduler.cells
        assert named["pinned"] in cell.resident
        assert len(cell.resident) <= 2
        assert cell.resident_mib.keys() == set(cell.resident)
        return queue.counts.get("COMPLETED") == 30

    site.client.resume()
    eventually(all_completed)
    site.wait_for_state("BLOCKED_CONFIGURATION", 6, "broken")
    assert scheduler_of(site).counters["loads"] - waiting.counters["loads"] <= 5
    with pytest.raises(ClearlineError, match="pins it"):
        site.client.unload_model("pinned")

    assert "it needs 100000000 MiB, and cell" in site.route_status("huge").detail
    assert "MODEL_LOAD_FAILED" in site.route_status("broken").detail
    assert files_in(site.spool("huge")) == ["0.png", "0.png.done"]
    assert len(files_in(site.spool("broken"))) == 12
    assert {site.route_status(route).state for route in served} == {"ONLINE"}
    held = [result for result in site.client.results() if result.route_id == "broken"]
    assert [(r.decision.outcome, r.error.code) for r in held] == [("HOLD", "MODEL_LOAD_FAILED")] * 6
    assert scheduler_of(site).recycle_count == 0


def test_a_budget_of_host_memory_serves_the_corpus_and_refuses_an_understated_model(site):
    total_mib = Host().device.total_mib
    percent = math.ceil(100 * 230 / total_mib)
    budget_mib = total_mib * percent // 100
    if budget_mib > 1400:
        pytest.skip("a hundredth of this host's memory would take too long to fill")
    sizes = sizes_past(budget_mib * 0.7, budget_mib // 20, budget_mib // 5, count=6)
    assert sum(sizes) > budget_mib
    serve_corpus(site, sizes, total_mib, percent, images=40, rate=40, session_mib=4)

    sized_bundle(site.directory / "understated", budget_mib, seed=0, estimate_mib=1)
    document = json.loads(site.file.read_text())
    document["models"].append({"id": "understated", "uri": "understated"})
    document["routes"].append(spool_route("understated", "understated"))
    site.file.write_text(json.dumps(document))
    site.command("reload", expect=1)
    assert "MODEL_TOO_LARGE" in site.route_status("understated").detail
    understated = digests(site)["understated"]
    eventually(lambda: understated not in scheduler_of(site).cells[0].resident)
    fill(site, "m0", 1, first=100)
    site.wait_for_state("COMPLETED", 41)


def test_two_cells_share_a_hot_model(site):
    configure(site, ["hot"], runtime={"allowCpuOnly": True, "cpuCells": 2}).start()
    eventually(lambda: [cell.alive for cell in scheduler_of(site).cells] == [True, True])
    digest = digests(site)["hot"]
    assert sorted(cell.resident for cell in scheduler_of(site).cells) == [[], [digest]]

    site.client.pause()
    photograph = picture(size=(1600, 1200), format="JPEG")
    for number in range(150):
        site.drop(f"{number}.jpg", photograph + bytes(number), "hot")
    site.wait_for_state("READY", 150)
    site.client.resume()

    eventually(lambda: all(cell.leased == [digest] for cell in scheduler_of(site).cells))
    site.wait_for_state("COMPLETED", 150)
    assert scheduler_of(site).counters["loads"] == 2


def test_running_out_of_memory_shrinks_the_batch_and_clears_the_cell_for_the_next_load(site):
    a_third = min(psutil.virtual_memory().available // MIB, Host().device.total_mib) // 3
    write_bundle(site.directory / "greedy", greedy_graph(), estimatedDeviceMiB=a_third)
    settings = {"maxAttempts": 7, "retryBackoffSecs": 0.001, "minResidencySecs": 0}
    configure(site, ["greedy", "other"], scheduler=settings).start()
    named = digests(site)

    def resident_after_reloading():
        site.client.unload_model("greedy")
        site.client.load_model("greedy")
        return set(scheduler_of(site).cells[0].resident)

    assert resident_after_reloading() == set(named.values())
    site.drop("red.png", picture((255, 0, 0)), "greedy")
    [result] = eventually(lambda: list(site.client.results()))
    assert (result.decision.outcome, result.error.code) == ("HOLD", "OUT_OF_MEMORY")
    assert resident_after_reloading() == {named["greedy"]}

    site.client.pause()
    fill(site, "greedy", 3)
    site.wait_for_state("READY", 3)
    batches = scheduler_of(site).counters["batches"]
    site.client.resume()
    site.wait_for_state("COMPLETED", 3)
    assert scheduler_of(site).counters["batches"] == batches + 3
    assert scheduler_of(site).recycle_count == 0
