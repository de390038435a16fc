"""Remembering by stat what has been hashed, so that a restart reads no model twice."""

import hashlib
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from clearline.files import sha256_of, write_atomically
from clearline.records import Record, from_json, to_json

T = TypeVar("T")

SETTLE_SECS = 2.0  # the coarsest file clock: a younger file could change and keep its stat


class Stamp(NamedTuple):
    value: str
    settled: bool


class Sighting(Record, frozen=True):
    """The digest that a source had while its files had this stamp."""

    stamp: str
    digest: str


class Receipt(Record, frozen=True):
    """What was in a cached bundle when it was verified, its manifest and signature included."""

    stamp: str
    hashes: dict[str, str]


def stamp_of(paths: Iterable[Path]) -> Stamp:
    stats = [(path.name, path.stat()) for path in sorted(paths)]
    facts = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
    settled = all(stat.st_ctime < time.time() - SETTLE_SECS for _, stat in stats)
    return Stamp(hashlib.sha256(ascii(facts).encode()).hexdigest(), settled)


def write_receipt(path: Path, directory: Path, hashes: dict[str, str]) -> None:
    remember(path, Receipt(stamp_of(directory / name for name in hashes).value, hashes))


def matches_receipt(path: Path, directory: Path) -> bool:
    """Hashes the files only if their stat is not the one on the receipt."""
    receipt = recall(path, Receipt)
    found = {file for file in directory.rglob("*") if not file.is_dir()}
    if not receipt or found != {directory / name for name in receipt.hashes}:
        return False
    try:
        stamp = stamp_of(found).value
        if stamp == receipt.stamp:
            return True
        if any(sha256_of(directory / name) != known for name, known in receipt.hashes.items()):
            return False
    except OSError:
        return False
    remember(path, Receipt(stamp, receipt.hashes))
    return True


def remember(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, to_json(record))


def recall(path: Path, kind: type[T]) -> T | None:
    try:
        return from_json(path.read_bytes(), kind)
    except (OSError, ValueError):
        return None
