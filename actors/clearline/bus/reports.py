"""What a site says about itself: events, state, its configuration and metrics."""

import asyncio
import random
import re
from collections import deque
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from clearline.bus.connection import Connection
from clearline.bus.formats import Message, now_ms
from clearline.bus.port import SitePort
from clearline.bus.topics import COMPONENT
from clearline.site.config import SiteConfig
from clearline.views import Event, Status

MAX_TEXT = 512
MAX_HELD_EVENTS = 256
REPUBLISH_SPREAD_SECS = 2
REPUBLISH_EVERY_SECS = 5

_SECRET_KEYS = {"password", "pin", "credentials"}
_URL_SECRETS = re.compile(r"(?<=://)[^/]*(?=@)|(?<=\?).+")
_UNITS = {"Secs": "Seconds", "Ms": "Milliseconds", "MiB": "Megabytes", "Bytes": "Bytes"}


class Reporter:
    def __init__(self, connection: Connection, site: SitePort) -> None:
        self._connection = connection
        self._topics = connection.topics
        self._site = site
        # Held through an outage: the newest events, and the last change of every alarm.
        self._events: deque[tuple[str, Message]] = deque(maxlen=MAX_HELD_EVENTS)
        self._alarms: dict[str, Message] = {}
        self._republished: dict[str, float] = {}

    def greet(self) -> None:
        self.send_config()
        self.send_state()
        self._send_held()

    def notify(self, event: Event) -> None:
        topic = self._topics.event(event.route, event.severity, event.type)
        message = Message("evt", _event_body(event), "event", event.route)
        if event.active is None:
            self._events.append((topic, message))
        else:
            self._alarms[topic] = message
        self._send_held()

    def send_state(self) -> None:
        body = state_body(self._site.status())
        self._connection.send(self._topics.state, Message("state", body, "state_update"))

    def send_config(self) -> None:
        body = {"config": redacted(self._site.config)}
        self._connection.send(self._topics.config, Message("cfg", body, "config_update"))

    def send_metrics(self) -> None:
        for suffix, measures in self._site.measures().items():
            group = f"ImageProcessor{suffix}"
            body = _metric_body(self._topics.hierarchy["device"], group, measures)
            message = Message("Metric", body, "metric_update")
            self._connection.send(self._topics.metric(group), message)

    def republish(self, topic: str) -> None:
        """Every component on the device hears the request, so each answers at a random moment."""
        loop = asyncio.get_running_loop()
        if loop.time() >= self._republished.get(topic, 0):
            self._republished[topic] = loop.time() + REPUBLISH_EVERY_SECS
            send = self.send_state if topic == self._topics.republish_state else self.send_config
            loop.call_later(random.uniform(0, REPUBLISH_SPREAD_SECS), send)

    def _send_held(self) -> None:
        if self._connection.link:
            for topic, message in (*self._events, *self._alarms.items()):
                self._connection.send(topic, message)
            self._events.clear()
            self._alarms.clear()


def timestamp(at_ms: int) -> str:
    moment = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=at_ms)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def state_body(status: Status, route: str | None = None) -> dict[str, Any]:
    instances = [each.as_instance() for each in status.instances if route in (None, each.id)]
    return {"status": "RUNNING", "uptimeSecs": status.uptime_secs, "instances": instances}


def redacted(config: SiteConfig) -> Any:
    """The configuration without its secrets, counting the user and the query of any URL."""
    return _redact(msgspec.to_builtins(config, enc_hook=lambda path: _text(str(path))))


def _redact(value: Any) -> Any:
    match value:
        case dict():
            return {
                key: "***" if key in _SECRET_KEYS and item else _redact(item)
                for key, item in value.items()
            }
        case list() | tuple():
            return [_redact(item) for item in value]
        case str() if "://" in value:
            return _URL_SECRETS.sub("***", value)
    return value


def _event_body(event: Event) -> dict[str, Any]:
    body: dict[str, Any] = {
        "severity": event.severity,
        "type": event.type,
        "timestamp": timestamp(now_ms()),
        "context": {
            key: _text(item[:MAX_TEXT]) if isinstance(item, str) else item
            for key, item in event.context.items()
        },
    }
    if event.active is not False:
        body["message"] = _text(event.message[:MAX_TEXT])
    if event.active is not None:
        body |= {"alarm": True, "active": event.active}
    return body


def _metric_body(device: str, group: str, measures: dict[str, float]) -> dict[str, Any]:
    """CloudWatch's embedded metric format."""
    dimensions = {"coreName": device, "category": group, "component": COMPONENT}
    metrics = [{"Name": name, "Unit": _unit(name), "StorageResolution": 60} for name in measures]
    directive = {"Namespace": "edgecommons", "Dimensions": [list(dimensions)], "Metrics": metrics}
    return {
        "_aws": {"Timestamp": now_ms(), "CloudWatchMetrics": [directive]},
        **dimensions,
        **{name: float(value) for name, value in measures.items()},
    }


def _unit(measure: str) -> str:
    return next((unit for ending, unit in _UNITS.items() if measure.endswith(ending)), "Count")


def _text(text: str) -> str:
    """A file name that is not UTF-8 would make the whole message unencodable."""
    return text.encode(errors="replace").decode()
