"""The cells: one started for each device, watched, and restarted within bounds."""

import asyncio
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from clearline.errors import ClearlineError
from clearline.messages import Hello
from clearline.scheduler.cells.blame import Blame
from clearline.scheduler.cells.models import Models
from clearline.scheduler.cells.seats import Seat, budget_mib, reserve_mib, seats
from clearline.scheduler.context import Context, Node, Peer, PeerLost
from clearline.scheduler.events import event
from clearline.scheduler.jobs.conclusions import Flight
from clearline.scheduler.planner.residency import CellState, home
from clearline.supervised import spawn
from clearline.work import Loaded, Memory

_PING_SECS = 1.0
_FIRST_PING_PAUSE_SECS = 0.03
_LEAST_SECS_TO_START = 60.0


class _Debt(NamedTuple):
    """Something that a cell owes, and is hung if it goes on owing."""

    what: str
    which: object
    limit_secs: float


@dataclass
class CellLink:
    """The scheduler's side of a cell."""

    id: str
    seat: Seat
    peer: Peer | None = None
    started: int = 0  # names its latest process
    written_off: bool = True  # that process is dead, or as good as
    hello: Hello | None = None  # from the latest process that got so far
    state: CellState | None = None  # while a process is trusted with work
    overhead_mib: int = 0  # what the process takes with no model
    flights: dict[int, Flight] = field(default_factory=dict)
    sessions: dict[str, tuple[Loaded, int]] = field(default_factory=dict)  # and when each loaded
    leases: dict[str, str] = field(default_factory=dict)  # the digest that each holder may call
    down: str | None = None
    unused: bool = False  # its GPU is not one of `gpu.devices`
    keeper: "asyncio.Task[None] | None" = None
    pings_answered: int = 0
    owed_since: dict[_Debt, float] = field(default_factory=dict)


