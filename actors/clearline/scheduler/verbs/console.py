"""What only the console asks for."""

import asyncio
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from clearline.errors import ClearlineError
from clearline.ledger import jobs, results
from clearline.ledger.database import Database, read_ledger, transaction
from clearline.ledger.search import Found, Search, search
from clearline.ledger.trend import Interval, trend
from clearline.messages import FileWork
from clearline.scheduler.cells.fleet import CellLink
from clearline.scheduler.monitoring.console_views import (
    DeviceView,
    ImageAddress,
    Overview,
    Resident,
    RouteActivity,
)
from clearline.scheduler.routing.routes import RouteState
from clearline.scheduler.verbs.reports import ReportVerbs
from clearline.states import UNDECIDED

T = TypeVar("T")


class ConsoleVerbs(ReportVerbs):
    def overview(self) -> Overview:
        routes = self._site.routes
        names = {
            state.active.facts.digest: state.active.route.model
            for state in routes.values()
            if state.active
        }
        return Overview(
            self._context.now_ms(),
            self.status(),
            sum(count for _, _, count in jobs.tallies(self._db, UNDECIDED)),
            {route: self._activity(state) for route, state in routes.items()},
            [self._device(c, names) for c in self._site.fleet.cells.values() if not c.unused],
        )

    async def trend(self, span_secs: int) -> list[Interval]:
        return await self._aside(lambda db: trend(db, self._context.now_ms(), span_secs * 1000))

    async def search(self, asked: Search) -> Found:
        return await self._aside(lambda db: search(db, asked))

    def image_address(self, inference_id: str) -> ImageAddress:
        job = jobs.required(self._db, inference_id)
        generation = self._context.generations[job.generation]
        route = generation.route
        host = self._site.sources.host(route)
        if not (host and host.peer):
            raise ClearlineError("SOURCE_UNAVAILABLE", f"no source serves route {route.id} now")
        path = Path(os.fsdecode(results.whereabouts(job, generation)))
        # A source reads each directory on a thread of its own, so a hung archive costs no job.
        known = (route.completion.archive_dir, route.completion.failed_dir, route.root)
        directory = next((each for each in known if each in path.parents), None) or path.parent
        return ImageAddress(
            host.peer.name,
            directory,
            FileWork(os.fsencode(path.relative_to(directory)), job.source.bytes, job.source.sha256),
            upright=generation.facts.transform.get("exifOrientation") != "ignore",
        )

    async def _aside(self, look: Callable[[Database], T]) -> T:
        """On another thread and connection, so that no pass waits for it."""

        def read() -> T:
            with closing(read_ledger(self.config.paths.ledger)) as db, transaction(db):
                return look(db)

        return await asyncio.to_thread(read)

    def _device(self, cell: CellLink, names: dict[str, str]) -> DeviceView:
        state, gpu = cell.state, cell.hello and cell.hello.device.gpu
        kind = gpu.class_ if gpu else "GPU" if cell.seat.gpu else "CPU"
        if not state:
            return DeviceView(cell.id, kind, cell.down or "is starting", 0, 0, [])
        residents = [
            Resident(
                names.get(digest) or self._site.models.tracked[digest].facts.id,
                session.mib,
                loading=session.is_loading,
            )
            for digest, session in state.sessions.items()
        ]
        return DeviceView(cell.id, kind, None, state.budget_mib, state.items, residents)

    def _activity(self, state: RouteState) -> RouteActivity:
        model = (state.active.route if state.active else state.config).model
        input_at = self._context.clock() - (self._context.stopwatch() - state.input_at)
        return RouteActivity(model, round(input_at * 1000) if state.last_sha256 else None)
