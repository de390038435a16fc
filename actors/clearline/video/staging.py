"""Building a directory in private, and publishing it with one rename."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clearline.files import sync_directory


@contextmanager
def workspace(target: Path) -> Iterator[Path]:
    """A hidden directory beside `target`, for one process at a time. It stays unless empty."""
    directory = target.with_name(f".{target.name}.partial")
    directory.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with suppress(FileExistsError):  # `exist_ok` fails if its last holder removes it just then
            directory.mkdir(0o700)
        with _holding(directory) as held:
            if held:
                try:
                    yield directory
                finally:
                    with suppress(OSError):
                        directory.rmdir()
                return


@contextmanager
def scratch(directory: Path) -> Iterator[Path]:
    """An empty directory for a while, whatever a killed process left under its name."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def publish(staged: Path, target: Path) -> None:
    for directory, _, _ in os.walk(staged):
        sync_directory(directory)
    staged.rename(target)  # a directory can replace nothing but an empty one
    sync_directory(target.parent)


@contextmanager
def _holding(directory: Path) -> Iterator[bool]:
    """Lock the directory. False if its last holder has removed it meanwhile."""
    try:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        yield False
        return
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield os.fstat(descriptor).st_nlink > 0
    finally:
        os.close(descriptor)
