"""What the actors say to each other. Paths below a root are bytes, as the filesystem has them."""

import pickle
from pathlib import Path

from msgspec.structs import astuple

from clearline.records import Record
from clearline.results import Failure, ResultSource, SourceKind
from clearline.site.config import Action, Route
from clearline.vision.rule_types import DecisionRules
from clearline.work import Device, Loaded, Memory, Outcome


class Batch(Record, frozen=True):
    """Ray's pickler calls into Python for every object that it meets, so these pack themselves."""

    def __reduce__(self) -> tuple[object, ...]:
        return _unpack, (type(self), pickle.dumps(astuple(self), pickle.HIGHEST_PROTOCOL))


def _unpack(kind: type[Batch], packed: bytes) -> Batch:
    return kind(*pickle.loads(packed))


# To a source


class Capture(Record, frozen=True):
    """Where an image came from, as its camera or requester says."""

    capture_id: str | None = None
    camera_id: str | None = None
    correlation_id: str | None = None
    captured_at_ms: int | None = None

    def source(self, kind: SourceKind, relative_path: str, size: int, sha256: str) -> ResultSource:
        return ResultSource(kind, relative_path, size, sha256, *astuple(self))


class Claim(Record, frozen=True):
    """Somebody's word that a file is finished. It is checked against the file, never recorded."""

    relative_path: str
    bytes: int
    sha256: str
    capture: Capture = Capture()


class Trigger(Record, frozen=True):
    image: bytes | Claim
    correlation_id: str | None = None


class Assignment(Record, frozen=True):
    route: Route
    intake: bool  # false while the route only drains
    root_inode: int | None  # of the root as last seen, to tell it from an empty stand-in


class Order(Record, frozen=True):
    """Install a job's evidence and then, if there is an action, complete its file."""

    job: int
    inference_id: str
    path: bytes
    stat: str
    source: ResultSource
    evidence: bytes | None
    action: Action | None
    look_again: bool  # whatever is at its path afterwards is still to be dealt with


class Settle(Batch, frozen=True):
    route: Route  # as the jobs pinned it
    orders: list[Order]


# From a source


class Known(Record, frozen=True, array_like=True):
    """A file in a spool that has been admitted."""

    stat: str  # empty if it must be looked at again
    sha256: str
    marker: str | None  # the stat of the marker that proved it


class Admission(Record, frozen=True):
    path: bytes
    file: Known
    source: ResultSource


class Refusal(Record, frozen=True):
    relative_path: str
    reason: str
    detail: str


class Admit(Batch, frozen=True):
    epoch: int
    route: str
    root: Path
    admissions: list[Admission]
    refusals: list[Refusal]
    vanished: list[bytes]


class RootHealth(Record, frozen=True):
    route: str
    root: Path
    inode: int | None
    unreachable: str | None  # why it cannot be read
    unwritable: str | None  # why files cannot be completed
    searching: bool = False  # it may yet admit something with no further input
    walks: int = 0
    nudges: int = 0


class Settled(Record, frozen=True):
    job: int
    gone: bool = False  # the image has left the root
    location: bytes | None = None  # where it was moved to
    error: str | None = None


# To an executor


class FileWork(Record, frozen=True):
    path: bytes
    bytes: int
    sha256: str


class RouteWork(Record, frozen=True):
    root: Path
    source: str | None  # the actor to ask for the bytes, if the root is on another node
    rules: DecisionRules | None
    files: list[FileWork]


class Dispatch(Batch, frozen=True):
    started: int  # of the process that it is meant for
    digest: str
    parts: list[RouteWork]


class Load(Record, frozen=True):
    started: int
    digest: str
    evict: list[str]


class Unload(Record, frozen=True):
    started: int
    digest: str


# From an executor


class Hello(Record, frozen=True):
    cell: str
    started: int  # when this process did, by its node's monotonic clock; it names the process
    ordinal: str | None  # of its GPU on its node
    device: Device
    memory: Memory
    stuck_secs: float = 0.0  # how long its oldest run has lasted; a client's is known only so


class Outcomes(Batch, frozen=True):
    outcomes: list[Outcome]  # in the order of the dispatch
    memory: Memory | None = None  # only where a model has gone, since measuring takes time


class LoadOutcome(Record, frozen=True):
    outcome: Loaded | Failure
    memory: Memory
