"""Who holds a lease on which model, and the share of a cell that such models may take."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from clearline.bundles.facts import ModelFacts
from clearline.errors import ClearlineError, ModelError
from clearline.executor.leases import REVOKED, Lease
from clearline.scheduler.cells.fleet import CellLink
from clearline.scheduler.cells.models import PINNED, Tracked
from clearline.scheduler.context import Peer, PeerLost
from clearline.scheduler.scheduler import Scheduler
from clearline.supervised import log, spawn

_TERM_SECS = 10.0


@dataclass
class _Holder:
    model: Tracked
    everywhere: bool
    lapses_at: float = inf


class Leases:
    def __init__(self, site: Scheduler) -> None:
        self._site = site
        self._context = site.context
        self._holders: dict[str, _Holder] = {}
        site.on_heartbeat.append(self._end_lapsed)

    def __contains__(self, holder: str) -> bool:
        return holder in self._holders

    def admit(self, holder: str, facts: ModelFacts, *, everywhere: bool = False) -> None:
        """Begin, if there is room. A model that failed before gets another chance."""
        self.require_room(facts)
        self._site.models.unblock(self._site.models.of(facts))
        self.begin(holder, facts, everywhere=everywhere)

    def begin(self, holder: str, facts: ModelFacts, *, everywhere: bool = False) -> None:
        self._holders[holder] = _Holder(self._site.models.of(facts), everywhere)
        self._site.models.keep(facts, holder, everywhere=everywhere)

    def renew(self, holder: str) -> None:
        """From now on it lapses unless it is renewed again, so a holder that dies loses it."""
        self._holders[holder].lapses_at = self._context.stopwatch() + _TERM_SECS

    def end(self, holder: str) -> None:
        if ended := self._holders.pop(holder, None):
            self._site.models.release(ended.model.facts.digest, holder)
            for cell in self._site.fleet.cells.values():
                if cell.peer and cell.state:
                    spawn(_revoke(cell.peer, holder))

    async def grant(self, holder: str) -> list[Lease]:
        """A lease on each cell that keeps the model for this holder. None while it is loading."""
        if not (held := self._holders.get(holder)):
            raise ClearlineError(REVOKED, f"{holder} has lost its lease")
        if blocked := held.model.blocked:
            raise ModelError(blocked.code, blocked.message)
        digest, site = held.model.facts.digest, self._site
        cells = site.fleet.cells.values() if held.everywhere else [site.loads.home(digest)]
        leases = await asyncio.gather(*(_grant(cell, holder, digest) for cell in cells if cell))
        return [lease for lease in leases if lease]

    def require_room(self, facts: ModelFacts) -> None:
        """Any of these models may come to be in any cell, so they must fit the smallest's share."""
        settings, cells = self._context.config.scheduler, self._site.fleet.live()
        models = {held.model.facts.digest: held.model for held in self._holders.values()}
        models[facts.digest] = self._site.models.of(facts)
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

    def _end_lapsed(self) -> None:
        for holder, held in list(self._holders.items()):
            if held.lapses_at < self._context.stopwatch():
                log.warning("%s has gone silent, and loses its lease", holder)
                self.end(holder)


async def _grant(cell: CellLink, holder: str, digest: str) -> Lease | None:
    peer, hello, session = cell.peer, cell.hello, cell.sessions.get(digest)
    if not (peer and hello and session):
        return None
    loaded, _ = session
    try:
        await peer.call("grant", hello.started, holder, digest)
    except (PeerLost, ClearlineError):
        return None
    return Lease(holder, peer.name, cell.seat.settings.threads, loaded)


async def _revoke(peer: Peer, holder: str) -> None:
    with suppress(PeerLost):  # its leases have gone with its process
        await peer.call("revoke", holder)
