import dataclasses
import math
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from clearline.executor.cell import local_cell
from clearline.vision.rule_types import DecisionRules
from clearline.work import Work
from tests.support import graphs
from tests.support.cells import (
    answers,
    best_labels,
    colour_work,
    colours_in_turn,
    open_cell,
    staged,
    work_on,
)
from tests.support.pictures import picture
from tests.support.waiting import eventually

GREEN, RED = picture((0, 255, 0)), picture((255, 0, 0))


def with_hook(model, before_prepare):
    def prepare(inputs):
        if isinstance(inputs["input"], bytes):  # not warmup's picture
            before_prepare(inputs["input"])
        return model.adapter.prepare(inputs)

    adapter = SimpleNamespace(prepare=prepare, interpret=model.adapter.interpret)
    return dataclasses.replace(model, adapter=adapter)


def test_an_answer_follows_from_arithmetic(cell, colour):
    pixels = np.full((8, 8, 3), (0, 51, 0), np.uint8)
    [answer] = answers(cell, colour, [Work({"input": pixels})])
    assert answer.decision.outcome == "CLEAR"
    assert answer.decision.confidence == pytest.approx(math.e**2 / (math.e**2 + 2), abs=1e-5)
    assert min(answer.preprocess_ms, answer.inference_ms, answer.postprocess_ms) > 0
    assert answer.detail is None


@pytest.mark.parametrize("family", ["colour", "detection", "segmentation", "anomaly"])
def test_each_family_clears_green_and_fails_red(cell, tmp_path, family):
    model = staged(getattr(graphs, f"{family}_bundle")(tmp_path / family))
    outcomes = answers(cell, model, [work_on(GREEN), work_on(RED)] * 4)
    assert [outcome.decision.outcome for outcome in outcomes] == ["CLEAR", "FAIL"] * 4


def test_batches_from_many_threads_come_back_in_order(cell, colour):
    items = colour_work(70)
    counts = [0, 1, 2, 3, 31, 32, 33, 70] * 4
    with ThreadPoolExecutor(4) as callers:
        results = callers.map(lambda count: answers(cell, colour, items[:count]), counts)
    assert [best_labels(outcomes) for outcomes in results] == list(map(colours_in_turn, counts))


def test_bad_items_leave_their_neighbours_alone(cell, colour):
    bad = {
        "IMAGE_UNDECODABLE": work_on(b"not a picture"),
        "INPUT_CHANGED": Work({"input": GREEN}, sha256="0" * 64),
        "INPUT_MISMATCH": Work({"other": GREEN}),
        "GRAPH_REFUSED": Work({"input": np.zeros((1, 3, 32, 32))}, prepared=True),
    }
    outcomes = answers(cell, colour, [w for item in bad.values() for w in (item, work_on(GREEN))])
    assert [(f.code, f.class_) for f in outcomes[::2]] == [(code, "permanent") for code in bad]
    assert best_labels(outcomes[1::2]) == ["green"] * 4


def test_a_number_that_is_not_finite_is_never_clear(cell, tmp_path):
    graph = graphs.constant_graph({"logits": [[0, np.nan, 0]]})
    [outcome] = answers(
        cell, staged(graphs.write_bundle(tmp_path / "nan", graph)), [work_on(GREEN)]
    )
    assert (outcome.code, outcome.class_) == ("OUTPUT_NOT_FINITE", "permanent")


def test_an_items_rules_replace_the_bundles(cell, colour):
    leaf = {"path": "$.classes[0].label", "op": "==", "value": "red"}
    rules = msgspec.convert({"pass": leaf}, DecisionRules)
    outcomes = answers(cell, colour, [work_on(RED, rules=rules), work_on(RED)])
    assert [outcome.decision.outcome for outcome in outcomes] == ["CLEAR", "FAIL"]


def test_rules_see_what_the_size_cap_drops(cell, tmp_path):
    model = staged(graphs.detection_bundle(tmp_path / "capped", maxResultItems=1))
    [answer] = answers(cell, model, [work_on(picture((180, 255, 0)))])
    assert [found.label for found in answer.outputs.detections] == ["green"]
    assert answer.outputs.truncated
    assert answer.decision.outcome == "FAIL"


