"""Background pipelines."""

import asyncio
import os

from clearline.errors import InvalidInput, UsageError
from clearline.scheduler.clients.pipelines import Pipelines
from clearline.scheduler.scheduler import Scheduler
from clearline.scheduler.verbs.leases import LeaseVerbs
from clearline.sources.stream_address import StreamAddress, is_live
from clearline.sources.stream_messages import MAX_INTERVAL_MS
from clearline.views import PipelineResult, PipelineView


class PipelineVerbs(LeaseVerbs):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._pipelines = Pipelines(scheduler)

    async def start_pipeline(
        self, bundle: str | int, source: str, limit: int, interval_ms: int
    ) -> PipelineView:
        if not isinstance(limit, int) or not 0 <= limit < 2**32:
            raise UsageError("BAD_ARGS", "limit must be a whole number below 2^32, or 0")
        if not isinstance(interval_ms, int) or not 0 <= interval_ms <= MAX_INTERVAL_MS:
            raise UsageError("BAD_ARGS", f"interval_ms must be from 0 to {MAX_INTERVAL_MS}")
        if is_live(source):
            StreamAddress(source)  # refuses one that is malformed
        elif not await asyncio.to_thread(os.path.isfile, source):
            raise InvalidInput("INPUT_MISSING", "the source is no file, rtsp:// URL or camera")
        self._pipelines.require_room()
        uri, facts = await self._holds.find(bundle)
        if not facts.image_input:
            reason = "a pipeline needs a model whose one input is an image, and built-in adapters"
            raise UsageError("MODEL_TAKES_NO_IMAGE", reason)
        held = await self._holds.hold(uri, facts)
        return await self._pipelines.start(held, source, limit, interval_ms)

    async def restart_pipeline(self, number: int) -> PipelineView:
        """Run one that has ended again, with the settings that it had."""
        self._holds[(await self._pipelines.get(number)).view.model]  # or HANDLE_UNKNOWN
        return await self._pipelines.restart(number)

    async def pipeline_result(self, number: int, after: int) -> PipelineResult | None:
        state = await self._pipelines.get(number)
        return state.latest if state.view.sequence > after else None

    async def get_pipeline(self, number: int) -> PipelineView:
        return (await self._pipelines.get(number)).view

    async def list_pipelines(self) -> list[PipelineView]:
        return [state.view for state in await self._pipelines.current()]

    async def stop_pipeline(self, number: int) -> PipelineView:
        return await self._pipelines.stop(number)

    async def destroy_pipeline(self, number: int) -> None:
        await self._pipelines.destroy(number)
