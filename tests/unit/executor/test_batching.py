import threading

import numpy as np
import pytest
from onnx.helper import make_node

from clearline.errors import ModelError
from clearline.executor.batching import Batcher, signature_of
from clearline.executor.sessions import Session
from clearline.work import CellSettings, Work
from tests.support.cells import (
    answers,
    best_labels,
    colour_work,
    colours_in_turn,
    staged,
)
from tests.support.graphs import IMAGE, colour_graph, constant_graph, make_graph, write_bundle
from tests.support.waiting import eventually

NO_MEMORY = "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 9"


def flat(value):
    return {"input": np.full((1, *IMAGE[1:]), value, np.float32)}


def flat_work(values):
    return [Work(flat(value), prepared=True, detailed=True) for value in values]


def batcher_for(model, *, pad, most=32):
    session = Session(model, CellSettings(threads=1), None)
    return Batcher(session, [signature_of(flat(0))], most, pad=pad)


def fail_above(most, message):
    def before(size):
        if size > most:
            raise RuntimeError(message)

    return before


def means_of(source):
    return make_node("ReduceMean", [source], ["logits"], axes=[2, 3], keepdims=0)


def quantised_graph(batch):
    """Scales by the range of the whole batch, so an item's answer depends on its neighbours."""
    nodes = [
        make_node("DynamicQuantizeLinear", ["input"], ["levels", "scale", "zero"]),
        make_node("DequantizeLinear", ["levels", "scale", "zero"], ["restored"]),
        means_of("restored"),
    ]
    return make_graph("quantised", nodes, {"logits": [batch, 3]}, image=[batch, *IMAGE[1:]])


def test_a_tiny_model_runs_in_batches_on_the_cpu(cell, colour, runs):
    cell.load(colour).result()
    runs.sizes.clear()
    answers(cell, colour, flat_work(range(32)))
    assert sum(runs.sizes) == 32
    assert max(runs.sizes) > 1


def test_a_bundle_that_declares_no_batching_gets_none(cell, tmp_path, runs):
    model = staged(write_bundle(tmp_path / "single", colour_graph(), dynamicBatch=False))
    answers(cell, model, colour_work(8))
    assert set(runs.sizes) == {1}


def test_an_export_that_fails_above_one_runs_items_alone(cell, tmp_path, runs):
    nodes = [make_node("Reshape", ["input", "one"], ["alone"]), means_of("alone")]
    graph = make_graph("liar", nodes, {"logits": ["N", 3]}, {"one": np.int64([1, *IMAGE[1:]])})
    model = staged(write_bundle(tmp_path / "liar", graph))
    cell.load(model).result()
    runs.sizes.clear()
    assert best_labels(answers(cell, model, colour_work(8))) == colours_in_turn(8)
    assert runs.sizes == [1] * 8


@pytest.mark.parametrize("batch", ["N", 4])
def test_neighbours_do_not_change_a_dynamically_quantised_answer(cell, tmp_path, batch):
    model = staged(write_bundle(tmp_path / "quantised", quantised_graph(batch)))
    values = [0.1, 200] * 8
    logits = [answer.detail.tensors["logits"] for answer in answers(cell, model, flat_work(values))]
    assert [array[0, 0] for array in logits] == pytest.approx(values, rel=1e-4)


@pytest.mark.parametrize("count", [1, 3, 4, 11])
def test_a_fixed_batch_is_padded(cell, tmp_path, runs, count):
    model = staged(write_bundle(tmp_path / "four", colour_graph(4)))
    assert best_labels(answers(cell, model, colour_work(count))) == colours_in_turn(count)
    assert set(runs.sizes) == {4}


def test_a_fixed_batch_that_gives_one_answer_for_all_gives_none(cell, tmp_path):
    graph = constant_graph({"logits": [[0, 9, 0]]}, image=(4, *IMAGE[1:]))
    model = staged(write_bundle(tmp_path / "pooled", graph))
    assert {failure.code for failure in answers(cell, model, colour_work(4))} == {
        "OUTPUT_NOT_BATCHED"
    }


def test_an_item_that_breaks_its_run_fails_alone(tmp_path):
    nodes = [
        means_of("input"),
        make_node("Cast", ["logits"], ["indices"], to=7),
        make_node("Gather", ["table", "indices"], ["found"]),
    ]
    graph = make_graph("lookup", nodes, {"found": ["N", 3]}, {"table": np.float32([5, 6, 7])})
    batcher = batcher_for(staged(write_bundle(tmp_path / "lookup", graph)), pad=False)
    first, broken, last = batcher.run([flat(0), flat(9), flat(2)])
    assert (first.tensors["found"][0, 0], last.tensors["found"][0, 0]) == (5, 7)
    assert (broken.code, broken.class_) == ("GRAPH_REFUSED", "permanent")


