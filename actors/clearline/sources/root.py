"""Whether a route's directories are there, are the right ones, and can be written."""

import fcntl
import os
import threading
from pathlib import Path
from weakref import WeakValueDictionary

from clearline.sources.paths import WORKING_PREFIX, as_root, describe


class _Lock:
    """Keeps other sites out of a root. Routes of this process share it while an old one drains."""

    _held: "WeakValueDictionary[tuple[int, int], _Lock]" = WeakValueDictionary()
    _guard = threading.Lock()

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __del__(self) -> None:
        os.close(self._descriptor)

    @classmethod
    def on(cls, directory: Path) -> "_Lock":
        fresh = cls(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
        status = os.fstat(fresh._descriptor)
        with cls._guard:
            lock = cls._held.setdefault((status.st_dev, status.st_ino), fresh)
        fcntl.flock(lock._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return lock


class Root:
    def __init__(self, directory: Path, inode: int | None) -> None:
        self.directory = directory
        self.path = as_root(directory)
        self.inode = inode  # None until it has been seen; only then is it created if missing
        self._identity: tuple[int, int] | None = None
        self._lock: _Lock | None = None

    def check(self, *, mutated: bool, has_files: bool) -> str | None:
        """Why the root cannot be used now. `has_files` says that the ledger expects some in it."""
        try:
            if self.inode is None:
                self.directory.mkdir(parents=True, exist_ok=True)
            status = os.stat(self.path)
            if has_files and self.inode not in (None, status.st_ino) and self._is_empty():
                return f"{self.directory} has been replaced by an empty directory"
            if self._identity != (status.st_dev, status.st_ino) or not mutated:
                self._lock = None
            if mutated and not self._lock:
                self._lock = _Lock.on(self.directory)
        except BlockingIOError:
            return f"another site is using {self.directory}"
        except OSError as error:
            return describe(error)
        self.inode, self._identity = status.st_ino, (status.st_dev, status.st_ino)
        return None

    def release(self) -> None:
        self._lock = None

    def _is_empty(self) -> bool:
        with os.scandir(self.directory) as entries:
            return next(entries, None) is None


def why_unwritable(directory: Path, size: int, route: str) -> str | None:
    """Found out by writing, which a full disk, a read-only mount and a wrong owner all refuse."""
    probe = as_root(directory) + WORKING_PREFIX + route.encode() + b".probe"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, size)
        finally:
            os.close(descriptor)
            os.unlink(probe)
    except OSError as error:
        return f"cannot write in {directory}: {error.strerror}"
    return None
