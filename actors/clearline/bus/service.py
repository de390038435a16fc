"""The bus as the scheduler sees it, and the way in for every message from the broker."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from clearline.bus.bounding import bounded, result_message
from clearline.bus.cameras import Cameras
from clearline.bus.commands import Commands
from clearline.bus.connection import Connection
from clearline.bus.formats import Message
from clearline.bus.link import Received
from clearline.bus.mirror import Mirror
from clearline.bus.outbox import Publisher
from clearline.bus.port import SitePort
from clearline.bus.reports import Reporter
from clearline.bus.tasks import Tasks
from clearline.bus.topics import can_carry_reply
from clearline.bus.triggers import Triggers
from clearline.bus.verbs import VERBS
from clearline.errors import InvalidInput
from clearline.results import Result
from clearline.site.config import Bus
from clearline.views import Event

log = logging.getLogger(__name__)


class BusService:
    def __init__(self, config: Bus, site: SitePort) -> None:
        self._site = site
        self._tasks = Tasks()
        self._connection = connection = Connection(config, site.config.name, self._receive)
        self._topics = connection.topics
        self._mirror = Mirror(connection, site, self._tasks)
        self._publisher = Publisher(connection, site, self._mirror)
        self._reporter = Reporter(connection, site)
        self._commands = Commands(connection, site)
        self._cameras = Cameras(connection, site)
        self._triggers = Triggers(connection, site, self._tasks)
        self._listening = False

    def start(self) -> None:
        settings, reporter = self._connection.settings, self._reporter
        self._listening = True
        self.routes_changed()
        self._triggers.resume_replies()
        self._tasks.keep_running(partial(self._connection.run, reporter.greet))
        self._tasks.keep_running(self._publisher.publish_batch)
        self._tasks.keep_running(partial(_after, settings.state_every_secs, reporter.send_state))
        if seconds := settings.metrics_every_secs:
            self._tasks.keep_running(partial(_after, seconds, reporter.send_metrics))

    async def stop(self) -> None:
        self._listening = False  # a trigger that arrives now stays with the broker
        await asyncio.gather(self._commands.stop(), self._cameras.stop(), self._tasks.stop())
        await self._connection.leave()

    def routes_changed(self) -> None:
        routes, topics = self._site.config.routes, self._topics
        self._mirror.configure(routes)
        self._cameras.configure(routes)
        self._triggers.configure(routes)
        # Only triggers are worth keeping while the site is away. At quality 0 the broker replays no
        # stale command, and `resume` gets past the unacknowledged triggers that are waiting for it.
        live = [*topics.command_filters, *topics.broadcasts, *self._cameras.topics]
        self._connection.listen(dict.fromkeys(live, 0) | dict.fromkeys(self._triggers.filters, 1))
        self._reporter.send_config()

    def problem(self) -> str | None:
        return self._connection.problem()

    def is_connecting(self) -> bool:
        return self._connection.is_connecting()

    def needs_evidence(self, result: Result) -> bool:
        outputs = bounded(result).outputs
        return outputs is not None and outputs.truncated

    def encode(self, result: Result) -> tuple[str, bytes]:
        payload = self._connection.format.encode(result_message(result))
        return self._topics.result(result.route_id), payload

    def wake(self) -> None:
        self._publisher.wake()

    def notify(self, event: Event) -> None:
        self._reporter.notify(event)

    def _receive(self, received: Received) -> None:
        if not self._listening:
            return
        topic = received.topic
        if received.retained or self._topics.is_output(topic):
            received.acknowledge()
        elif self._is_trigger(topic):
            self._receive_trigger(received)
        else:
            received.acknowledge()
            try:
                self._dispatch(topic, self._decode(received))
            except InvalidInput as error:
                log.warning("dropped a message on %s: %s", topic, error)

    def _is_trigger(self, topic: str) -> bool:
        """However wide a trigger filter is, it takes nothing that has another meaning."""
        command = self._topics.command(topic)
        return bool(self._triggers.listeners(topic)) and not (
            (command and command[1] in VERBS)
            or topic in self._cameras.topics
            or topic in self._topics.broadcasts
        )

    def _receive_trigger(self, received: Received) -> None:
        try:
            self._triggers.receive(received, self._decode(received))
        except InvalidInput as error:
            for route in self._triggers.listeners(received.topic):
                self._triggers.report(route, error)
            received.acknowledge()

    def _dispatch(self, topic: str, message: Message) -> None:
        if command := self._topics.command(topic):
            self._commands.receive(*command, message)
        elif topic in self._topics.broadcasts:
            self._reporter.republish(topic)
        else:
            self._cameras.receive(topic, message)

    def _decode(self, received: Received) -> Message:
        """The message, without its `reply_to` if a reply there could pass for something else."""
        message = self._connection.format.decode(received.payload)
        topic = message.reply_to
        if topic is None or (can_carry_reply(topic) and not self._triggers.listeners(topic)):
            return message
        log.warning("a message on %s asks for a reply on %.300r: refused", received.topic, topic)
        return message._replace(reply_to=None)


async def _after(seconds: float, send: Callable[[], None]) -> None:
    await asyncio.sleep(seconds)
    send()
