"""The decision mirror: single values of a fresh result, for consumers that only read signals."""

from collections.abc import Iterable, Sequence

from clearline.bus.connection import Connection
from clearline.bus.formats import Message, now_ms
from clearline.bus.port import SitePort
from clearline.bus.reports import timestamp
from clearline.bus.tasks import Tasks
from clearline.ledger.outbox import Outgoing
from clearline.records import from_json, to_json
from clearline.site.config import DecisionSignal, Route
from clearline.vision.rule_paths import PathError, find

FRESH_MS = 5_000

_NOTE = "bus/mirror"


class Mirror:
    def __init__(self, connection: Connection, site: SitePort, tasks: Tasks) -> None:
        self._connection = connection
        self._site = site
        self._tasks = tasks
        self._signals: dict[str, Sequence[DecisionSignal]] = {}
        # When each route's newest image that was not CLEAR arrived.
        self._not_clear_at = from_json(site.recall(_NOTE).get(_NOTE, b"{}"), dict[str, int])

    def configure(self, routes: Iterable[Route]) -> None:
        self._signals = {route.id: route.outputs.decision_signals for route in routes}

    def reflect(self, rows: Sequence[Outgoing], connected_ms: int) -> None:
        """A signal reads as the present, so a result from a backlog sends none."""
        now, before = now_ms(), self._not_clear_at.copy()
        if connected_ms > now:  # the clock has been set back since
            connected_ms = 0
        fresh = range(max(connected_ms, now - FRESH_MS), now + 1)
        mirrored = (row for row in rows if self._signals.get(row.route))
        # The backlog goes first, since a FAIL that sends nothing cannot take a CLEAR back.
        for row in sorted(mirrored, key=lambda row: row.committed_ms in fresh):
            if not self._is_outdated_clear(row, now) and row.committed_ms in fresh:
                self._send(row, self._signals[row.route])
        if self._not_clear_at != before:  # committed before these rows can leave the outbox
            self._tasks.spawn(self._site.remember(_NOTE, to_json(self._not_clear_at)))

    def _is_outdated_clear(self, row: Outgoing, now: int) -> bool:
        """A retry decides an image after later ones. A future time is no guide to a past one."""
        not_clear_at = self._not_clear_at.get(row.route, 0)
        overtaken = row.arrived_ms < not_clear_at and not row.arrived_ms <= now < not_clear_at
        if row.outcome != "CLEAR" and not overtaken:
            self._not_clear_at[row.route] = row.arrived_ms
        return overtaken and row.outcome == "CLEAR"

    def _send(self, row: Outgoing, signals: Sequence[DecisionSignal]) -> None:
        result = self._connection.format.decode(row.payload).body
        sample = {
            "quality": "GOOD" if result["status"] == "SUCCEEDED" else "BAD",
            "serverTs": timestamp(row.committed_ms),
            "serverTsMs": row.committed_ms,
        }
        for signal in signals:
            value = _first_match(signal.value, result)
            if isinstance(value, str | int | float):
                body = {"signal": {"id": signal.id}, "samples": [{"value": value, **sample}]}
                self._connection.send(
                    self._connection.topics.signal(row.route, signal.id),
                    Message("SouthboundSignalUpdate", body, "southbound_signal_update", row.route),
                )
                self._site.count("mirrored")


def _first_match(path: str, result: object) -> object:
    try:
        return next(iter(find(path, result)), None)
    except PathError:
        return None
