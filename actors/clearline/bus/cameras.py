"""Camera routes: hints make a job start sooner, and sweeps make sure that none is missed."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec

from clearline.bus.connection import Connection
from clearline.bus.formats import Message
from clearline.bus.port import SitePort
from clearline.bus.sweeps import Sweeper
from clearline.bus.tasks import Tasks
from clearline.errors import ClearlineError
from clearline.messages import Claim
from clearline.site.config import Route, SpoolSource
from clearline.sources.camera_record import CameraRecord

log = logging.getLogger(__name__)

MAX_WAITING_HINTS = 1024  # a hint that is dropped costs only time


class Cameras:
    def __init__(self, connection: Connection, site: SitePort) -> None:
        self.topics: dict[str, list[Callable[[Message], None]]] = {}
        self._connection = connection
        self._site = site
        self._tasks = Tasks()

    def configure(self, routes: Iterable[Route]) -> None:
        self._tasks.cancel()
        self.topics = {}
        topics = self._connection.topics
        for route in routes:
            camera = route.source.camera if isinstance(route.source, SpoolSource) else None
            if camera and camera.subscribe_announcements:
                hints = Hints(self._site, route.id)
                self.topics.setdefault(topics.captured(camera), []).append(hints.receive)
                self._tasks.keep_running(hints.admit_waiting)
            if camera and camera.reconcile_capture_status_secs:
                sweeper = Sweeper(self._connection, self._site, route.id, camera)
                self.topics[topics.inbox(route.id)] = [sweeper.receive]
                self._tasks.keep_running(sweeper.sweep_and_rest)

    def receive(self, topic: str, message: Message) -> None:
        for receive in self.topics.get(topic, ()):
            receive(message)

    async def stop(self) -> None:
        await self._tasks.stop()


class Hints:
    def __init__(self, site: SitePort, route: str) -> None:
        self._site = site
        self._route = route
        self._waiting: deque[Claim] = deque(maxlen=MAX_WAITING_HINTS)
        self._arrived = asyncio.Event()

    def receive(self, message: Message) -> None:
        try:
            self._waiting.append(msgspec.convert(message.body, CameraRecord).claim())
        except msgspec.ValidationError as error:
            log.warning("route %s: a camera's hint is malformed: %s", self._route, error)
            self._site.count("hintsRejected")
        else:
            self._arrived.set()

    async def admit_waiting(self) -> None:
        await self._arrived.wait()
        self._arrived.clear()
        claims = list(self._waiting)
        self._waiting.clear()
        with suppress(ClearlineError):  # the route takes no input now; a walk or sweep follows
            for reason in await self._site.admit_claims(self._route, claims):
                refused = "hintsUnmapped" if reason == "MISSING" else "hintsRejected"
                self._site.count(refused if reason else "hintsAccepted")
