"""A real site in a folder: its file, its process, and what it leaves on disk."""

import hashlib
import json
import os
import signal
import subprocess
from contextlib import suppress
from functools import cached_property

import psutil

import clearline
from tests.support import cli
from tests.support.graphs import colour_bundle
from tests.support.waiting import eventually

EVIDENCE = ".inference.json"


def spool_route(id="line", model="colour", mode="marker", readiness=None, source=None, **keys):
    """Reads spool/ID, and completes into done/ID and failed/ID."""
    spool = {
        "kind": "spool",
        "root": f"spool/{id}",
        "readiness": {"mode": mode, **(readiness or {})},
    }
    completion = {"archiveDir": f"done/{id}", "failedDir": f"failed/{id}"}
    return {
        "id": id,
        "model": model,
        "source": spool | (source or {}),
        "completion": completion,
    } | keys


def trigger_route(id="adhoc", model="colour", source=None, **keys):
    return {"id": id, "model": model, "source": {"kind": "trigger", **(source or {})}} | keys


class SiteFolder:
    """By default one marker route, `line`, on the colour classifier: green is CLEAR."""

    def __init__(self, directory):
        self.directory = directory
        self.file = directory / "site.json"
        self.log = directory / "site.log"
        self.process = None

    def configure(self, routes=None, models=None, **keys):
        if models is None:
            models = [{"id": "colour", "uri": "colour"}]
            if not (self.directory / "colour").exists():
                colour_bundle(self.directory / "colour")
        routes = [spool_route()] if routes is None else routes
        document = {"runtime": {"allowCpuOnly": True}, "models": models, "routes": routes} | keys
        self.file.write_text(json.dumps(document))
        return self

    def start(self, *, wait=True, env=None):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*cli.COMMAND, "run", self.file],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | (env or {}),
                start_new_session=True,
            )
        if wait:
            self.ready_line = self.process.stdout.readline()
            assert self.ready_line.startswith("ready"), self.log.read_text()
        return self

    def stop(self):
        self._end(signal.SIGTERM)
        assert self.process.returncode == 0, self.log.read_text()

    def kill(self):
        """SIGKILL the command, which takes the whole site with it."""
        self._end(signal.SIGKILL)

    def close(self):
        if self.process:
            self.kill()

    @cached_property
    def client(self):
        return clearline.connect(self.file)

    def command(self, *arguments, **options):
        return cli.clearline(*arguments, "--site", self.file, **options)

    def run_until_idle(self, **options):
        return cli.clearline("run", self.file, "--until-idle", **options)

    def results(self, *filters):
        """As JSON, from the command line."""
        lines = self.command("results", "--json", *filters).stdout.splitlines()
        return [json.loads(line) for line in lines]

    def drop(self, name, data, route="line", marker=True):
        path = self.spool(route) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        if marker:
            path.with_name(path.name + ".done").write_bytes(b"")
        return path

    def spool(self, route="line"):
        return self.directory / "spool" / route

    def done(self, route="line"):
        return self.directory / "done" / route

    def failed(self, route="line"):
        return self.directory / "failed" / route

    def wait_for_state(self, state, count=1, route=None):
        eventually(lambda: self.client.get_queue(route).counts.get(state, 0) >= count)

    def route_status(self, route="line"):
        return next(each for each in self.client.status().instances if each.id == route)

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def actors(self, kind):
        """The processes of this site's `SchedulerActor`, `Executor` or `Source` actors."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith(f"ray::{kind}"):
                    found.append(process)
        return found

    def _end(self, how):
        if client := self.__dict__.pop("client", None):
            client.close()
        self.process.send_signal(how)
        self.process.wait(60)
        self.process.stdout.close()


def files_in(directory):
    """Every file below it, hidden ones too, by relative name."""
    return sorted(str(p.relative_to(directory)) for p in directory.rglob("*") if not p.is_dir())


def evidence_of(image):
    """The sidecar beside an image, which must describe that very image."""
    evidence = json.loads(image.with_name(image.name + EVIDENCE).read_bytes())
    assert evidence["result"]["source"]["sha256"] == hashlib.sha256(image.read_bytes()).hexdigest()
    return evidence
