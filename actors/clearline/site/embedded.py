"""A private Ray for one site: on loopback, behind a token, and gone when its owner is."""

import importlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import psutil

from clearline.errors import ClearlineError
from clearline.records import from_json
from clearline.site.attach import attach
from clearline.site.endpoint import Endpoint, RayFolder
from clearline.site.processes import QUIET_RAY

_LOG_ROTATION = {"RAY_ROTATION_MAX_BYTES": str(4 * 2**20), "RAY_ROTATION_BACKUP_COUNT": "1"}
_FRUGAL = {
    "RAY_max_direct_call_object_size": str(2**20),  # so a batch of orders skips the object store
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    "RAY_DASHBOARD_AGENT_LOOP_MONITOR_ENABLED": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "15000",
    "METRICS_RECORD_INTERVAL_S": "60",
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "5",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "10",
}
_FOR_OTHER_CLUSTERS = {"RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT"}


class EmbeddedRay:
    def __init__(self, folder: RayFolder, head_pid: int, announcements: BinaryIO) -> None:
        self._folder = folder
        self._announcements = announcements
        endpoint = self._next_endpoint()
        if endpoint is None:
            lines = folder.head_log.read_text(errors="replace").splitlines()
            cause = lines[-1] if lines else "no reason given"
            raise ClearlineError("RAY_FAILED", f"Ray did not start: {cause} ({folder.head_log})")
        self._vital_pids = {"head": head_pid} | endpoint.vital_pids

    @cached_property
    def dashboard_url(self) -> str | None:
        """Waits for the dashboard, which starts after the rest. None if it could not."""
        endpoint = self._next_endpoint()
        return endpoint.dashboard_url if endpoint else None

    def failure(self) -> str | None:
        """Why Ray is no longer healthy."""
        for name, pid in self._vital_pids.items():
            if not _is_alive(pid):
                return f"Ray's {name} process has ended; its logs are in {self._folder.logs}"
        return None

    def _next_endpoint(self) -> Endpoint | None:
        line = self._announcements.readline()
        return from_json(line, Endpoint) if line else None


@contextmanager
def embedded_ray(state: Path) -> Iterator[EmbeddedRay]:
    """Start a Ray that keeps its files in `state`, and attach this process to it."""
    folder = RayFolder(state)
    with folder.owned(), _head(folder) as (pid, announcements):
        importlib.import_module("ray")  # while the head starts
        instance = EmbeddedRay(folder, pid, announcements)
        with attach(state=state, as_owner=True):
            yield instance


@contextmanager
def _head(folder: RayFolder) -> Iterator[tuple[int, BinaryIO]]:
    inherited = {key: value for key, value in os.environ.items() if key not in _FOR_OTHER_CLUSTERS}
    token = {"RAY_AUTH_TOKEN_PATH": str(folder.token)}
    ours, theirs = socket.socketpair()
    with theirs, folder.head_log.open("wb") as log:
        head = subprocess.Popen(
            [sys.executable, "-P", "-m", "clearline.site.head", folder.state],
            env=_LOG_ROTATION | _FRUGAL | inherited | QUIET_RAY | token,
            stdin=theirs.fileno(),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    with ours, ours.makefile("rb") as announcements:
        try:
            yield head.pid, announcements
        finally:
            ours.shutdown(socket.SHUT_WR)
            # Until it is reaped the head keeps its pid, so the group is certainly still ours.
            os.waitid(os.P_PID, head.pid, os.WEXITED | os.WNOWAIT)
            with suppress(ProcessLookupError):
                os.killpg(head.pid, signal.SIGKILL)
            head.wait()


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
