"""Keeping an embedded Ray's logs within bounds. Ray rotates each file, but removes none."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

EARLIER_SESSIONS_KEPT = 2
FINISHED_LOGS_KEPT = 100

_PROCESS_LOG = re.compile(r"(?:worker|driver|WORKER).*[-_](\d+)(?:\.\d+)?\.(?:log|out|err)[.\d]*$")


def prune_sessions(root: Path) -> None:
    """Each start leaves a folder, named by its time."""
    for session in sorted(root.glob("session_2*"))[:-EARLIER_SESSIONS_KEPT]:
        shutil.rmtree(session, ignore_errors=True)


def prune_finished(logs: Path) -> None:
    """Each client that attaches, and each actor that restarts, leaves files named by its pid."""
    with suppress(OSError):  # Ray moves such files too; the next round gets the rest
        finished = [path for path in logs.rglob("*") if _is_finished(path)]
        finished.sort(key=lambda path: path.stat().st_mtime)
        for path in finished[:-FINISHED_LOGS_KEPT]:
            path.unlink()


def _is_finished(log: Path) -> bool:
    match = _PROCESS_LOG.search(log.name)
    return match is not None and not psutil.pid_exists(int(match[1]))
