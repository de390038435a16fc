"""Each route's state: what the site file asks for, what serves, and what its source reports."""

import asyncio
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from clearline.errors import ClearlineError
from clearline.ledger import notes
from clearline.ledger.generations import Generation
from clearline.records import Record
from clearline.scheduler.context import Context
from clearline.site.config import Route


class RouteMemory(Record, frozen=True):
    """The part that outlives the scheduler."""

    generation: int | None = None  # the last to be activated
    launch: str | None = None  # the run of the site in which that was
    previous: int | None = None  # the last with another model, for a rollback
    rejected: str | None = None  # the digest that was rolled back from
    override: bool | None = None  # in place of `enabled`
    paused: bool = False
    root_inode: int | None = None


@dataclass
class RouteState:
    config: Route
    memory: RouteMemory
    active: Generation | None = None
    desired: str | None = None  # the digest that the site file asks for, once that is known
    error: str | None = None  # why that is not the one that serves
    input_at: float = 0.0  # by the stopwatch
    last_sha256: str = ""
    repeats: int = 0  # inputs in a row with the same bytes as the one before

    def record_input(self, sha256: str, now: float) -> None:
        self.repeats = self.repeats + 1 if sha256 == self.last_sha256 else 0
        self.last_sha256, self.input_at = sha256, now

    @property
    def enabled(self) -> bool:
        return self.config.enabled if self.memory.override is None else self.memory.override


class Routes(dict[str, RouteState]):
    def __init__(self, context: Context) -> None:
        self._context = context

    def configure(self, routes: tuple[Route, ...]) -> None:
        earlier = dict(self)
        self.clear()
        for route in routes:
            state = earlier.get(route.id) or RouteState(route, self.memory_of(route.id))
            state.config, state.input_at = route, state.input_at or self._context.stopwatch()
            self[route.id] = state

    def memory_of(self, route: str) -> RouteMemory:
        if route in self:
            return self[route].memory
        return notes.read(self._context.db, f"route/{route}", RouteMemory) or RouteMemory()

    def named(self, route: str) -> RouteState:
        if route not in self:
            raise ClearlineError("NOT_FOUND", f"there is no route {route!r}")
        return self[route]

    def chosen(self, route: str | None) -> list[RouteState]:
        """That route, or all of them."""
        return list(self.values()) if route is None else [self.named(route)]

    def generations(self, route: str | None) -> list[int]:
        """Those of a route that has been removed, too, since it may still have jobs."""
        numbers = self._context.generations.numbers(route)
        if route is not None and not numbers:
            self.named(route)
        return numbers

    def remember(self, state: RouteState, **changes: Any) -> asyncio.Future[None]:
        state.memory = replace(state.memory, **changes)
        return self._context.commits.submit(lambda: self.write(state.config.id, state.memory))

    def write(self, route: str, memory: RouteMemory) -> None:
        notes.write(self._context.db, f"route/{route}", memory)
