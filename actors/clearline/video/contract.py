"""The documents of sessions and jobs, and the canonical JSON that gives them an identity."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta

from clearline.errors import InvalidInput
from clearline.records import Positive, Sha256, from_saved_json, to_pretty_json
from clearline.sources.stream_address import without_secrets
from clearline.vision.limits import MAX_IMAGE_PIXELS

T = TypeVar("T")

MAX_SEGMENT_BYTES = 128 * 2**20  # also of all the segments between two keyframes
MAX_GROUP_FRAMES = 100_000  # between two keyframes
MAX_DOCUMENT_BYTES = 64 * 2**20

Name = Annotated[str, Meta(pattern="^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$")]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Contract(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A published document: snake_case keys, and no others than these."""


class Content(Contract, frozen=True):
    """The length and digest of a file."""

    bytes: Count
    sha256: Sha256


class IndexEntry(Contract, frozen=True):
    """A line of index.jsonl. Its file is segments/<sequence, in six digits>.m4s."""

    sequence: Positive
    content: Content


class Media(Contract, frozen=True, kw_only=True):
    """The video of an epoch. Times are ticks of `timescale` a second; the size is upright."""

    codec: Name
    width: Positive
    height: Positive
    timescale: Positive
    duration: Positive
    first_pts: int  # frames outside first_pts..last_pts only serve to decode the others
    last_pts: int
    frames: Positive


class Summary(Contract, frozen=True, kw_only=True):
    """summary.json: one unbroken run of a camera's encoder."""

    schema: Literal["clearline.camera-epoch/v1"]
    session_id: Name
    source_id: Name
    epoch: Positive
    durability: Literal["fsync-per-segment"]
    reencoded: bool
    host_start_ns: Count  # the recorder's clock at the first frame
    session_start_ns: Count  # the same moment, counted from the session's clock origin
    media: Media
    segments: Positive
    index: Content
    init: Content
    stream: Content  # init.mp4 and then every segment


class CatalogEntry(Contract, frozen=True):
    """An epoch that a session holds, in camera/<source_id>/epoch-<epoch>/."""

    source_id: Name
    epoch: Positive
    summary: Content

    @property
    def path(self) -> Path:
        return Path("camera", self.source_id, f"epoch-{self.epoch}")


class Session(Contract, frozen=True, kw_only=True):
    """session.json: the catalog that seals a session."""

    schema: Literal["clearline.session/v1"]
    session_id: Name
    sealed: bool
    clock_origin_ns: Count
    epochs: tuple[CatalogEntry, ...]


class JobInput(Contract, frozen=True, kw_only=True):
    """Everything that a job holds, with no path in it."""

    session_id: Name
    clock_origin_ns: Count
    camera: CatalogEntry
    media: Media
    index: Content
    init: Content
    stream: Content


class Job(Contract, frozen=True, kw_only=True):
    """job.json: `input_sha256` is the digest of `input` as canonical JSON."""

    schema: Literal["clearline.compute-job/v1"]
    job_id: Annotated[str, Meta(pattern="^job-[0-9a-f]{24}$")]
    input_sha256: Sha256
    input: JobInput


def canonical_sha256(value: object) -> str:
    """The digest of compact UTF-8 JSON with sorted keys."""
    plain = msgspec.to_builtins(value)
    text = json.dumps(plain, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return hashlib.sha256(text.encode()).hexdigest()


def content_of(data: bytes) -> Content:
    return Content(len(data), hashlib.sha256(data).hexdigest())


def require_file(path: Path) -> int:
    """Its size."""
    if not path.is_file():
        raise InvalidInput("INPUT_MISSING", f"{without_secrets(str(path))} is missing")
    return path.stat().st_size


def read_file(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    if require_file(path) > limit:
        raise too_large(path, f"it is over {limit >> 20} MiB")
    return path.read_bytes()


def read_bound(path: Path, content: Content, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    """The bytes of a file whose length and digest another document records."""
    data = read_file(path, limit)
    if content_of(data) != content:
        raise changed(path)
    return data


def read_published(path: Path, kind: type[T]) -> T:
    """A document that only Clearline writes, so that even its spacing is known."""
    data = read_file(path)
    document = parse(data, kind, path)
    if to_pretty_json(document) != data:
        raise changed(path)
    return document


def parse(data: bytes, kind: type[T], path: Path) -> T:
    try:
        return from_saved_json(data, kind)
    except ValueError as error:
        raise invalid(path, str(error)) from None


def check_frame_size(name: object, width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise too_large(name, f"a frame has over {MAX_IMAGE_PIXELS:,} pixels")


def changed(path: Path) -> InvalidInput:
    return InvalidInput("INPUT_CHANGED", f"{path} differs from what was recorded for it")


def invalid(path: Path, reason: str) -> InvalidInput:
    return InvalidInput("DOCUMENT_INVALID", f"{path}: {reason}")


def too_large(name: object, reason: str) -> InvalidInput:
    return InvalidInput("VIDEO_TOO_LARGE", f"{name}: {reason}")


def undecodable(name: object, reason: object) -> InvalidInput:
    return InvalidInput("VIDEO_UNDECODABLE", f"{name}: {reason}")
