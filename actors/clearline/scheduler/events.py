"""Counters, events and alarms."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from clearline.views import Event, Severity

log = logging.getLogger(__name__)

_SEVERITIES: dict[str, Severity] = {
    "model-activated": "info",
    "model-staging-failed": "critical",
    "model-warmup-failed": "critical",
    "executor-unavailable": "critical",
    "route-degraded": "critical",
    "root-unreachable": "critical",
    "publish-exhausted": "critical",
    "evidence-failed": "critical",
    "cleanup-failed": "critical",
    "inference-failed": "critical",
}
_LEVELS = {"info": logging.DEBUG, "warning": logging.WARNING, "critical": logging.ERROR}
_MOST_LINES_OF_A_KIND = 20


def event(kind: str, route: str | None, message: str, **context: str | int | float) -> Event:
    return Event(kind, _SEVERITIES.get(kind, "warning"), route, message, context)


def alarm(kind: str, route: str | None, message: str, **context: str | int | float) -> Event:
    return replace(event(kind, route, message, **context), active=True)


class Events:
    """The listener hears of everything. The log gets only the first few of each kind."""

    def __init__(self, listener: Callable[[Event], None]) -> None:
        self.counters: Counter[str] = Counter()
        self.alarms: dict[tuple[str, str | None], Event] = {}
        self._listener = listener
        self._lines: Counter[str] = Counter()

    def emit(self, happened: Event) -> None:
        self._log(happened)
        self._listener(happened)

    def set_alarms(self, ringing: Iterable[Event]) -> None:
        """These are all the alarms now. Only the changes are announced."""
        before, self.alarms = self.alarms, {(each.type, each.route): each for each in ringing}
        for key, raised in self.alarms.items():
            if key not in before:
                self.emit(raised)
        for key, ended in before.items():
            if key not in self.alarms:
                self.emit(replace(ended, message="", active=False))

    def sum_up_log(self) -> None:
        """Say what was left out, and start counting again."""
        for kind, lines in self._lines.items():
            if lines > _MOST_LINES_OF_A_KIND:
                log.warning(
                    "%d more %s events were not logged", lines - _MOST_LINES_OF_A_KIND, kind
                )
        self._lines.clear()

    def _log(self, happened: Event) -> None:
        level = logging.INFO if happened.active is False else _LEVELS[happened.severity]
        if not log.isEnabledFor(level):
            return
        self._lines[happened.type] += 1
        if self._lines[happened.type] <= _MOST_LINES_OF_A_KIND:
            log.log(level, "%s", _in_words(happened))


def _in_words(happened: Event) -> str:
    """An alarm is named, so that it can be looked up and matched with its end."""
    text = happened.message if happened.message.isprintable() else repr(happened.message)
    if happened.active is not None:
        text = f"{happened.type}: {text}" if happened.active else f"{happened.type} has cleared"
    return f"{happened.route}: {text}" if happened.route else text
