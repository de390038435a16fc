"""Models that clients hold, and the cells that they may call directly."""

import asyncio

from clearline.errors import ModelError
from clearline.executor.leases import Lease, StagedModel
from clearline.scheduler.clients.holds import Holds
from clearline.scheduler.clients.leases import Leases
from clearline.scheduler.scheduler import Scheduler
from clearline.scheduler.verbs.base import VerbGroup
from clearline.views import HeldModel

_POLL_SECS = 0.02


class LeaseVerbs(VerbGroup):
    """A bundle is a handle, or an address on the scheduler's machine."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._leases = Leases(scheduler)
        self._holds = Holds(scheduler, self._leases)

    async def stage_model(self, bundle: str | int) -> StagedModel:
        _, facts = await self._holds.find(bundle)
        return StagedModel(facts.digest, self._site.catalog.cache.root)

    async def hold_model(self, bundle: str | int, digest: str | None = None) -> HeldModel:
        """Keep it resident until `unload_model`."""
        held = await self._holds.hold(*await self._holds.find(bundle, digest))
        return HeldModel(held.handle, held.facts.id, held.facts.version, held.facts.digest)

    async def lease_model(self, handle: int, patience_secs: float | None = None) -> Lease:
        patience_secs = patience_secs or self.config.scheduler.load_timeout_secs
        give_up = self._context.stopwatch() + patience_secs
        while not (leases := await self._leases.grant(self._holds[handle].holder)):
            if self._context.stopwatch() > give_up:
                raise ModelError("MODEL_NOT_RESIDENT", f"no cell has handle {handle} loaded now")
            await asyncio.sleep(_POLL_SECS)
        return leases[0]

    async def lease_cells(self, holder: str, bundle: str, digest: str) -> list[Lease]:
        """Have it loaded in every cell for as long as this is asked again. Gives those ready."""
        if holder not in self._leases:
            _, facts = await self._holds.find(bundle, digest)
            self._leases.admit(holder, facts, everywhere=True)
        self._leases.renew(holder)
        return await self._leases.grant(holder)

    def end_lease(self, holder: str) -> None:
        self._leases.end(holder)
