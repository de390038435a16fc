import pytest

from clearline.bundles.facts import CUDA
from clearline.executor.cell import has_working_gpu
from tests.support.cells import GPU_SPEED_UPS, open_cell


@pytest.fixture(scope="session", autouse=True)
def _needs_gpu():
    if not has_working_gpu():
        pytest.skip("no NVIDIA GPU on which ONNX Runtime's CUDA provider works")


@pytest.fixture(params=[(), GPU_SPEED_UPS], ids=["plain", "sped up"])
def gpu_cell(tmp_path, request):
    settings = {"providers": (CUDA,), "required_provider": CUDA, "allow_cpu_only": False}
    with open_cell(tmp_path, gpu=0, gpu_speed_ups=request.param, **settings) as cell:
        yield cell
