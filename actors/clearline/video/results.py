"""A result: an immutable directory named after its identity."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from clearline.errors import InvalidInput
from clearline.files import sha256_of, write_synced
from clearline.records import Positive, to_json, to_pretty_json
from clearline.video.contract import (
    Content,
    Contract,
    Count,
    Name,
    changed,
    parse,
    read_published,
    require_file,
)
from clearline.video.identity import Identity
from clearline.video.pipelines import FrameLine

MANIFEST = "result.json"
REPORT = "report.json"


class Report(Contract, frozen=True, kw_only=True):
    """report.json: how the run that finished this result went."""

    frames: Count
    resumed_frames: Count  # found in checkpoints, and so no part of the rate
    seconds: float
    frames_per_second: float
    peak_memory_mib: Count
    peak_cell_memory_mib: Count
    devices: tuple[str, ...]
    providers: tuple[str, ...]
    runtime_version: str | None


class VideoResult(Contract, frozen=True, kw_only=True):
    """result.json: `result_id` holds the digest of `identity` as canonical JSON."""

    schema: Literal["clearline.compute-result/v1"]
    result_id: Annotated[str, Meta(pattern="^result-[0-9a-f]{64}$")]
    identity: Identity
    frames: Positive
    artifacts: dict[Name, Content]


def write_lines(path: Path, lines: Iterable[FrameLine]) -> None:
    write_synced(path, (to_json(line) + b"\n" for line in lines))


def write_manifest(directory: Path, identity: Identity, report: Report) -> None:
    write_synced(directory / REPORT, to_pretty_json(report))
    artifacts = {name: _content(directory / name) for name in _artifacts(identity)}
    write_synced(directory / MANIFEST, to_pretty_json(_manifest(identity, artifacts)))


def open_result(directory: Path) -> VideoResult:
    """Verify a result, and give its manifest."""
    path = directory / MANIFEST
    result = read_published(path, VideoResult)
    listed = tuple(result.artifacts) == _artifacts(result.identity)
    if not listed or result != _manifest(result.identity, result.artifacts):
        raise changed(path)
    for name, content in result.artifacts.items():
        if _content(directory / name) != content:
            message = f"{directory / name} differs from what {MANIFEST} records for it"
            raise InvalidInput("INPUT_CHANGED", message)
    return result


def read_lines(directory: Path, result: VideoResult) -> Iterator[FrameLine]:
    path = directory / result.identity.pipeline.artifact
    with path.open("rb") as lines:
        for line in lines:
            yield parse(line, FrameLine, path)


def read_report(directory: Path) -> Report:
    return read_published(directory / REPORT, Report)


def _artifacts(identity: Identity) -> tuple[str, str]:
    return identity.pipeline.artifact, REPORT


def _content(path: Path) -> Content:
    return Content(require_file(path), sha256_of(path))


def _manifest(identity: Identity, artifacts: dict[str, Content]) -> VideoResult:
    return VideoResult(
        schema="clearline.compute-result/v1",
        result_id=identity.result_id,
        identity=identity,
        frames=identity.frames,
        artifacts=artifacts,
    )
