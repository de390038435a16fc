"""Whose fault it is when a cell dies: a job's, a model's, a client's or the device's.

Each death is a strike against whatever the cell owed. After two, a job runs alone and a model
loads alone. One more could still be bad luck, so it takes two more to convict.

What a client sends is not known here. So before a cell is given up, the clients that had leases
on it are barred for a while, and the cell gets to show that it can do without them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from clearline.ledger import edges, jobs
from clearline.results import Failure
from clearline.scheduler.cells.models import Models, Tracked
from clearline.scheduler.context import Context
from clearline.scheduler.jobs.conclusions import Conclusions, Flight
from clearline.states import State

RUNS_ALONE = 2  # the index `jobs_suspected` knows this too
CONVICTED = 4

_JOB_KILLS = Failure("EXECUTOR_KILLED", "this image kills the cell that runs it", "contaminating")
_MODEL_KILLS = Failure("EXECUTOR_KILLED", "loading this model kills the cell", "permanent")


@dataclass
class _Death:
    at: float
    suspects: set[int | str]  # jobs and digests
    explained: bool  # one of them was convicted of it
    leased: set[str]  # digests that clients could call


class Blame:
    def __init__(self, context: Context, models: Models, conclusions: Conclusions) -> None:
        self._context = context
        self._models = models
        self._conclusions = conclusions
        self._deaths: defaultdict[str, list[_Death]] = defaultdict(list)
        self._barred_until: dict[str, float] = {}  # by digest

    def cell_died(
        self,
        cell: str,
        why: str,
        flights: Sequence[Flight],
        loading: Sequence[Tracked],
        leased: Iterable[str] = (),
    ) -> None:
        owed = [job for flight in flights for job in flight.jobs]
        suspects: set[int | str] = {job.id for job in owed}
        suspects.update(model.facts.digest for model in loading)
        self.hand_back(flights, why, strike=True)
        # Deaths that share a suspect are steps of one search for a culprit, and count as one.
        for deaths in self._deaths.values():
            deaths[:] = [death for death in deaths if death.suspects.isdisjoint(suspects)]
        killers = [model for model in loading if self._models.strike(model) >= CONVICTED]
        for model in killers:
            self._models.block(model, _MODEL_KILLS)
        if not killers:
            explained = any(job.strikes + 1 >= CONVICTED for job in owed)
            now = self._context.stopwatch()
            self._deaths[cell].append(_Death(now, suspects, explained, set(leased)))
        if self.dies_too_often(cell):
            self._bar_clients(cell)

    def cell_served(self, cell: str) -> None:
        """Only this clears the device: a broken one would convict every image that it was given."""
        self._deaths[cell] = [death for death in self._deaths[cell] if not death.explained]

    def hand_back(self, flights: Sequence[Flight], why: str, *, strike: bool) -> None:
        for flight in flights:
            self._context.commits.submit(partial(self._hand_back, flight, why, strike=strike))

    def dies_too_often(self, cell: str) -> bool:
        settings = self._context.config.scheduler
        since = self._context.stopwatch() - settings.restart_window_secs
        self._deaths[cell] = [death for death in self._deaths[cell] if death.at > since]
        return len(self._deaths[cell]) > settings.max_restarts

    def pardon(self, cell: str) -> None:
        self._deaths.pop(cell, None)

    def barred_secs(self, digest: str) -> float:
        return max(0, self._barred_until.get(digest, 0) - self._context.stopwatch())

    def lift_bars(self) -> None:
        self._barred_until.clear()

    def _bar_clients(self, cell: str) -> None:
        """Those of the models that were leased at the most deaths, which then no longer count."""
        deaths = self._deaths[cell]
        present = Counter(digest for death in deaths for digest in death.leased)
        barred = {digest for digest, count in present.items() if count == max(present.values())}
        until = self._context.stopwatch() + self._context.config.scheduler.restart_window_secs
        self._barred_until |= dict.fromkeys(barred, until)
        self._deaths[cell] = [death for death in deaths if death.leased.isdisjoint(barred)]

    def _hand_back(self, flight: Flight, why: str, *, strike: bool) -> None:
        db, now = self._context.db, self._context.now_ms()
        owed = edges.still_claimed(db, flight.jobs, flight.token, now)
        edges.hand_back(db, owed, now, why, strike=strike)
        for job in jobs.numbered(db, owed):
            if job.strikes >= CONVICTED:
                self._conclusions.fail(job, _JOB_KILLS, State.PROCESSING_EXHAUSTED)
