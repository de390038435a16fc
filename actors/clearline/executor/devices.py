"""The device under a cell, and how much of its memory is in use."""

import ctypes
import functools
import os
import platform
import re
import threading
from pathlib import Path
from typing import Self

import psutil
import pynvml

from clearline.errors import ClearlineError
from clearline.executor.cgroups import memory_limits
from clearline.results import Gpu
from clearline.work import Device, Memory

MIB = 1 << 20

_SAMPLE_SECONDS = 0.005
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None)
_malloc_trim = getattr(_libc, "malloc_trim", None)  # only glibc has or needs it


class Host:
    """The processor, with the host's memory or as much as the control group allows."""

    ordinal = None

    def __init__(self) -> None:
        self._process = psutil.Process()
        self.kind = _processor()
        limits = [group.limit for group in memory_limits()]
        self.device = Device(None, min([psutil.virtual_memory().total, *limits]) // MIB)

    def used_bytes(self) -> int:
        """Without mapped files, whose pages come and go as the kernel pleases."""
        usage = self._process.memory_info()
        return int(usage.rss - usage.shared)

    def memory(self, mapped: int) -> Memory:
        """The kernel counts mapped weights as free, but a model crawls once they are dropped."""
        free = min([psutil.virtual_memory().available, *(group.free for group in memory_limits())])
        return Memory(max(free - mapped, 0) // MIB, (self.used_bytes() + mapped) // MIB)


class Card:
    """A GPU, by its CUDA ordinal among the visible ones."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as NVML and Ray number them
        try:
            pynvml.nvmlInit()
            self._handle = _handle_of(ordinal)
            name = pynvml.nvmlDeviceGetName(self._handle)
            uuid = pynvml.nvmlDeviceGetUUID(self._handle)
            memory = pynvml.nvmlDeviceGetMemoryInfo(self._handle)
        except (pynvml.NVMLError, IndexError) as error:
            raise ClearlineError("DEVICE_UNAVAILABLE", f"GPU {ordinal}: {error}") from None
        self._used_by_others = int(memory.used)
        self.kind = f"{name} {_processor()}"  # some nodes of a graph may run on the CPU
        self.device = Device(Gpu(uuid, re.sub(r"[^\w.-]+", "-", name)), memory.total // MIB)

    def used_bytes(self) -> int:
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle):
            if process.pid == os.getpid() and process.usedGpuMemory:
                return int(process.usedGpuMemory)
        # In a container NVML may list the host's process ids, so take the growth of the card.
        used = int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).used)
        return max(used - self._used_by_others, 0)

    def memory(self, mapped: int) -> Memory:
        free = pynvml.nvmlDeviceGetMemoryInfo(self._handle).free
        return Memory(free // MIB, self.used_bytes() // MIB)


class Watch:
    """How far the cell's memory rises during a `with` block, and where it ends, in bytes."""

    def __init__(self, hardware: Host | Card) -> None:
        self._used = hardware.used_bytes
        self._before = self._used()
        self._over = threading.Event()
        self.growth = self.peak = 0

    def __enter__(self) -> Self:
        threading.Thread(target=self._sample, name="cell-watch", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self.growth = self._used() - self._before

    def _sample(self) -> None:
        while not self._over.wait(_SAMPLE_SECONDS):
            self.peak = max(self.peak, self._used() - self._before)


def keep_heap_warm() -> None:
    """Between images, keep the memory that the last one used rather than fault it in again."""
    if _malloc_trim:
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        _libc.mallopt(_M_TRIM_THRESHOLD, 64 * MIB)


def trim_heap() -> None:
    """Give freed memory back to the system."""
    if _malloc_trim:
        _malloc_trim(0)


def mapped_bytes(path: Path) -> int:
    """How much of a file this process has mapped."""
    name = os.fsencode(path.resolve())
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    spans = [line.split()[0].split(b"-") for line in lines if line.endswith(name)]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def _handle_of(ordinal: int) -> object:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    name = str(ordinal) if visible is None else visible.split(",")[ordinal].strip()
    if name.isdigit():
        return pynvml.nvmlDeviceGetHandleByIndex(int(name))
    return pynvml.nvmlDeviceGetHandleByUUID(name)


@functools.cache
def _processor() -> str:
    """An optimised graph is laid out for the instruction set that it was made on."""
    with open("/proc/cpuinfo") as lines:
        features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()} {features}"
