"""Counters, events and alarms."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable

from clearline.views import Event, Severity

log = logging.getLogger(__name__)

_SEVERITIES: dict[str, Severity] = {
    "model-activated": "info",
    "model-staging-failed": "critical",
    "model-warmup-failed": "critical",
    "executor-unavailable": "critical",
    "route-degraded": "critical",
    "publish-exhausted": "critical",
    "evidence-failed": "critical",
    "cleanup-failed": "critical",
    "inference-failed": "critical",
}
_LEVELS = {"info": logging.DEBUG, "warning": logging.WARNING, "critical": logging.ERROR}


def event(kind: str, route: str | None, message: str, **context: str | int | float) -> Event:
    return Event(kind, _SEVERITIES.get(kind, "warning"), route, message, context)


def alarm(kind: str, route: str | None, message: str, **context: str | int | float) -> Event:
    return Event(kind, _SEVERITIES.get(kind, "warning"), route, message, context, active=True)


class Events:
    def __init__(self, listener: Callable[[Event], None]) -> None:
        self.counters: Counter[str] = Counter()
        self.alarms: dict[tuple[str, str | None], Event] = {}
        self._listener = listener

    def emit(self, happened: Event) -> None:
        where = f"{happened.route}: " if happened.route else ""
        if happened.active is False:
            log.info("%s%s has cleared", where, happened.type)
        else:
            text = happened.message if happened.message.isprintable() else repr(happened.message)
            log.log(_LEVELS[happened.severity], "%s%s", where, text)
        self._listener(happened)

    def set_alarms(self, ringing: Iterable[Event]) -> None:
        """These are all the alarms now. Only the changes are announced."""
        before, self.alarms = self.alarms, {(each.type, each.route): each for each in ringing}
        for key in self.alarms.keys() - before.keys():
            self.emit(self.alarms[key])
        for key in before.keys() - self.alarms.keys():
            ended = before[key]
            self.emit(Event(ended.type, ended.severity, ended.route, "", ended.context, False))
