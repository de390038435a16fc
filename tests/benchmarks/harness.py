"""A site under measurement. It is the installed command, with the shipped defaults."""

import os
import shutil
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from clearline.ledger import jobs
from clearline.ledger.database import read_ledger
from tests.support.sites import SiteFolder, spool_route


class Figure(NamedTuple):
    what: str
    value: str
    target: str = ""
    met: bool | None = None


class Bench(SiteFolder):
    def serve(self, workload, routes=None, **keys):
        """One marker route for each of the workload's models. Gives the seconds until ready."""
        models = [{"id": f"m{n}", "uri": str(path)} for n, path in enumerate(workload.bundles)]
        self.routes = [f"r{n}" for n in range(len(models))]
        routes = routes or [spool_route(name, f"m{n}") for n, name in enumerate(self.routes)]
        if workload.shape.resident:
            keys["scheduler"] = {"maxResidentModels": workload.shape.resident}
        runtime = {"allowCpuOnly": not workload.gpu} | keys.pop("runtime", {})
        self.configure(routes, models, runtime=runtime, **keys)
        return timed(self.start)

    def prepare(self, images, tag):
        """Copies that lie ready beside the spools, and where each is to go."""
        waiting = self.directory / "waiting"
        waiting.mkdir(exist_ok=True)
        moves = []
        for number, image in enumerate(images):
            name = f"{tag}-{number:06}{image.suffix}"
            shutil.copyfile(image, waiting / name)
            spool = self.spool(self.routes[number % len(self.routes)])
            moves.append((str(waiting / name), str(spool / name)))
        os.sync()
        return moves

    def burst(self, images, tag):
        """The seconds from the first file's arrival until all are archived with their evidence."""
        moves, before = self.prepare(images, tag), self.counted("COMPLETED")
        started = time.perf_counter()
        for move in moves:
            arrive(*move)
        self.wait_until_counted("COMPLETED", before + len(moves))
        return time.perf_counter() - started

    def counted(self, state):
        with closing(self.ledger()) as db:
            return jobs.counts(db)[state]

    def wait_until_counted(self, state, count):
        give_up = time.monotonic() + 900
        with closing(self.ledger()) as db:
            while (lacking := count - jobs.counts(db)[state]) > 0:
                assert time.monotonic() < give_up, jobs.counts(db)
                time.sleep(min(0.005 + lacking / 20_000, 0.1))  # each look takes from the site

    def ledger(self):
        return read_ledger(self.directory / "state" / "ledger.db")

    def memory_mib(self):
        return sum(process.memory_full_info().pss for process in self.processes()) >> 20


def arrive(waiting, target):
    os.rename(waiting, target)
    os.close(os.open(f"{target}.done", os.O_CREAT | os.O_WRONLY))


@contextmanager
def bench(workload):
    with tempfile.TemporaryDirectory(dir=workload.folder) as folder:
        site = Bench(Path(folder))
        try:
            yield site
        finally:
            site.close()


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def median_seconds(action, runs=5):
    return statistics.median(timed(action) for _ in range(runs))
