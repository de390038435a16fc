"""A site's background pipelines, from Python."""

import os
from typing import cast

from clearline.bundles.uris import absolute
from clearline.client.link import Link
from clearline.sources.stream_address import is_live
from clearline.views import PipelineResult, PipelineView


class Pipelines:
    def __init__(self, link: Link) -> None:
        self._link = link

    def start(
        self,
        bundle: str | os.PathLike[str] | int,
        source: str | os.PathLike[str],
        *,
        limit: int = 0,
        interval_ms: int = 0,
    ) -> int:
        """Gives its id. A `limit` of 0 results is one for a file, and endless for a stream."""
        bundle = bundle if isinstance(bundle, int) else absolute(bundle)
        source = os.fspath(source)
        source = source if is_live(source) else os.path.abspath(source)
        view = self._link.call("start_pipeline", bundle, source, limit, interval_ms, once=True)
        return cast(PipelineView, view).id

    def result(self, id: int, after: int = 0) -> PipelineResult | None:
        """The newest, if its sequence is above `after`. Reading does not consume it."""
        return cast(PipelineResult | None, self._link.call("pipeline_result", id, after))

    def status(self, id: int) -> PipelineView:
        return cast(PipelineView, self._link.call("get_pipeline", id))

    def stop(self, id: int) -> PipelineView:
        """Free its source and unpin its model. Its settings and its result stay."""
        return cast(PipelineView, self._link.call("stop_pipeline", id))

    def restart(self, id: int) -> PipelineView:
        """Run one that has ended again. Its sequence goes on."""
        return cast(PipelineView, self._link.call("restart_pipeline", id))

    def destroy(self, id: int) -> None:
        """Stop it and forget it. Its model stays resident."""
        self._link.call("destroy_pipeline", id)

    def list(self) -> list[PipelineView]:
        return cast(list[PipelineView], self._link.call("list_pipelines"))
