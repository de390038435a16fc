"""One run of a site, which outlives any of its schedulers."""

from clearline.records import Record
from clearline.site.config import SiteConfig


class Launch(Record, frozen=True):
    id: str
    site_file: str
    config: SiteConfig  # as last reloaded: Ray restarts an actor with its first arguments
    address: str | None  # of the cluster, unless Ray is embedded
    after_result: int = 0  # the newest cursor when the run began
