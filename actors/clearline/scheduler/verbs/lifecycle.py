"""Starting, reloading, backing up and stopping a site."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from clearline import views
from clearline.errors import ClearlineError, UsageError
from clearline.ledger import jobs, notes, results
from clearline.ledger.backup import back_up
from clearline.scheduler.cells.seats import require_a_device, uses_gpus
from clearline.scheduler.monitoring.idleness import Idleness
from clearline.scheduler.scheduler import Scheduler
from clearline.scheduler.verbs.bus import BusVerbs
from clearline.scheduler.verbs.jobs import JobVerbs
from clearline.scheduler.verbs.models import ModelVerbs
from clearline.scheduler.verbs.reports import ReportVerbs
from clearline.site.config import SiteConfig
from clearline.site.loading import load_site
from clearline.states import UNDECIDED
from clearline.supervised import spawn

_MOST_DRAINING_SECS = 30


class LifecycleVerbs(ReportVerbs, JobVerbs, ModelVerbs, BusVerbs):
    _opened: "asyncio.Task[None]"

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._closed: asyncio.Task[None] | None = None
        self._reloading = asyncio.Lock()
        self._idleness = Idleness(scheduler)

    def open(self, *, resumed: bool) -> None:
        self._site.start(resumed=resumed)
        self._connect_bus()
        self._opened = spawn(self._come_up())

    async def ready(self) -> views.Status:
        """Returns once every model serves or has failed."""
        await asyncio.shield(self._opened)
        return self.status()

    async def reload(self, config: SiteConfig | None = None) -> views.Reloaded:
        """Apply the site file as it is now. Jobs that are accepted keep their generation."""
        context, site = self._context, self._site
        async with self._reloading:
            config = config or await self._read_site_file()
            if (config.name, config.paths) != (self.config.name, self.config.paths):
                raise UsageError(
                    "IMMUTABLE_PATH_CHANGED", "`name` and `paths` change only by a restart"
                )
            if not context.launch.address:  # on a cluster, a node with a GPU may yet join
                has_gpu = any(node.gpus for node in await context.cluster.nodes())
                require_a_device(config, uses_gpus(config) and has_gpu)
            launch = replace(context.launch, config=config)
            await context.commits.submit(lambda: notes.write(self._db, "launch", launch))
            before, old_bus = self._serving(), self.config.bus
            context.launch = launch
            site.catalog.apply()
            if context.bus and config.bus == old_bus:
                context.bus.routes_changed()
            else:
                await self._replace_bus()
            await site.survey()
            await self._until_at_rest()
            collected = await site.catalog.collect()
            return views.Reloaded(self._switched_since(before), collected, self._model_views())

    async def progress(self) -> views.Progress:
        """How far the work that is there has got."""
        counters, first = self._context.events.counters, self._context.launch.after_result
        idle = self._opened.done() and not self._idleness.can_advance()
        if idle:  # and it stays so while the sources confirm that they have nothing more
            seen = counters["discovered"], counters["completed"]
            self._site.health.hold_intake_if_full()
            await self._site.sources.refresh()
            unchanged = seen == (counters["discovered"], counters["completed"])
            idle = (
                unchanged
                and not self._idleness.can_advance()
                and not self._site.sources.searching()
            )
        counts = jobs.counts(self._db)
        return views.Progress(
            decided=results.newest_cursor(self._db) - first,
            undecided=sum(counts[state] for state in UNDECIDED),
            idle=idle,
            outcomes=results.outcomes_after(self._db, first) if idle else {},
            left=list(self._idleness.work_left()) if idle else [],
        )

    async def backup(self, target: Path) -> None:
        """On a connection of its own, so that the site works on meanwhile."""
        await asyncio.to_thread(back_up, self.config.paths.ledger, target)

    async def stop(self) -> None:
        """Take nothing new, and finish what is in flight. The rest waits in the ledger."""
        self._closed = self._closed or spawn(self._drain())
        await asyncio.shield(self._closed)

    async def _come_up(self) -> None:
        site = self._site
        await self._until_at_rest()
        await self._until(site.sources.all_heard_from, self.config.discovery.root_timeout_secs)
        await self._until(lambda: not (self._context.bus and self._context.bus.is_connecting()))
        site.health.armed = True
        spawn(site.housekeeping.run())

    async def _drain(self) -> None:
        self._context.stopping = True
        self._site.sources.tend()
        await self._until(lambda: not self._idleness.can_advance(), _MOST_DRAINING_SECS)
        if bus := self._context.bus:
            await bus.stop()

    async def _read_site_file(self) -> SiteConfig:
        try:
            return await asyncio.to_thread(load_site, Path(self._context.launch.site_file))
        except ClearlineError as error:
            raise ClearlineError("RELOAD_FAILED", str(error)) from None

    def _connect_bus(self) -> None:
        self._context.bus = None
        if self.config.bus:
            from clearline.bus.service import BusService

            self._context.bus = BusService(self.config.bus, self)
            self._context.bus.start()

    async def _replace_bus(self) -> None:
        if self._context.bus:
            await self._context.bus.stop()  # it still encodes, so no result misses the outbox
        self._connect_bus()
