"""A Ray cluster on loopback, which needs no root. Each node has a home of its own."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil

from tests.support.waiting import eventually

_QUICK_TO_MISS_A_NODE = {
    "health_check_period_ms": 200,
    "memory_monitor_refresh_ms": 0,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}
_ANY_FREE_PORTS = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]


class Node:
    def __init__(self, home, options, environment):
        self.home = home
        self.log = home / "ray.log"
        home.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "clearline.site.quiet_ray", "start", "--block"]
        command += ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]
        with self.log.open("w") as log:
            self._process = psutil.Popen(
                [*command, "--num-gpus=0", *_ANY_FREE_PORTS, *options],
                env={"HOME": str(home), "PATH": os.defpath, "PYTHONUNBUFFERED": "1"} | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        # One at a time, since nodes on one machine take their sockets' names from one folder.
        eventually(lambda: "Ray runtime started" in self.log.read_text() or self._process.poll())
        assert self._process.poll() is None, self.log.read_text()

    def freeze(self):
        """Stops every process of it, and gives them."""
        frozen = []
        while self._process.poll() is None:
            family = [self._process, *self._process.children(recursive=True)]
            if not (running := [process for process in family if process not in frozen]):
                break
            for process in running:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            frozen += running
        return frozen

    def kill(self):
        """As in a loss of power, no process gets to say goodbye."""
        for process in self.freeze():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()


class LoopbackCluster:
    def __init__(self, folder):
        self._folder = folder
        self._temporary = tempfile.TemporaryDirectory(  # short, for the sockets in it
            prefix="ray", dir="/tmp", ignore_cleanup_errors=True
        )
        self.token = secrets.token_hex(16)
        self._nodes = []

    def start_head(self):
        """It runs no cell."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        options = ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor"]
        options.append(f"--system-config={json.dumps(_QUICK_TO_MISS_A_NODE)}")
        self._start("head", 0, options)

    def join(self, name, cpus):
        return self._start(name, cpus, [f"--address={self.address}"])

    def kill(self):
        while self._nodes:
            self._nodes.pop().kill()

    def close(self):
        self.kill()
        self._temporary.cleanup()

    def _start(self, name, cpus, options):
        options = [f"--node-name={name}", f"--num-cpus={cpus}", *options]
        environment = {"RAY_AUTH_TOKEN": self.token, "RAY_TMPDIR": self._temporary.name}
        self._nodes.append(Node(self._folder / name, options, environment))
        return self._nodes[-1]
