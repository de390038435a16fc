"""What each cell holds, what a resident model is worth, and how much room there could be."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_HEAT_HALF_LIFE_SECS = 120.0
_MIN_RESIDENCY_IN_RELOADS = 10
_MOST_MIN_RESIDENCY_SECS = 15.0
_MOST_BURST = 1024  # so that a long backlog cannot keep a model resident for ever


def weight(priority: int) -> float:
    return 1 + priority / 100


@dataclass
class Price:
    """What a model costs and earns. It outlives the model's sessions."""

    need_mib: int  # to load it, at the peak
    reload_secs: float = 0.1
    priority: int = 0
    _heat: float = 0.0
    _heated_at: float = 0.0

    def heat(self, now: float) -> float:
        """Its recent batches, each counting for less as it ages."""
        return self._heat * math.exp2(min(0, self._heated_at - now) / _HEAT_HALF_LIFE_SECS)

    def record_use(self, now: float) -> None:
        self._heat, self._heated_at = self.heat(now) + 1, now


@dataclass(eq=False)
class Session:
    """One copy of a model, in one cell."""

    digest: str
    price: Price
    mib: int  # the whole need while it loads, and what it was measured to hold after
    burst: int  # jobs left of those that it was loaded for
    only_warmed: bool  # no job has wanted it yet
    disturbed: bool = False  # the cell did other work during its load, which blurs the measuring
    loaded_at: float = math.inf
    flights: int = 0

    @property
    def is_loading(self) -> bool:
        return self.loaded_at == math.inf

    def stays_until(self, min_residency_secs: float | None) -> float:
        """The hysteresis that stops two busy models from evicting each other."""
        if self.only_warmed:
            return self.loaded_at
        if min_residency_secs is None:
            reloads = _MIN_RESIDENCY_IN_RELOADS * self.price.reload_secs
            min_residency_secs = min(reloads, _MOST_MIN_RESIDENCY_SECS)
        return self.loaded_at + min_residency_secs


class Room(NamedTuple):
    """What a cell could give to another model."""

    mib: int
    places: float  # under maxResidentModels

    def fits(self, need_mib: int) -> bool:
        return need_mib <= self.mib and self.places >= 1

    def without(self, leaving: Collection[Session]) -> "Room":
        return Room(self.mib + sum(s.mib for s in leaving), self.places + len(leaving))

    def victims(self, need_mib: int, order: Sequence[Session]) -> list[Session]:
        """Enough from the front of `order` to make it fit, less any that need not go after all."""
        victims: list[Session] = []
        for session in order:
            if self.without(victims).fits(need_mib):
                break
            victims.append(session)
        for session in victims[::-1]:
            others = [victim for victim in victims if victim is not session]
            if self.without(others).fits(need_mib):
                victims = others
        return victims


@dataclass
class CellState:
    """A live cell as the planner sees it."""

    id: str
    budget_mib: int  # for sessions, so less what the process itself takes
    spare_mib: int  # free on the device above the reserve, when it last said
    threads: int = 1
    sessions: dict[str, Session] = field(default_factory=dict)
    flights: int = 0
    items: int = 0
    isolating: bool = False  # it is running a suspect, and must run nothing else

    @property
    def loading(self) -> list[Session]:
        return [session for session in self.sessions.values() if session.is_loading]

    def room(self, most_models: int | None) -> Room:
        unspent = self.budget_mib - sum(session.mib for session in self.sessions.values())
        free = self.spare_mib - sum(session.mib for session in self.loading)
        return Room(min(unspent, free), (most_models or math.inf) - len(self.sessions))

    def evict(self, digest: str) -> None:
        self.spare_mib += self.sessions.pop(digest).mib

    def begin_load(self, digest: str, price: Price, queued: int, *, first_copy: bool) -> None:
        busy = bool(self.flights or self.loading)
        self._disturb_loads()
        burst = min(queued, _MOST_BURST) if first_copy else 0
        self.sessions[digest] = Session(
            digest, price, price.need_mib, burst, only_warmed=not queued, disturbed=busy
        )

    def end_load(self, digest: str, mib: int, now: float) -> None:
        session = self.sessions[digest]
        session.mib, session.loaded_at = mib, now

    def begin_batch(self, digest: str, items: int, now: float, *, last: bool) -> None:
        self._disturb_loads()
        session = self.sessions[digest]
        session.burst = 0 if last else max(0, session.burst - items)
        session.flights += 1
        session.only_warmed = False
        session.price.record_use(now)
        self.flights += 1
        self.items += items

    def end_batch(self, digest: str, items: int) -> None:
        self.sessions[digest].flights -= 1
        self.flights -= 1
        self.items -= items

    def _disturb_loads(self) -> None:
        for session in self.loading:
            session.disturbed = True


def home(digest: str, cells: Iterable[CellState]) -> CellState | None:
    """The cell with a model's eldest copy: the one that a pin or a lease protects."""
    holders = (cell for cell in cells if digest in cell.sessions)
    return min(holders, key=lambda cell: cell.sessions[digest].loaded_at, default=None)
