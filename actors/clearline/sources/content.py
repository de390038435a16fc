"""Reading files that somebody else may be changing."""

import fcntl
import hashlib
import os
import signal

from clearline.errors import InvalidInput
from clearline.files import is_on_network_share
from clearline.sources.paths import require_regular

# A larger file can only be refused, and hashing the whole of it would hold up its route.
MAX_HASHED_BYTES = 1 << 30

_CHUNK_BYTES = 1 << 20
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # never waits on a FIFO


def signature(status: os.stat_result) -> str:
    """Changes whenever the file does, even if its writer restores the modification time."""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def read(path: bytes, most: int) -> bytes:
    """Up to `most` bytes of a plain file."""
    descriptor = os.open(path, _READ_FLAGS)
    try:
        status = os.fstat(descriptor)
        require_regular(status)
        return os.read(descriptor, min(most, status.st_size))
    finally:
        os.close(descriptor)


def digest(path: bytes, expected: os.stat_result) -> str:
    """Stat, hash, stat: the SHA-256 of the very version that `expected` describes."""
    descriptor = os.open(path, _READ_FLAGS)
    try:
        hasher = hashlib.sha256()
        for _ in range(0, min(expected.st_size, MAX_HASHED_BYTES), _CHUNK_BYTES):
            hasher.update(os.read(descriptor, min(_CHUNK_BYTES, expected.st_size)))
        if signature(os.fstat(descriptor)) != signature(expected):
            raise InvalidInput("CHANGED_DURING_READ", "the file changed while it was read")
        return hasher.hexdigest()
    finally:
        os.close(descriptor)


def holds(path: bytes, size: int, sha256: str, unchanged: str = "") -> bool:
    """Whether the file has these bytes. It is not read if its signature is still `unchanged`."""
    try:
        status = os.lstat(path)
        require_regular(status)
        if signature(status) == unchanged:
            return True
        return status.st_size == size and digest(path, status) == sha256
    except (FileNotFoundError, NotADirectoryError, InvalidInput):
        return False


def equals(path: bytes, data: bytes) -> bool:
    return exists(path) and holds(path, len(data), hashlib.sha256(data).hexdigest())


def same(one: bytes, other: bytes) -> bool:
    status = os.lstat(one)
    return holds(other, status.st_size, digest(one, status))


def exists(path: bytes) -> bool:
    return os.access(path, os.F_OK, follow_symlinks=False)


def is_being_written(path: bytes) -> bool:
    """The kernel refuses a read lease while any local process has the file open for writing."""
    descriptor = os.open(path, _READ_FLAGS)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the default signal would kill us
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        # Another user's file gives no lease, and a network share refuses one whoever has it open.
        return isinstance(error, BlockingIOError) and not is_on_network_share(path)
    finally:
        os.close(descriptor)
    return False
