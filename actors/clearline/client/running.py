"""Running a site for as long as this process wants it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from clearline.client.link import Link, SiteStopped
from clearline.errors import ClearlineError
from clearline.ledger.database import refuse_network_share
from clearline.scheduler.cells.seats import require_a_device, uses_gpus
from clearline.site.attach import attach
from clearline.site.config import SiteConfig
from clearline.site.embedded import EmbeddedRay, embedded_ray
from clearline.site.loading import load_site
from clearline.supervised import log
from clearline.views import Progress, Status

_WATCH_SECS = 1
_PATIENCE_SECS = 1
_PROGRESS_SECS = 0.05
_MOST_UNANSWERED = 90  # checks, not seconds, so that a machine that stood still does not count


class RunningSite:
    def __init__(self, link: Link, ray: EmbeddedRay | None) -> None:
        self.link = link
        self.interrupted = threading.Event()
        self._ray = ray

    @property
    def dashboard_url(self) -> str | None:
        if self._ray:
            return self._ray.dashboard_url
        from ray._private.worker import get_dashboard_url

        address = get_dashboard_url()  # type: ignore[no-untyped-call]
        return f"http://{address}" if address else None

    def wait_until_ready(self) -> Status | None:
        """None if interrupted or stopped first."""
        while not self.interrupted.is_set():
            with self._watching():
                status: Status = self.link.call("ready", timeout=_PATIENCE_SECS)
                return status
        return None

    def serve(self) -> None:
        """Until a signal, or `clearline stop`. A scheduler that hangs is started again."""
        unanswered = 0
        while not self.interrupted.wait(_WATCH_SECS):
            unanswered += 1
            with self._watching():
                self.link.check(_PATIENCE_SECS)
                unanswered = 0
            if unanswered == _MOST_UNANSWERED:
                log.error("the scheduler has stopped answering; restarting it")
                self.link.restart_scheduler()

    def drain(self, report: Callable[[Progress], None]) -> Progress | None:
        """Until nothing more can be done. None if interrupted or stopped first."""
        while not self.interrupted.is_set():
            with self._watching():
                progress: Progress = self.link.call("progress")
                report(progress)
                if progress.idle:
                    return progress
            self.interrupted.wait(_PROGRESS_SECS)
        return None

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """A slow answer is no failure, and nor is `clearline stop`. If Ray failed, that is why."""
        self._require_ray()
        try:
            yield
        except TimeoutError:
            pass
        except SiteStopped:
            self.interrupted.set()
        except ClearlineError:
            self._require_ray()
            raise

    def _require_ray(self) -> None:
        if self._ray and (failure := self._ray.failure()):
            raise ClearlineError("RAY_FAILED", failure)


@contextmanager
def running(
    site_file: Path, address: str | None = None, *, detach: bool = False
) -> Iterator[RunningSite]:
    """On leaving, work in flight is finished and the site ends, unless it is detached."""
    config = load_site(site_file)
    with _ray_for(config, address) as ray, ExitStack() as stack:
        from clearline.client.launch import launch

        scheduler = launch(config, site_file, address, detached=detach)
        link = Link(config.name, state=config.paths.state, address=address, scheduler=scheduler)
        stack.callback(link.close)
        site = RunningSite(link, ray)
        stack.enter_context(_noting_signals(site.interrupted))
        try:
            yield site
        except BaseException:
            if detach:  # any other ends with this process
                link.end_site()
            raise
        if site.interrupted.is_set() or not detach:
            with suppress(SiteStopped):
                link.call("stop")
                link.end_site()


@contextmanager
def _ray_for(config: SiteConfig, address: str | None) -> Iterator[EmbeddedRay | None]:
    if address:  # no GPU is asked for, since a node with one may yet join
        with attach(address=address, as_owner=True):
            yield None
        return
    refuse_network_share(config.paths.ledger)
    with embedded_ray(config.paths.state) as ray:
        from ray import cluster_resources

        require_a_device(config, uses_gpus(config) and "GPU" in cluster_resources())
        yield ray


@contextmanager
def _noting_signals(interrupted: threading.Event) -> Iterator[None]:
    """The first asks for an orderly stop. A second ends the process, which loses nothing either."""
    signals = (signal.SIGINT, signal.SIGTERM)

    def note(*_: object) -> None:
        interrupted.set()
        for number in signals:
            signal.signal(number, signal.SIG_DFL)

    earlier = [signal.signal(number, note) for number in signals]
    try:
        yield
    finally:
        for number, handler in zip(signals, earlier, strict=True):
            signal.signal(number, handler)
