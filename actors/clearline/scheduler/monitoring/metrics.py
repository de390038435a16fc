"""Handing the site's readings to Ray, whose Prometheus endpoint serves them."""

from ray.util.metrics import Gauge

from clearline.scheduler.monitoring.readings import Reading, Readings
from clearline.scheduler.scheduler import Scheduler

_EVERY_SECS = 4  # Ray sends gauges on every 10 s, and drops those that nobody has set since


def export_metrics(site: Scheduler) -> None:
    readings = Readings(site)
    site.conclusions.observers.append(readings.observe)
    site.on_heartbeat.append(_Exporter(site, readings).export_if_due)


class _Exporter:
    """Totals are gauges too. Ray's counters cannot start at 0, which hides their first step."""

    def __init__(self, site: Scheduler, readings: Readings) -> None:
        self._context = site.context
        self._readings = readings
        self._gauges: dict[str, Gauge] = {}
        self._exported: dict[tuple[str, ...], Reading] = {}
        self._due = 0.0

    def export_if_due(self) -> None:
        if self._context.stopwatch() < self._due:
            return
        self._due = self._context.stopwatch() + _EVERY_SECS
        current = {(each.name, *each.labels.values()): each for each in self._readings}
        for key in self._exported.keys() - current.keys():
            self._set(self._exported[key]._replace(value=0))  # or its last value would linger
        for reading in current.values():
            self._set(reading)
        self._exported = current

    def _set(self, reading: Reading) -> None:
        name, value, labels = reading
        if name not in self._gauges:
            description = name.replace("_", " ")
            self._gauges[name] = Gauge(f"clearline_{name}", description, ("site", *labels))
        tags = {"site": self._context.config.name, **labels}
        self._gauges[name].set(float(value), {key: _ascii(tag) for key, tag in tags.items()})


def _ascii(tag: str) -> str:
    """Ray takes no other."""
    return tag.encode("ascii", "backslashreplace").decode()
