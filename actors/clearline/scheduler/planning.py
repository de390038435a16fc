"""What to load, evict and dispatch: a pure function of the lanes, the cells and the time."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clearline.scheduler.residency import CellState, Price, Session, weight
from clearline.site.config import SchedulerSettings

# A resident lane that has had no batch for this long goes ahead of older backlogs.
TURN_SECS = 0.5


class Standing(NamedTuple):
    """How long work has waited."""

    oldest: float  # when its first job was admitted
    served_at: float  # when it last had a batch
    priority: int

    def rank(self, patience: float, now: float) -> tuple[bool, float]:
        """Whether it has been passed over for too long, and then its weighted wait."""
        passed_over = (now - max(self.oldest, self.served_at)) * weight(self.priority)
        if passed_over >= patience:
            return True, passed_over
        return False, (now - self.oldest + 0.001) * weight(self.priority)


class Lane(NamedTuple):
    """The work that waits for one model. With nothing queued, the model itself is wanted."""

    digest: str
    price: Price
    standing: Standing
    queued: int
    batch_size: int
    kept: bool = False  # pinned or leased
    everywhere: bool = False  # wanted in every cell
    alone: bool = False  # it may be what kills cells, so it shares a cell with nothing
    barred: Collection[str] = ()  # cells that will not load it


class LoadModel(NamedTuple):
    cell: str
    digest: str
    evict: tuple[str, ...]


class RunBatch(NamedTuple):
    cell: str
    digest: str
    size: int


Action = LoadModel | RunBatch


def plan(
    lanes: Iterable[Lane],
    cells: Sequence[CellState],
    settings: SchedulerSettings,
    now: float,
    loads_at_once: int = 1,
) -> list[Action]:
    planner = _Planner(lanes, cells, settings, now, loads_at_once)
    planner.load_cold_lanes()
    planner.dispatch()
    planner.spread()
    return planner.actions


@dataclass
class _Draft:
    """A cell as it will be once this pass's actions are taken."""

    cell: CellState
    serving: dict[str, Session]  # resident, and not on the way out
    may_load: bool
    may_run: bool
    flights: int = 0
    items: int = 0

    @property
    def busy(self) -> int:
        return self.cell.flights + self.flights + len(self.cell.loading)


