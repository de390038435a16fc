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
        files = [self._file_of(stored) for stored in past]  # now, while no job can be pruned
        models, owner = self._site.models, f"replay {secrets.token_hex(4)}"
        models.keep(model.facts, owner)
        try:
            await models.resident(model.facts, self.config.scheduler.load_timeout_secs)
            outcomes = await self._run(route, model.facts.digest, files)
        finally:
            models.release(model.facts.digest, owner)
        return [_compared(stored, outcome) for stored, outcome in zip(past, outcomes, strict=True)]

    async def _stage(self, name: str) -> "Model":
        """One of the site's models, or a bundle's path."""
        catalog = self._site.catalog
        entry = (
            ModelEntry(id="replay", uri=name) if os.path.isabs(name) else catalog.named(name).entry
        )
        return await asyncio.to_thread(stage_for_site, catalog.cache, entry, self.config)

    def _decided(self, wanted: ResultFilter, after: int) -> list[StoredResult]:
        while True:
            page = results.page(self._db, self._context.generations, wanted, after, _PAGE)
            decided = [stored for stored in page.results if not stored.result.error]
            if decided or not page.results:
                return decided
            after = page.cursor

    def _file_of(self, stored: StoredResult) -> FileWork:
        job = jobs.required(self._db, stored.result.inference_id)
        place = results.whereabouts(job, self._context.generations[job.generation])
        return FileWork(place, job.source.bytes, job.source.sha256)

    async def _run(self, route: Route, digest: str, files: list[FileWork]) -> list[Outcome]:
        fleet = self._site.fleet
        if (cell := fleet.home(digest)) and cell.hello:
            remote = self._site.sources.reader_for(route, cell.seat.node)
            part = RouteWork(Path("/"), remote, route.decision_rules, files)
            if reply := await fleet.call(cell, "run", Dispatch(cell.hello.started, digest, [part])):
                return list(reply.outcomes)
        raise ClearlineError("OPERATION_FAILED", "the cell restarted during the replay")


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
