"""Slow chores: measuring what the site keeps on disk, and letting go of what it no longer needs."""

import asyncio

from clearline.scheduler.catalog import Catalog
from clearline.scheduler.context import Context

_EVERY_SECS = 600


class Housekeeping:
    def __init__(self, context: Context, catalog: Catalog) -> None:
        self.sizes: dict[str, float] = {"stateDbBytes": 0, "modelCacheBytes": 0, "stagingBytes": 0}
        self.cached_bundles = 0
        self._context = context
        self._catalog = catalog

    async def run(self) -> None:
        while True:
            await self._catalog.collect()
            await asyncio.sleep(_EVERY_SECS)
