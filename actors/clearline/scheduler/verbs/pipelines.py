"""Background pipelines."""

import asyncio
import os

from clearline.errors import InvalidInput, UsageError
from clearline.scheduler.verbs.base import VerbGroup
from clearline.sources.stream_address import StreamAddress, is_live
from clearline.sources.stream_messages import MAX_INTERVAL_MS
from clearline.views import PipelineResult, PipelineView


class PipelineVerbs(VerbGroup):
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
        self._site.pipelines.require_room()
        uri, facts = await self._site.holds.find(bundle)
        if not facts.image_input:
            reason = "a pipeline needs a model whose one input is an image, and built-in adapters"
            raise UsageError("MODEL_TAKES_NO_IMAGE", reason)
        held = await self._site.holds.hold(uri, facts)
        return await self._site.pipelines.start(held, source, limit, interval_ms)

    async def restart_pipeline(self, number: int) -> PipelineView:
        """Run one that has ended again, with the settings that it had."""
        self._site.holds[(await self._site.pipelines.get(number)).view.model]  # or HANDLE_UNKNOWN
        return await self._site.pipelines.restart(number)

    async def pipeline_result(self, number: int, after: int) -> PipelineResult | None:
        state = await self._site.pipelines.get(number)
        return state.latest if state.view.sequence > after else None

    async def get_pipeline(self, number: int) -> PipelineView:
        return (await self._site.pipelines.get(number)).view

    async def list_pipelines(self) -> list[PipelineView]:
        return [state.view for state in await self._site.pipelines.current()]

    async def stop_pipeline(self, number: int) -> PipelineView:
        return await self._site.pipelines.stop(number)

    async def destroy_pipeline(self, number: int) -> None:
        await self._site.pipelines.destroy(number)
