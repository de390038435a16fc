"""Reading files that somebody else may be changing."""

import fcntl
import hashlib
import os
import signal
import stat

from clearline.errors import ClearlineError, InvalidInput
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
        sha256 = _hash(descriptor, expected.st_size)
        if signature(os.fstat(descriptor)) != signature(expected):
            raise InvalidInput("CHANGED_DURING_READ", "the file changed while it was read")
        return sha256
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


def is_plain_file(path: bytes) -> bool:
    try:
        return stat.S_ISREG(os.lstat(path).st_mode)
    except OSError:
        return False


def signature_at_rest(path: bytes, size: int, sha256: str) -> str | None:
    """None unless the file has these bytes. Raises FILE_IN_USE while a writer has it open."""
    descriptor = os.open(path, _READ_FLAGS)
    try:
        if _has_a_writer(descriptor) and not is_on_network_share(path):
            raise ClearlineError("FILE_IN_USE", "a writer still has the image open")
        status = os.fstat(descriptor)
        matches = status.st_size == size and _hash(descriptor, size) == sha256
        return signature(status) if matches else None
    finally:
        os.close(descriptor)


def _has_a_writer(descriptor: int) -> bool:
    """The kernel then refuses a read lease. So does a network share, whoever has the file open."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the default signal would kill us
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # another user's file gives no lease at all
    return False


def _hash(descriptor: int, size: int) -> str:
    hasher = hashlib.sha256()
    left = min(size, MAX_HASHED_BYTES)
    while left and (chunk := os.read(descriptor, min(left, _CHUNK_BYTES))):
        hasher.update(chunk)
        left -= len(chunk)
    return hasher.hexdigest()
