"""What the scheduler has learnt about each model, and who wants it resident."""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from clearline.bundles.facts import ModelFacts
from clearline.errors import ModelError
from clearline.ledger import notes
from clearline.records import Record
from clearline.results import Failure
from clearline.scheduler.context import Context
from clearline.scheduler.planner.residency import Price
from clearline.work import Loaded

PINNED = "pinned"  # the keeper that stands for the site file

_BATCH_SECS = 0.2  # long enough to repay a call, and short enough not to hold up other lanes
_HEADROOM_AFTER_OUT_OF_MEMORY = 1.25
_MOST_HEADROOM = 4.0
_FIRST_LOAD_TO_RELOAD = 50  # a first load also optimises and warms the graph


class Measured(Record, frozen=True):
    """The part that outlives the scheduler."""

    load_ms: float | None = None  # set once it has passed a warmup
    steady_mib: int | None = None
    peak_mib: int = 0
    proven_mib: int = 0  # what a load took while nothing else could add to the figure
    strikes: int = 0  # cells that have died while loading it

    def after(self, loaded: Loaded, *, disturbed: bool) -> "Measured":
        """Other work adds to a load's figures, so a disturbed load may only lower them."""
        steady, peak = loaded.steady_mib, loaded.peak_mib
        if not disturbed:
            proven = steady if loaded.first_load else peak  # the first peak will not come again
            return Measured(loaded.load_ms, steady, peak, proven)
        if self.steady_mib is not None:
            steady = self.steady_mib if self.proven_mib else min(steady, self.steady_mib)
            peak = max(self.proven_mib, min(peak, self.peak_mib))
        return Measured(loaded.load_ms, steady, peak, self.proven_mib)


@dataclass
class Tracked:
    facts: ModelFacts
    measured: Measured
    price: Price
    item_secs: float | None = None  # of one thread
    batch_cap: int | None = None  # since it ran out of memory
    headroom: float = 1.0
    blocked: Failure | None = None
    refusals: dict[str, Failure] = field(default_factory=dict)  # by cell
    failed_loads: Counter[str] = field(default_factory=Counter)  # in a row, by cell
    retries_at: dict[str, float] = field(default_factory=dict)  # by cell
    wanted_since: float = 0.0
    keepers: dict[str, bool] = field(default_factory=dict)  # whether each wants it in every cell
    waiters: list[asyncio.Future[None]] = field(default_factory=list)

    @property
    def retry_at(self) -> float:
        return max(self.retries_at.values(), default=0.0)

    @property
    def certain_mib(self) -> int:
        """The part of its need that is beyond doubt, and so the only part that can block it."""
        return max(self.facts.estimated_mib, self.measured.proven_mib)

    def batch_size(self, most: int, threads: int) -> int:
        in_time = int(_BATCH_SECS / self.item_secs) if self.item_secs else 2
        return min(most, self.batch_cap or most, max(1, in_time) * threads)

    def record_speed(self, item_secs: float) -> None:
        self.item_secs = (item_secs + (self.item_secs or item_secs)) / 2
        if self.batch_cap:
            self.batch_cap += 1

    def record_out_of_memory(self, batch_size: int | None = None) -> None:
        """So that the next try is not the very request that has just failed."""
        self.headroom = min(self.headroom * _HEADROOM_AFTER_OUT_OF_MEMORY, _MOST_HEADROOM)
        self.reprice()
        if batch_size:
            self.batch_cap = min(max(1, batch_size // 2), self.batch_cap or batch_size)

    def reprice(self) -> None:
        peak = max(self.facts.estimated_mib, self.measured.peak_mib)
        self.price.need_mib = math.ceil(peak * self.headroom)


class Models:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.tracked: dict[str, Tracked] = {}
        self.wanted: set[str] = set()  # resident even with no job waiting

    def of(self, facts: ModelFacts) -> Tracked:
        if facts.digest not in self.tracked:
            measured = notes.read(self._context.db, f"model/{facts.digest}", Measured) or Measured()
            model = self.tracked[facts.digest] = Tracked(facts, measured, Price(0))
            model.reprice()
        return self.tracked[facts.digest]

    async def resident(self, facts: ModelFacts, patience_secs: float | None = None) -> None:
        """Wait until some cell has it. Raises `ModelError` if none can."""
        model = self.of(facts)
        if model.blocked:
            raise ModelError(model.blocked.code, model.blocked.message)
        model.waiters.append(waiter := asyncio.get_running_loop().create_future())
        self._review(model)
        try:
            await asyncio.wait_for(waiter, patience_secs)
        except TimeoutError:
            raise ModelError("MODEL_NOT_RESIDENT", f"no cell has room for {facts.id} now") from None
        finally:
            if waiter in model.waiters:
                model.waiters.remove(waiter)
                self._review(model)

    def keep(self, facts: ModelFacts, owner: str, *, everywhere: bool = False) -> None:
        """Have it loaded, and protect its eldest copy, or one in every cell, until `release`."""
        model = self.of(facts)
        model.keepers[owner] = everywhere
        self._review(model)

    def release(self, digest: str, owner: str) -> None:
        if model := self.tracked.get(digest):
            model.keepers.pop(owner, None)
            self._review(model)

    def loaded(self, model: Tracked, loaded: Loaded, *, disturbed: bool) -> None:
        load_secs = loaded.load_ms / 1000
        model.price.reload_secs = load_secs / (_FIRST_LOAD_TO_RELOAD if loaded.first_load else 1)
        self._remember(model, model.measured.after(loaded, disturbed=disturbed))

    def strike(self, model: Tracked) -> int:
        self._remember(model, replace(model.measured, strikes=model.measured.strikes + 1))
        return model.measured.strikes

    def block(self, model: Tracked, failure: Failure) -> None:
        model.blocked = failure
        self._remember(model, replace(model.measured, load_ms=None))
        self.answer_waiters(model)

    def unblock(self, model: Tracked) -> None:
        """Let it prove itself afresh."""
        if model.blocked:
            self._remember(model, Measured())
        model.blocked = None
        model.refusals.clear()
        model.failed_loads.clear()
        model.retries_at.clear()

    def answer_waiters(self, model: Tracked) -> None:
        for waiter in model.waiters:
            if waiter.cancelled():
                continue
            if model.blocked:
                waiter.set_exception(ModelError(model.blocked.code, model.blocked.message))
            else:
                waiter.set_result(None)
        model.waiters.clear()
        self._review(model)

    def _review(self, model: Tracked) -> None:
        digest = model.facts.digest
        if not (model.keepers or model.waiters):
            self.wanted.discard(digest)
        elif digest not in self.wanted:
            self.wanted.add(digest)
            model.wanted_since = self._context.clock()
        self._context.commits.wake()

    def _remember(self, model: Tracked, measured: Measured) -> None:
        model.measured = measured
        model.reprice()
        key, db = f"model/{model.facts.digest}", self._context.db
        self._context.commits.submit(lambda: notes.write(db, key, measured))
