"""The published JSON Schemas. `python -m clearline.video.schemas docs/schemas` writes them."""

import sys
from pathlib import Path

import msgspec

from clearline.records import to_pretty_json
from clearline.video.contract import IndexEntry, Job, Session, Summary
from clearline.video.pipelines import FrameLine
from clearline.video.results import Report, VideoResult

_DOCUMENTS = {
    "session": Session,
    "summary": Summary,
    "index-line": IndexEntry,
    "job": Job,
    "result": VideoResult,
    "frame-line": FrameLine,
    "report": Report,
}
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def schemas() -> dict[str, bytes]:
    """By file name."""
    return {
        f"video-{name}.schema.json": to_pretty_json(_DIALECT | msgspec.json.schema(kind))
        for name, kind in _DOCUMENTS.items()
    }


if __name__ == "__main__":
    for file_name, text in schemas().items():
        Path(sys.argv[1], file_name).write_bytes(text)
