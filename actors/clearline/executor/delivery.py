"""Getting a bundle onto this node. Away from the head, the scheduler sends it."""

import asyncio
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ray.exceptions import RayError, RayTaskError

from clearline.bundles.cache import CHUNK_BYTES, BundleCache, user_cache
from clearline.errors import ModelError
from clearline.executor.failures import DELIVERY_FAILED
from clearline.transport import Handle, send

if TYPE_CHECKING:
    from clearline.bundles.model import Model

_ANSWER_SECS = 60


def cache_away_from_head(site: str) -> Path:
    """A mirror of the head's. Relative, since only its node knows where caches are kept."""
    return Path("sites", f"site-{quote(site, safe='')}"[:255])


async def open_model(cache: BundleCache, digest: str, scheduler: Handle) -> "Model":
    try:
        return await asyncio.to_thread(_open, cache, digest, scheduler)
    except (OSError, RayError) as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, ModelError):  # the head has no such bundle either
            raise cause from None
        why = str(cause) or "the scheduler does not answer"
        raise ModelError(DELIVERY_FAILED, f"cannot bring {digest} to this node: {why}") from None


def _open(cache: BundleCache, digest: str, scheduler: Handle) -> "Model":
    is_mirror = not cache.root.is_absolute()
    if is_mirror:
        cache = BundleCache(user_cache().root.parent / cache.root)
    if model := cache.open_if_whole(digest):
        return model
    if is_mirror:
        here = set(cache.digests())  # first, or a bundle that arrives meanwhile would look old
        cache.remove(here - set(_ask(scheduler, "cached_bundles")))
    hashes = _ask(scheduler, "bundle_hashes", digest)
    return cache.receive(digest, hashes, partial(_chunks, scheduler, digest))


def _chunks(scheduler: Handle, digest: str, name: str) -> Iterator[bytes]:
    for offset in itertools.count(0, CHUNK_BYTES):
        chunk = _ask(scheduler, "bundle_chunk", digest, name, offset)
        yield chunk
        if len(chunk) < CHUNK_BYTES:
            return


def _ask(scheduler: Handle, method: str, *arguments: object) -> Any:
    return send(scheduler, method, *arguments).future().result(_ANSWER_SECS)
