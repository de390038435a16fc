"""What the groups of verbs share."""

import asyncio
from collections.abc import Callable

from clearline.errors import UsageError
from clearline.ledger.database import position_of
from clearline.scheduler.scheduler import Scheduler
from clearline.site.config import SiteConfig

_MOST_PER_PAGE = 500
_POLL_SECS = 0.01


class VerbGroup:
    def __init__(self, scheduler: Scheduler) -> None:
        self._site = scheduler
        self._context = scheduler.context
        self._db = scheduler.context.db

    @property
    def config(self) -> SiteConfig:
        return self._context.config

    async def _until(self, condition: Callable[[], object], most_secs: float = 1e9) -> None:
        give_up = self._context.stopwatch() + most_secs
        while not condition() and self._context.stopwatch() < give_up:
            await asyncio.sleep(_POLL_SECS)


def page_of(cursor: str | None, most: int) -> tuple[int, int]:
    """Where a page starts, and how long it is."""
    if most < 1:
        raise UsageError("BAD_ARGS", "max must be at least 1")
    return position_of(cursor), min(most, _MOST_PER_PAGE)
