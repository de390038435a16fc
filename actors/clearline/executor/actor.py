"""The executor actor: a cell that Ray can call, and restart."""

import asyncio
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import ray
from ray.exceptions import RayError

from clearline.bundles.cache import BundleCache
from clearline.errors import ClearlineError
from clearline.executor.delivery import open_model
from clearline.executor.failures import classify
from clearline.executor.leasing import Leasing
from clearline.messages import Dispatch, Hello, Load, LoadOutcome, Outcomes, RouteWork, Unload
from clearline.results import Failure
from clearline.sources.reading import ROOT_UNREACHABLE, Reader
from clearline.supervised import become_actor, crash
from clearline.transport import Handle, call, send
from clearline.work import CellSettings, Loaded, Outcome, Work

if TYPE_CHECKING:
    from clearline.video.ranges import RangeResult, VideoRange


class Executor:
    def __init__(
        self,
        name: str,
        cell: str,
        scheduler: Handle,
        settings: CellSettings,
        cache: Path,
        root_timeout_secs: float,
    ) -> None:
        become_actor()
        self._started = time.monotonic_ns()
        send(scheduler, "cell_started", cell, self._started)  # early, so that a failed start counts
        # Only here, because the scheduler imports this module and must not load the runtime.
        from clearline.executor.cell import Cell
        from clearline.executor.devices import keep_heap_warm

        keep_heap_warm()
        self._name = name
        self._id = cell
        self._scheduler = scheduler
        self._ordinal = next(map(str, ray.get_gpu_ids()), None)
        self._cell = Cell(settings, None if self._ordinal is None else 0)
        self._leasing = Leasing(self._cell, settings.threads)
        self._cache = BundleCache(cache)
        self._reader = Reader(root_timeout_secs)
        self._image_inputs: dict[str, str] = {}
        self._sources: dict[str, Handle] = {}

    def __repr__(self) -> str:
        return self._name

    async def hello(self) -> Hello:
        cell = self._cell
        return Hello(
            self._id, self._started, self._ordinal, cell.device, cell.memory(), cell.stuck_secs()
        )

    async def load(self, message: Load) -> LoadOutcome:
        self._require_current(message.started)
        for victim in message.evict:
            self._unload(victim)
        outcome: Loaded | Failure
        try:
            model = await open_model(self._cache, message.digest, self._scheduler)
            self._image_inputs[message.digest] = model.facts.image_input or ""
            outcome = await asyncio.wrap_future(self._cell.load(model))
        except (ClearlineError, OSError) as error:
            outcome = classify(error)
        self._end_if_contaminated([outcome])
        return LoadOutcome(outcome, self._cell.memory())

    async def unload(self, message: Unload) -> Outcomes:
        self._require_current(message.started)
        self._unload(message.digest)
        return Outcomes([], self._cell.memory())

    async def run(self, message: Dispatch) -> Outcomes:
        self._require_current(message.started)
        parts = await asyncio.gather(*(self._run_part(message.digest, p) for p in message.parts))
        return Outcomes([outcome for part in parts for outcome in part])

    async def grant(self, started: int, holder: str, digest: str) -> None:
        self._require_current(started)
        self._leasing.grant(holder, digest, self._image_inputs[digest])

    async def revoke(self, holder: str) -> None:
        self._leasing.revoke(holder)

    async def infer(self, holder: str, work: Work) -> Outcome:
        outcome = await self._leasing.infer(holder, work)
        self._end_if_contaminated([outcome])
        return outcome

    async def run_range(self, holder: str, video_range: "VideoRange") -> "RangeResult":
        result = await self._leasing.run_range(holder, video_range)
        self._end_if_contaminated([result.failure])
        return result

    def _unload(self, digest: str) -> None:
        self._leasing.revoke_model(digest)
        self._cell.unload(digest)

    async def _run_part(self, digest: str, part: RouteWork) -> list[Outcome]:
        contents, port = await self._read(part), self._image_inputs.get(digest, "")
        items = [
            Work({port: data}, file.sha256, part.rules)
            for file, data in zip(part.files, contents, strict=True)
            if isinstance(data, bytes)
        ]
        outcomes = await asyncio.wrap_future(self._cell.submit(digest, items))
        self._end_if_contaminated(outcomes)
        answers = iter(outcomes)
        return [next(answers) if isinstance(data, bytes) else data for data in contents]

    async def _read(self, part: RouteWork) -> list[bytes | Failure]:
        if not part.source:
            return await self._reader.read(part.root, part.files)
        try:
            if part.source not in self._sources:
                self._sources[part.source] = await asyncio.to_thread(ray.get_actor, part.source)
            return list(await call(self._sources[part.source], "read", part.root, part.files))
        except (RayError, ValueError):
            self._sources.pop(part.source, None)
            silent = Failure(ROOT_UNREACHABLE, "its source does not answer", "transient")
            return [silent] * len(part.files)

    def _require_current(self, started: int) -> None:
        if started != self._started:
            raise ClearlineError("CELL_RESTARTED", "its process ended")

    @staticmethod
    def _end_if_contaminated(outcomes: Iterable[object]) -> None:
        for outcome in outcomes:
            if isinstance(outcome, Failure) and outcome.class_ == "contaminating":
                crash(f"the device can no longer be trusted: {outcome.message}")
