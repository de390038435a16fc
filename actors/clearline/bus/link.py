"""One network connection to the broker: a paho client driven by the event loop, with no thread.

A link is never reopened. What it leaves unacknowledged is sent again by whoever owns it, or not at
all, so paho never replays a stale message after an outage.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.reasoncodes import ReasonCode

from clearline.bus.formats import now_ms

log = logging.getLogger(__name__)

HANDSHAKE_SECS = 10


class Packet(NamedTuple):
    topic: str
    payload: bytes


class Received(NamedTuple):
    topic: str
    payload: bytes
    retained: bool
    qos: int
    acknowledge: Callable[[], None]  # until then the broker keeps it for this site


class Link:
    def __init__(self, client: Client, receive: Callable[[Received], None]) -> None:
        self.opened_ms = now_ms()
        self.ended: str | None = None  # why
        self._client = client
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._socket = cast(socket.socket, client.socket())
        self._accepted = False
        self._awaited: set[int] = set()  # packet ids
        self._changed = asyncio.Event()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.on_connect = lambda _c, _u, _flags, reason, _p: self._on_connect(reason)
        client.on_subscribe = lambda _c, _u, mid, reasons, _p: self._on_subscribe(mid, reasons)
        client.on_publish = lambda _c, _u, mid, _reason, _p: self._on_acknowledged(mid)
        client.on_message = lambda _c, _u, message: self._on_message(message)
        client.on_socket_register_write = lambda *_: self._watch_writes(True)
        client.on_socket_unregister_write = lambda *_: self._watch_writes(False)
        client.on_socket_close = lambda *_: self.close("the connection was lost")
        self._loop.add_reader(self._socket, self._read)

    async def handshake(self, filters: Mapping[str, int]) -> None:
        """Raises ConnectionError unless the broker accepts the site and answers its filters."""
        await self._until(lambda: self._accepted, HANDSHAKE_SECS)
        self.subscribe(filters)
        if not (self._accepted and await self._until(lambda: not self._awaited, HANDSHAKE_SECS)):
            self.close("the broker does not answer")
        if self.ended:
            raise ConnectionError(self.ended)

    def subscribe(self, filters: Mapping[str, int]) -> None:
        if filters and self._accepted and not self.ended:
            _, mid = self._client.subscribe(list(filters.items()))
            self._awaited.add(cast(int, mid))

    def unsubscribe(self, filters: Collection[str]) -> None:
        if filters and not self.ended:
            self._client.unsubscribe(list(filters))

    def send(self, topic: str, payload: bytes) -> int:
        """The packet's id. It leaves with the others of this turn of the loop."""
        if self.ended:
            return 0
        sent = self._client.publish(topic, payload, qos=1)
        if sent.rc:  # its id is taken, so an acknowledgement could be for another packet
            self.close("the broker has stopped acknowledging")
        return sent.mid

    async def deliver(self, packets: Sequence[Packet], patience_secs: float) -> list[bool]:
        """Which were acknowledged before the link ended, or the broker fell silent that long."""
        mids = [self.send(*packet) for packet in packets]
        self._awaited.update(mids)
        left = set(mids)
        while left and not self.ended:
            await self._until(partial(self._awaited.isdisjoint, left), patience_secs)
            if left <= self._awaited:
                break
            left &= self._awaited
        return [mid not in left for mid in mids]

    async def keep_alive(self) -> None:
        """Returns when the link has ended."""
        while not self.ended:
            self._client.loop_misc()
            await self._until(lambda: False, 1)

    def leave(self) -> None:
        """End in good order, so that the broker discards the last will."""
        if not self.ended:
            self._client.disconnect()
            self._client.loop_write()
        self.close("the site has left")

    def close(self, why: str) -> None:
        if not self.ended:
            self.ended = why
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
            self._changed.set()

    async def _until(self, condition: Callable[[], bool], seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                while not (self.ended or condition()):
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            pass
        return condition()

    def _read(self) -> None:
        self._client.loop_read()
        while not self.ended and isinstance(self._socket, ssl.SSLSocket) and self._socket.pending():
            self._client.loop_read()
        # A broker that uses Nagle's rule waits for TCP's answer, which Linux puts off by 40 ms.
        self._set_option(socket.TCP_QUICKACK, 1)

    def _write(self) -> None:
        self._set_option(socket.TCP_CORK, 1)  # wake the broker once a batch, not once a packet
        self._client.loop_write()
        self._set_option(socket.TCP_CORK, 0)

    def _set_option(self, option: int, value: int) -> None:
        if not self.ended:
            self._socket.setsockopt(socket.IPPROTO_TCP, option, value)

    def _watch_writes(self, wanted: bool) -> None:
        if self.ended:
            return
        if wanted:
            self._loop.add_writer(self._socket, self._write)
        else:
            self._loop.remove_writer(self._socket)

    def _on_connect(self, reason: ReasonCode) -> None:
        if reason.is_failure:
            self.close(f"the broker refused the connection: {reason}")
        else:
            self._accepted = True
            self._changed.set()

    def _on_subscribe(self, mid: int, reasons: list[ReasonCode]) -> None:
        if refused := sum(reason.is_failure for reason in reasons):
            log.error("the broker refused %d of the site's subscriptions", refused)
        self._on_acknowledged(mid)

    def _on_acknowledged(self, mid: int) -> None:
        if mid in self._awaited:
            self._awaited.remove(mid)
            self._changed.set()

    def _on_message(self, message: MQTTMessage) -> None:
        acknowledge = partial(self._acknowledge, message.mid, message.qos)
        received = Received(
            message.topic, bytes(message.payload), message.retain, message.qos, acknowledge
        )
        self._loop.call_soon(self._receive, received)  # an error in there must not unwind paho

    def _acknowledge(self, mid: int, qos: int) -> None:
        if not self.ended:
            self._client.ack(mid, qos)
