"""A site's cells as the host of a `ModelBundle`. Inputs go straight to a cell, on a lease."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from clearline.bundles.cache import BundleCache, user_cache
from clearline.bundles.model import Model
from clearline.bundles.uris import absolute
from clearline.client.link import Link
from clearline.errors import ClearlineError
from clearline.executor.leases import Lease, LeasedModel, StagedModel
from clearline.views import HeldModel
from clearline.work import Answer, Outcome, Work


class SiteHost:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._named: dict[str, str | int] = {}  # how the site knows each digest
        self._leased: dict[int, LeasedModel] = {}

    def describe(self, bundle: str | int, timeout: float) -> Model:
        bundle = bundle if isinstance(bundle, int) else absolute(bundle)
        staged: StagedModel = self._link.call("stage_model", bundle, timeout=timeout)
        self._named[staged.digest] = bundle
        with suppress(ClearlineError, OSError):  # the site's cache may be out of reach
            return BundleCache(staged.cache).open(staged.digest)
        return self._fetch(staged.digest)

    def load(self, model: Model, timeout: float) -> int:
        digest = model.facts.digest
        held: HeldModel = self._link.call(
            "hold_model", self._named[digest], digest, timeout=timeout
        )
        return held.handle

    def run(self, handle: int, work: Work, timeout: float) -> Outcome:
        if not (model := self._leased.get(handle)):
            model = self._leased[handle] = LeasedModel(partial(self._lease, handle))
        return _owned(model.run(work, timeout))

    def reset(self, handle: int) -> None:
        self._link.call("stage_model", handle)

    def unload(self, handle: int) -> None:
        try:
            self._link.call("unload_model", handle)
        except ClearlineError as error:
            if error.code != "HANDLE_UNKNOWN":
                raise

    def detach(self, handle: int) -> None:
        self._leased.pop(handle, None)

    def _lease(self, handle: int, timeout: float | None) -> Lease:
        lease: Lease = self._link.call("lease_model", handle, timeout=timeout)
        return lease

    def _fetch(self, digest: str) -> Model:
        """As a cell on another node does."""
        from clearline.executor.delivery import open_model

        fetching = open_model(user_cache(), digest, self._link.open())
        with ThreadPoolExecutor(1) as thread:  # this one may be running an event loop
            return thread.submit(asyncio.run, fetching).result()


def _owned(outcome: Outcome) -> Outcome:
    """Ray lends arrays read-only, out of memory that all its processes share."""
    if not isinstance(outcome, Answer) or not outcome.detail:
        return outcome
    tensors = {name: array.copy() for name, array in outcome.detail.tensors.items()}
    return replace(outcome, detail=replace(outcome.detail, tensors=tensors))
