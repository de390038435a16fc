"""The site's place on the broker: a link that is opened again whenever it ends."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from clearline.bus.dialling import address, dial
from clearline.bus.formats import EnvelopeFormat, Format, JsonFormat, Message
from clearline.bus.link import Link, Packet, Received
from clearline.bus.topics import Topics
from clearline.errors import ClearlineError
from clearline.site.config import Bus

log = logging.getLogger(__name__)

FIRST_DELAY_SECS = 0.1
LONGEST_DELAY_SECS = 2.0
FAREWELL_SECS = 2
REPLY_SECS = 10
REPLY_ATTEMPTS = 3  # some brokers hang up on a forbidden topic, and would do so for ever


class Connection:
    def __init__(self, settings: Bus, site_name: str, receive: Callable[[Received], None]) -> None:
        self.settings = settings
        self.topics = Topics(settings.device or site_name, settings.site)
        self.format: Format = (
            JsonFormat()
            if settings.format == "json"
            else EnvelopeFormat(self.topics, settings.tags)
        )
        self._receive = receive
        self._session = settings.client_id or "-".join(
            ["clearline", *self.topics.hierarchy.values()]
        )
        self._filters: Mapping[str, int] = {}
        self._link: Link | None = None
        self._opened = asyncio.Event()
        self._trouble: str | None = None

    @property
    def link(self) -> Link | None:
        return self._link if self._link and not self._link.ended else None

    def problem(self) -> str | None:
        return None if self.link else _unreachable(self.settings, self._trouble or "connecting")

    def is_connecting(self) -> bool:
        return not (self.link or self._trouble)

    async def established(self) -> Link:
        while not (link := self.link):
            self._opened.clear()
            await self._opened.wait()
        return link

    def listen(self, filters: Mapping[str, int]) -> None:
        """Subscribe to these alone, each at its quality of service."""
        self._filters, before = filters, self._filters
        if link := self.link:
            _resubscribe(link, before, filters)

    def send(self, topic: str, message: Message) -> None:
        """At best effort: with no link, the message is dropped."""
        if link := self.link:
            link.send(topic, self.format.encode(message))

    async def deliver(self, topic: str, message: Message) -> None:
        """Waits out any outage, and then for the broker's acknowledgement."""
        packet = Packet(topic, self.format.encode(message))
        for _ in range(REPLY_ATTEMPTS):
            link = await self.established()
            if all(await link.deliver([packet], REPLY_SECS)):
                return
        log.warning("the broker never acknowledged a reply on %s", topic)

    async def run(self, greet: Callable[[], None]) -> None:
        """Stay connected. `greet` is called on each new link."""
        delay = FIRST_DELAY_SECS
        while True:
            try:
                link = self._link = await self._open()
            except (OSError, ClearlineError) as error:
                self._note_trouble(str(error))
                delay = min(2 * delay, LONGEST_DELAY_SECS)
            else:
                log.info("connected to the broker at %s:%d", *address(self.settings))
                self._opened.set()
                self._trouble, delay = None, FIRST_DELAY_SECS
                asyncio.get_running_loop().call_soon(greet)
                await link.keep_alive()
                self._note_trouble(str(link.ended))
            await asyncio.sleep(delay)

    async def leave(self) -> None:
        if link := self.link:
            await link.deliver([self._stopped()], FAREWELL_SECS)
            link.leave()

    async def _open(self) -> Link:
        will = self._stopped(reason="CONNECTION_LOST")
        client = await asyncio.to_thread(dial, self.settings, self._session, will)
        link, filters = Link(client, self._receive), self._filters
        try:
            await link.handshake(filters)
        except asyncio.CancelledError:
            link.leave()
            raise
        _resubscribe(link, filters, self._filters)
        return link

    def _stopped(self, **extra: str) -> Packet:
        message = Message("state", {"status": "STOPPED", **extra}, "state_update")
        return Packet(self.topics.state, self.format.encode(message))

    def _note_trouble(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            log.warning("%s", self.problem())


async def probe(settings: Bus) -> str | None:
    """Why the broker would not take this site. The site's own session is left alone."""
    try:
        link = Link(await asyncio.to_thread(dial, settings), lambda _: None)
        await link.handshake({})
    except (OSError, ClearlineError) as error:
        return _unreachable(settings, str(error))
    link.leave()
    return None


def _resubscribe(link: Link, before: Mapping[str, int], after: Mapping[str, int]) -> None:
    link.unsubscribe(before.keys() - after.keys())
    link.subscribe(dict(after.items() - before.items()))


def _unreachable(settings: Bus, why: str) -> str:
    host, port = address(settings)
    return f"not connected to the broker at {host}:{port}: {why}"
