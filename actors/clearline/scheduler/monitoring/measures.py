"""The site's figures under the names that they have on the bus."""

from clearline.ledger import jobs
from clearline.scheduler.scheduler import Scheduler
from clearline.states import State

SUMS_OF_MS = ("queueMs", "inferenceMs", "totalMs")  # over the jobs that succeeded

# The counters that each group reports under their own names.
_COUNTED = {
    "Discovery": "discovered rejected hintsAccepted hintsRejected hintsUnmapped captureRecords "
    "triggersAccepted triggersRejected",
    "Queue": "admitted dispatched",
    "ModelCache": "staged activated stagingFailures warmupFailures rollbacks",
    "Gpu": "loads evictions recycles",
    "Inference": "succeeded failed retried exhausted blocked",
    "Outbox": "published",
    "Completion": "completed archived deleted quarantined retained mirrored",
}


def measures(site: Scheduler) -> dict[str, dict[str, float]]:
    counters, storage, kept = site.context.events.counters, site.health.storage, site.housekeeping
    counts, statuses = jobs.counts(site.context.db), site.health.statuses()
    cells = site.fleet.live()
    sessions = [session for cell in cells for session in cell.sessions.values()]
    roots = [root for link in site.sources.links.values() for root in link.health.values()]
    groups: dict[str, dict[str, float]] = {
        "Discovery": {
            "rescans": sum(root.walks for root in roots),
            "nudges": sum(root.nudges for root in roots),
        },
        "Queue": {
            "queued": counts[State.READY],
            "retryWaiting": counts[State.RETRY_WAIT],
            "oldestAgeSecs": max((each.oldest_age_secs for each in statuses), default=0),
            "pausedRoutes": sum(each.paused for each in statuses),
        },
        "ModelCache": {
            "cachedBundles": kept.cached_bundles,
            "routesStaging": sum(each.state == "STAGING" for each in statuses),
        },
        "Gpu": {
            "residentModels": len(sessions),
            "residentMiB": sum(session.mib for session in sessions),
            "healthyCells": len(cells),
        },
        "Inference": {name: counters[name] / (counters["succeeded"] or 1) for name in SUMS_OF_MS},
        "Outbox": {
            "pending": storage.outbox_rows,
            "reservedBytes": storage.outbox_bytes,
            "attempted": counters["published"] + counters["publishFailed"],
            "failed": counters["publishFailed"],
            "exhausted": counters["publishExhausted"],
        },
        "Completion": {"failed": counters["cleanupFailed"]},
        "Disk": {
            "stateDbBytes": kept.ledger_bytes,
            "modelCacheBytes": kept.cache_bytes,
            "stagingBytes": kept.staging_bytes,
            "freeMiB": storage.free_mib,
        },
    }
    for group, names in _COUNTED.items():
        groups[group] |= {name: counters[name] for name in names.split()}
    return groups
