"""Removing the staged or archived files of jobs that have had their time."""

import os
import time
from collections.abc import Sequence

from clearline.files import sha256_of
from clearline.names import plain_name, qualified_name
from clearline.records import Record
from clearline.results import ResultSource
from clearline.sources import content
from clearline.sources.durable import Changes


class Expired(Record, frozen=True):
    """What one job left on disk."""

    job: int
    inference_id: str
    image: bytes  # the whole path
    source: ResultSource
    evidence: list[str]  # the digests of its sidecars
    companions: list[bytes]  # the suffixes of what may have been moved with it
    ended_ms: int


def expire(batch: Sequence[Expired], age_secs: float) -> list[int]:
    """The jobs that have nothing left to remove. The others are to be asked about again."""
    changes, done = Changes(), []
    for each in batch:
        # A trigger may have staged the same bytes again since the ledger was read.
        if not _touched_since(each.image, time.time() - age_secs):
            _remove(each, changes)
            done.append(each.job)
    changes.sync()
    return done


def _remove(expired: Expired, changes: Changes) -> None:
    """In an order that can be repeated after a crash. What has changed is no longer ours."""
    image, source = expired.image, expired.source
    ours = content.holds(image, source.bytes, source.sha256)
    if content.exists(image) and not ours:
        return
    for sidecar in (plain_name(image), qualified_name(image, expired.inference_id)):
        if content.is_plain_file(sidecar) and sha256_of(sidecar) in expired.evidence:
            changes.remove(sidecar)
    if ours and not content.exists(plain_name(image)):  # or it is a later job's image too
        for companion in (image + suffix for suffix in expired.companions):
            if content.is_plain_file(companion) and _written_ms(companion) <= expired.ended_ms:
                changes.remove(companion)
        changes.remove(image)


def _touched_since(path: bytes, moment: float) -> bool:
    return content.exists(path) and os.lstat(path).st_ctime > moment


def _written_ms(path: bytes) -> float:
    return os.lstat(path).st_mtime * 1000
