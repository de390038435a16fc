import os
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image

from clearline.errors import ClearlineError
from clearline.executor.cgroups import Limit, memory_limits
from clearline.executor.devices import MIB, Card, Host, Watch
from clearline.results import Gpu
from clearline.work import Device, Memory
from tests.support.cells import answers, colour_work, heavy_graph, open_cell, staged, work_on
from tests.support.graphs import write_bundle
from tests.support.pictures import encode
from tests.support.waiting import eventually


def resident_mib():
    return psutil.Process().memory_info().rss / MIB


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_mapped_weights_count_and_unloading_gives_them_back(cell, tmp_path):
    model = staged(write_bundle(tmp_path / "heavy", heavy_graph(48)))
    first = cell.load(model).result()
    cell.unload(model.facts.digest)
    empty, really_empty = cell.memory().used_mib, resident_mib()

    again = cell.load(model).result()
    assert cell.memory().used_mib - empty == pytest.approx(48, abs=8)
    for loaded in (first, again):
        assert 48 <= loaded.steady_mib <= min(loaded.peak_mib, 64)
    answers(cell, model, colour_work(4))
    assert resident_mib() - really_empty > 40

    cell.unload(model.facts.digest)
    eventually(lambda: resident_mib() - really_empty < 8)
    assert cell.memory().used_mib - empty < 8


def test_a_batch_of_large_images_is_never_in_memory_at_once(cell, colour):
    large = work_on(encode(Image.new("RGB", (5472, 3648), "green"), "JPEG"))
    decoded_mib = 5472 * 3648 * 3 / MIB
    with Watch(Host()) as watch:
        outcomes = answers(cell, colour, [large] * 32)
    assert {outcome.decision.outcome for outcome in outcomes} == {"CLEAR"}
    assert decoded_mib / 2 < watch.peak / MIB < 6 * decoded_mib


def test_every_limit_above_a_control_group_counts(tmp_path):
    stat = "anon 1\nactive_file 30\ninactive_file 20\n"
    files = {"proc/self/cgroup": "0::/site/cell\n"}
    for group, limit in (("site", "1000"), ("site/cell", "max")):
        values = {"max": limit, "current": "400", "stat": stat}
        files |= {f"sys/fs/cgroup/{group}/memory.{key}": text for key, text in values.items()}
    assert list(memory_limits(write_tree(tmp_path, files))) == [Limit(1000, 1000 - 400 + 50)]


def test_a_container_that_sees_only_its_own_version_1_group_finds_it(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/docker/1f\n4:memory:/docker/1f\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "900\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "500\n",
        "sys/fs/cgroup/memory/memory.stat": "total_active_file 5\ntotal_inactive_file 10\n",
    }
    assert list(memory_limits(write_tree(tmp_path, files))) == [Limit(900, 415)]


def test_a_cpu_cell_has_no_more_than_its_control_group(tmp_path, monkeypatch):
    limits = [Limit(300 * MIB, 100 * MIB)]
    monkeypatch.setattr("clearline.executor.devices.memory_limits", lambda: limits)
    with open_cell(tmp_path) as cell:
        assert (cell.device, cell.memory().free_mib) == (Device(None, 300), 100)


@pytest.mark.parametrize(("visible", "uuid"), [("3,2", "GPU-2"), ("GPU-a, GPU-b", "GPU-b")])
def test_a_card_is_found_among_the_visible_ones(nvml, monkeypatch, visible, uuid):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert Card(1).device == Device(Gpu(uuid, "NVIDIA-RTX-5080"), 16384)
    with pytest.raises(ClearlineError, match="DEVICE_UNAVAILABLE"):
        Card(2)


def test_a_card_reports_this_process_or_else_its_own_growth(nvml):
    card = Card(0)
    nvml.used, nvml.free = 3 << 30, 13 << 30
    assert card.memory(0) == Memory(free_mib=13 * 1024, used_mib=2048)
    nvml.processes = [SimpleNamespace(pid=os.getpid(), usedGpuMemory=700 * MIB)]
    assert card.memory(0).used_mib == 700
