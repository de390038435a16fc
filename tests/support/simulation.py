"""The real planner on a virtual clock, with devices that check every rule for themselves.

`python -m tests.support.simulation` prints the figures in docs/reference/scheduling.md.
"""

import heapq
import itertools
import math
import statistics
import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from functools import partial
from random import Random

from clearline.scheduler.planner.demand import TURN_SECS, Lane, Standing
from clearline.scheduler.planner.planning import LoadModel, plan
from clearline.scheduler.planner.residency import CellState, Price, weight
from clearline.site.config import SchedulerSettings

BUDGET_MIB = 13 * 1024
PASS_SECS = 0.02  # what happens within this time shares a pass, as under group commit
BATCH = 16
MOST_BURST = 1024


@dataclass(eq=False)
class Model:
    name: str
    mib: int
    priority: int = 0
    item_secs: float = 0.004

    @property
    def peak_mib(self):
        return self.mib * 5 // 4

    @property
    def load_secs(self):
        return 0.2 + self.mib / 850


def corpus(count=1000, seed=0):
    """Models of 50 to 1,500 MiB, which take 1.1 s to load on average."""
    random = Random(seed)
    return [Model(f"m{n}", random.randint(50, 1500)) for n in range(count)]


def steady(models, rate, seconds, random, weights=None):
    """Poisson arrivals: a time and a model for each job."""
    times = [random.uniform(0, seconds) for _ in range(round(rate * seconds))]
    return list(zip(times, random.choices(models, weights, k=len(times)), strict=True))


def zipf(models, rate, seconds, random):
    return steady(models, rate, seconds, random, [1 / (n + 1) for n in range(len(models))])


