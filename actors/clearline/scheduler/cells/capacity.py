"""The most that the cells could give one model, if all that may be evicted were."""

import math
from collections.abc import Collection, Iterable, Sequence

from clearline.results import Failure
from clearline.scheduler.cells.models import PINNED, Tracked
from clearline.scheduler.planner.residency import CellState, Room, home


class Capacity:
    """True for one moment. `wanted` has every model that is pinned or leased."""

    def __init__(
        self,
        cells: Sequence[CellState],
        wanted: Iterable[Tracked],
        most_models: int | None,
        gpu_classes: Collection[str] = (),
    ) -> None:
        self._cells = cells
        self._most_models = most_models or math.inf
        self._gpu_classes = gpu_classes
        kept: dict[str, dict[str, Tracked]] = {cell.id: {} for cell in cells}
        for model in wanted:
            for cell in _cells_keeping(model, cells):
                kept[cell.id][model.facts.digest] = model
        self._pinned = {
            cell: [model for model in models.values() if PINNED in model.keepers]
            for cell, models in kept.items()
        }
        self._rooms = [_room_beside(kept[cell.id], cell, most_models) for cell in cells]
        self._most_mib = max((room.mib for room in self._rooms if room.places >= 1), default=0)

    def could_make_room_for(self, model: Tracked) -> bool:
        return model.certain_mib <= self._most_mib

    def room_to_ask_for(self, model: Tracked) -> int:
        """Its whole need, but of the doubtful part no more than could be had."""
        need = model.price.need_mib
        if model.measured.steady_mib is None:
            stated = model.facts.measured_mib
            need = max([need, *(stated.get(card, 0) for card in self._gpu_classes)])
        return max(model.certain_mib, min(need, self._most_mib))

    def why_never(self, model: Tracked) -> Failure | None:
        """Set if no cell would have it, even with its leases ended and its device to itself."""
        why = None
        for cell in self._cells:
            if not (why := model.refusals.get(cell.id) or self._why_too_large(model, cell)):
                return None
        return why

    def _why_too_large(self, model: Tracked, cell: CellState) -> Failure | None:
        pinned = [other for other in self._pinned[cell.id] if other is not model]
        taken = sum(min(m.certain_mib, cell.sessions[m.facts.digest].mib) for m in pinned)
        room = max(0, cell.budget_mib - taken)
        if model.certain_mib > room:
            why = f"it needs {model.certain_mib} MiB, and cell {cell.id} has a budget of {room} MiB"
        elif len(pinned) >= self._most_models:
            why = f"maxResidentModels leaves it no place in cell {cell.id}"
        else:
            return None
        if pinned:
            why += f" beside what is pinned ({', '.join(sorted(m.facts.id for m in pinned))})"
        return Failure("MODEL_TOO_LARGE", why, "permanent")


def _cells_keeping(model: Tracked, cells: Sequence[CellState]) -> list[CellState]:
    digest = model.facts.digest
    if any(model.keepers.values()):
        return [cell for cell in cells if digest in cell.sessions]
    cell = home(digest, cells) if model.keepers else None
    return [cell] if cell else []


def _room_beside(kept: Collection[str], cell: CellState, most_models: int | None) -> Room:
    leaving = [session for session in cell.sessions.values() if session.digest not in kept]
    return cell.room(most_models).without(leaving)