@pytest.mark.parametrize(
    ("count", "sizes"), [(1, [1]), (2, [4]), (5, [16]), (17, [32]), (35, [32, 4])]
)
def test_a_gpu_sees_few_batch_sizes(colour, runs, count, sizes):
    results = batcher_for(colour, pad=True).run([flat(value) for value in range(count)])
    assert [ran.tensors["logits"].tolist() for ran in results] == [
        [[10 * value] * 3] for value in range(count)
    ]
    assert runs.sizes == sizes


def test_a_large_batch_limit_does_not_swell_a_small_batch(colour, runs):
    batcher_for(colour, pad=True, most=500).run([flat(0)] * 17)
    assert runs.sizes == [64]


def test_running_out_of_memory_halves_the_batch_and_loses_nothing(colour, runs):
    runs.before = fail_above(8, NO_MEMORY)
    results = batcher_for(colour, pad=True).run([flat(value) for value in range(20)])
    assert [ran.tensors["logits"][0, 0] for ran in results] == list(range(0, 200, 10))
    assert runs.sizes == [32, 16, 8, 8, 4]


def test_an_item_that_does_not_fit_alone_is_a_transient_failure(colour, runs):
    runs.before = fail_above(0, NO_MEMORY)
    results = batcher_for(colour, pad=True).run([flat(0)] * 3)
    assert [(f.code, f.class_) for f in results] == [("OUT_OF_MEMORY", "transient")] * 3


def test_a_contaminated_run_is_not_tried_again(colour, runs):
    runs.before = fail_above(0, "CUDA failure 700: an illegal memory access was encountered")
    results = batcher_for(colour, pad=True).run([flat(0)] * 4)
    assert [failure.class_ for failure in results] == ["contaminating"] * 4
    assert runs.sizes == [4]


def test_a_gpu_warms_each_size_and_remembers_what_did_not_fit(gpu_cell, colour, runs):
    runs.before = fail_above(16, NO_MEMORY)
    gpu_cell.load(colour).result()
    assert runs.sizes[-6:] == [1, 4, 16, 32, 16, 16]
    gpu_cell.unload(colour.facts.digest)
    runs.sizes.clear()
    gpu_cell.load(colour).result()
    assert runs.sizes == [1, 4, 16]


def test_a_load_that_runs_out_of_memory_says_so_and_can_be_repeated(gpu_cell, colour, runs):
    runs.before = fail_above(0, NO_MEMORY)
    with pytest.raises(ModelError, match="OUT_OF_MEMORY"):
        gpu_cell.load(colour).result()
    runs.before = lambda size: None
    assert best_labels(answers(gpu_cell, colour, colour_work(40))) == colours_in_turn(40)


def test_a_reload_that_runs_out_of_memory_while_warming_says_so(gpu_cell, colour, runs):
    gpu_cell.load(colour).result()
    gpu_cell.unload(colour.facts.digest)
    runs.before = fail_above(0, NO_MEMORY)
    assert gpu_cell.load(colour).exception().code == "OUT_OF_MEMORY"


def test_one_thread_runs_a_gpu_and_gathers_what_waited(gpu_cell, colour, runs):
    gpu_cell.load(colour).result()
    threads, go = set(), threading.Event()
    runs.sizes.clear()
    runs.before = lambda size: (threads.add(threading.current_thread()), go.wait(20))
    futures = [gpu_cell.submit(colour.facts.digest, flat_work([0]))]
    eventually(lambda: threads)
    futures += [gpu_cell.submit(colour.facts.digest, flat_work([value])) for value in (1, 2, 3)]
    eventually(lambda: gpu_cell._pipeline._runner._requests.qsize() == 3)
    go.set()
    assert [f.result()[0].detail.tensors["logits"][0, 0] for f in futures] == [0, 10, 20, 30]
    assert (runs.sizes, len(threads)) == ([1, 4], 1)


def test_the_next_batch_is_decoded_while_a_gpu_runs_this_one(gpu_cell, colour, runs):
    gpu_cell.load(colour).result()
    running, go = threading.Event(), threading.Event()
    runs.before = lambda size: (running.set(), go.wait(20))
    gpu_cell.submit(colour.facts.digest, colour_work(1))
    assert running.wait(20)
    following = gpu_cell.submit(colour.facts.digest, colour_work(2))
    eventually(lambda: gpu_cell._pipeline._runner._requests.qsize() == 2)
    go.set()
    assert best_labels(following.result()) == colours_in_turn(2)
