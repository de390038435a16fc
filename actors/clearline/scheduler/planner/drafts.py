"""The planner's working copy of a cell, so that planning changes nothing."""

from clearline.scheduler.planner.residency import CellState

_BATCHES_IN_FLIGHT = 3  # one running, one being decoded and one on its way


class Draft:
    """A cell as it will be once this pass's actions are taken."""

    def __init__(self, cell: CellState, loads_at_once: int) -> None:
        self.cell = cell
        self.serving = {d: s for d, s in cell.sessions.items() if not s.is_loading}  # and staying
        self.loads = len(cell.sessions) - len(self.serving)
        self.flights = cell.flights
        self.items = cell.items
        self.may_run = not cell.isolating
        self.may_load = not cell.isolating and self.loads < loads_at_once

    @property
    def work(self) -> int:
        return self.flights + self.loads

    @property
    def has_room_for_batch(self) -> bool:
        return self.flights < _BATCHES_IN_FLIGHT or self.items < 2 * self.cell.threads

    @property
    def last_loaded_at(self) -> float:
        return max((session.loaded_at for session in self.cell.sessions.values()), default=0)

    def close(self) -> None:
        self.may_load = self.may_run = False
