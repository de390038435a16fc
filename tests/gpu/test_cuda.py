import json
import subprocess
import sys

import numpy as np
import pytest

from clearline.bundles.facts import CUDA
from tests.support import graphs
from tests.support.cells import GPU_SPEED_UPS, answers, colour_work, heavy_graph, open_cell, staged
from tests.support.pixels import ECHOES, assert_echoed, echo_model, mixed_work

# Our own kernel writes through a null pointer, in the context that ONNX Runtime uses too.
FAULT = """
import ctypes, json, os, pathlib, sys
from clearline.bundles.cache import BundleCache
from clearline.executor.cell import local_cell
from clearline.work import Work
import numpy as np

PTX = b'''.version 6.0
.target sm_50
.address_size 64
.visible .entry fault() {
  .reg .u64 nowhere;
  .reg .u32 value;
  mov.u64 nowhere, 0;
  mov.u32 value, 1;
  st.volatile.global.u32 [nowhere], value;
  ret;
}'''

def fault():
    cuda = ctypes.CDLL("libcuda.so.1")
    context, module, kernel = (ctypes.c_void_p() for _ in range(3))
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuModuleLoadData(ctypes.byref(module), PTX) == 0
    assert cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"fault") == 0
    assert cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None) == 0
    assert cuda.cuCtxSynchronize() != 0

cache, digest = pathlib.Path(sys.argv[1]), sys.argv[2]
cell = local_cell()
cell.load(BundleCache(cache).open(digest)).result()
items = [Work({"input": np.zeros((8, 8, 3), np.uint8)})]
[before] = cell.submit(digest, items).result()
fault()
[after] = cell.submit(digest, items).result()
print(json.dumps([before.decision.outcome, after.class_, after.message]), flush=True)
os._exit(0)
"""


@pytest.fixture
def heavy(tmp_path):
    return staged(graphs.write_bundle(tmp_path / "heavy", heavy_graph(256)))


def test_a_session_really_gets_cuda_and_reloads_from_its_receipt(gpu_cell, heavy):
    first = gpu_cell.load(heavy).result()
    gpu_cell.unload(heavy.facts.digest)
    again = gpu_cell.load(heavy).result()
    assert first.providers[0] == again.providers[0] == CUDA
    assert (first.first_load, again.first_load) == (True, False)
    assert gpu_cell.device.gpu.device_id.startswith(("GPU-", "MIG-"))


@pytest.mark.parametrize("count", [1, 3, 40])
@pytest.mark.parametrize("family", ["colour", "detection", "segmentation", "anomaly", "heavy"])
def test_cuda_answers_as_the_cpu_does(gpu_cell, tmp_path, family, count):
    if family == "heavy":
        model = staged(graphs.write_bundle(tmp_path / family, heavy_graph(8)))
    else:
        model = staged(getattr(graphs, f"{family}_bundle")(tmp_path / family))
    items = colour_work(count, detailed=True)
    with open_cell(tmp_path) as cpu_cell:
        expected = answers(cpu_cell, model, items)
    for got, want in zip(answers(gpu_cell, model, items), expected, strict=True):
        assert got.decision.outcome == want.decision.outcome
        for name, tensor in want.detail.tensors.items():
            np.testing.assert_allclose(got.detail.tensors[name], tensor, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("gpu_cell", [GPU_SPEED_UPS], indirect=True)
@pytest.mark.parametrize("case", ECHOES)
def test_the_card_normalises_to_the_very_same_tensor(gpu_cell, tmp_path, case):
    model, items = echo_model(tmp_path / "echo", **ECHOES[case]), mixed_work(200)
    assert_echoed(model, items, answers(gpu_cell, model, items))
    assert gpu_cell._resident[model.facts.digest].takes_pixels


def test_nvml_sees_a_model_come_and_go(gpu_cell, heavy):
    gpu_cell.load(heavy).result()  # the first session also pays for the context
    gpu_cell.unload(heavy.facts.digest)
    before = gpu_cell.memory()
    loaded = gpu_cell.load(heavy).result()
    assert 256 <= loaded.steady_mib <= loaded.peak_mib
    assert gpu_cell.memory().used_mib - before.used_mib == pytest.approx(loaded.steady_mib, abs=32)
    assert gpu_cell.memory().free_mib < before.free_mib - 200
    gpu_cell.unload(heavy.facts.digest)
    assert gpu_cell.memory().used_mib - before.used_mib < 64


def test_a_real_fault_contaminates_its_own_process_only(gpu_cell, tmp_path):
    model = staged(graphs.colour_bundle(tmp_path / "colour"))
    command = [sys.executable, "-c", FAULT, tmp_path / "cache", model.facts.digest]
    before, class_, message = json.loads(subprocess.check_output(command))
    assert (before, class_) == ("FAIL", "contaminating"), message
    assert answers(gpu_cell, model, colour_work(2))[1].decision.outcome == "CLEAR"
