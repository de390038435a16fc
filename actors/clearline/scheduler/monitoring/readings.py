"""The site's figures as Prometheus series. Results are summed here, to be read in one go."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple, get_args

from msgspec.structs import astuple

from clearline.ledger import jobs
from clearline.results import Result, Timings
from clearline.scheduler.monitoring.storage import MIB
from clearline.scheduler.scheduler import Scheduler
from clearline.states import UNFINISHED
from clearline.vision.outputs import Verdict

_BOUNDS_MS = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000, 60_000, 300_000)
_BOUND_LABELS = (*(f"{bound / 1000:g}" for bound in _BOUNDS_MS), "+Inf")
_TOTALS = {
    "admitted": "jobs_admitted_total",
    "dispatched": "jobs_dispatched_total",
    "batches": "batches_total",
    "succeeded": "jobs_succeeded_total",
    "failed": "jobs_failed_total",
    "retried": "jobs_retried_total",
    "completed": "jobs_completed_total",
    "cleanupFailed": "completion_failures_total",
    "rejected": "files_rejected_total",
    "triggersRejected": "triggers_rejected_total",
    "loads": "model_loads_total",
    "loadFailures": "model_load_failures_total",
    "evictions": "model_evictions_total",
    "recycles": "cell_recycles_total",
    "published": "published_total",
    "publishFailed": "publish_failures_total",
}


class Reading(NamedTuple):
    name: str
    value: float
    labels: dict[str, str] = {}


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * len(_BOUND_LABELS)
        self.sum_ms = 0.0


class Readings:
    def __init__(self, site: Scheduler) -> None:
        self._site = site
        self._outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._stages = {stage: _Histogram() for stage in Timings.__struct_fields__}

    def observe(self, result: Result) -> None:
        self._outcomes[result.route_id][result.decision.outcome] += 1
        for histogram, ms in zip(self._stages.values(), astuple(result.timings_ms), strict=True):
            if ms is not None:
                histogram.counts[bisect_left(_BOUNDS_MS, ms)] += 1
                histogram.sum_ms += ms

    def __iter__(self) -> Iterator[Reading]:
        yield from self._of_health()
        yield from self._of_work()
        yield from self._of_stages()
        yield from self._of_cells()
        yield from self._of_storage()

    def _of_health(self) -> Iterator[Reading]:
        """A route that is idle and well has no series here, so hundreds of them cost nothing."""
        health, alarms = self._site.health, self._site.context.events.alarms.values()
        statuses = health.statuses()
        yield Reading("ready", not health.problems(statuses))
        for state in ("ONLINE", "DEGRADED", "STAGING", "DISABLED"):
            yield Reading("routes", sum(each.state == state for each in statuses), {"state": state})
        yield Reading("oldest_job_seconds", max((s.oldest_age_secs for s in statuses), default=0))
        for each in statuses:
            if each.queued:
                yield Reading("route_queued", each.queued, {"route": each.id})
                yield Reading("route_oldest_job_seconds", each.oldest_age_secs, {"route": each.id})
        yield Reading("alarms", len(alarms))
        for alarm in alarms:
            labels = {"type": alarm.type, "severity": alarm.severity, "route": alarm.route or ""}
            yield Reading("alarm", 1, labels)

    def _of_work(self) -> Iterator[Reading]:
        context = self._site.context
        counts = jobs.counts(context.db)
        for state in UNFINISHED:
            yield Reading("jobs", counts[state], {"state": state.value})
        for counter, name in _TOTALS.items():
            yield Reading(name, context.events.counters[counter])
        for route, outcomes in self._outcomes.items():
            for outcome in get_args(Verdict):
                labels = {"route": route, "outcome": outcome}
                yield Reading("results_total", outcomes[outcome], labels)

    def _of_stages(self) -> Iterator[Reading]:
        for stage, histogram in self._stages.items():
            for bound, count in zip(_BOUND_LABELS, accumulate(histogram.counts), strict=True):
                yield Reading("stage_seconds_bucket", count, {"stage": stage, "le": bound})
            yield Reading("stage_seconds_count", sum(histogram.counts), {"stage": stage})
            yield Reading("stage_seconds_sum", histogram.sum_ms / 1000, {"stage": stage})

    def _of_cells(self) -> Iterator[Reading]:
        for cell in self._site.fleet.cells.values():
            labels = {"cell": cell.id}
            if not cell.unused:
                yield Reading("cell_up", cell.state is not None, labels)
            if state := cell.state:
                held_mib = sum(session.mib for session in state.sessions.values())
                yield Reading("cell_models", len(state.sessions), labels)
                yield Reading("cell_resident_bytes", held_mib * MIB, labels)
                yield Reading("cell_budget_bytes", state.budget_mib * MIB, labels)
                yield Reading("cell_spare_bytes", max(0, state.spare_mib) * MIB, labels)

    def _of_storage(self) -> Iterator[Reading]:
        storage, kept = self._site.health.storage, self._site.housekeeping
        yield Reading("outbox_results", storage.outbox_rows)
        yield Reading("outbox_fullness", storage.outbox_share)
        yield Reading("disk_free_bytes", storage.free_mib * MIB)
        yield Reading("disk_floor_bytes", storage.floor_mib * MIB)
        yield Reading("stored_bytes", kept.ledger_bytes, {"store": "ledger"})
        yield Reading("stored_bytes", kept.cache_bytes, {"store": "models"})
        yield Reading("stored_bytes", kept.staging_bytes, {"store": "staging"})
