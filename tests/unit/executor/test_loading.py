import dataclasses
import json
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from onnx.helper import make_node

from clearline.bundles.facts import CPU, CUDA
from clearline.bundles.layout import derived_directory
from clearline.bundles.model import Port
from clearline.errors import ModelError
from clearline.executor import devices
from clearline.executor.failures import classify
from clearline.executor.providers import check_providers
from clearline.work import CellSettings
from tests.support.cells import answers, colour_work, heavy_graph, open_cell, staged, work_on
from tests.support.graphs import IMAGE, colour_bundle, make_graph, write_bundle
from tests.support.pictures import picture


@pytest.fixture
def heavy(tmp_path):
    return staged(write_bundle(tmp_path / "heavy", heavy_graph(1)))


def reload(cell, model):
    cell.unload(model.facts.digest)
    return cell.load(model).result()


def refusal(cell, model):
    with pytest.raises(ModelError) as caught:
        cell.load(model).result()
    assert classify(caught.value).class_ == "permanent"
    return caught.value


def derived(model, name):
    return list(derived_directory(model.directory).glob(f"*/{name}"))


def outputs(cell, model):
    return [answer.outputs for answer in answers(cell, model, colour_work(1))]


def golden_bundle(directory, logits):
    directory.mkdir()
    np.full((1, *IMAGE[1:]), 0.5, "<f4").tofile(directory / "half.bin")
    (directory / "half.json").write_text(json.dumps({"logits": logits}))
    return colour_bundle(directory, warmup=[{"input": "half.bin", "expected": "half.json"}])


def test_a_reload_runs_nothing_and_gives_the_same_answers(cell, heavy, runs):
    assert cell.load(heavy).result().first_load
    before = outputs(cell, heavy)
    runs.sizes.clear()
    assert not reload(cell, heavy).first_load
    assert runs.sizes == []
    assert devices.mapped_bytes(*derived(heavy, "weights.bin")) >= 1_000_000
    assert outputs(cell, heavy) == before


@pytest.mark.parametrize("name", ["graph.onnx", "weights.bin", "receipt.json"])
@pytest.mark.parametrize("damage", ["missing", "cut", "zeroed"])
def test_a_damaged_cache_is_made_again(cell, heavy, name, damage):
    before = outputs(cell, heavy)
    cell.unload(heavy.facts.digest)
    [path] = derived(heavy, name)
    data = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(data[:100] if damage == "cut" else bytes(len(data)))
    assert cell.load(heavy).result().first_load
    assert outputs(cell, heavy) == before
    assert not reload(cell, heavy).first_load


def test_a_model_serves_even_if_nothing_can_be_cached(cell, colour):
    derived_directory(colour.directory).parent.mkdir(exist_ok=True)
    derived_directory(colour.directory).write_text("in the way")
    assert outputs(cell, colour)[0].classes[0].label == "red"


def test_another_processor_gets_its_own_graph(tmp_path, cell, colour, monkeypatch):
    cell.load(colour).result()
    monkeypatch.setattr(devices, "_processor", lambda: "another")
    with open_cell(tmp_path) as other:
        assert other.load(colour).result().first_load
    assert len(derived(colour, "graph.onnx")) == 2


def test_processes_that_race_optimise_once(tmp_path, heavy):
    code = (
        "import pathlib, sys\n"
        "from clearline.bundles.cache import BundleCache\n"
        "from clearline.executor.cell import local_cell\n"
        "with local_cell(providers=(sys.argv[3],)) as cell:\n"
        "    model = BundleCache(pathlib.Path(sys.argv[1])).open(sys.argv[2])\n"
        "    print(cell.load(model).result().first_load)"
    )
    command = [sys.executable, "-c", code, tmp_path / "cache", heavy.facts.digest, CPU]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(racer.communicate()[0].strip() for racer in racers) == ["False", "False", "True"]


def test_a_saved_graph_that_answers_differently_is_not_used(cell, tmp_path, monkeypatch):
    model = staged(write_bundle(tmp_path / "heavy", heavy_graph(1)))
    with open_cell(tmp_path) as honest:
        expected = outputs(honest, model)
    derived(model, "receipt.json")[0].unlink()
    prepare = model.adapter.prepare

    def spoil_the_saved_weights(inputs):  # warmup calls this between saving and reopening
        for path in derived(model, "weights.bin"):
            path.write_bytes(bytes(path.stat().st_size))
        return prepare(inputs)

    monkeypatch.setattr(model.adapter, "prepare", spoil_the_saved_weights)
    assert outputs(cell, model) == expected
    assert not derived(model, "graph.onnx")
    assert not reload(cell, model).first_load


def test_goldens_must_be_reproduced(cell, tmp_path):
    assert cell.load(staged(golden_bundle(tmp_path / "right", [[5, 5, 5]]))).result().first_load
    wrong = staged(golden_bundle(tmp_path / "wrong", [[5, 5, 6]]))
    assert [refusal(cell, wrong).code for _ in range(2)] == ["WARMUP_MISMATCH"] * 2
    assert not derived(wrong, "*")