class Fleet:
    def __init__(self, context: Context, models: Models, blame: Blame) -> None:
        self.cells: dict[str, CellLink] = {}
        self.surveyed = False
        self._context = context
        self._models = models
        self._blame = blame

    def live(self) -> list[CellState]:
        return [cell.state for cell in self.cells.values() if cell.state]

    def home(self, digest: str) -> CellLink | None:
        """The cell with the copy that `Models.keep` protects, once that has loaded."""
        state = home(digest, self.live())
        cell = self.cells[state.id] if state else None
        return cell if cell and digest in cell.sessions else None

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
            elif not cell.down:
                self._restart_if_hung(cell)
        for name in sorted(wanted.keys() - self.cells.keys()):
            self._seat(name, wanted[name])
        self.surveyed = True

    def revive(self) -> None:
        """Give the cells that stayed down, and the clients that were barred, another chance."""
        self._blame.lift_bars()
        for cell in list(self.cells.values()):
            if cell.down:
                self._blame.pardon(cell.id)
                self._seat(cell.id, cell.seat)

    def process_started(self, name: str, started: int) -> None:
        """The quickest proof that the one before has died. Ray cannot call the new one just yet."""
        cell = self.cells.get(name)
        if cell and cell.peer and started > cell.started:
            self.recycle(cell, "its process ended")
            if not cell.down:
                cell.started, cell.written_off = started, False
                self._keep(cell)  # a ping to the dead process would take seconds to fail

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
            if reply.memory:
                self.measure(cell, reply.memory)
            return reply

        return answer()

    def recycle(self, cell: CellLink, why: str) -> None:
        """Write off the cell's process, and take back what it owed. Ray starts the next."""
        if cell.written_off:
            return
        sessions = cell.state.loading if cell.state else ()
        loading = [self._models.tracked[session.digest] for session in sessions]
        self._blame.cell_died(
            cell.id, why, list(cell.flights.values()), loading, cell.leases.values()
        )
        self._write_off(cell)
        events = self._context.events
        events.counters["recycles"] += 1
        count = events.counters["recycles"]
        if self._blame.dies_too_often(cell.id):
            cell.down = f"restarts too often and stays down until `retry`; last time {why}"
            self._dismiss(cell, why)
        message = f"cell {cell.id} {cell.down or f'is restarting: {why}'}"
        events.emit(
            event("executor-recycled", None, message, cell=cell.id, reason=why, recycleCount=count)
        )

    def _seat(self, name: str, seat: Seat) -> None:
        self.cells[name] = CellLink(name, seat)
        self._keep(self.cells[name])

    def _keep(self, cell: CellLink) -> None:
        if cell.keeper:
            cell.keeper.cancel()
        cell.keeper = spawn(self._keep_up(cell))

    async def _keep_up(self, cell: CellLink) -> None:
        seat, start = cell.seat, self._context.cluster.start_executor
        pause_secs = _FIRST_PING_PAUSE_SECS
        while not cell.down:
            config = self._context.config
            if not cell.peer:
                cell.peer = await start(cell.id, seat.node, seat.settings, config, gpu=seat.gpu)
            if cell.written_off or cell.state or cell.unused:
                await self._ping(cell, cell.peer)
                await asyncio.sleep(_PING_SECS)
            else:  # it is starting, and a ping that comes too early takes a second to fail
                spawn(self._ping(cell, cell.peer))
                await asyncio.sleep(pause_secs)
                pause_secs *= 1.1

    async def _ping(self, cell: CellLink, peer: Peer) -> None:
        try:
            hello = await peer.call("hello")
        except PeerLost as error:
            if error.for_good and cell.peer is peer:  # as when it cannot be constructed
                self._give_up_actor(cell, str(error))
        else:
            if cell.peer is peer:
                self._hear(cell, peer, hello)

    def _hear(self, cell: CellLink, peer: Peer, hello: Hello) -> None:
        cell.pings_answered += 1
        self.process_started(cell.id, hello.started)
        if cell.down or hello.started < cell.started:
            return
        if cell.written_off:
            peer.restart()  # and yet it is alive
        elif hello.stuck_secs > self._context.config.scheduler.batch_timeout_secs:
            self._replace(cell, f"a run has hung for {hello.stuck_secs:.0f} s")
        elif cell.state:
            self.measure(cell, hello.memory)
        else:
            self._trust(cell, hello)

    def _trust(self, cell: CellLink, hello: Hello) -> None:
        cell.hello = hello
        gpu, devices = hello.device.gpu, cell.seat.devices
        cell.unused = bool(gpu and devices and not {gpu.device_id, hello.ordinal} & set(devices))
        if not cell.unused:
            cell.overhead_mib = hello.memory.used_mib
            cell.state = CellState(cell.id, 0, 0, cell.seat.settings.threads)
            self.measure(cell, hello.memory)
            self._context.commits.wake()

    def _debts(self, cell: CellLink) -> Iterator[_Debt]:
        """Only the oldest batch counts, so that one is not timed while it waits behind others."""
        settings = self._context.config.scheduler
        if cell.flights:
            yield _Debt("answered a batch", min(cell.flights), settings.batch_timeout_secs)
        if cell.state and cell.state.loading:
            for session in cell.state.loading:
                yield _Debt("loaded a model", session.digest, settings.load_timeout_secs)
        elif cell.state:
            limit_secs = settings.batch_timeout_secs + _PING_SECS
            yield _Debt("answered a ping", cell.pings_answered, limit_secs)
        elif not cell.unused:
            limit_secs = max(settings.load_timeout_secs, _LEAST_SECS_TO_START)
            yield _Debt("started", cell.started, limit_secs)

    def _restart_if_hung(self, cell: CellLink) -> None:
        now = self._context.stopwatch()
        cell.owed_since = {debt: cell.owed_since.get(debt, now) for debt in self._debts(cell)}
        for debt, since in cell.owed_since.items():
            if now - since > debt.limit_secs:
                self._replace(cell, f"it has not {debt.what} in {debt.limit_secs:g} s")
                return

    def _replace(self, cell: CellLink, why: str) -> None:
        self._give_up_actor(cell, why)
        self._keep(cell)

    def _give_up_actor(self, cell: CellLink, why: str) -> None:
        cell.written_off = False  # it counts even if no process was ever heard from
        self.recycle(cell, why)
        self._stop_actor(cell)

    def _dismiss(self, cell: CellLink, why: str) -> None:
        self._blame.hand_back(list(cell.flights.values()), why, strike=False)
        self._write_off(cell)
        self._stop_actor(cell)
        if cell.keeper:
            cell.keeper.cancel()

    def _write_off(self, cell: CellLink) -> None:
        cell.written_off, cell.state = True, None
        cell.flights, cell.sessions, cell.leases, cell.owed_since = {}, {}, {}, {}
        self._context.commits.wake()

    @staticmethod
    def _stop_actor(cell: CellLink) -> None:
        if cell.peer:
            cell.peer.stop()
            cell.peer = None
