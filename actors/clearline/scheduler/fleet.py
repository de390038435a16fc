"""The cells: one started for each device, watched, and restarted within bounds."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any

from clearline.errors import ClearlineError
from clearline.executor.work import Loaded, Memory
from clearline.messages import Hello
from clearline.scheduler.blame import Blame
from clearline.scheduler.conclusions import Flight
from clearline.scheduler.context import Context, Node, Peer, PeerLost
from clearline.scheduler.events import event
from clearline.scheduler.models import Models
from clearline.scheduler.residency import CellState
from clearline.scheduler.seats import Seat, budget_mib, reserve_mib, seats
from clearline.supervised import spawn


@dataclass
class CellLink:
    """The scheduler's side of a cell."""

    id: str
    seat: Seat
    heard_at: float = 0.0  # when it last answered a batch, or was given one at rest
    loading_since: float = 0.0
    peer: Peer | None = None
    hello: Hello | None = None  # from its latest process
    state: CellState | None = None  # while that process is trusted
    overhead_mib: int = 0  # what the process takes with no model
    flights: dict[int, Flight] = field(default_factory=dict)
    sessions: dict[str, tuple[Loaded, int]] = field(default_factory=dict)  # and when each loaded
    down: str | None = None
    unused: bool = False  # its GPU is not one of `gpu.devices`
    pinging: bool = False


