"""Keeping a site's processes together: none outlives the one that started it."""

import ctypes
import os
import signal
from typing import Any

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def actor_options() -> dict[str, Any]:
    """An actor waits for no CPU slot or call slot, always restarts, and keeps no call records."""
    return {
        "num_cpus": 0,
        "max_concurrency": 100_000,
        "max_restarts": -1,
        "enable_task_events": False,
    }


def die_with_parent() -> None:
    """Have the kernel end this actor, and so free its locks, the moment its raylet dies."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Keep every descendant a descendant, even after its own parent has died."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
