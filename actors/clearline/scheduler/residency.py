"""What each cell holds, and what a resident model is worth."""

from dataclasses import dataclass, field

_HEAT_HALF_LIFE_SECS = 120.0
_MOST_MIN_RESIDENCY_SECS = 15.0
_MOST_BURST = 1024  # so that a long backlog cannot keep a model resident for ever
_BATCHES_IN_FLIGHT = 3  # one running, one being decoded and one on its way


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
        return float(self._heat * 0.5 ** (max(0, now - self._heated_at) / _HEAT_HALF_LIFE_SECS))

    def record_use(self, now: float) -> None:
        self._heat, self._heated_at = self.heat(now) + 1, now


@dataclass
class Session:
    digest: str
    price: Price
    mib: int  # the whole need while it loads, and what it was measured to hold after
    burst: int  # jobs left of those that it was loaded for
    loaded_at: float | None = None
    flights: int = 0
    used: bool = False

    def retained_value(self, queued: int, now: float) -> float:
        """The loading that keeping it is likely to save."""
        price = self.price
        return (queued + price.heat(now)) * price.reload_secs * weight(price.priority)

    def has_had_its_time(self, min_residency_secs: float | None, now: float) -> bool:
        """The hysteresis that stops two busy models from evicting each other."""
        if self.loaded_at is None:
            return False
        if min_residency_secs is None:
            min_residency_secs = min(10 * self.price.reload_secs, _MOST_MIN_RESIDENCY_SECS)
        return not self.used or now - self.loaded_at >= min_residency_secs  # unused: only warmed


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
        return [session for session in self.sessions.values() if session.loaded_at is None]

    def has_room_for_batch(self, more_flights: int = 0, more_items: int = 0) -> bool:
        flights, items = self.flights + more_flights, self.items + more_items
        return flights < _BATCHES_IN_FLIGHT or items < 2 * self.threads

    def victims(self, price: Price, order: list[Session], most: int | None) -> list[Session] | None:
        """As few from the front of `order` as make room for one more model; None if all do not."""
        held = sum(session.mib for session in self.sessions.values())
        spare = self.spare_mib - sum(session.mib for session in self.loading)
        lacking = price.need_mib - min(self.budget_mib - held, spare)
        surplus = len(self.sessions) + 1 - most if most else 0
        victims: list[Session] = []
        for session in order:
            if lacking <= 0 and len(victims) >= surplus:
                break
            victims.append(session)
            lacking -= session.mib
        return victims if lacking <= 0 and len(victims) >= surplus else None

    def begin_load(self, digest: str, price: Price, evict: tuple[str, ...], queued: int) -> None:
        for victim in evict:
            self.spare_mib += self.sessions.pop(victim).mib
        self.sessions[digest] = Session(digest, price, price.need_mib, min(queued, _MOST_BURST))

    def end_load(self, digest: str, mib: int, now: float) -> None:
        session = self.sessions[digest]
        session.mib, session.loaded_at = mib, now

    def begin_batch(self, digest: str, items: int, now: float, *, last: bool) -> None:
        session = self.sessions[digest]
        session.burst = 0 if last else max(0, session.burst - items)
        session.flights += 1
        session.used = True
        session.price.record_use(now)
        self.flights += 1
        self.items += items

    def end_batch(self, digest: str, items: int) -> None:
        self.sessions[digest].flights -= 1
        self.flights -= 1
        self.items -= items
