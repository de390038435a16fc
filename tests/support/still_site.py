"""A scheduler with no Ray, whose clock, cell and source move only when the test moves them."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import wraps
from random import Random
from types import SimpleNamespace

from msgspec.structs import replace

from clearline.bundles.facts import CPU, ModelFacts
from clearline.ledger.database import open_ledger
from clearline.ledger.generations import Generations
from clearline.messages import Hello, RootHealth
from clearline.scheduler.commits import Commits
from clearline.scheduler.context import Context, Launch, Node, PeerLost
from clearline.scheduler.events import Events
from clearline.scheduler.scheduler import Scheduler
from clearline.scheduler.verbs import Verbs
from clearline.site.loading import load_site
from clearline.sources.expiry import expire
from clearline.work import Device, Memory
from tests.support.sites import SiteFolder

NODE = Node("id", "node", frozenset({"node"}), cpus=2, gpus=0, is_home=True)


def facts(digit="0"):
    return ModelFacts(
        id="colour",
        version="1",
        digest="sha256:" + digit * 64,
        providers_permitted=(CPU,),
        provider_policy="preferListed",
        min_onnx_runtime="1.0",
        estimated_mib=100,
        transform_version="1",
        transform={},
        rules=None,
        image_input="image",
        warmup_samples=0,
    )


class StandIn:
    """For a cell or a source. While its `condition` is not `up`, calls to it are lost."""

    name = "stand-in"

    def __init__(self, condition):
        self._condition = condition
        self._routes = []

    async def call(self, method, *arguments):
        if not self._condition.up:
            raise PeerLost("it stopped answering", for_good=False)
        return getattr(self, method)(*arguments)

    def hello(self):
        cell = self._condition
        memory = Memory(cell.free_mib, 0)
        return Hello(cell.id, cell.started, None, Device(None, 8000), memory, cell.stuck_secs)

    def sync(self, news):
        self._routes = [each.route for each in news[0]] if news else self._routes
        unreachable = self._condition.unreachable
        return [RootHealth(r.id, r.root, 1, unreachable.get(r.id), None) for r in self._routes]

    def expire(self, route, root, batch, age_secs):
        return expire(batch, 0)  # a file's ctime cannot be set back to suit the test's clock

    def grant(self, started, holder, digest):
        pass

    def revoke(self, holder):
        pass

    def restart(self):
        pass

    def stop(self):
        pass


class StillSite(SiteFolder):
    def __init__(self, directory, routes, keys):
        super().__init__(directory)
        self.now, self.events = 2e9, []
        self.cell = SimpleNamespace(up=True, id=None, started=1, free_mib=8000, stuck_secs=0)
        self.source = SimpleNamespace(up=True, unreachable={})
        config = self._config(routes, keys)
        self.db = open_ledger(config.paths.ledger)
        self.context = Context(
            launch=Launch("launch", str(self.file), config, None),
            epoch=1,
            db=self.db,
            generations=Generations(self.db),
            commits=Commits(self.db),
            events=Events(self.events.append),
            cluster=self,
            clock=lambda: self.now,
            stopwatch=lambda: self.now,
            random=Random(0),
        )
        self.scheduler = Scheduler(self.context)
        self.routes, self.verbs = self.scheduler.routes, Verbs(self.scheduler)
        self.routes.configure(config.routes)
        for route in self.routes:
            self.activate(route, facts())

    def reconfigure(self, routes=None, **keys):
        self.context.launch = replace(self.context.launch, config=self._config(routes, keys))
        self.routes.configure(self.context.config.routes)

    def activate(self, route, model):
        state = self.routes[route]
        state.active = self.context.generations.add(state.config, model)
        state.desired = model.digest
        self.routes.remember(state, generation=state.active.id)

    def make_resident(self, model):
        cell, price = (
            self.scheduler.fleet.cells[self.cell.id],
            self.scheduler.models.of(model).price,
        )
        cell.state.begin_load(model.digest, price, 0, first_copy=True)
        cell.state.end_load(model.digest, model.estimated_mib, self.now)
        cell.sessions[model.digest] = None, 0

    async def until(self, condition):
        while not condition():
            await asyncio.sleep(0.01)
            await self.beat(0)

    def enqueue(self, count=1, route="line", state="READY", size=1):
        source = json.dumps({"kind": "spool", "relativePath": "a", "bytes": size, "sha256": "0"})
        self.db.execute(
            """WITH n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
            INSERT INTO jobs (inference_id, generation, state, path, stat, source, admitted_ms)
            SELECT hex(randomblob(13)), ?, ?, x'61', '', ?, ? FROM n""",
            (count, self.routes[route].active.id, state, source.encode(), self.context.now_ms()),
        )

    async def beat(self, after_secs=1):
        self.now += after_secs
        await self.scheduler.survey()
        await self.scheduler.sources.refresh()
        self.scheduler.health.review()

    async def nodes(self):
        return [NODE]

    async def start_executor(self, cell, *_, gpu):
        self.cell.id = cell
        return StandIn(self.cell)

    async def start_source(self, source, node, discovery):
        return StandIn(self.source)

    async def start_streams(self, node, cache):
        return StandIn(SimpleNamespace(up=False))

    def _config(self, routes, keys):
        return load_site(self.configure(routes, **keys).file)


@asynccontextmanager
async def still_site(directory, routes=None, **keys):
    """Up and ready. Its passes commit changes and dispatch nothing."""
    site = StillSite(directory, routes, keys)
    commits = asyncio.create_task(site.context.commits.run(lambda: 1.0))
    while not site.verbs.status().ready:
        await site.beat(0)
    site.scheduler.health.armed = True
    try:
        yield site
    finally:
        commits.cancel()
        site.db.close()


def in_a_loop(test):
    """Lets pytest run a test that is a coroutine."""

    @wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run
