"""Timers are kept as times of day, so they must go back with a clock that is set back."""

from functools import partial

from clearline.ledger import edges
from clearline.scheduler.cells.models import Models
from clearline.scheduler.context import Context

_LEAST_STEP_SECS = 0.5  # less may be only the time between reading the two clocks


class ClockWatch:
    def __init__(self, context: Context, models: Models) -> None:
        self._context = context
        self._models = models
        self._lead = context.clock() - context.stopwatch()

    def follow(self) -> None:
        """First in a transaction, before any change reads or sets a timer by the new time."""
        context = self._context
        lead = context.clock() - context.stopwatch()
        if (step := self._lead - lead) < _LEAST_STEP_SECS:
            self._lead = lead
        else:
            edges.move_timers_back(context.db, round(step * 1000))
            context.commits.afterwards(partial(self._followed, lead))

    def _followed(self, lead: float) -> None:
        self._lead = lead
        for model in self._models.tracked.values():
            model.retries_at.clear()
