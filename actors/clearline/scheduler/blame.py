"""Whose fault it is when a cell dies: a job's, a model's, or the device's.

Each death is a strike against whatever the cell owed. With two strikes, a job runs alone and a
model loads alone. A job that then kills a cell is convicted once that cell has served other work,
or has been killed by it again. A death counts against the device until someone is convicted of it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from clearline.ledger import edges, jobs
from clearline.results import Failure
from clearline.scheduler.conclusions import Conclusions, Flight
from clearline.scheduler.context import Context
from clearline.scheduler.models import Models, Tracked
from clearline.states import State

RUNS_ALONE = 2
ACCUSED = 3

_JOB_KILLS = Failure("EXECUTOR_KILLED", "this image kills the cell that runs it", "contaminating")
_MODEL_KILLS = Failure("EXECUTOR_KILLED", "loading this model kills the cell", "permanent")


class _Death(NamedTuple):
    at: float
    suspects: set[int | str]  # jobs and digests


class Blame:
    def __init__(self, context: Context, models: Models, conclusions: Conclusions) -> None:
        self._context = context
        self._models = models
        self._conclusions = conclusions
        self._deaths: defaultdict[str, list[_Death]] = defaultdict(list)
        self._accused: dict[int, str] = {}  # the cell that each killed

    def cell_died(
        self, cell: str, why: str, flights: Sequence[Flight], loading: Sequence[Tracked]
    ) -> None:
        owed = [job for flight in flights for job in flight.jobs]
        suspects: set[int | str] = {
            *(job.id for job in owed),
            *(model.facts.digest for model in loading),
        }
        self._deaths[cell].append(_Death(self._context.stopwatch(), suspects))
        self.hand_back(flights, why, strike=True)
        for job in owed:
            if job.strikes + 1 == ACCUSED:
                self._accused[job.id] = cell
            elif job.strikes >= ACCUSED:
                self._convict(job.id)
        for model in loading:
            if self._models.strike(model) >= ACCUSED:
                self._models.block(model, _MODEL_KILLS)
                self._forgive(model.facts.digest)

    def cell_served(self, cell: str, flight: Flight) -> None:
        if self._accused:
            for job in flight.jobs:
                self._accused.pop(job.id, None)
            for accused in [job for job, killed in self._accused.items() if killed == cell]:
                self._convict(accused)

    def hand_back(self, flights: Sequence[Flight], why: str, *, strike: bool) -> None:
        def change() -> None:
            db = self._context.db
            for flight in flights:
                owed = edges.still_claimed(db, flight.jobs, flight.token)
                edges.hand_back(db, owed, self._context.now_ms(), why, strike=strike)

        self._context.commits.submit(change)

    def dies_too_often(self, cell: str) -> bool:
        settings = self._context.config.scheduler
        since = self._context.stopwatch() - settings.restart_window_secs
        self._deaths[cell] = [death for death in self._deaths[cell] if death.at > since]
        return len(self._deaths[cell]) > settings.max_restarts

    def pardon(self, cell: str) -> None:
        self._deaths.pop(cell, None)

    def _convict(self, number: int) -> None:
        def change() -> None:
            for job in jobs.numbered(self._context.db, [number]):
                if job.state == State.READY:
                    self._conclusions.fail(job, _JOB_KILLS, State.PROCESSING_EXHAUSTED)

        self._accused.pop(number, None)
        self._forgive(number)
        self._context.commits.submit(change)

    def _forgive(self, culprit: int | str) -> None:
        for cell, deaths in self._deaths.items():
            self._deaths[cell] = [death for death in deaths if culprit not in death.suspects]