def bursts(models, rate, seconds, random):
    """Each minute's images come within 5 s, for a fifth of the models."""
    jobs = []
    for start in range(0, seconds, 60):
        burst = steady(random.sample(models, len(models) // 5), rate * 12, 5, random)
        jobs += [(start + moment, model) for moment, model in burst]
    return jobs


PATTERNS = {"uniform": steady, "Zipf": zipf, "burst": bursts}


@dataclass
class Figures:
    loads: int = 0
    load_secs: float = 0.0
    latencies: list = field(default_factory=list)

    def count_load(self, model):
        self.loads += 1
        self.load_secs += model.load_secs

    def percentile(self, percent):
        return statistics.quantiles(self.latencies, n=100)[percent - 1]


@dataclass
class Copy:
    """What a device itself knows of a session."""

    began: float
    ready: float
    burst: int
    wanted: bool  # by a job, and not only warmed
    running: int = 0


class Device:
    def __init__(self, name, budget_mib):
        self.state = CellState(name, budget_mib, budget_mib)
        self.copies = {}
        self.free_at = 0.0

    def report_memory(self):
        held = sum(model.mib for model in self.copies)
        self.state.spare_mib = self.state.budget_mib - held


class Simulation:
    """`run` fails an assertion as soon as the planner breaks a rule."""

    def __init__(self, models, devices=8, budget_mib=BUDGET_MIB, **settings):
        self.settings = SchedulerSettings(**settings)
        self.models = {model.name: model for model in models}
        self.devices = {f"gpu-{n}": Device(f"gpu-{n}", budget_mib) for n in range(devices)}
        self.figures = Figures()
        self.now = 0.0
        self.passes = 0
        self.planning_secs = 0.0
        self.waits = []  # a model, and how long its lane went without a batch
        self.most_lanes = 0
        self.longest_hold = 0.0  # from the start of a load until its burst was dispatched
        self._prices = {m: Price(m.peak_mib, m.load_secs, m.priority) for m in models}
        self._queues = {}
        self._served_at = dict.fromkeys(models, 0.0)
        self._kept = {}  # since when
        self._homes = {}
        self._lanes = {}
        self._events = []
        self._order = itertools.count()

    def at(self, moment, event):
        heapq.heappush(self._events, (moment, next(self._order), event))

    def keep(self, model, since=0.0, until=None):
        """A lease, or with no end a pin."""
        self.at(since, partial(self._keep, model))
        if until:
            self.at(until, partial(self._release, model))

    def holders(self, model):
        return [device for device in self.devices.values() if model in device.copies]

    def run(self, jobs):
        """There is no heartbeat, so a planner that fails to ask for a pass is left stuck."""
        for moment, model in jobs:
            self.at(moment, partial(self._admit, model, moment))
        review_at = math.inf
        while (moment := min(review_at, self._next_event_at())) < math.inf:
            self.now = max(moment, self.now + PASS_SECS)
            while self._next_event_at() <= self.now:
                heapq.heappop(self._events)[-1]()
            review_at = self._pass()
        assert len(self.figures.latencies) == len(jobs), "jobs are left waiting"
        return self

    def starvation_bound(self, model):
        """As docs/reference/scheduling.md states it, for models that fit on every device."""
        models, settings = self.models.values(), self.settings
        batch_secs = BATCH * max(each.item_secs for each in models) + PASS_SECS
        residency = max(each.load_secs + self._min_residency(each) for each in models)
        turn = max(residency, self.longest_hold) + 3 * batch_secs + 2 * PASS_SECS
        one_round = math.ceil(self.most_lanes / len(self.devices)) * turn
        own, top = weight(model.priority), weight(max(each.priority for each in models))
        patience = max(settings.hot_ttl_secs, top * one_round if top > own else 0) / own
        return patience + one_round + turn + TURN_SECS

    def _next_event_at(self):
        return self._events[0][0] if self._events else math.inf

    def _admit(self, model, moment):
        self._queues.setdefault(model, deque()).append(moment)
        self._describe(model)

    def _keep(self, model):
        self._kept[model] = self.now
        self._describe(model)

    def _release(self, model):
        del self._kept[model]
        self._homes.pop(model, None)
        self._describe(model)

    def _describe(self, model):
        queue, kept = self._queues.get(model), model in self._kept
        if not (queue or kept):
            del self._lanes[model]
            return
        oldest = queue[0] if queue else self._kept[model]
        standing = Standing(oldest, self._served_at[model], model.priority)
        price, queued = self._prices[model], len(queue or ())
        self._lanes[model] = Lane(model.name, price, standing, queued, BATCH, model.peak_mib, kept)

    def _pass(self):
        for model in self._kept.keys() - self._homes.keys():
            if holders := self.holders(model):
                self._homes[model] = min(holders, key=lambda device: device.copies[model].ready)
        cells = [device.state for device in self.devices.values()]
        started = time.process_time()
        actions, review_at = plan(self._lanes.values(), cells, self.settings, self.now)
        self.planning_secs += time.process_time() - started
        self.passes += 1
        self.most_lanes = max(self.most_lanes, len(self._lanes))
        for action in actions:
            device, model = self.devices[action.cell], self.models[action.digest]
            if isinstance(action, LoadModel):
                for victim in action.evict:
                    self._evict(device, self.models[victim])
                self._load(device, model)
                review_at = self.now
            else:
                self._dispatch(device, model, action.size)
        return review_at or math.inf

    def _min_residency(self, model):
        stated = self.settings.min_residency_secs
        return min(10 * model.load_secs, 15) if stated is None else stated

    def _evict(self, device, model):
        copy = device.copies.pop(model)
        stays = self._min_residency(model) if copy.wanted else 0
        assert not copy.running, "evicted under a batch"
        assert not (copy.burst and self._queues.get(model)), "evicted in its burst"
        assert self.now >= copy.ready + stays - 1e-6, "evicted before minResidencySecs"
        assert self._homes.get(model) is not device, "evicted under a pin or a lease"
        device.state.evict(model.name)

    def _load(self, device, model):
        queued, first = len(self._queues.get(model, ())), not self.holders(model)
        most = self.settings.max_resident_models or math.inf
        held = sum(each.mib for each in device.copies)
        assert model not in device.copies, "loaded twice"
        assert all(copy.ready <= self.now for copy in device.copies.values()), "two loads at once"
        assert held + model.peak_mib <= device.state.budget_mib, "over budget"
        assert len(device.copies) < most, "over maxResidentModels"
        ready, burst = self.now + model.load_secs, min(queued, MOST_BURST) if first else 0
        device.copies[model] = Copy(self.now, ready, burst, wanted=bool(queued))
        device.state.begin_load(model.name, self._prices[model], queued, first_copy=first)
        self.figures.count_load(model)
        self.at(ready, partial(self._loaded, device, model))

    def _loaded(self, device, model):
        device.state.end_load(model.name, model.mib, self.now)
        device.copies[model].ready = self.now
        device.report_memory()

    def _dispatch(self, device, model, size):
        copy, queue = device.copies[model], self._queues[model]
        assert copy.ready <= self.now, "run before it had loaded"
        self.waits.append((model, self.now - max(queue[0], self._served_at[model])))
        batch = [queue.popleft() for _ in range(size)]
        if copy.burst:
            self.longest_hold = max(self.longest_hold, self.now - copy.began)
        copy.burst = max(0, copy.burst - size) if queue else 0
        copy.running += 1
        copy.wanted = True
        self._served_at[model] = self.now
        self._describe(model)
        device.state.begin_batch(model.name, size, self.now, last=not queue)
        device.free_at = max(device.free_at, self.now) + size * model.item_secs
        self.at(device.free_at, partial(self._land, device, model, batch))

    def _land(self, device, model, batch):
        device.copies[model].running -= 1
        device.state.end_batch(model.name, len(batch))
        self.figures.latencies += [self.now - admitted for admitted in batch]


def first_come_with_lru(jobs, devices=8, budget_mib=BUDGET_MIB):
    """The yardstick. A miss goes to the first free loader, and runs never wait for each other."""
    figures, now = Figures(), 0.0
    caches, loader_free_at = [OrderedDict() for _ in range(devices)], [0.0] * devices
    for admitted, model in sorted(jobs, key=lambda job: job[0]):
        now = max(now, admitted)
        cache = next((cache for cache in caches if model in cache), None)
        if cache is None:
            device = loader_free_at.index(min(loader_free_at))
            cache, now = caches[device], max(now, loader_free_at[device])
            while sum(each.mib for each in cache) + model.peak_mib > budget_mib:
                cache.popitem(last=False)
            cache[model] = loader_free_at[device] = now + model.load_secs
            figures.count_load(model)
        cache.move_to_end(model)
        figures.latencies.append(max(now, cache[model]) + model.item_secs - admitted)
    return figures


def main():
    """Where a column has two figures, the second is the yardstick's."""
    models = corpus()
    print("| Arrivals | Loading, s | Median, s | 99th percentile, s | Most lanes | A plan, ms |")
    print("|---|---|---|---|---|---|")
    for name, rate in itertools.product(PATTERNS, (8, 32)):
        jobs = PATTERNS[name](models, rate, 600, Random(0))
        run = Simulation(models).run(jobs)
        ours, lru = run.figures, first_come_with_lru(jobs)
        print(
            f"| {name}, {rate} a second | {ours.load_secs:,.0f} ({lru.load_secs:,.0f})",
            f"| {ours.percentile(50):,.2f} ({lru.percentile(50):,.2f})",
            f"| {ours.percentile(99):,.1f} ({lru.percentile(99):,.1f})",
            f"| {run.most_lanes} | {1000 * run.planning_secs / run.passes:.2f} |",
        )


if __name__ == "__main__":
    main()
