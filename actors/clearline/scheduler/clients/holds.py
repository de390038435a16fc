"""Models that clients have made resident. Each keeps its handle until it is unloaded."""

import asyncio
import itertools
import os
from collections.abc import Iterator

from clearline.bundles.cache import BundleCache
from clearline.bundles.facts import ModelFacts
from clearline.bundles.fitness import stage_for_site
from clearline.bundles.uris import check_uri, locate
from clearline.errors import ClearlineError
from clearline.ledger import notes
from clearline.names import shown
from clearline.records import Record, from_json
from clearline.scheduler.cells.models import Models
from clearline.scheduler.clients.leases import Leases
from clearline.scheduler.context import Context
from clearline.site.config import ModelEntry, ModelSources, Signing
from clearline.supervised import log, spawn


class Held(Record, frozen=True):
    handle: int
    uri: str
    facts: ModelFacts

    @property
    def holder(self) -> str:
        return f"handle {self.handle}"


class Holds:
    def __init__(
        self, context: Context, models: Models, leases: Leases, cache: BundleCache
    ) -> None:
        self._context = context
        self._models = models
        self._cache = cache
        self._leases = leases
        self._held: dict[int, Held] = {}
        self._last_handle = notes.read(self._context.db, "handles", int) or 0
        self._loads = itertools.count(1)
        self._checked_under: tuple[Signing, ModelSources] | None = None
        for note in notes.starting(self._context.db, "held/").values():
            self._keep(from_json(note, Held))

    def __iter__(self) -> Iterator[Held]:
        return (self._held[handle] for handle in sorted(self._held))

    def __getitem__(self, handle: int) -> Held:
        if handle not in self._held:
            raise ClearlineError("HANDLE_UNKNOWN", f"no resident model has the handle {handle}")
        return self._held[handle]

    def of(self, digest: str | None) -> Held | None:
        return next((held for held in self._held.values() if held.facts.digest == digest), None)

    async def find(self, bundle: str | int, digest: str | None = None) -> tuple[str, ModelFacts]:
        """A handle's bundle, or one staged under the site's rules for signatures and sources."""
        if isinstance(bundle, int):
            return self[bundle].uri, self[bundle].facts
        entry = ModelEntry(id="bundle", uri=bundle, digest=digest)
        model = await asyncio.to_thread(stage_for_site, self._cache, entry, self._context.config)
        where = str(locate(bundle))  # without a query, which may hold a token
        return shown(os.fsencode(where)), model.facts

    async def hold(self, uri: str, facts: ModelFacts) -> Held:
        """Only a model that has loaded, and fits, is given a handle."""
        models, leases = self._models, self._leases
        if held := self.of(facts.digest):
            models.unblock(models.of(facts))
            return held
        holder = f"client load {next(self._loads)}"
        leases.admit(holder, facts)
        try:
            await models.resident(facts, self._context.config.scheduler.load_timeout_secs)
            leases.require_room(facts)  # as measured, now
            return self.of(facts.digest) or await self._add(uri, facts)
        finally:
            leases.end(holder)

    async def release(self, held: Held) -> None:
        self._held.pop(held.handle, None)
        self._leases.end(held.holder)
        db = self._context.db
        await self._context.commits.submit(lambda: notes.write(db, f"held/{held.handle}", None))

    def apply_new_rules(self) -> None:
        """After a reload or a restart, let go of the models that the site no longer trusts."""
        rules = self._context.config.signing, self._context.config.model_sources
        if rules != self._checked_under:
            self._checked_under = rules
            for held in self:
                spawn(self._release_if_refused(held, *rules))

    async def _add(self, uri: str, facts: ModelFacts) -> Held:
        self._last_handle += 1
        held = Held(self._last_handle, uri, facts)
        self._keep(held)

        def write() -> None:
            notes.write(self._context.db, "handles", held.handle)
            notes.write(self._context.db, f"held/{held.handle}", held)

        await self._context.commits.submit(write)
        return held

    def _keep(self, held: Held) -> None:
        self._held[held.handle] = held
        self._leases.begin(held.holder, held.facts)

    async def _release_if_refused(
        self, held: Held, signing: Signing, sources: ModelSources
    ) -> None:
        entry = ModelEntry(id=held.facts.id, uri=held.uri)
        try:
            check_uri(held.uri, sources)
            if not await asyncio.to_thread(self._cache.reuse, held.facts.digest, entry, signing):
                await self.find(held.uri, held.facts.digest)
        except (ClearlineError, OSError) as error:
            log.warning("%s (%s) is unloaded: %s", held.holder, held.facts.id, error)
            await self.release(held)
