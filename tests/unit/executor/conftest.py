from types import SimpleNamespace

import pynvml
import pytest

from clearline.executor.sessions import Session
from tests.support.cells import open_cell, staged
from tests.support.graphs import colour_bundle


@pytest.fixture
def cell(tmp_path):
    with open_cell(tmp_path) as cell:
        yield cell


@pytest.fixture
def colour(tmp_path):
    return staged(colour_bundle(tmp_path / "colour"))


@pytest.fixture
def nvml(monkeypatch):
    """Four pretend cards of 16 GiB, so that a GPU cell's logic can run on the CPU provider."""
    card = SimpleNamespace(total=16 << 30, used=1 << 30, free=15 << 30, processes=[])
    functions = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByIndex": "GPU-{}".format,
        "nvmlDeviceGetHandleByUUID": str,
        "nvmlDeviceGetUUID": str,
        "nvmlDeviceGetName": lambda _: "NVIDIA RTX 5080",
        "nvmlDeviceGetMemoryInfo": lambda _: card,
        "nvmlDeviceGetComputeRunningProcesses": lambda _: card.processes,
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return card


@pytest.fixture
def gpu_cell(tmp_path, nvml):
    with open_cell(tmp_path, gpu=0, gpu_speed_ups=("savedGraph", "batches")) as cell:
        yield cell


@pytest.fixture
def runs(monkeypatch):
    """The batch size of every run. `runs.before` is called with it first, and may raise or wait."""
    seen = SimpleNamespace(sizes=[], before=lambda size: None)
    run = Session.run

    def watched(session, feeds):
        seen.sizes.append(size := len(next(iter(feeds.values()))))
        seen.before(size)
        return run(session, feeds)

    monkeypatch.setattr(Session, "run", watched)
    return seen
