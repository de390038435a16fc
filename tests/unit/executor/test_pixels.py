"""Normalising on the device, with the CPU provider in the place of a card."""

import numpy as np
import pytest
from onnx.helper import make_node

from clearline.bundles.layout import derived_directory
from clearline.executor import pixels
from clearline.executor.sessions import Session
from clearline.work import Work
from tests.support.cells import (
    GPU_SPEED_UPS,
    answers,
    best_labels,
    colour_work,
    colours_in_turn,
    open_cell,
    staged,
)
from tests.support.graphs import IMAGE, make_graph, write_bundle
from tests.support.pixels import ECHOES, assert_echoed, echo_model, mixed_work


@pytest.fixture
def pixel_cell(tmp_path, nvml):
    with open_cell(tmp_path, gpu=0, gpu_speed_ups=GPU_SPEED_UPS) as cell:
        yield cell


@pytest.fixture
def bound(monkeypatch):
    """The binding and the batch size of every run on a tensor that the device normalised."""
    seen, run_bound = [], Session.run_bound

    def watched(session, binding, feeds):
        seen.append((binding, feeds["input"].shape()[0]))
        return run_bound(session, binding, feeds)

    monkeypatch.setattr(Session, "run_bound", watched)
    return seen


def serve(cell, model, items, bound):
    """Leaves only these items' runs in `bound`."""
    cell.load(model).result()
    bound.clear()
    return answers(cell, model, items)


@pytest.mark.parametrize("case", ECHOES)
def test_the_graph_gets_the_very_same_tensor(pixel_cell, tmp_path, bound, case):
    model, items = echo_model(tmp_path / "echo", **ECHOES[case]), mixed_work(40)
    assert_echoed(model, items, serve(pixel_cell, model, items, bound))
    assert bound


@pytest.mark.parametrize("resize", [{"interpolation": "bicubic"}, {"padColor": 127.5}])
def test_a_canvas_that_8_bits_would_round_stays_on_the_cpu(pixel_cell, tmp_path, bound, resize):
    model = echo_model(tmp_path / "echo", resize={"mode": "letterbox"} | resize)
    items = mixed_work(6)
    assert_echoed(model, items, serve(pixel_cell, model, items, bound))
    assert not bound


def test_it_is_off_unless_asked_for_and_on_a_cpu_cell(gpu_cell, tmp_path, colour, bound):
    answers(gpu_cell, colour, colour_work(2))
    with open_cell(tmp_path, gpu_speed_ups=GPU_SPEED_UPS) as cpu_cell:
        answers(cpu_cell, colour, colour_work(2))
    assert not bound


def test_by_default_a_gpu_runs_the_plain_graph_on_one_image(tmp_path, nvml, colour, bound, runs):
    with open_cell(tmp_path, gpu=0) as cell:
        answers(cell, colour, colour_work(20))
    assert set(runs.sizes) == {1}
    assert not bound
    assert not list(derived_directory(colour.directory).rglob("graph.onnx"))


def test_each_size_is_bound_once_and_a_reload_proves_nothing_again(pixel_cell, colour, bound, runs):
    pixel_cell.load(colour).result()
    pixel_cell.unload(colour.facts.digest)
    bound.clear()
    runs.sizes.clear()
    pixel_cell.load(colour).result()
    warmed = list(bound)
    answers(pixel_cell, colour, colour_work(70))
    assert [size for _, size in warmed] == [1, 4, 16, 32]
    assert set(bound[len(warmed) :]) <= set(warmed)
    assert runs.sizes == []


def test_a_wrong_tensor_is_caught_though_no_output_shows_it(
    pixel_cell, tmp_path, bound, monkeypatch
):
    nodes = [
        make_node("ReduceMean", ["input"], ["means"], axes=[2, 3], keepdims=0),
        make_node("Mul", ["means", "zero"], ["logits"]),
    ]
    graph = make_graph("blind", nodes, {"logits": ["N", 3]}, {"zero": np.float32(0)})
    model = staged(write_bundle(tmp_path / "blind", graph))
    other = echo_model(tmp_path / "echo").adapter.preprocessor
    wrong = pixels._normalising_graph(other)
    monkeypatch.setattr(pixels, "_normalising_graph", lambda _: wrong)
    assert all(answer.outputs for answer in serve(pixel_cell, model, colour_work(3), bound))
    assert not bound


def test_a_bound_run_that_answers_differently_is_not_used(pixel_cell, colour, monkeypatch):
    monkeypatch.setattr(Session, "run_bound", lambda *_: {"logits": np.float32([[0, 9, 0]])})
    assert best_labels(answers(pixel_cell, colour, colour_work(3))) == colours_in_turn(3)


def test_outputs_may_change_their_shape_from_run_to_run(pixel_cell, tmp_path, bound):
    nodes = [
        make_node("ReduceMean", ["input"], ["logits"], axes=[2, 3], keepdims=0),
        make_node("NonZero", ["logits"], ["places"]),
        make_node("Cast", ["places"], ["lit"], to=1),
    ]
    graph = make_graph("lit", nodes, {"logits": [1, 3], "lit": [2, "K"]}, image=[1, *IMAGE[1:]])
    params = {"numClasses": 3, "outputName": "logits"}
    model = staged(write_bundle(tmp_path / "lit", graph, familyParams=params))
    colours = [(9, 0, 0), (9, 9, 9), (0, 0, 0), (0, 9, 9)]
    items = [Work({"input": np.full((8, 8, 3), c, np.uint8)}, detailed=True) for c in colours]
    found = [a.detail.tensors["lit"][1].tolist() for a in serve(pixel_cell, model, items, bound)]
    assert found == [np.flatnonzero(colour).tolist() for colour in colours]
    assert len(bound) == len(colours)


def test_prepared_tensors_are_never_taken_for_pixels(pixel_cell, colour):
    items = [
        Work({"input": np.ones((1, *IMAGE[1:]), dtype)}, prepared=True, detailed=True)
        for dtype in (np.float32, np.uint8)
    ]
    floats, integers = answers(pixel_cell, colour, items)
    assert floats.detail.tensors["logits"].tolist() == [[10, 10, 10]]
    assert integers.code == "GRAPH_REFUSED"