class Fleet:
    def __init__(self, context: Context, models: Models, blame: Blame) -> None:
        self.cells: dict[str, CellLink] = {}
        self.surveyed = False
        self._context = context
        self._models = models
        self._blame = blame

    def live(self) -> list[CellState]:
        return [cell.state for cell in self.cells.values() if cell.state]

    def starting(self) -> bool:
        waited_for = (not (c.state or c.down or c.unused) for c in self.cells.values())
        return not self.surveyed or any(waited_for)

    def problems(self) -> list[str]:
        problems = [f"cell {cell.id} {cell.down}" for cell in self.cells.values() if cell.down]
        if problems or self.live():
            return problems
        return ["the cells are starting" if self.starting() else "there is no device to run on"]

    def tend(self, nodes: Sequence[Node]) -> None:
        wanted = dict(seats(self._context.config, nodes))
        for cell in list(self.cells.values()):
            if cell.seat != wanted.get(cell.id):
                self._dismiss(cell, "its node has gone or its settings have changed")
                del self.cells[cell.id]
            elif cell.peer and not cell.down:
                self._watch(cell)
        for name in wanted.keys() - self.cells.keys():
            self.cells[name] = CellLink(name, wanted[name])
            spawn(self._start(self.cells[name]))
        self.surveyed = True

    def revive(self) -> None:
        """Give the cells that stayed down another chance."""
        for cell in list(self.cells.values()):
            if cell.down:
                self._blame.pardon(self.cells.pop(cell.id).id)

    def greet(self, hello: Hello) -> None:
        cell = self.cells.get(hello.cell)
        if not cell or not cell.peer or (cell.hello and cell.hello.started >= hello.started):
            return
        self.recycle(cell, "its process ended")
        cell.hello = hello
        gpu, devices = hello.device.gpu, cell.seat.devices
        cell.unused = bool(gpu and devices and not {gpu.device_id, hello.ordinal} & set(devices))
        if not (cell.down or cell.unused):
            cell.overhead_mib = hello.memory.used_mib
            cell.state = CellState(cell.id, 0, 0, cell.seat.settings.threads)
            self.measure(cell, hello.memory)
            self._context.commits.wake()

    def measure(self, cell: CellLink, memory: Memory) -> None:
        assert cell.state and cell.hello
        config, device = self._context.config, cell.hello.device
        cell.state.budget_mib = budget_mib(config, device, cell.seat.sharers) - cell.overhead_mib
        cell.state.spare_mib = memory.free_mib - reserve_mib(config, device)

    def count_context(self, cell: CellLink, memory: Memory) -> None:
        """A GPU's first session pays for the CUDA context, which no eviction gives back."""
        if cell.seat.gpu and len(cell.sessions) == 1 and not cell.flights:
            held = sum(loaded.steady_mib for loaded, _ in cell.sessions.values())
            cell.overhead_mib = max(0, memory.used_mib - held)
            self.measure(cell, memory)

    def call(self, cell: CellLink, method: str, message: object) -> Awaitable[Any | None]:
        """The cell's answer, or None if its present process is written off before that comes."""
        state, peer = cell.state, cell.peer
        assert state and peer

        async def answer() -> Any | None:
            try:
                reply = await peer.call(method, message)
            except (PeerLost, ClearlineError) as error:
                if cell.state is state:
                    self.recycle(cell, str(error))
                return None
            if cell.state is not state:
                return None
            self.measure(cell, reply.memory)
            return reply

        return answer()

    def recycle(self, cell: CellLink, why: str) -> None:
        """Write off the cell's process. Ray starts the next, which says hello."""
        if not cell.state:
            return
        loading = [self._models.tracked[session.digest] for session in cell.state.loading]
        self._blame.cell_died(cell.id, why, list(cell.flights.values()), loading)
        cell.state, cell.flights, cell.sessions = None, {}, {}
        events = self._context.events
        events.counters["recycles"] += 1
        count = events.counters["recycles"]
        message = f"cell {cell.id} is restarting: {why}"
        events.emit(
            event("executor-recycled", None, message, cell=cell.id, reason=why, recycleCount=count)
        )
        self._keep_down_if_hopeless(cell, why)

    def _keep_down_if_hopeless(self, cell: CellLink, why: str) -> None:
        if self._blame.dies_too_often(cell.id):
            cell.down = f"restarts too often and stays down until `retry`; last time {why}"
            self._dismiss(cell, why)

    def _dismiss(self, cell: CellLink, why: str) -> None:
        self._blame.hand_back(list(cell.flights.values()), why, strike=False)
        cell.state, cell.flights, cell.sessions = None, {}, {}
        if cell.peer:
            cell.peer.stop()
            cell.peer = None

    async def _start(self, cell: CellLink) -> None:
        seat, config = cell.seat, self._context.config
        start = self._context.cluster.start_executor
        cell.peer = await start(cell.id, seat.node, seat.settings, config, gpu=seat.gpu)
        if self.cells.get(cell.id) is cell:
            await self._ping(cell, cell.peer)
        else:
            cell.peer.stop()

    def _watch(self, cell: CellLink) -> None:
        assert cell.peer
        settings, now = self._context.config.scheduler, self._context.stopwatch()
        loading = cell.state and cell.state.loading
        if cell.flights and now - cell.heard_at > settings.batch_timeout_secs:
            self._restart(cell, f"it has not answered a batch for {now - cell.heard_at:.0f} s")
        elif loading and now - cell.loading_since > settings.load_timeout_secs:
            self._restart(cell, "it took too long to load a model")
        elif not cell.pinging:
            spawn(self._ping(cell, cell.peer))

    def _restart(self, cell: CellLink, why: str) -> None:
        self.recycle(cell, why)
        if cell.peer:
            cell.peer.restart()

    async def _ping(self, cell: CellLink, peer: Peer) -> None:
        cell.pinging, state = True, cell.state
        try:
            hello: Hello = await peer.call("hello")
        except PeerLost as error:
            if error.for_good and cell.peer is peer:
                await self._replace(cell, str(error))
            return
        finally:
            cell.pinging = False
        if not cell.hello or cell.hello.started < hello.started:
            self.greet(hello)
        elif state and cell.state is state:
            self.measure(cell, hello.memory)
        elif not (state or cell.state or cell.unused) and cell.hello.started == hello.started:
            peer.restart()  # written off, and yet alive

    async def _replace(self, cell: CellLink, why: str) -> None:
        """Ray has given the actor up, as when it cannot be constructed."""
        if cell.state:
            self.recycle(cell, why)
        else:
            self._blame.cell_died(cell.id, why, (), ())
            self._keep_down_if_hopeless(cell, why)
        cell.peer = None
        await asyncio.sleep(1)
        if self.cells.get(cell.id) is cell and not cell.down:
            await self._start(cell)
