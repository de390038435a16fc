"""The site's figures, for Ray's Prometheus endpoint."""

from clearline.scheduler.scheduler import Scheduler


def export_metrics(site: Scheduler) -> None:
    pass
