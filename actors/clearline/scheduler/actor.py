"""The scheduler actor: a shell that Ray can call, and restart."""

import asyncio
import inspect
import random
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from clearline.errors import ClearlineError
from clearline.files import locked
from clearline.ledger import intake, jobs, notes, results, retention
from clearline.ledger.database import open_ledger, refuse_network_share
from clearline.ledger.generations import Generations
from clearline.messages import Admit
from clearline.scheduler.cluster import RayCluster
from clearline.scheduler.commits import Commits
from clearline.scheduler.context import Context, Launch
from clearline.scheduler.crashes import CrashWatch
from clearline.scheduler.events import Events
from clearline.scheduler.monitoring.metrics import export_metrics
from clearline.scheduler.scheduler import Scheduler
from clearline.scheduler.verbs import Verbs
from clearline.site.whereabouts import Whereabouts
from clearline.supervised import become_actor
from clearline.views import Event

_LOCK_TRIES = 50


class SchedulerActor:
    def __init__(self, name: str, launch: Launch) -> None:
        become_actor()
        self._name = name
        self._resources = ExitStack()
        self._refusal: ClearlineError | None = None
        try:
            CrashWatch(launch).begin_life()
            self._start(launch)
        except ClearlineError as error:
            self._refusal = error  # for whoever launched the site to hear

    def __repr__(self) -> str:
        return self._name

    async def check(self) -> None:
        if self._refusal:
            raise self._refusal

    async def verb(self, name: str, *arguments: object) -> Any:
        if self._refusal and name == "stop":
            return None
        await self.check()
        answer = getattr(self._verbs, name)(*arguments)
        return await answer if inspect.isawaitable(answer) else answer

    async def cell_started(self, cell: str, started: int) -> None:
        self._site.fleet.process_started(cell, started)

    async def source_started(self, source: str) -> None:
        self._site.sources.started(source)

    async def admit(self, message: Admit) -> list[str | None]:
        return await self._site.intake.admit(message)

    async def known_files(self, route: str) -> list[tuple[bytes, str, str, str | None]]:
        return intake.known_files(self._db, route)

    async def knows_evidence(self, inference_id: str, sha256: str, written_at_ms: int) -> bool:
        known = results.knows_evidence(self._db, inference_id, sha256)
        return known or retention.was_pruned(self._db, written_at_ms)

    async def shared_paths(self, route: str) -> list[bytes]:
        return jobs.shared_paths(self._db, self._site.context.generations.numbers(route))

    async def cached_bundles(self) -> list[str]:
        return await asyncio.to_thread(self._site.catalog.cache.digests)

    async def bundle_hashes(self, digest: str) -> dict[str, str]:
        return await asyncio.to_thread(self._site.catalog.cache.hashes, digest)

    async def bundle_chunk(self, digest: str, name: str, offset: int) -> bytes:
        return await asyncio.to_thread(self._site.catalog.cache.chunk, digest, name, offset)

    def _start(self, launch: Launch) -> None:
        paths = launch.config.paths
        self._own(paths.ledger)
        self._db = db = open_ledger(paths.ledger)
        earlier = notes.read(db, "launch", Launch)
        if earlier and earlier.id == launch.id:
            launch, resumed = earlier, True
        else:
            launch, resumed = replace(launch, after_result=results.newest_cursor(db)), False
        Whereabouts.of(Path(launch.site_file), launch.config, launch.address).record()
        epoch = (notes.read(db, "epoch", int) or 0) + 1
        commits = Commits(db)
        commits.submit(lambda: notes.write(db, "launch", launch))
        commits.submit(lambda: notes.write(db, "epoch", epoch))
        context = Context(
            launch=launch,
            epoch=epoch,
            db=db,
            generations=Generations(db),
            commits=commits,
            events=Events(self._notify),
            cluster=RayCluster(launch.config.name, epoch),
            clock=time.time,
            stopwatch=time.monotonic,
            random=random.Random(),
        )
        self._site = Scheduler(context)
        self._verbs = Verbs(self._site)
        export_metrics(self._site)
        self._verbs.open(resumed=resumed)

    def _own(self, ledger: Path) -> None:
        """One scheduler for a ledger. The one before may take a moment to die."""
        refuse_network_share(ledger)
        try:
            ledger.parent.mkdir(parents=True, exist_ok=True)
            for _ in range(_LOCK_TRIES):
                try:
                    return self._resources.enter_context(
                        locked(ledger.with_suffix(".lock"), wait=False)
                    )
                except BlockingIOError:
                    time.sleep(0.05)
        except OSError as error:
            raise ClearlineError(
                "LEDGER_UNUSABLE", f"cannot use {ledger.parent}: {error.strerror}"
            ) from None
        raise ClearlineError("STATE_LOCKED", f"another site is using {ledger}")

    def _notify(self, event: Event) -> None:
        if bus := self._site.context.bus:
            bus.notify(event)
