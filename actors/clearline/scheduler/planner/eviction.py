"""Who may be evicted, who goes first, and which cell makes room at the least cost."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from clearline.scheduler.planner.demand import Lane
from clearline.scheduler.planner.drafts import Draft
from clearline.scheduler.planner.residency import Session, home, weight
from clearline.site.config import SchedulerSettings


class Offer(NamedTuple):
    """One cell's way of making room for a model."""

    draft: Draft
    victims: list[Session]
    draining: list[Session]  # these must run dry before the load can start
    wait: int  # the batches and loads that must end first
    loss: float

    @property
    def cost(self) -> tuple[float, ...]:
        """A draining cell's wait only falls, so the choice settles on one cell."""
        return self.wait, self.loss, len(self.victims), self.draft.work, len(self.draft.serving)


class Evictions:
    """For one pass."""

    def __init__(
        self,
        lanes: Mapping[str, Lane],
        drafts: Sequence[Draft],
        settings: SchedulerSettings,
        now: float,
    ) -> None:
        self._lanes = lanes
        self._cells = [draft.cell for draft in drafts]
        self._settings = settings
        self._now = now
        self._copies = Counter(digest for draft in drafts for digest in draft.serving)

    def best_offer(self, lane: Lane, drafts: Iterable[Draft], *, displace: bool) -> Offer | None:
        """Only with `displace` may a model that has work lose its last copy."""
        offers = (self._offer(lane, draft, displace=displace) for draft in drafts)
        return min(filter(None, offers), key=lambda offer: offer.cost, default=None)

    def withdraw(self, offer: Offer) -> None:
        """Give no more batches to the sessions that are in the way."""
        for session in offer.draining or offer.victims:
            del offer.draft.serving[session.digest]
            self._copies[session.digest] -= 1

    def could_fit_in_time(self, lane: Lane, draft: Draft) -> bool:
        unkept = [s for s in draft.cell.sessions.values() if not self._is_kept(s, draft)]
        room = draft.cell.room(self._settings.max_resident_models)
        return room.without(unkept).fits(lane.need_mib)

    def _offer(self, lane: Lane, draft: Draft, *, displace: bool) -> Offer | None:
        room = draft.cell.room(self._settings.max_resident_models)
        evictable = [
            session
            for session in draft.serving.values()
            if (displace or self._is_spare(session)) and self._may_go(session, draft)
        ]
        if not room.without(evictable).fits(lane.need_mib):
            return None
        victims = room.victims(lane.need_mib, sorted(evictable, key=self._order))
        # Stopping only the victims would not do: their queues would grow, and others look cheaper.
        draining = evictable if any(victim.flights for victim in victims) else []
        wait = draft.work if lane.alone else sum(session.flights for session in draining)
        return Offer(draft, victims, draining, wait, sum(map(self._value, victims)))

    def _may_go(self, session: Session, draft: Draft) -> bool:
        stays_until = session.stays_until(self._settings.min_residency_secs)
        young = session.loaded_at <= self._now < stays_until
        in_burst = session.burst and self._queued(session)
        return not (young or in_burst or self._is_kept(session, draft))

    def _is_kept(self, session: Session, draft: Draft) -> bool:
        lane = self._lanes.get(session.digest)
        if not (lane and lane.kept):
            return False
        return lane.everywhere or home(lane.digest, self._cells) is draft.cell

    def _is_spare(self, session: Session) -> bool:
        """Nothing waits for it, or another cell serves its model too."""
        return not self._queued(session) or self._copies[session.digest] > 1

    def _order(self, session: Session) -> tuple[bool, float]:
        """The idle go first, and among them the least value for each MiB."""
        in_use = bool(session.flights) or not self._is_spare(session)
        return in_use, self._value(session) / max(1, session.mib)

    def _value(self, session: Session) -> float:
        """The loading that keeping it is likely to save. Only the last copy earns the reuse."""
        price = session.price
        reuse = price.heat(self._now) if self._copies[session.digest] == 1 else 0
        return (self._queued(session) + reuse) * price.reload_secs * weight(price.priority)

    def _queued(self, session: Session) -> int:
        lane = self._lanes.get(session.digest)
        return lane.queued if lane else 0
