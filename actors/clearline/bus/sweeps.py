"""Sweeping a camera's catalog of captures, above a watermark that outlives a restart."""

import asyncio
import logging
from typing import Any

import msgspec

from clearline.bus.connection import Connection
from clearline.bus.formats import Message, fresh_id, now_ms
from clearline.bus.port import SitePort
from clearline.errors import ClearlineError
from clearline.messages import Claim
from clearline.records import Record
from clearline.site.config import Camera
from clearline.sources.camera_record import CameraRecord

log = logging.getLogger(__name__)

PAGE_SIZE = 100
MAX_PAGES = 10_000
PAGE_SECS = 10
RETRY_SECS = 5
# A record can be listed before a network mount shows its file, so one that fails is tried again.
UNVERIFIED_MS = 10 * 60_000


class _Entry(Record, frozen=True):
    accepted_at_ms: int = 0
    terminal_at_ms: int | None = None
    result: Any = None  # checked alone, so that one bad record hides no other

    @property
    def ended_ms(self) -> int:
        return self.terminal_at_ms or self.accepted_at_ms


class _Page(Record, frozen=True):
    jobs: list[_Entry]
    next_cursor: str | None = None


class _Answer(Record, frozen=True):
    ok: bool = False
    result: _Page | None = None
    error: Any = None


class Sweeper:
    def __init__(self, connection: Connection, site: SitePort, route: str, camera: Camera) -> None:
        self._connection = connection
        self._site = site
        self._route = route
        self._camera = camera
        self._key = f"bus/watermark/{route}/{camera.component}/{camera.instance}/"
        self._answers: dict[str | None, asyncio.Future[object]] = {}
        self._trouble = ""

    def receive(self, message: Message) -> None:
        answer = self._answers.get(message.correlation_id)
        if answer and not answer.done():
            answer.set_result(message.body)

    async def sweep_and_rest(self) -> None:
        rest = self._camera.reconcile_capture_status_secs
        try:
            await self._sweep()
            self._trouble = ""
        except ClearlineError as error:
            if error.code != self._trouble:
                log.warning("route %s: a sweep of its camera was cut short: %s", self._route, error)
            self._trouble, rest = error.code, min(rest, RETRY_SECS)
        await asyncio.sleep(rest)

    async def _sweep(self) -> None:
        began_ms = now_ms()
        stored = int(self._site.recall(self._key).get(self._key, 0))
        watermark = stored if stored <= began_ms else 0  # the clock has been set back
        page = await self._page(None)
        # Only what had ended by the first page is sure to be listed on some page of this sweep.
        reached = min(began_ms, max((entry.ended_ms for entry in page.jobs), default=0))
        for _ in range(MAX_PAGES):
            unverified = await self._absorb([e for e in page.jobs if e.ended_ms >= watermark])
            worth_retrying = [ms for ms in unverified if ms > began_ms - UNVERIFIED_MS]
            reached = min([reached, *worth_retrying])
            if not page.next_cursor:
                if (reached := max(reached, watermark)) != stored:
                    await self._site.remember(self._key, b"%d" % reached)
                return
            page = await self._page(page.next_cursor)
        raise ClearlineError("RESOURCE_LIMIT", f"the catalog has over {MAX_PAGES} pages")

    async def _absorb(self, entries: list[_Entry]) -> list[int]:
        """When each capture ended whose record the spool does not bear out."""
        claims = [(entry.ended_ms, claim) for entry in entries if (claim := self._claim(entry))]
        if not claims:
            return []
        reasons = await self._site.admit_claims(self._route, [claim for _, claim in claims])
        self._site.count("captureRecords", reasons.count(None))
        return [ended_ms for (ended_ms, _), reason in zip(claims, reasons, strict=True) if reason]

    def _claim(self, entry: _Entry) -> Claim | None:
        try:
            return msgspec.convert(entry.result, CameraRecord).claim()
        except msgspec.ValidationError as error:
            log.warning("route %s: a record of its camera is malformed: %s", self._route, error)
            return None

    async def _page(self, cursor: str | None) -> _Page:
        question = {"instance": self._camera.instance, "states": ["SUCCEEDED"], "limit": PAGE_SIZE}
        try:
            body = await self._ask(question | ({"cursor": cursor} if cursor else {}))
            answer = msgspec.convert(body, _Answer)
        except TimeoutError:
            raise ClearlineError("CAMERA_SILENT", f"no answer in {PAGE_SECS} s") from None
        except msgspec.ValidationError as error:
            raise ClearlineError("MALFORMED_BODY", f"not a page of captures: {error}") from None
        if not (answer.ok and answer.result):
            raise ClearlineError("CAMERA_REFUSED", f"{answer.error!r:.300}")
        return answer.result

    async def _ask(self, question: object) -> object:
        await self._connection.established()
        topics, asked = self._connection.topics, fresh_id()
        answer = asyncio.get_running_loop().create_future()
        self._answers = {asked: answer}
        inbox = topics.inbox(self._route)
        request = Message("sb/capture-status", question, "structured", self._route, asked, inbox)
        self._connection.send(topics.capture_status(self._camera), request)
        async with asyncio.timeout(PAGE_SECS):
            return await answer
