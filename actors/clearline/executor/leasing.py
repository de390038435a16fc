"""A cell's side of leases: who may call it directly, and doing their work after the ledger's."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from clearline.errors import ClearlineError
from clearline.executor.leases import REVOKED
from clearline.work import Outcome, Work

if TYPE_CHECKING:
    from clearline.executor.cell import Cell
    from clearline.video.ranges import RangeResult, VideoRange

_REVOKED_POLL_SECS = 0.1


@dataclass(frozen=True)
class _Grant:
    digest: str
    image_input: str
    revoked: threading.Event = field(default_factory=threading.Event)


class Leasing:
    def __init__(self, cell: "Cell", threads: int) -> None:
        self._cell = cell
        self._grants: dict[str, _Grant] = {}
        self._decoders = ThreadPoolExecutor(max(2, threads), "video")

    def grant(self, holder: str, digest: str, image_input: str) -> None:
        self._grants.setdefault(holder, _Grant(digest, image_input))

    def revoke(self, holder: str) -> None:
        if grant := self._grants.pop(holder, None):
            grant.revoked.set()

    def revoke_model(self, digest: str) -> None:
        for holder, grant in list(self._grants.items()):
            if grant.digest == digest:
                self.revoke(holder)

    async def infer(self, holder: str, work: Work) -> Outcome:
        batch = self._cell.submit(self._held_by(holder).digest, [work], background=True)
        [outcome] = await asyncio.wrap_future(batch)
        return outcome

    async def run_range(self, holder: str, video_range: "VideoRange") -> "RangeResult":
        grant = self._held_by(holder)
        running = asyncio.wrap_future(self._decoders.submit(self._run_range, grant, video_range))
        while not running.done() and not grant.revoked.is_set():
            await asyncio.wait([running], timeout=_REVOKED_POLL_SECS)
        if grant.revoked.is_set():
            running.cancel()
            raise _revoked(holder)
        return running.result()

    def _run_range(self, grant: _Grant, video_range: "VideoRange") -> "RangeResult":
        from clearline.video.ranges import run_range  # most cells never need a decoder

        return run_range(self._cell, grant.digest, grant.image_input, video_range, grant.revoked)

    def _held_by(self, holder: str) -> _Grant:
        if holder not in self._grants:
            raise _revoked(holder)
        return self._grants[holder]


def _revoked(holder: str) -> ClearlineError:
    return ClearlineError(REVOKED, f"{holder} has no lease on this cell")
