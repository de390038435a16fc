"""What a background pipeline is told, and what it reports. Imports nothing heavy."""

from clearline.records import Record
from clearline.views import PipelineResult, PipelineView

MAX_INTERVAL_MS = 60_000


class PipelineState(Record, frozen=True):
    """All that a pipeline needs to go on in another process, but for its credentials."""

    view: PipelineView
    digest: str
    last_sequence: int | None  # at which its limit is reached
    latest: PipelineResult | None = None

    @property
    def is_complete(self) -> bool:
        return self.view.sequence == self.last_sequence


class PipelineOrder(Record, frozen=True):
    state: PipelineState
    source: str  # with its credentials
