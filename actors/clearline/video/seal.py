"""Turning an ordinary video file into a sealed session."""

import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from clearline.errors import InvalidInput, UsageError
from clearline.files import sha256_of, write_synced
from clearline.records import to_json, to_pretty_json
from clearline.video.contract import (
    CatalogEntry,
    Content,
    IndexEntry,
    Media,
    Session,
    Summary,
    changed,
    content_of,
    require_file,
    undecodable,
)
from clearline.video.epoch import Epoch, segment_name
from clearline.video.fragments import read_boxes, read_samples, read_track
from clearline.video.remux import remux
from clearline.video.staging import publish, scratch, workspace

SOURCE_ID = "main"


def seal(file: Path, session: Path) -> Path:
    """The same file always gives the same session, wherever it lies and whatever its name."""
    require_file(file)
    if session.exists() and (session.is_file() or any(session.iterdir())):
        raise UsageError("OUTPUT_EXISTS", f"{session} exists; name a new or empty directory")
    target = session.resolve()
    with workspace(target) as work, scratch(work / "staged") as staged:
        write_session(file, staged)
        publish(staged, target)
    return session


def write_session(file: Path, directory: Path) -> None:
    digest = sha256_of(file)
    session_id = f"file-{digest[:24]}"
    folder = directory / CatalogEntry(SOURCE_ID, 1, content_of(b"")).path
    with tempfile.TemporaryFile(dir=directory) as track:
        summary = to_pretty_json(_write_epoch(file, track, folder, session_id))
    if sha256_of(file) != digest:
        raise changed(file)
    write_synced(folder / "summary.json", summary)
    entry = CatalogEntry(SOURCE_ID, 1, content_of(summary))
    try:
        Epoch(folder, entry.summary).verify(session_id, 0, entry)
    except InvalidInput as error:
        raise undecodable(file, error.message.removeprefix(f"{folder}/")) from None
    catalog = Session(
        schema="clearline.session/v1",
        session_id=session_id,
        sealed=True,
        clock_origin_ns=0,
        epochs=(entry,),
    )
    write_synced(directory / "session.json", to_pretty_json(catalog))


def _write_epoch(file: Path, track_file: IO[bytes], folder: Path, session_id: str) -> Summary:
    video = remux(file, track_file)
    track_file.seek(0)
    parts = _parts(track_file)
    init = next(parts)
    write_synced(folder / "init.mp4", init)
    track, stream = read_track(init), hashlib.sha256(init)
    lines, duration = [], 0
    for sequence, segment in enumerate(parts, 1):
        write_synced(folder / segment_name(sequence), segment)
        stream.update(segment)
        duration += sum(sample.duration for sample in read_samples(segment, track))
        lines.append(to_json(IndexEntry(sequence, content_of(segment))) + b"\n")
    index = b"".join(lines)
    write_synced(folder / "index.jsonl", index)
    return Summary(
        schema="clearline.camera-epoch/v1",
        session_id=session_id,
        source_id=SOURCE_ID,
        epoch=1,
        durability="fsync-per-segment",
        reencoded=video.reencoded,
        host_start_ns=0,
        session_start_ns=0,
        media=Media(
            codec=video.codec,
            width=video.size[0],
            height=video.size[1],
            timescale=track.timescale,
            duration=duration,
            first_pts=round(video.first * track.timescale),
            last_pts=round(video.last * track.timescale),
            frames=video.frames,
        ),
        segments=len(lines),
        index=content_of(index),
        init=content_of(init),
        stream=Content(track_file.tell(), stream.hexdigest()),
    )


def _parts(track_file: IO[bytes]) -> Iterator[bytes]:
    """init.mp4, which ends with the movie box, and then the segments, which end with data."""
    part = b""
    for kind, header, body in read_boxes(track_file):
        part += header + body
        if kind in (b"moov", b"mdat"):
            yield part
            part = b""
