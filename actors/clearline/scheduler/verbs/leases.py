"""Models that clients hold, and the cells that they may call directly."""

import asyncio

from clearline.errors import ModelError
from clearline.executor.leases import Lease, StagedModel
from clearline.scheduler.verbs.base import VerbGroup
from clearline.views import HeldModel

_POLL_SECS = 0.02


class LeaseVerbs(VerbGroup):
    """A bundle is a handle, or an address on the scheduler's machine."""

    async def stage_model(self, bundle: str | int) -> StagedModel:
        _, facts = await self._site.holds.find(bundle)
        return StagedModel(facts.digest, self._site.catalog.cache.root)

    async def hold_model(self, bundle: str | int, digest: str | None = None) -> HeldModel:
        """Keep it resident until `unload_model`."""
        held = await self._site.holds.hold(*await self._site.holds.find(bundle, digest))
        return HeldModel(held.handle, held.facts.id, held.facts.version, held.facts.digest)

    async def lease_model(self, handle: int, patience_secs: float | None = None) -> Lease:
        patience_secs = patience_secs or self.config.scheduler.load_timeout_secs
        give_up = self._context.stopwatch() + patience_secs
        while not (leases := await self._site.leases.grant(self._site.holds[handle].holder)):
            if self._context.stopwatch() > give_up:
                raise ModelError("MODEL_NOT_RESIDENT", f"no cell has handle {handle} loaded now")
            await asyncio.sleep(_POLL_SECS)
        return leases[0]

    async def lease_cells(self, holder: str, bundle: str, digest: str) -> list[Lease]:
        """Have it loaded in every cell for as long as this is asked again. Gives those ready."""
        if holder not in self._site.leases:
            _, facts = await self._site.holds.find(bundle, digest)
            self._site.leases.admit(holder, facts, everywhere=True)
        self._site.leases.renew(holder)
        return await self._site.leases.grant(holder)

    def end_lease(self, holder: str) -> None:
        self._site.leases.end(holder)
