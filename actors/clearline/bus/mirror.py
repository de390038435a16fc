"""The decision mirror: single values of a fresh result, for consumers that only read signals."""

from collections.abc import Iterable, Sequence

from clearline.bus.connection import Connection
from clearline.bus.formats import Message, now_ms
from clearline.bus.port import SitePort
from clearline.bus.reports import timestamp
from clearline.ledger.outbox import Outgoing
from clearline.site.config import DecisionSignal, Route
from clearline.sources.content import changed_ms
from clearline.vision.rule_paths import PathError, find

FRESH_MS = 5_000


class Mirror:
    def __init__(self, connection: Connection, site: SitePort) -> None:
        self._connection = connection
        self._site = site
        self._signals: dict[str, Sequence[DecisionSignal]] = {}
        self._not_clear_at: dict[str, int] = {}  # when each route's newest such image arrived

    def configure(self, routes: Iterable[Route]) -> None:
        self._signals = {route.id: route.outputs.decision_signals for route in routes}

    def reflect(self, rows: Sequence[Outgoing], connected_ms: int) -> None:
        """A signal reads as the present, so a result from a backlog sends none."""
        since_ms = max(connected_ms, now_ms() - FRESH_MS)
        for row in rows:
            signals = self._signals.get(row.route)
            if signals and not self._is_outdated_clear(row) and row.committed_ms >= since_ms:
                self._send(row, signals)

    def _is_outdated_clear(self, row: Outgoing) -> bool:
        """A retry decides an image after later ones. A time in the future is no guide."""
        arrived_ms = changed_ms(row.stat)
        overtaken = arrived_ms < self._not_clear_at.get(row.route, 0) <= now_ms()
        if row.outcome != "CLEAR" and not overtaken:
            self._not_clear_at[row.route] = arrived_ms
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
