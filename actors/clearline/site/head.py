"""The process that holds an embedded Ray, and ends all of it when its standard input closes.

It leads a session of its own, so a terminal's signals reach only the site's owner, and it is
still there to clear up when the owner is killed. Standard input is a socket, on which it
sends its `Endpoint` twice: when Ray takes work, and when the dashboard answers.
"""

import os
import select
import signal
import site
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from clearline.files import locked, write_atomically
from clearline.records import to_json
from clearline.site import ray_logs
from clearline.site.endpoint import Endpoint, RayFolder
from clearline.site.processes import adopt_orphans, skip_cloud_probe

_PRUNE_EVERY_SECS = 60
_REAP_PATIENCE_SECS = 5


def main(folder: RayFolder) -> None:
    adopt_orphans()
    threading.Thread(target=_outlive_owner, args=[folder], daemon=True).start()
    # The head before this one holds the lock until the last of its actors is gone.
    with locked(folder.head_lock):
        ray_logs.prune_sessions(folder.root)
        real_home = _leave_home(folder.home)
        from clearline.site.head_node import HeadNode

        node = HeadNode(_short_name(folder.root), real_home)
        # Ray's own link goes through the short name, which is gone when logs are most wanted.
        folder.logs.unlink(missing_ok=True)
        folder.logs.symlink_to(f"{node.session_name}/logs")
        _announce(folder, node.endpoint())
        _announce(folder, node.endpoint(node.start_dashboard()))
        with suppress(ChildProcessError):
            while True:
                os.wait()
        threading.Event().wait()


def _leave_home(home: Path) -> str:
    """So that nothing is written in the user's own."""
    home.mkdir(exist_ok=True)
    skip_cloud_probe(home)
    real_home = os.path.expanduser("~")
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(home))
    return real_home


def _short_name(directory: Path) -> str:
    """A socket's path may take 107 bytes, of which Ray's own part takes about 80."""
    return f"/proc/{os.getpid()}/fd/{os.open(directory, os.O_RDONLY)}"


def _announce(folder: RayFolder, endpoint: Endpoint) -> None:
    write_atomically(folder.endpoint, to_json(endpoint))
    os.write(sys.stdin.fileno(), to_json(endpoint) + b"\n")


def _outlive_owner(folder: RayFolder) -> None:
    try:
        while not select.select([sys.stdin], [], [], _PRUNE_EVERY_SECS)[0]:
            ray_logs.prune_finished(folder.logs)
    finally:
        _end_descendants()
        os.killpg(os.getpid(), signal.SIGKILL)


def _end_descendants() -> None:
    """Ray gives each worker a process group of its own, so ending ours is not enough."""
    give_up = time.monotonic() + _REAP_PATIENCE_SECS
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < give_up:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    main(RayFolder(Path(sys.argv[1])))
