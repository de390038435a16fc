"""Past images through another model. Nothing is recorded, published or moved."""

import asyncio
import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING

from clearline.bundles.fitness import check_route, stage_for_site
from clearline.errors import ClearlineError
from clearline.ledger import jobs, results
from clearline.ledger.results import ResultFilter, StoredResult
from clearline.messages import Dispatch, FileWork, RouteWork
from clearline.scheduler.cells.fleet import CellLink
from clearline.scheduler.verbs.base import VerbGroup
from clearline.site.config import ModelEntry, Route
from clearline.views import Replayed
from clearline.work import Answer, Outcome

if TYPE_CHECKING:
    from clearline.bundles.model import Model

_PAGE = 32  # small, so that inspection never waits long behind it


class ReplayVerbs(VerbGroup):
    async def replay(self, wanted: ResultFilter, name: str, after: int) -> list[Replayed]:
        """The next images that were decided after that cursor; none at the end."""
        route = self._site.routes.named(wanted.route or "").config
        model = await self._stage(name)
        check_route(route, model)
        if not (past := self._decided(wanted, after)):
            return []
        models, owner = self._site.models, f"replay {secrets.token_hex(4)}"
        models.keep(model.facts, owner)
        try:
            await models.resident(model.facts, self.config.scheduler.load_timeout_secs)
            outcomes = await self._run(route, model.facts.digest, past)
        finally:
            models.release(model.facts.digest, owner)
        return [_compared(stored, outcome) for stored, outcome in zip(past, outcomes, strict=True)]

    async def _stage(self, name: str) -> "Model":
        listed = self.config.models_named(name)
        if len(listed) > 1:
            raise ClearlineError("BAD_ARGS", f"{name} has several versions; write {name}@VERSION")
        if not listed and not os.path.isabs(name):
            raise ClearlineError("NOT_FOUND", f"{name!r} is neither a model of the site nor a file")
        entry = listed[0] if listed else ModelEntry(id="replay", uri=name)
        return await asyncio.to_thread(stage_for_site, self._site.catalog.cache, entry, self.config)

    def _decided(self, wanted: ResultFilter, after: int) -> list[StoredResult]:
        while True:
            page = results.page(self._db, self._context.generations, wanted, after, _PAGE)
            decided = [stored for stored in page.results if not stored.result.error]
            if decided or not page.results:
                return decided
            after = page.cursor

    async def _run(self, route: Route, digest: str, past: list[StoredResult]) -> list[Outcome]:
        fleet = self._site.fleet
        cell = next((cell for cell in fleet.cells.values() if digest in cell.sessions), None)
        if cell and cell.hello:
            parts = [self._part(route, cell, stored) for stored in past]
            if reply := await fleet.call(cell, "run", Dispatch(cell.hello.started, digest, parts)):
                return list(reply.outcomes)
        raise ClearlineError("OPERATION_FAILED", "the cell restarted during the replay")

    def _part(self, route: Route, cell: CellLink, stored: StoredResult) -> RouteWork:
        job = jobs.named(self._db, stored.result.inference_id)
        assert job
        place = results.whereabouts(job, self._context.generations[job.generation])
        remote = self._site.sources.reader_for(route, cell.seat.node)
        file = FileWork(place, job.source.bytes, job.source.sha256)
        return RouteWork(Path("/"), remote, route.decision_rules, [file])


def _compared(stored: StoredResult, outcome: Outcome) -> Replayed:
    result = stored.result
    after = outcome.decision if isinstance(outcome, Answer) else None
    return Replayed(
        stored.cursor,
        result.inference_id,
        result.source.relative_path,
        before=result.decision,
        after=after,
        changed=after is not None and after.outcome != result.decision.outcome,
        skipped=None if after else str(outcome),
    )
