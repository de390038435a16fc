"""Getting a bundle onto this node."""

import asyncio
from typing import TYPE_CHECKING

from clearline.bundles.cache import BundleCache
from clearline.transport import Handle

if TYPE_CHECKING:
    from clearline.bundles.model import Model


async def open_model(cache: BundleCache, digest: str, scheduler: Handle) -> "Model":
    return await asyncio.to_thread(cache.open, digest)
