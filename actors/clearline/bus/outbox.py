"""Publishing the outbox: the same bytes until the broker acknowledges them."""

import asyncio

from clearline.bus.connection import Connection
from clearline.bus.link import Packet
from clearline.bus.mirror import Mirror
from clearline.bus.port import SitePort

MAX_IN_FLIGHT = 512


class Publisher:
    def __init__(self, connection: Connection, site: SitePort, mirror: Mirror) -> None:
        self._connection = connection
        self._site = site
        self._mirror = mirror
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def publish_batch(self) -> None:
        """Whatever gathers while one batch is in flight and being committed is the next."""
        link = await self._connection.established()
        self._woken.clear()
        rows = self._site.outbox(MAX_IN_FLIGHT)
        if not rows:
            await self._woken.wait()
            return
        patience = self._site.config.publish.confirmation_timeout_secs
        asyncio.get_running_loop().call_soon(self._mirror.reflect, rows, link.opened_ms)
        answers = await link.deliver([Packet(row.topic, row.payload) for row in rows], patience)
        confirmed = [row.job for row, answer in zip(rows, answers, strict=True) if answer]
        unanswered = [row.job for row, answer in zip(rows, answers, strict=True) if not answer]
        if unanswered and not link.ended:
            # MQTT repeats a packet only on a new link. If the silence is an outage, no new link
            # opens, so that it costs one attempt however long it lasts.
            silence = f"the broker acknowledged nothing for {patience:g} s"
            link.close(silence)
            await self._site.count_attempt(unanswered, silence)
        if confirmed:
            await self._site.confirm(confirmed)