def test_a_graph_that_refuses_noise_still_serves(cell, tmp_path):
    nodes = [
        make_node("ReduceMean", ["input"], ["means"], axes=[2, 3], keepdims=0),
        make_node("Round", ["means"], ["whole"]),
        make_node("Cast", ["whole"], ["indices"], to=7),
        make_node("Gather", ["table", "indices"], ["logits"]),
    ]
    graph = make_graph("lookup", nodes, {"logits": ["N", 3]}, {"table": np.float32([0, 9])})
    model = staged(write_bundle(tmp_path / "lookup", graph))
    assert outputs(cell, model)[0].classes[0].label == "red"


def test_a_model_that_takes_one_size_and_does_not_resize_serves_that_size(cell, tmp_path):
    model = staged(colour_bundle(tmp_path / "exact", preprocess={"resize": {"mode": "none"}}))
    items = [work_on(picture((0, 255, 0), size=size)) for size in (IMAGE[2:], (40, 40))]
    right, wrong = answers(cell, model, items)
    assert (right.decision.outcome, wrong.code) == ("CLEAR", "INPUT_SHAPE_MISMATCH")


def test_a_graph_that_does_not_load_is_refused_quietly(cell, colour, tmp_path, capfd):
    (tmp_path / "rubbish.onnx").write_bytes(b"rubbish")
    broken = dataclasses.replace(colour, graph=tmp_path / "rubbish.onnx")
    assert refusal(cell, broken).code == "MODEL_LOAD_FAILED"
    assert capfd.readouterr() == ("", "")


def test_a_bundle_for_a_newer_runtime_is_refused(cell, tmp_path):
    model = staged(colour_bundle(tmp_path / "future", minOnnxRuntime="1.1000"))
    assert refusal(cell, model).code == "RUNTIME_TOO_OLD"


@pytest.mark.parametrize(
    "ports",
    [
        {"inputs": ()},
        {"inputs": (Port("pixels", "float32", tuple(IMAGE)),)},
        {"inputs": (Port("input", "uint8", tuple(IMAGE)),)},
        {"inputs": (Port("input", "float32", ("N", 3, 64, 64)),)},
        {"outputs": (Port("logits", "float32", ("N", 4)),)},
        {"outputs": (Port("logits", "float32", (3,)),)},
    ],
)
def test_declared_ports_must_be_the_graphs(cell, colour, ports):
    error = refusal(cell, dataclasses.replace(colour, **ports))
    assert error.code == "PORT_MISMATCH"
    assert "its graph has" in error.message


def test_the_policy_is_checked_on_a_reload_too(tmp_path, cell, colour):
    cell.load(colour).result()
    with open_cell(tmp_path, allow_cpu_only=False) as strict:
        assert "allowCpuOnly" in refusal(strict, colour).message


def test_a_session_that_silently_got_the_cpu_is_refused(tmp_path, colour, nvml, capfd):
    with open_cell(tmp_path, gpu=99, providers=(CUDA,), allow_cpu_only=False) as cell:
        error = cell.load(colour).exception()
    # Where CUDA is installed, the runtime itself objects to a card that is not there.
    assert error.code in ("PROVIDER_CPU_ONLY", "DEVICE_UNAVAILABLE", "MODEL_LOAD_FAILED")
    assert capfd.readouterr() == ("", "")


def test_a_bundle_with_none_of_the_sites_providers_is_refused(tmp_path, nvml):
    model = staged(colour_bundle(tmp_path / "cpu", providersPermitted=[CPU]))
    with open_cell(tmp_path, gpu=0, providers=(CUDA,)) as cell:
        assert refusal(cell, model).code == "PROVIDER_UNSUPPORTED"


@pytest.mark.parametrize(
    ("assigned", "site", "policy", "listed", "code"),
    [
        ([CPU], {"allow_cpu_only": False}, "preferListed", [CPU], "PROVIDER_CPU_ONLY"),
        ([CPU], {"required_provider": CUDA}, "preferListed", [CPU], "PROVIDER_REQUIRED_MISSING"),
        ([CPU], {}, "preferListed", [CUDA], "PROVIDER_NOT_PERMITTED"),
        ([CUDA, CPU], {}, "preferListed", [CPU], "PROVIDER_NOT_PERMITTED"),
        ([CPU], {}, "requireListed", [CUDA, CPU], "PROVIDER_NOT_PERMITTED"),
        ([CUDA, CPU], {}, "requireListed", [CPU, CUDA], "PROVIDER_ORDER"),
        ([CPU], {}, "preferListed", [CUDA, CPU], None),
        ([CUDA, CPU], {"allow_cpu_only": False}, "requireListed", [CUDA], None),
    ],
)
def test_the_provider_policy(colour, assigned, site, policy, listed, code):
    facts = msgspec.structs.replace(
        colour.facts, provider_policy=policy, providers_permitted=listed
    )
    try:
        check_providers(assigned, facts, CellSettings(threads=1, **site))
    except ModelError as error:
        assert error.code == code
    else:
        assert code is None
