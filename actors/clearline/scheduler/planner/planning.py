"""What to load, evict and dispatch: a pure function of the lanes, the cells and the time.

A pass has three steps, and each takes what the one before has left:

1. Cold lanes get their models loaded, or start to make room for them.
2. Resident lanes take turns at the cells' free slots.
3. A model that its cells cannot keep up with gets a copy in an idle one.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from clearline.scheduler.planner.demand import TURN_SECS, Lane
from clearline.scheduler.planner.drafts import Draft
from clearline.scheduler.planner.eviction import Evictions, Offer
from clearline.scheduler.planner.residency import CellState
from clearline.site.config import SchedulerSettings


class LoadModel(NamedTuple):
    cell: str
    digest: str
    evict: tuple[str, ...]


class RunBatch(NamedTuple):
    cell: str
    digest: str
    size: int


class Plan(NamedTuple):
    actions: list[LoadModel | RunBatch]
    review_at: float | None  # when time alone could next change the plan


def plan(
    lanes: Iterable[Lane],
    cells: Sequence[CellState],
    settings: SchedulerSettings,
    now: float,
    loads_at_once: int = 1,
) -> Plan:
    drafts = [Draft(cell, loads_at_once) for cell in cells]
    planner = _Planner({lane.digest: lane for lane in lanes}, drafts, settings, now)
    planner.load_cold_lanes()
    planner.dispatch()
    planner.spread()
    future = (moment for moment in planner.moments() if moment > now)
    return Plan(planner.actions, min(future, default=None))


class _Planner:
    def __init__(
        self, lanes: dict[str, Lane], drafts: list[Draft], settings: SchedulerSettings, now: float
    ) -> None:
        self.actions: list[LoadModel | RunBatch] = []
        self._drafts = drafts
        self._settings = settings
        self._now = now
        self._evictions = Evictions(lanes, drafts, settings, now)
        self._holders: defaultdict[str, list[Draft]] = defaultdict(list)
        for draft in drafts:
            for digest in draft.cell.sessions:
                self._holders[digest].append(draft)
        self._cold = [lane for lane in lanes.values() if lane.digest not in self._holders]
        self._resident = [lane for lane in lanes.values() if lane.digest in self._holders]
        self._unsent = {lane.digest: lane.queued for lane in self._resident}
        self._filling_until: list[float] = []
        for suspect in (lane for lane in self._resident if lane.alone):
            for draft in self._holders[suspect.digest]:
                draft.may_load = False  # or one load after another could keep it from emptying

    def load_cold_lanes(self) -> None:
        hopeless_mib = math.inf  # a lane that finds no room settles it for larger ones behind it
        for lane in self._ranked(self._cold, self._settings.hot_ttl_secs):
            if lane.need_mib >= hopeless_mib:
                continue
            if not self._make_room(lane) and not lane.barred:
                hopeless_mib = lane.need_mib

    def dispatch(self) -> None:
        turns = self._ranked(self._resident, TURN_SECS)
        while turns:
            turns = [lane for lane in turns if self._take_turn(lane)]

    def spread(self) -> None:
        for lane in self._ranked(filter(self._wants_copy, self._resident), TURN_SECS):
            drafts = [draft for draft in self._open_to(lane) if lane.everywhere or not draft.work]
            offer = self._evictions.best_offer(lane, drafts, displace=False)
            if offer and not offer.wait:
                self._accept(lane, offer)

    def moments(self) -> Iterator[float]:
        """Every time at which something that now waits might stop waiting."""
        yield from self._filling_until
        for lane in self._cold:
            yield lane.retry_at
            yield lane.standing.overdue_at(self._settings.hot_ttl_secs)
        if self._cold:
            for draft in self._drafts:
                for session in draft.serving.values():
                    yield session.stays_until(self._settings.min_residency_secs)

    def _ranked(self, lanes: Iterable[Lane], patience: float) -> list[Lane]:
        return sorted(lanes, key=lambda lane: lane.standing.rank(patience, self._now), reverse=True)

    def _open_to(self, lane: Lane) -> list[Draft]:
        return [
            draft
            for draft in self._drafts
            if draft.may_load and lane.digest not in draft.cell.sessions
            if draft.cell.id not in lane.barred
        ]

    def _make_room(self, lane: Lane) -> bool:
        """Only an overdue lane may displace models that have work, or reserve a cell."""
        drafts = self._open_to(lane)
        overdue = self._now >= lane.standing.overdue_at(self._settings.hot_ttl_secs)
        if offer := self._evictions.best_offer(lane, drafts, displace=overdue):
            self._accept(lane, offer)
            return True
        return overdue and self._reserve(lane, drafts)

    def _accept(self, lane: Lane, offer: Offer) -> None:
        draft = offer.draft
        draft.may_load = False
        if lane.alone:
            draft.close()
        self._evictions.withdraw(offer)
        if not offer.wait:
            evict = tuple(victim.digest for victim in offer.victims)
            self.actions.append(LoadModel(draft.cell.id, lane.digest, evict))
            draft.loads += 1

    def _reserve(self, lane: Lane, drafts: list[Draft]) -> bool:
        """What is in its way has yet to have its time, so let nothing new in beside that."""
        for draft in sorted(drafts, key=lambda draft: draft.last_loaded_at):
            if self._evictions.could_fit_in_time(lane, draft):
                draft.may_load = False
                return True
        return False

    def _take_turn(self, lane: Lane) -> bool:
        """Give the lane one batch if a cell can take it, and say whether it did."""
        size = min(self._unsent[lane.digest], 1 if lane.alone else lane.batch_size)
        drafts = [
            draft
            for draft in self._holders[lane.digest]
            if draft.may_run and lane.digest in draft.serving
            if draft.has_room_for_batch or lane.alone
        ]
        if not (size and drafts):
            return False
        draft = min(drafts, key=lambda draft: draft.work)
        if lane.alone:
            draft.close()
            if draft.work:
                return False
        elif size < lane.batch_size and draft.flights and self._lets_fill(lane):
            return False
        self.actions.append(RunBatch(draft.cell.id, lane.digest, size))
        draft.flights += 1
        draft.items += size
        self._unsent[lane.digest] -= size
        return not lane.alone

    def _lets_fill(self, lane: Lane) -> bool:
        until = lane.standing.oldest + self._settings.max_batch_latency_ms / 1000
        self._filling_until.append(until)
        return lane.standing.oldest <= self._now < until

    def _wants_copy(self, lane: Lane) -> bool:
        """A backlog earns another copy once it has lasted as long as loading one would take."""
        swamped = self._unsent[lane.digest] >= lane.batch_size
        if lane.alone or not (swamped or lane.everywhere):
            return False
        newest = max(d.cell.sessions[lane.digest].loaded_at for d in self._holders[lane.digest])
        if lane.everywhere:
            return newest < math.inf
        return self._now - max(newest, lane.standing.oldest) >= lane.price.reload_secs
