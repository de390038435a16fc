"""A running site, from Python."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Self, cast

from clearline import views
from clearline.bundles.uris import absolute
from clearline.client.history import History, LocalHistory, RemoteHistory, Results, result_filter
from clearline.client.link import Link
from clearline.client.pipelines import Pipelines
from clearline.errors import InvalidInput, UsageError
from clearline.results import Result
from clearline.site.endpoint import is_running
from clearline.site.loading import load_site
from clearline.site.whereabouts import Whereabouts, locate_site
from clearline.sources.named_files import read_input
from clearline.states import State
from clearline.vision.limits import MAX_IMAGE_BYTES
from clearline.vision.outputs import Verdict

if TYPE_CHECKING:
    from clearline.client.hosts import Host
    from clearline.video.runner import Runner

PathLike = str | os.PathLike[str]


def connect(
    site: PathLike | None = None, *, address: str | None = None, name: str | None = None
) -> "Site":
    """By its site file (default `$CLEARLINE_SITE`, then `site.toml`), or a cluster and a name."""
    if address and name and not site:
        return Site(Link(name, address=address))
    if address and not site:
        raise UsageError("SITE_NOT_NAMED", "with an address, give the site's name or its file")
    found = locate_site(Path(site) if site else None)
    return Site(
        Link(name or found.name, state=found.state, address=address or found.address), found
    )


class Site:
    """Safe to share between threads. Every failure is a `ClearlineError` with a stable code."""

    def __init__(self, link: Link, whereabouts: Whereabouts | None = None) -> None:
        self.link = link
        self._whereabouts = whereabouts
        self.history: History = RemoteHistory(link)
        self.pipelines = Pipelines(link)
        link.open()
        if whereabouts and os.access(whereabouts.ledger, os.R_OK) and not link.address:
            self.history = LocalHistory(whereabouts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The site goes on running."""
        self.link.close()

    def status(self) -> views.Status:
        return cast(views.Status, self.link.call("status"))

    def get_queue(
        self,
        route: str | None = None,
        states: Sequence[State | str] | None = None,
        cursor: str | None = None,
        max: int = 100,
    ) -> views.Queue:
        """A page of jobs, by default the undecided, with the counts and the scheduler's view."""
        return cast(views.Queue, self.link.call("get_queue", route, states, cursor, max))

    def get_models(self, cursor: str | None = None, max: int = 100) -> views.Models:
        return cast(views.Models, self.link.call("get_models", cursor, max))

    def infer(self, route: str, image: PathLike | bytes, *, timeout: float | None = None) -> Result:
        """A durable job on a trigger route. It goes on if `timeout` raises `TimeoutError`."""
        return cast(Result, self.link.call("infer", route, _bytes_of(image), timeout=timeout))

    def results(
        self,
        *,
        route: str | None = None,
        outcome: Verdict | None = None,
        model: str | None = None,
        capture: str | None = None,
        since: datetime | str | None = None,
        cursor: str | None = None,
        follow: bool = False,
    ) -> Results:
        wanted = result_filter(route, outcome, model, capture, since)
        return Results(self.history, wanted, cursor, follow)

    def explain(self, inference_id: str) -> views.Explanation:
        return self.history.explain(inference_id)

    def pause(self, route: str | None = None) -> views.Paused:
        """Images are still admitted, but none is run until `resume`."""
        return cast(views.Paused, self.link.call("pause", route))

    def resume(self, route: str | None = None) -> views.Paused:
        return cast(views.Paused, self.link.call("resume", route))

    def set_enabled(self, route: str, enabled: bool | None) -> views.Override:
        """Override the site file's `enabled` until None clears it. It survives a restart."""
        return cast(views.Override, self.link.call("set_enabled", route, enabled))

    def rescan(self, route: str | None = None) -> views.Rescanned:
        return cast(views.Rescanned, self.link.call("rescan", route))

    def retry(self, route: str | None = None, inference_id: str | None = None) -> views.Retried:
        return cast(views.Retried, self.link.call("retry", route, inference_id))

    def reconcile(self, route: str | None = None) -> views.Reconciled:
        return cast(views.Reconciled, self.link.call("reconcile", route))

    def reload(self) -> views.Reloaded:
        config = load_site(self._whereabouts.file) if self._whereabouts else None
        return cast(views.Reloaded, self.link.call("reload", config))

    def load_model(self, model: str) -> views.Preloaded:
        return cast(views.Preloaded, self.link.call("load_model", model))

    def hold_model(self, bundle: PathLike) -> views.HeldModel:
        """Make a bundle that the site file does not list resident, until `unload_model`."""
        return cast(views.HeldModel, self.link.call("hold_model", absolute(bundle)))

    def unload_model(self, model: str | int) -> views.Evicted:
        """By its id, its digest or its handle."""
        return cast(views.Evicted, self.link.call("unload_model", model))

    def rollback(self, model: str | None = None, *, route: str | None = None) -> views.RolledBack:
        """Return a route, or every route of a model, to the model that it had before."""
        return cast(views.RolledBack, self.link.call("rollback", model, route, once=True))

    def backup(self, target: PathLike) -> None:
        """Copy the ledger, as of one moment, to a new file on the scheduler's machine."""
        self.link.call("backup", Path(target).absolute(), once=True)

    def replay(
        self, route: str, model: str, since: datetime | str | None = None
    ) -> Iterator[views.Replayed]:
        """Run a route's past images through another model. Nothing is recorded or moved."""
        if os.sep in model or os.path.isfile(model):
            model = absolute(model)
        wanted, after = result_filter(route, since=since), 0
        while page := cast(list[views.Replayed], self.link.call("replay", wanted, model, after)):
            yield from page
            after = page[-1].cursor

    def host(self) -> "Host":
        """This site's cells, for a `ModelBundle`."""
        from clearline.client.site_host import SiteHost

        return SiteHost(self.link)

    def video_runner(self) -> "Runner":
        """This site's cells, for one run over a video."""
        from clearline.client.site_runner import SiteRunner

        return SiteRunner(self.link)

    def run_video(
        self,
        video: PathLike,
        bundle: PathLike,
        results: PathLike,
        *,
        pipeline: str | None = None,
        every: int = 1,
        progress: Callable[[int, int], None] | None = None,
        cancel: Event | None = None,
    ) -> Path:
        """The result's directory. `progress` is told the frames done, and the frames in all."""
        from clearline.video.run import run_video

        return run_video(
            video,
            bundle,
            results,
            pipeline=pipeline,
            every=every,
            runner=self.video_runner(),
            progress=progress,
            cancel=cancel,
        )

    def stop(self) -> None:
        """Finish what is in flight, and end the site."""
        self.link.call("stop")
        self.link.end_site()
        while self._whereabouts and is_running(self._whereabouts.state):
            time.sleep(0.02)  # until it could be started again


def _bytes_of(image: PathLike | bytes) -> bytes:
    if isinstance(image, str | os.PathLike):
        image = read_input(image)
    if not isinstance(image, bytes | bytearray | memoryview):
        raise UsageError("BAD_ARGS", f"an image is a path or bytes, not {type(image).__name__}")
    if not image:
        raise InvalidInput("EMPTY_BODY", "the image has no bytes")
    if len(image) > MAX_IMAGE_BYTES:
        raise InvalidInput("IMAGE_TOO_LARGE", f"the image is over {MAX_IMAGE_BYTES:,} bytes")
    return bytes(image)
