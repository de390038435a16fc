"""How a site's processes run: none calls out, and none outlives the one that started it."""

import ctypes
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

QUIET_RAY = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, Ray then seeks no public route
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0",  # it would report that they are off
    "RAY_worker_niceness": "0",  # at Ray's 15, any busy process on the machine starves the actors
}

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


def skip_cloud_probe(home: Path) -> None:
    """Ray's head asks cloud metadata addresses who hosts it, unless it finds this file at home."""
    with suppress(FileExistsError), (home / "ray_bootstrap_config.yaml").open("x") as file:
        file.write("{}")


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
