"""Creating and moving many files durably, at the cost of about one journal commit."""

import errno
import os
import shutil
from contextlib import suppress

from clearline.files import rename_no_replace, sync_directory
from clearline.sources import content
from clearline.sources.paths import directory_of

_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW


class Draft:
    """A file on its way to disk under a hidden name.

    Writing every draft of a batch before publishing the first lets the disk take them together.
    """

    def __init__(self, partial: bytes, target: bytes, data: bytes) -> None:
        self._partial = partial
        self._target = target
        self._descriptor = os.open(partial, _WRITE_FLAGS, 0o666)
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)  # starts the write
        except OSError:
            os.close(self._descriptor)
            os.unlink(partial)
            raise

    def sync(self) -> None:
        try:
            os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)

    def publish(self) -> None:
        rename_no_replace(self._partial, self._target)

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self._partial)


class Changes:
    """Remembers the directories that it changed, to sync each once."""

    def __init__(self) -> None:
        self._directories: set[bytes] = set()

    def touch(self, path: bytes) -> None:
        self._directories.add(directory_of(path))

    def make_room(self, path: bytes) -> None:
        """Create the directories above `path`."""
        directory = directory_of(path)
        if directory not in self._directories and not os.path.isdir(directory):
            self.make_room(directory[:-1])
            with suppress(FileExistsError):
                os.mkdir(directory)
        self._directories.add(directory)

    def move(self, source: bytes, target: bytes, partial: bytes) -> None:
        """Move a file, or drop it if the target already holds the same bytes."""
        try:
            rename_no_replace(source, target)
        except OSError as error:
            if not (content.exists(target) and content.same(source, target)):
                if error.errno != errno.EXDEV:
                    raise
                _copy(source, target, partial)
            sync_directory(os.path.dirname(target))  # before the only other copy goes
            os.unlink(source)
        self.touch(source)
        self.touch(target)

    def remove(self, path: bytes) -> None:
        os.unlink(path)
        self.touch(path)

    def sync(self) -> None:
        while self._directories:
            with suppress(FileNotFoundError, NotADirectoryError):  # nothing was put there
                sync_directory(self._directories.pop())


def _copy(source: bytes, target: bytes, partial: bytes) -> None:
    try:
        with open(source, "rb") as old, open(os.open(partial, _WRITE_FLAGS, 0o600), "wb") as new:
            shutil.copyfileobj(old, new)
            new.flush()
            with suppress(PermissionError):  # some shares keep no modes or times
                shutil.copystat(source, partial)
            os.fsync(new)
        rename_no_replace(partial, target)
    except OSError:
        with suppress(OSError):
            os.unlink(partial)
        raise
