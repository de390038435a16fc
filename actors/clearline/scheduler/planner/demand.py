"""What the planner is told about the work that waits."""

from collections.abc import Collection
from typing import NamedTuple

from clearline.scheduler.planner.residency import Price, weight

# A resident lane that has had no batch for this long goes ahead of older backlogs.
TURN_SECS = 0.5


class Standing(NamedTuple):
    """How long work has waited."""

    oldest: float  # when its first job was admitted
    served_at: float  # when it last had a batch
    priority: int

    def as_of(self, now: float) -> "Standing":
        """A time after `now` is from before the clock was set back, so it is long ago."""
        oldest, served_at = (0.0 if at > now else at for at in (self.oldest, self.served_at))
        return Standing(oldest, served_at, self.priority)

    def overdue_at(self, patience: float) -> float:
        return max(self.oldest, self.served_at) + patience / weight(self.priority)

    def rank(self, patience: float, now: float) -> tuple[bool, float, int]:
        """Higher goes first: whether it is overdue, and then its wait, weighted by priority."""
        overdue = now >= self.overdue_at(patience)
        since = max(self.oldest, self.served_at) if overdue else self.oldest
        return overdue, (now - since) * weight(self.priority), self.priority


class Lane(NamedTuple):
    """The work that waits for one model. With nothing queued, the model itself is wanted."""

    digest: str
    price: Price
    standing: Standing
    queued: int
    batch_size: int
    need_mib: int  # the room that a cell must have before it loads the model
    kept: bool = False  # pinned or leased
    everywhere: bool = False  # kept in every cell
    alone: bool = False  # it may be what kills cells, so it shares a cell with nothing
    barred: Collection[str] = ()  # cells that will not load it now
    retry_at: float = 0.0  # when the first of those that failed to load it may try again