class _Planner:
    def __init__(
        self,
        lanes: Iterable[Lane],
        cells: Sequence[CellState],
        settings: SchedulerSettings,
        now: float,
        loads_at_once: int,
    ) -> None:
        self.actions: list[Action] = []
        self._settings = settings
        self._now = now
        self._lanes = {lane.digest: lane for lane in lanes}
        self._queued = {digest: lane.queued for digest, lane in self._lanes.items()}
        self._drafts = [
            _Draft(
                cell,
                {digest: s for digest, s in cell.sessions.items() if s.loaded_at is not None},
                may_load=not cell.isolating and len(cell.loading) < loads_at_once,
                may_run=not cell.isolating,
            )
            for cell in cells
        ]
        self._holders: dict[str, list[_Draft]] = {}
        for draft in self._drafts:
            for digest in draft.cell.sessions:
                self._holders.setdefault(digest, []).append(draft)

    def load_cold_lanes(self) -> None:
        cold = [lane for lane in self._lanes.values() if lane.digest not in self._holders]
        patience = self._settings.hot_ttl_secs
        for lane in self._ranked(cold, patience):
            drafts = [d for d in self._drafts if d.may_load and d.cell.id not in lane.barred]
            if not any(draft.may_load for draft in self._drafts):
                return
            overdue, _ = lane.standing.rank(patience, self._now)
            if not self._load(lane, drafts):
                self._drain_for(lane, drafts, overdue)

    def dispatch(self) -> None:
        resident = [lane for lane in self._lanes.values() if lane.digest in self._holders]
        ranked = self._ranked((lane for lane in resident if lane.queued), TURN_SECS)
        while ranked:
            ranked = [lane for lane in ranked if self._run_batch(lane)]

    def spread(self) -> None:
        """A model with more work than its cells can take, or wanted everywhere, gets one more."""
        for lane in self._lanes.values():
            holders = self._holders.get(lane.digest, [])
            swamped = self._queued[lane.digest] >= lane.batch_size and not lane.alone
            settled = holders and all(lane.digest in draft.serving for draft in holders)
            if settled and (swamped or lane.everywhere):
                others = [
                    draft
                    for draft in self._drafts
                    if draft.may_load and lane.digest not in draft.cell.sessions
                    if draft.cell.id not in lane.barred and (lane.everywhere or not draft.busy)
                ]
                self._load(lane, others)

    def _ranked(self, lanes: Iterable[Lane], patience: float) -> list[Lane]:
        return sorted(lanes, key=lambda lane: lane.standing.rank(patience, self._now), reverse=True)

    def _run_batch(self, lane: Lane) -> bool:
        """Whether the lane got a batch and could take another."""
        open_ = [d for d in self._holders[lane.digest] if d.may_run and lane.digest in d.serving]
        roomy = [d for d in open_ if d.cell.has_room_for_batch(d.flights, d.items)]
        draft = min(open_ if lane.alone else roomy, key=lambda d: d.busy, default=None)
        if not draft or (lane.alone and not self._isolate(draft)):
            return False
        size = 1 if lane.alone else min(self._queued[lane.digest], lane.batch_size)
        self.actions.append(RunBatch(draft.cell.id, lane.digest, size))
        draft.flights += 1
        draft.items += size
        self._queued[lane.digest] -= size
        return self._queued[lane.digest] > 0 and not lane.alone

    def _isolate(self, draft: _Draft) -> bool:
        """Give the cell nothing else, and say whether it has emptied yet."""
        loads_planned = any(action.cell == draft.cell.id for action in self.actions)
        draft.may_run = draft.may_load = False
        return not draft.busy and not loads_planned

    def _load(self, lane: Lane, drafts: list[_Draft]) -> bool:
        """Load it wherever that gives up the least, if idle sessions are enough to make room."""
        offers = []
        for draft in drafts:
            idle = [s for s in self._evictable(draft) if not s.flights and self._is_spare(s)]
            idle.sort(key=lambda session: self._value(session) / max(1, session.mib))
            if (victims := self._victims(draft.cell, lane, idle)) is not None:
                cost = sum(map(self._value, victims)), len(victims), draft.busy, len(draft.serving)
                offers.append((cost, draft, victims))
        if offers:
            _, draft, victims = min(offers, key=lambda offer: offer[0])
            self._replace(draft, lane, victims)
        return bool(offers)

    def _drain_for(self, lane: Lane, drafts: list[_Draft], overdue: bool) -> None:
        """Stop feeding busy sessions that stand in its way: any if it is overdue, else copies.

        The longest resident go first, an order that does not shift while they drain.
        """
        offers = []
        for draft in drafts:
            busy = [s for s in self._evictable(draft) if overdue or self._is_spare(s)]
            busy.sort(key=lambda session: (not self._is_spare(session), session.loaded_at))
            if victims := self._victims(draft.cell, lane, busy):
                offers.append((max(victim.loaded_at or 0 for victim in victims), draft, victims))
        if offers:
            _, draft, victims = min(offers, key=lambda offer: offer[0])
            self._replace(draft, lane, victims)
        elif overdue:  # what is in its way has yet to have its time, so let nothing new in
            for draft in drafts:
                draft.may_load = not self._could_ever_fit(draft.cell, lane)

    def _replace(self, draft: _Draft, lane: Lane, victims: list[Session]) -> None:
        draft.may_load = False
        for victim in victims:
            del draft.serving[victim.digest]
        if any(victim.flights for victim in victims) or (lane.alone and not self._isolate(draft)):
            return
        evict = tuple(victim.digest for victim in victims)
        self.actions.append(LoadModel(draft.cell.id, lane.digest, evict))

    def _evictable(self, draft: _Draft) -> list[Session]:
        return [
            session
            for session in draft.serving.values()
            if session.has_had_its_time(self._settings.min_residency_secs, self._now)
            if not (session.burst and self._queued.get(session.digest))
            if not self._is_kept(session)
        ]

    def _is_kept(self, session: Session) -> bool:
        lane = self._lanes.get(session.digest)
        return lane is not None and lane.kept

    def _is_spare(self, session: Session) -> bool:
        """Nothing waits for it, or another cell serves its model too."""
        copies = sum(session.digest in draft.serving for draft in self._holders[session.digest])
        return not self._queued.get(session.digest) or copies > 1

    def _value(self, session: Session) -> float:
        return session.retained_value(self._queued.get(session.digest, 0), self._now)

    def _could_ever_fit(self, cell: CellState, lane: Lane) -> bool:
        unkept = [session for session in cell.sessions.values() if not self._is_kept(session)]
        return self._victims(cell, lane, unkept) is not None

    def _victims(self, cell: CellState, lane: Lane, order: list[Session]) -> list[Session] | None:
        return cell.victims(lane.price, order, self._settings.max_resident_models)
