"""The stream source actor: every background pipeline of a site, each on its own thread."""

import threading
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ray.exceptions import RayError, RayTaskError

from clearline.bundles.cache import BundleCache
from clearline.executor.leases import Lease, LeasedModel
from clearline.sources.stream_messages import PipelineOrder, PipelineState
from clearline.supervised import become_actor, crash
from clearline.transport import Handle, send, unwrapped

if TYPE_CHECKING:
    from clearline.sources.stream_worker import StreamWorker


class Streams:
    def __init__(self, name: str, scheduler: Handle, cache: Path) -> None:
        become_actor()
        self._name = name
        self._scheduler = scheduler
        self._cache = BundleCache(cache)
        self._workers: dict[int, StreamWorker] = {}

    def __repr__(self) -> str:
        return self._name

    async def sync(self, orders: list[PipelineOrder]) -> list[PipelineState]:
        """Run these pipelines and no others, and say how far each has got."""
        wanted = {order.state.view.id: order for order in orders}
        for number in self._workers.keys() - wanted.keys():
            self._workers.pop(number).stop()
        for number in wanted.keys() - self._workers.keys():
            self._workers[number] = self._start(wanted[number])
        return [worker.state() for worker in self._workers.values()]

    def _start(self, order: PipelineOrder) -> "StreamWorker":
        # Only here, because the scheduler imports this module and must not load a decoder.
        from clearline.sources.stream_worker import StreamWorker

        view = order.state.view
        worker = StreamWorker(order, self._cache, LeasedModel(partial(self._lease, view.model)))
        threading.Thread(target=worker.run, name=f"pipeline {view.id}", daemon=True).start()
        return worker

    def _lease(self, handle: int, _timeout: float | None) -> Lease:
        try:
            lease: Lease = send(self._scheduler, "verb", "lease_model", handle).future().result()
            return lease
        except RayTaskError as error:
            raise unwrapped(error) from None
        except RayError as error:
            crash(f"the scheduler does not answer: {error}")
