"""Rules on the broker and on every name that becomes part of a topic."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

from clearline.site.config import Bus, Route, SiteConfig, TriggerSource
from clearline.site.mistakes import Mistake
from clearline.site.rules import check_secret, require_distinct
from clearline.vision.rule_paths import PathError, parse_path

MAX_LEVEL_BYTES = 64
MAX_TOPIC_LEVELS = 8
MAX_TOPIC_BYTES = 256
MAX_SIGNALS = 32

_NOT_IN_LEVEL = re.compile(r"[/+#\\\x00-\x1f\x7f-\x9f]|\.\.")
_TOPIC_CLASSES = ("state", "cfg", "metric", "log", "data", "evt", "cmd", "app")
_SIGNAL_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)*", re.ASCII)
_FILTER_LEVEL = r"(\+|[^/+#]*)"
_FILTER = re.compile(rf"({_FILTER_LEVEL}/)*({_FILTER_LEVEL}|#)")


def as_topic_level(name: str) -> str:
    return _NOT_IN_LEVEL.sub("-", name).encode()[:MAX_LEVEL_BYTES].decode(errors="ignore")


def check_bus(site: SiteConfig) -> None:
    if site.bus:
        _check_broker(site.bus)
        for key, level in ("bus.device", site.bus.device), ("bus.site", site.bus.site):
            if level is not None:
                _check_level(key, level)
    for index, route in enumerate(site.routes):
        key = f"routes[{index}]"
        if route.id in _TOPIC_CLASSES:
            problem = f"topics reserve the word `{route.id}`; use another, as `{route.id}-1`"
            raise Mistake("RESERVED_ROUTE_ID", f"{key}.id", problem)
        if isinstance(route.source, TriggerSource):
            _check_trigger(f"{key}.source", route.source, site.bus)
        _check_signals(f"{key}.outputs.decisionSignals", route, site.bus)


def _check_broker(bus: Bus) -> None:
    # The URL is never repeated, since people put passwords there.
    if "@" in bus.url:
        raise _invalid("bus.url", "move the credentials to `bus.username` and `bus.password`")
    if not _is_broker_url(bus.url):
        raise _invalid("bus.url", "write it as mqtt://HOST:PORT or mqtts://HOST:PORT")
    check_secret("bus.username", bus.username)
    check_secret("bus.password", bus.password)
    if bus.password and not bus.username:
        raise _invalid("bus.username", "a password needs a username; set it")
    if bus.key_file and not bus.cert_file:
        raise _invalid("bus.certFile", "`keyFile` needs its certificate; set it")
    if (bus.ca_file or bus.cert_file) and urlsplit(bus.url).scheme != "mqtts":
        raise _invalid("bus.url", "certificates are used only over TLS; write mqtts://")


def _is_broker_url(text: str) -> bool:
    with suppress(ValueError):
        url = urlsplit(text)
        is_bare = re.fullmatch(r"mqtts?://[^/?#\s]+/?", text, re.I)
        host = (url.hostname or "").encode("idna")  # as a socket does
        return bool(is_bare and host and url.port != 0)
    return False


def _check_level(key: str, level: str) -> None:
    if not level or level != as_topic_level(level):
        raise _invalid(
            key, f"set it to 1 to {MAX_LEVEL_BYTES} bytes of text with no / + # \\ or .."
        )


def _check_trigger(key: str, trigger: TriggerSource, bus: Bus | None) -> None:
    require_distinct("SCHEMA_INVALID", f"{key}.subscribe[{{}}]", trigger.subscribe)
    for index, topic in enumerate(trigger.subscribe):
        place = f"{key}.subscribe[{index}]"
        if not 0 < len(topic.encode()) <= MAX_TOPIC_BYTES or not topic.isprintable():
            raise _invalid(place, f"a topic filter is 1 to {MAX_TOPIC_BYTES} bytes of plain text")
        if not _FILTER.fullmatch(topic):
            raise _invalid(place, "`+` stands alone in a level, and `#` alone in the last")
    if bus and (trigger.max_inline_bytes or 0) > (cap := bus.max_inline_bytes):
        raise _invalid(f"{key}.maxInlineBytes", f"the `{bus.format}` format allows at most {cap}")


def _check_signals(key: str, route: Route, bus: Bus | None) -> None:
    code, signals = "INVALID_DECISION_SIGNAL", route.outputs.decision_signals
    if len(signals) > MAX_SIGNALS:
        raise Mistake(code, key, f"list at most {MAX_SIGNALS}")
    require_distinct(code, key + "[{}].id", (signal.id for signal in signals))
    for index, signal in enumerate(signals):
        if len(signal.id) > 128 or ".." in signal.id or not _SIGNAL_ID.fullmatch(signal.id):
            problem = "use up to 128 letters, digits and . _ - in parts joined by /, as `line/pass`"
            raise Mistake(code, f"{key}[{index}].id", problem)
        if bus and not _fits_in_topic(bus, route.id, signal.id):
            problem = f"a topic has at most {MAX_TOPIC_LEVELS} levels and {MAX_TOPIC_BYTES} bytes"
            raise Mistake(code, f"{key}[{index}].id", f"{problem}; shorten it")
        try:
            parse_path(signal.value)
        except PathError as error:
            problem = f"{error}; write a JSONPath, as `$.decision.outcome`"
            raise Mistake(code, f"{key}[{index}].value", problem) from None


def _fits_in_topic(bus: Bus, route: str, signal: str) -> bool:
    levels = "ecv1", bus.site, bus.device, "image-processor", route, "data", signal
    topic = "/".join(filter(None, levels))
    return topic.count("/") < MAX_TOPIC_LEVELS and len(topic.encode()) <= MAX_TOPIC_BYTES


def _invalid(key: str, problem: str) -> Mistake:
    return Mistake("SCHEMA_INVALID", key, problem)
