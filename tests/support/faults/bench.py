"""The scheduler's supervising parts on a real ledger, with a hand-moved clock and no Ray."""

import asyncio
import itertools
from random import Random

from clearline.ledger import edges, jobs, results
from clearline.ledger.database import open_ledger
from clearline.ledger.generations import Generations
from clearline.messages import Hello
from clearline.records import to_json
from clearline.results import ResultSource
from clearline.scheduler.cells.blame import Blame
from clearline.scheduler.cells.fleet import Fleet
from clearline.scheduler.cells.models import Models
from clearline.scheduler.commits import Commits
from clearline.scheduler.context import Context, Launch, Node, PeerLost
from clearline.scheduler.events import Events
from clearline.scheduler.jobs.conclusions import Conclusions, Flight
from clearline.site.loading import load_site
from clearline.vision.outputs import Decision
from clearline.work import Answer, Device, Loaded, Memory
from tests.support.cells import staged
from tests.support.sites import SiteFolder

ANSWER = Answer(None, Decision.hold("no rules"), 1, 1, 1)
MEMORY = Memory(4096, 100)
NODES = [Node("n", "host", frozenset(), cpus=2, gpus=0, is_home=True)]
CELL = "host/cpu-0"


def loaded(digest):
    return Loaded(
        digest=digest,
        providers=("CPUExecutionProvider",),
        runtime_version="1",
        load_ms=1,
        first_load=False,
        steady_mib=1,
        peak_mib=1,
    )


class Actor:
    """An executor as the scheduler sees it through Ray."""

    def __init__(self, started):
        self.started = started
        self.lost = None
        self.stopped = False
        self.reply = asyncio.get_running_loop().create_future()

    async def call(self, method, *_):
        if self.lost:
            raise PeerLost(self.lost, for_good=False)
        if method == "hello":
            return Hello(CELL, self.started, None, Device(None, 8192), MEMORY)
        return await self.reply

    def stop(self):
        self.stopped = True


class Bench:
    def __init__(self, directory, **keys):
        config = load_site(SiteFolder(directory).configure(**keys).file)
        self.now = 1_000_000.0
        self.actors = []
        self.db = db = open_ledger(config.paths.ledger)
        self.context = context = Context(
            launch=Launch("run", "site.json", config, None),
            epoch=1,
            db=db,
            generations=Generations(db),
            commits=Commits(db),
            events=Events(lambda _: None),
            cluster=self,
            clock=lambda: self.now,
            stopwatch=lambda: self.now,
            random=Random(0),
        )
        facts = staged(directory / "colour").facts
        self.generation = context.generations.add(config.routes[0], facts)
        self.models = Models(context)
        self.conclusions = Conclusions(context)
        self.blame = Blame(context, self.models, self.conclusions)
        self.fleet = Fleet(context, self.models, self.blame)
        self._numbers = itertools.count(1)

    async def start_executor(self, *_, **__):
        self.actors.append(Actor(next(self._numbers)))
        return self.actors[-1]

    async def commit(self, change=lambda: None):
        """Also whatever else is waiting."""
        passes = asyncio.create_task(self.context.commits.run(lambda: 1))
        await self.context.commits.submit(change)
        passes.cancel()

    def admit(self):
        name, now = f"{next(self._numbers)}.png", self.context.now_ms()
        source = to_json(ResultSource("spool", name, 1, "0" * 64))
        return self.db.execute(
            """INSERT INTO jobs (inference_id, generation, path, stat, source, admitted_ms,
            deadline_ms) VALUES (?, 1, ?, '', ?, ?, ?)""",
            (name, name.encode(), source, now, edges.deadline(self.generation, now)),
        ).lastrowid

    def job(self, number):
        return jobs.numbered(self.db, [number])[0]

    def results(self, number):
        return [stored.result for stored in results.of_job(self.db, self.job(number))]

    def send(self, *numbers):
        batch, token = jobs.numbered(self.db, numbers), next(self._numbers)
        edges.claim(self.db, batch, token)
        session = loaded(self.generation.facts.digest)
        return Flight(token, batch, self.context.now_ms(), session, 0, None)

    async def land(self, flight, *outcomes):
        await self.commit(lambda: self.conclusions.apply(flight, outcomes))

    async def die_with(self, *numbers, cell=CELL):
        flight = self.send(*numbers)
        self.blame.cell_died(cell, "it died", [flight], [])
        await self.commit()
        return flight


def on_a_loop(story):
    """Makes a coroutine function a test."""

    def test(tmp_path):
        asyncio.run(asyncio.wait_for(story(tmp_path), 60))

    return test
