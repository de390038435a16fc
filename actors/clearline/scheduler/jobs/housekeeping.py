"""Slow chores: letting go of what the site no longer needs, and measuring what it keeps."""

import asyncio
import logging
import math
import os
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from clearline.errors import ClearlineError
from clearline.ledger import jobs, notes, retention
from clearline.ledger.database import read_ledger
from clearline.ledger.jobs import Job
from clearline.scheduler.context import Context
from clearline.scheduler.jobs.expiry import DAY_SECS, Expiry
from clearline.scheduler.routing.catalog import Catalog
from clearline.scheduler.routing.routes import Routes
from clearline.scheduler.routing.sources import Sources

log = logging.getLogger(__name__)

_MOST_REST_SECS = 600
_STEP_JOBS = 128
_BETWEEN_STEPS_SECS = 0.005


class Housekeeping:
    def __init__(
        self, context: Context, catalog: Catalog, routes: Routes, sources: Sources
    ) -> None:
        self.cache_bytes = self.staging_bytes = self.cached_bundles = 0
        self._context = context
        self._catalog = catalog
        self._routes = routes
        self._expiry = Expiry(context, routes, sources)
        self._cursors: Counter[str] = Counter()  # how far each chore has got through the results
        self._start_over_at = 0.0

    @property
    def ledger_bytes(self) -> int:
        ledger = self._context.config.paths.ledger
        return _size_of([ledger, f"{ledger}-wal"])

    async def run(self) -> None:
        while True:
            await self.prune()
            try:
                await self._catalog.collect()
                await asyncio.to_thread(self._measure)
            except (OSError, ClearlineError) as error:
                log.warning("the model cache is not tidied: %s", error)
            await asyncio.sleep(min(_MOST_REST_SECS, max(1, self._shortest_secs() / 10)))

    async def prune(self) -> None:
        """Files first, since only their jobs' rows know them."""
        context, expiry, days = self._context, self._expiry, self._context.config.retention
        # A round goes on from the last. What had to stay is looked at again once a day.
        starting_over = context.stopwatch() >= self._start_over_at
        if starting_over:
            self._start_over_at = context.stopwatch() + min(DAY_SECS, self._shortest_secs())
            self._cursors.clear()
        expiry.troubled.clear()
        async for old in self._older_than(days.staging_days, "staging"):
            await expiry.expire([job for job in old if expiry.is_staged(job)], days.staging_days)
        if archive_days := days.archive_days:
            async for old in self._older_than(archive_days, "archive"):
                await expiry.expire([job for job in old if expiry.is_archived(job)], archive_days)
        async for old in self._older_than(days.ledger_days, "ledger"):
            if unneeded := [job for job in old if self._is_unneeded(job)]:
                await context.commits.submit(partial(self._prune_jobs, unneeded))
        if starting_over:
            await self._prune_generations()

    async def _older_than(self, days: float, chore: str) -> AsyncIterator[list[Job]]:
        """A few at a time, with the scheduler's own work in between."""
        context = self._context
        moment = context.now_ms() - round(days * DAY_SECS * 1000)
        while not context.stopping and (
            window := retention.ended_before(
                context.db, moment, context.now_ms(), self._cursors[chore], _STEP_JOBS
            )
        ):
            self._cursors[chore] = window.cursor
            yield window.jobs
            await asyncio.sleep(_BETWEEN_STEPS_SECS)

    def _is_unneeded(self, job: Job) -> bool:
        route = self._context.generations[job.generation].route.id
        in_spool = job.source.kind == "spool" and retention.is_in_spool(
            self._context.db, route, job
        )
        return not in_spool and not self._expiry.is_owed(job)

    def _prune_jobs(self, chosen: list[Job]) -> None:
        """An image may have arrived again since they were chosen, and its job is then another."""
        db, generations = self._context.db, self._context.generations
        unchanged = set(chosen).intersection(jobs.numbered(db, (job.id for job in chosen)))
        retention.prune(db, [(job, generations[job.generation]) for job in unchanged])

    async def _prune_generations(self) -> None:
        context = self._context
        await context.commits.submit(self._forget_removed_routes)
        if unused := self._unused_generations():
            unused -= await asyncio.to_thread(self._generations_with_results)
        await context.commits.submit(
            lambda: retention.prune_generations(context.db, unused & self._unused_generations())
        )
        await context.commits.submit(self._forget_models)

    def _forget_removed_routes(self) -> None:
        db = self._context.db
        needed = retention.routes_with_jobs(db) | self._routes.keys()
        for route in self._noted("route/") - needed:
            notes.write(db, f"route/{route}", None)

    def _forget_models(self) -> None:
        generations = self._context.generations
        needed = {generations[number].facts.digest for number in generations.numbers()}
        needed |= {each.facts.digest for each in self._catalog.listings.values() if each.facts}
        for digest in self._noted("model/") - needed:
            notes.write(self._context.db, f"model/{digest}", None)

    def _unused_generations(self) -> set[int]:
        memories = [self._routes.memory_of(route) for route in self._noted("route/")]
        remembered = {n for memory in memories for n in (memory.generation, memory.previous)}
        return retention.jobless_generations(self._context.db) - remembered

    def _generations_with_results(self) -> set[int]:
        with closing(read_ledger(self._context.config.paths.ledger)) as db:
            return retention.generations_with_results(db)

    def _noted(self, prefix: str) -> set[str]:
        return {key.removeprefix(prefix) for key in notes.starting(self._context.db, prefix)}

    def _shortest_secs(self) -> float:
        days = self._context.config.retention
        return DAY_SECS * min(days.ledger_days, days.staging_days, days.archive_days or math.inf)

    def _measure(self) -> None:
        paths = self._context.config.paths
        self.cached_bundles = len(self._catalog.cache.digests())
        self.cache_bytes = _size_of(_files_below(paths.cache))
        self.staging_bytes = _size_of(_files_below(paths.staged))


def _files_below(directory: Path) -> Iterable[str]:
    return (f"{parent}/{name}" for parent, _, names in os.walk(directory) for name in names)


def _size_of(files: Iterable[Path | str]) -> int:
    total = 0
    for file in files:
        with suppress(OSError):
            total += os.lstat(file).st_size
    return total