def test_prepared_tensors_are_run_and_not_interpreted(cell, colour):
    items = [
        Work({"input": np.full((rows, 3, 32, 32), rows, "f")}, prepared=True, detailed=True)
        for rows in (1, 2, 1, 5)
    ]
    for rows, answer in zip((1, 2, 1, 5), answers(cell, colour, items), strict=True):
        assert np.array_equal(answer.detail.tensors["logits"], np.full((rows, 3), 10 * rows))
        assert (answer.outputs, answer.decision.outcome) == (None, "HOLD")


def test_a_model_that_is_not_resident_is_a_transient_failure(cell, colour):
    cell.load(colour).result()
    cell.unload(colour.facts.digest)
    [outcome] = cell.submit(colour.facts.digest, colour_work(1)).result()
    assert (outcome.code, outcome.class_) == ("MODEL_NOT_RESIDENT", "transient")


def test_a_batch_of_two_is_prepared_on_two_threads(cell, colour):
    both = threading.Barrier(2, timeout=20)
    model = with_hook(colour, lambda _: both.wait())
    assert best_labels(answers(cell, model, colour_work(2))) == ["red", "green"]


def test_an_item_that_is_slow_to_prepare_is_held_alone(cell, colour, runs):
    model = with_hook(colour, lambda _: time.sleep(0.01))
    cell.load(model).result()
    runs.sizes.clear()
    answers(cell, model, colour_work(8))
    assert runs.sizes == [1] * 8


def test_background_work_waits_for_other_work(tmp_path, colour):
    order, go = [], threading.Event()
    model = with_hook(colour, lambda data: (order.append(data), go.wait()))
    first = picture(seed=1)
    with open_cell(tmp_path, threads=1) as cell:
        cell.load(model).result()
        cell.submit(model.facts.digest, [work_on(first)])
        cell.submit(model.facts.digest, [work_on(RED)], background=True)
        cell.submit(model.facts.digest, [work_on(GREEN)])
        go.set()
    assert order == [first, GREEN, RED]


def test_work_in_flight_survives_unloading_and_cancelling(cell, colour):
    go = threading.Event()
    cell.load(with_hook(colour, lambda _: go.wait())).result()
    future = cell.submit(colour.facts.digest, colour_work(9))
    cell.unload(colour.facts.digest)
    future.cancel()
    go.set()
    assert best_labels(future.result()) == colours_in_turn(9)


def test_work_that_hangs_shows_until_it_ends(cell, colour):
    go = threading.Event()
    cell.load(with_hook(colour, lambda _: go.wait(20))).result()
    assert cell.stuck_secs() == 0
    hung = cell.submit(colour.facts.digest, colour_work(1), background=True)
    eventually(lambda: cell.stuck_secs() > 0.05)
    assert answers(cell, colour, [Work({"input": np.zeros((8, 8, 3), np.uint8)})])[0].outputs
    assert cell.stuck_secs() > 0.05
    go.set()
    hung.result()
    assert cell.stuck_secs() == 0


def test_a_slow_load_stalls_no_resident_model_and_can_be_called_off(cell, colour, tmp_path):
    go = threading.Event()
    other = staged(graphs.anomaly_bundle(tmp_path / "other"))
    slow = dataclasses.replace(other, goldens=lambda: go.wait() and [])
    cell.load(colour).result()
    loading = cell.load(slow)
    assert cell.load(slow) is loading
    assert best_labels(answers(cell, colour, colour_work(3))) == colours_in_turn(3)
    cell.unload(slow.facts.digest)
    go.set()
    loading.result()
    assert cell.submit(slow.facts.digest, colour_work(1)).result()[0].code == "MODEL_NOT_RESIDENT"


def test_threads_per_run_share_the_cores(tmp_path, colour):
    with open_cell(tmp_path, threads_per_run=2) as cell:
        assert best_labels(answers(cell, colour, colour_work(9))) == colours_in_turn(9)


def test_a_local_cell_falls_back_to_the_cpu_in_silence(tmp_path, colour, monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    before = set(threading.enumerate())
    with local_cell() as cell:
        assert cell.device.gpu is None
        assert cell.load(colour).result().providers == ("CPUExecutionProvider",)
    assert capfd.readouterr() == ("", "")
    left = set(threading.enumerate()) - before
    assert not [thread for thread in left if thread.name.startswith("cell-work")]


@pytest.mark.parametrize(
    ("module", "heavy"), [("cell", {"ray", "onnx"}), ("failures", {"numpy", "onnxruntime"})]
)
def test_importing_stays_light(module, heavy):
    code = f"import sys, clearline.executor.{module}; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
