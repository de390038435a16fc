"""Who holds a lease on which model, and the share of a cell that such models may take."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, inf

from clearline.bundles.facts import ModelFacts
from clearline.errors import ClearlineError, ModelError
from clearline.executor.leases import REVOKED, Lease
from clearline.scheduler.cells.blame import Blame
from clearline.scheduler.cells.fleet import CellLink, Fleet
from clearline.scheduler.cells.models import PINNED, Models, Tracked
from clearline.scheduler.context import Context, Peer, PeerLost
from clearline.supervised import log, spawn

_TERM_SECS = 10.0


@dataclass
class _Holder:
    model: Tracked
    everywhere: bool
    lapses_at: float = inf


class Leases:
    def __init__(self, context: Context, models: Models, fleet: Fleet, blame: Blame) -> None:
        self._context = context
        self._models = models
        self._fleet = fleet
        self._blame = blame
        self._holders: dict[str, _Holder] = {}

    def __contains__(self, holder: str) -> bool:
        return holder in self._holders

    def admit(self, holder: str, facts: ModelFacts, *, everywhere: bool = False) -> None:
        """Begin, if there is room. A model that failed before gets another chance."""
        self.require_room(facts)
        self._models.unblock(self._models.of(facts))
        self.begin(holder, facts, everywhere=everywhere)

    def begin(self, holder: str, facts: ModelFacts, *, everywhere: bool = False) -> None:
        self._holders[holder] = _Holder(self._models.of(facts), everywhere)
        self._models.keep(facts, holder, everywhere=everywhere)

    def renew(self, holder: str) -> None:
        """From now on it lapses unless it is renewed again, so a holder that dies loses it."""
        self._holders[holder].lapses_at = self._context.stopwatch() + _TERM_SECS

    def end(self, holder: str) -> None:
        if ended := self._holders.pop(holder, None):
            self._models.release(ended.model.facts.digest, holder)
            for cell in self._fleet.cells.values():
                if cell.leases.pop(holder, None) and cell.peer:
                    spawn(_revoke(cell.peer, holder))

    async def grant(self, holder: str) -> list[Lease]:
        """A lease on each cell that keeps the model for this holder. Empty while it is loading."""
        if not (held := self._holders.get(holder)):
            raise ClearlineError(REVOKED, f"{holder} has lost its lease")
        if blocked := held.model.blocked:
            raise ModelError(blocked.code, blocked.message)
        digest = held.model.facts.digest
        if barred_secs := self._blame.barred_secs(digest):
            raise ModelError(
                "LEASE_REFUSED",
                f"cells keep dying while clients call {held.model.facts.id}; "
                f"try again in {ceil(barred_secs)} s, or after `retry`",
            )
        cells = self._fleet.cells.values() if held.everywhere else [self._fleet.home(digest)]
        leases = await asyncio.gather(*(_grant(cell, holder, digest) for cell in cells if cell))
        return [lease for lease in leases if lease]

    def require_room(self, facts: ModelFacts) -> None:
        """Any of these models may come to be in any cell, so they must fit the smallest's share."""
        settings, cells = self._context.config.scheduler, self._fleet.live()
        models = {held.model.facts.digest: held.model for held in self._holders.values()}
        models[facts.digest] = self._models.of(facts)
        needs = [model.price.need_mib for model in models.values() if PINNED not in model.keepers]
        percent = settings.leased_memory_percent
        share_mib = min((cell.budget_mib * percent // 100 for cell in cells), default=inf)
        places = (settings.max_resident_models or inf) * percent / 100
        if sum(needs) > share_mib:
            excess = f"{sum(needs)} MiB, and may have {share_mib}"
        elif len(needs) > places:
            excess = f"{len(needs)} of maxResidentModels' places, and may have {int(places)}"
        else:
            return
        raise ModelError(
            "LEASE_REFUSED",
            f"with {facts.id}, clients' models would take {excess}; "
            "unload one, or raise scheduler.leasedMemoryPercent",
        )

    def end_lapsed(self) -> None:
        for holder, held in list(self._holders.items()):
            if held.lapses_at < self._context.stopwatch():
                log.warning("%s has gone silent, and loses its lease", holder)
                self.end(holder)


async def _grant(cell: CellLink, holder: str, digest: str) -> Lease | None:
    peer, hello, session = cell.peer, cell.hello, cell.sessions.get(digest)
    if not (peer and hello and session):
        return None
    loaded, _ = session
    cell.leases[holder] = digest
    try:
        await peer.call("grant", hello.started, holder, digest)
    except (PeerLost, ClearlineError):
        return None
    return Lease(holder, peer.name, cell.seat.settings.threads, loaded)


async def _revoke(peer: Peer, holder: str) -> None:
    with suppress(PeerLost):  # its leases have gone with its process
        await peer.call("revoke", holder)
