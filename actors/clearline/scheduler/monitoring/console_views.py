"""What the console's verbs answer."""

from pathlib import Path

from clearline.messages import FileWork
from clearline.records import Record
from clearline.views import Status


class RouteActivity(Record, frozen=True):
    model: str
    last_input_ms: int | None  # None until an image has come to this scheduler


class Resident(Record, frozen=True):
    model: str
    mib: int
    loading: bool


class DeviceView(Record, frozen=True):
    cell: str
    kind: str  # the card's class, or CPU
    down: str | None  # why it takes no work
    budget_mib: int
    running: int  # jobs
    residents: list[Resident]


class Overview(Record, frozen=True):
    now_ms: int
    status: Status
    undecided: int
    activity: dict[str, RouteActivity]  # by route
    devices: list[DeviceView]


class ImageAddress(Record, frozen=True):
    """What to ask a source for, so that the pixels need not pass through the scheduler."""

    source: str  # the actor's name
    directory: Path
    file: FileWork
    upright: bool  # false if the model ignores EXIF, and so its boxes do too
