"""Which old jobs have files in staging or an archive, and having their sources remove them."""

import asyncio
import logging
from collections import defaultdict
from functools import partial

from clearline.errors import ClearlineError
from clearline.ledger import retention
from clearline.ledger.jobs import Job
from clearline.ledger.results import whereabouts
from clearline.scheduler.context import Context
from clearline.scheduler.routing.routes import Routes
from clearline.scheduler.routing.sources import Sources
from clearline.site.config import Route
from clearline.sources.expiry import Expired
from clearline.sources.paths import CAMERA_SUFFIX, as_root
from clearline.states import LEFT_BY_FAULT, UNFINISHED, State

log = logging.getLogger(__name__)

DAY_SECS = 86400

_AT_ONCE = 16  # the source hashes each, on the thread that also serves their route


class Expiry:
    def __init__(self, context: Context, routes: Routes, sources: Sources) -> None:
        self.troubled: set[str] = set()  # routes that are left alone for the rest of the round
        self._context = context
        self._routes = routes
        self._sources = sources

    def is_staged(self, job: Job) -> bool:
        return job.source.kind != "spool" and not job.location and self._has_files(job)

    def is_archived(self, job: Job) -> bool:
        archive = self._pinned(job).completion.archive_dir
        if not (archive and job.location) or job.state == State.QUARANTINED:
            return False
        return job.location.startswith(as_root(archive)) and self._has_files(job)

    def is_owed(self, job: Job) -> bool:
        """Whether it has files that will expire. Only its rows say which those are."""
        archives_expire = self._context.config.retention.archive_days
        return self.is_staged(job) or bool(archives_expire and self.is_archived(job))

    async def expire(self, old: list[Job], days: float) -> None:
        by_route: defaultdict[str, list[Job]] = defaultdict(list)
        for job in old:
            by_route[self._pinned(job).id].append(job)
        for route, found in by_route.items():
            for start in range(0, len(found), _AT_ONCE):
                state = self._routes.get(route)
                if state and state.active and route not in self.troubled:
                    await self._order(state.active.route, found[start : start + _AT_ONCE], days)

    async def _order(self, route: Route, batch: list[Job], days: float) -> None:
        context, needed = self._context, self._staged_in_use(route, batch)
        orders = [self._expired(job) for job in batch if job.location or job.path not in needed]
        if not orders or self._sources.why_unreachable(route):
            return
        call = self._sources.call(route, "expire", route.id, route.root, orders, days * DAY_SECS)
        try:
            done = await asyncio.wait_for(call, context.config.scheduler.batch_timeout_secs)
        except (ClearlineError, TimeoutError) as error:
            self.troubled.add(route.id)
            log.warning("%s: old files stay for now: %s", route.id, str(error) or "no answer")
            return
        expired = [job for job in batch if job.id in done]
        await context.commits.submit(
            partial(retention.note_files_expired, context.db, route.id, expired, context.now_ms())
        )

    def _staged_in_use(self, route: Route, batch: list[Job]) -> set[bytes]:
        """A job that waits for `retry` needs its image for as long as the ledger keeps it."""
        if all(job.location for job in batch):
            return set()
        context = self._context
        since = context.now_ms() - round(context.config.retention.ledger_days * DAY_SECS * 1000)
        numbers = context.generations.numbers(route.id)
        return retention.paths_in_use(context.db, UNFINISHED + LEFT_BY_FAULT, numbers, since)

    def _expired(self, job: Job) -> Expired:
        generation = self._context.generations[job.generation]
        marker = generation.route.marker_suffix
        companions = [CAMERA_SUFFIX, marker] if marker else [CAMERA_SUFFIX]
        return Expired(
            job.id,
            job.inference_id,
            whereabouts(job, generation),
            job.source,
            retention.sidecar_digests(self._context.db, job),
            companions if job.source.kind == "spool" else [],
            job.ended_ms or 0,
        )

    def _has_files(self, job: Job) -> bool:
        """That a source can reach: those of a route that was removed, or changed node, stay."""
        pinned = self._pinned(job)
        state = self._routes.get(pinned.id)
        if not state or state.config.source.node != pinned.source.node:
            return False
        return not retention.files_have_expired(self._context.db, job)

    def _pinned(self, job: Job) -> Route:
        return self._context.generations[job.generation].route
