"""Loading and evicting models, and what follows when a cell will not have one."""

import asyncio
from collections.abc import Awaitable

from clearline.executor.failures import OUT_OF_MEMORY
from clearline.messages import Load, LoadOutcome, Unload
from clearline.results import Failure
from clearline.scheduler.cells.blame import RUNS_ALONE
from clearline.scheduler.cells.capacity import Capacity
from clearline.scheduler.cells.fleet import CellLink, Fleet
from clearline.scheduler.cells.models import PINNED, Models, Tracked
from clearline.scheduler.context import Context
from clearline.scheduler.planner.planning import LoadModel
from clearline.scheduler.planner.residency import home
from clearline.supervised import spawn
from clearline.work import Loaded

_NOT_THE_MODELS_FAULT = ("DELIVERY_FAILED",)  # its node could not fetch the bundle


class Loads:
    def __init__(self, context: Context, fleet: Fleet, models: Models) -> None:
        self.models = models
        self._context = context
        self._fleet = fleet

    def begin(self, cell: CellLink, action: LoadModel, queued: int) -> None:
        assert cell.state and cell.hello
        model = self.models.tracked[action.digest]
        first_copy = not home(action.digest, self._fleet.live())
        for victim in action.evict:
            del cell.sessions[victim]
            cell.state.evict(victim)
        cell.state.begin_load(action.digest, model.price, queued, first_copy=first_copy)
        cell.state.isolating = model.measured.strikes >= RUNS_ALONE
        self._context.events.counters.update(loads=1, evictions=len(action.evict))
        message = Load(cell.hello.started, action.digest, list(action.evict))
        spawn(self._end(cell, model, self._fleet.call(cell, "load", message)))
        self._context.commits.wake()  # a victim may have work, or the cell may take another load

    async def evict(self, digest: str) -> list[str]:
        """From every cell where nothing is running on it. Gives those cells."""
        cells, calls = [], []
        for cell in self._fleet.cells.values():
            state, hello = cell.state, cell.hello
            if state and hello and digest in cell.sessions and not state.sessions[digest].flights:
                del cell.sessions[digest]
                state.evict(digest)
                cells.append(cell.id)
                calls.append(self._fleet.call(cell, "unload", Unload(hello.started, digest)))
        self._context.events.counters["evictions"] += len(cells)
        await asyncio.gather(*calls)
        return cells

    def capacity(self) -> Capacity:
        cells = self._fleet.cells.values()
        gpus = [cell.hello.device.gpu for cell in cells if cell.hello]
        return Capacity(
            self._fleet.live(),
            [self.models.tracked[digest] for digest in self.models.wanted],
            self._context.config.scheduler.max_resident_models,
            {gpu.class_ for gpu in gpus if gpu},
        )

    def block_if_hopeless(self, model: Tracked, capacity: Capacity) -> None:
        if not model.blocked and (why := capacity.why_never(model)) and not self._fleet.starting():
            self.models.block(model, why)

    def short_of_memory(self, model: Tracked) -> bool:
        """Whether it waits for memory that other processes, or clients' models, hold."""
        cells = self._fleet.live()
        if not cells or home(model.facts.digest, cells):
            return False
        return not self.capacity().could_make_room_for(model)

    async def _end(
        self, cell: CellLink, model: Tracked, answer: Awaitable[LoadOutcome | None]
    ) -> None:
        if not (reply := await answer):
            return
        assert cell.state
        context, digest = self._context, model.facts.digest
        cell.state.isolating = cell.state.isolating and bool(cell.flights)
        if isinstance(reply.outcome, Loaded):
            self._loaded(cell, model, reply.outcome)
            self._fleet.count_context(cell, reply.memory)
            self._accept_if_it_fits(model)
        else:
            del cell.state.sessions[digest]
            self._failed(cell, model, reply.outcome)
        context.commits.wake()

    def _loaded(self, cell: CellLink, model: Tracked, loaded: Loaded) -> None:
        assert cell.state
        disturbed = self._was_disturbed(cell, loaded.digest)
        self.models.loaded(model, loaded, disturbed=disturbed)
        del model.failed_loads[cell.id]
        held_mib = model.measured.steady_mib or loaded.steady_mib
        if disturbed and model.keepers:  # it may never be measured again
            held_mib = min(held_mib, model.certain_mib)
        cell.state.end_load(loaded.digest, held_mib, self._context.clock())
        cell.sessions[loaded.digest] = loaded, self._context.now_ms()

    def _was_disturbed(self, cell: CellLink, digest: str) -> bool:
        """Images are decoded in host memory, and a client's reach the cell unannounced."""
        assert cell.state
        if cell.seat.gpu and cell.seat.settings.load_concurrency == 1:
            return False
        leased = any(self.models.tracked[held].keepers.keys() - {PINNED} for held in cell.sessions)
        return leased or cell.state.sessions[digest].disturbed

    def _accept_if_it_fits(self, model: Tracked) -> None:
        """Its bundle may have understated it."""
        self.block_if_hopeless(model, self.capacity())
        if model.blocked:
            spawn(self.evict(model.facts.digest))
        self.models.answer_waiters(model)

    def _failed(self, cell: CellLink, model: Tracked, failure: Failure) -> None:
        context = self._context
        context.events.counters["loadFailures"] += 1
        model.failed_loads[cell.id] += 1
        failures = model.failed_loads[cell.id]
        if failure.code == OUT_OF_MEMORY:
            model.record_out_of_memory()
        final = failure.class_ == "permanent" or failures >= context.config.scheduler.max_attempts
        if final and failure.code not in _NOT_THE_MODELS_FAULT:
            model.refusals[cell.id] = failure
        else:
            model.retries_at[cell.id] = context.clock() + context.backoff_secs(failures)
