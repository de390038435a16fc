"""Loading and evicting models, and what follows when a cell will not have one."""

import asyncio
from collections.abc import Awaitable

from clearline.executor.failures import OUT_OF_MEMORY
from clearline.executor.work import Loaded
from clearline.messages import Load, LoadOutcome, Unload
from clearline.results import Failure
from clearline.scheduler.blame import RUNS_ALONE
from clearline.scheduler.context import Context
from clearline.scheduler.fleet import CellLink, Fleet
from clearline.scheduler.models import PINNED, Models, Tracked
from clearline.scheduler.planning import LoadModel
from clearline.supervised import spawn

_TOO_LARGE = "MODEL_TOO_LARGE"


class Loads:
    def __init__(self, context: Context, fleet: Fleet, models: Models) -> None:
        self.models = models
        self._context = context
        self._fleet = fleet

    def begin(self, cell: CellLink, action: LoadModel, queued: int) -> None:
        assert cell.state and cell.hello
        model = self.models.tracked[action.digest]
        for victim in action.evict:
            del cell.sessions[victim]
        if not cell.state.loading:
            cell.loading_since = self._context.stopwatch()
        cell.state.begin_load(action.digest, model.price, action.evict, queued)
        cell.state.isolating = model.measured.strikes >= RUNS_ALONE
        self._context.events.counters.update(loads=1, evictions=len(action.evict))
        message = Load(cell.hello.started, action.digest, list(action.evict))
        spawn(self._end(cell, model, self._fleet.call(cell, "load", message)))

    async def evict(self, digest: str) -> list[str]:
        """From every cell where nothing is running on it. Gives those cells."""
        cells, calls = [], []
        for cell in self._fleet.cells.values():
            state, hello = cell.state, cell.hello
            if state and hello and digest in cell.sessions and not state.sessions[digest].flights:
                del cell.sessions[digest], state.sessions[digest]
                cells.append(cell.id)
                calls.append(self._fleet.call(cell, "unload", Unload(hello.started, digest)))
        self._context.events.counters["evictions"] += len(cells)
        await asyncio.gather(*calls)
        return cells

    def bar_cells_too_small(self, model: Tracked) -> None:
        """Block a model that no eviction could ever make room for."""
        if model.blocked or not (cells := self._fleet.live()):
            return
        most_models = self._context.config.scheduler.max_resident_models or 1 << 30
        for cell in cells:
            pinned = [
                session.mib
                for digest, session in cell.sessions.items()
                if PINNED in self.models.tracked[digest].keepers and digest != model.facts.digest
            ]
            room, need = cell.budget_mib - sum(pinned), model.price.need_mib
            beside = f" beside {len(pinned)} pinned models" if pinned else ""
            if need > room:
                why = f"it needs {need} MiB, and cell {cell.id} has a budget of {max(room, 0)} MiB"
                model.refusals[cell.id] = Failure(_TOO_LARGE, why + beside, "permanent")
            elif len(pinned) >= most_models:
                why = f"maxResidentModels leaves it no place in cell {cell.id}"
                model.refusals[cell.id] = Failure(_TOO_LARGE, why + beside, "permanent")
        if all(cell.id in model.refusals for cell in cells) and not self._fleet.starting():
            self.models.block(model, model.refusals[cells[0].id])

    def short_of_memory(self, model: Tracked) -> bool:
        """Whether it waits for memory that other processes, or clients' models, hold."""
        cells, most = self._fleet.live(), self._context.config.scheduler.max_resident_models
        for cell in cells:
            unkept = [
                s for s in cell.sessions.values() if not self.models.tracked[s.digest].keepers
            ]
            if (
                model.facts.digest in cell.sessions
                or cell.victims(model.price, unkept, most) is not None
            ):
                return False
        return bool(cells)

    async def _end(
        self, cell: CellLink, model: Tracked, answer: Awaitable[LoadOutcome | None]
    ) -> None:
        if not (reply := await answer):
            return
        assert cell.state
        context, digest = self._context, model.facts.digest
        cell.state.isolating = cell.state.isolating and bool(cell.flights)
        cell.loading_since = context.stopwatch()
        if isinstance(reply.outcome, Loaded):
            cell.state.end_load(digest, reply.outcome.steady_mib, context.clock())
            cell.sessions[digest] = reply.outcome, context.now_ms()
            self._fleet.count_context(cell, reply.memory)
            self.models.loaded(model, reply.outcome)
        else:
            del cell.state.sessions[digest]
            self._failed(cell, model, reply.outcome)
        context.commits.wake()

    def _failed(self, cell: CellLink, model: Tracked, failure: Failure) -> None:
        assert cell.state
        context = self._context
        model.failed_loads += 1
        if failure.code == OUT_OF_MEMORY:
            model.record_out_of_memory(None, cell.state.budget_mib)
        if (
            failure.class_ == "permanent"
            or model.failed_loads >= context.config.scheduler.max_attempts
        ):
            model.refusals[cell.id] = failure
        else:
            model.retry_at = context.clock() + context.backoff_secs(model.failed_loads)
