"""File operations that survive a crash and never overwrite by accident."""

import ctypes
import errno
import fcntl
import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

AnyPath = str | bytes | Path

_NETWORK_FILESYSTEM = re.compile(
    r"nfs|cifs|smb|9p|afs|ceph|lustre|fuse\.(sshfs|glusterfs|s3fs|rclone|gcsfuse)"
)
_AT_FDCWD = -100
_RENAME_NOREPLACE = 1
_renameat2 = ctypes.CDLL(None, use_errno=True).renameat2


def sha256_of(path: AnyPath) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_within(path: AnyPath | os.PathLike[str], most: int) -> bytes | None:
    """The whole file, or None if it has more than `most` bytes."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device
        if size <= most and len(data := file.read(size or most + 1)) <= most:
            return data
    return None


def sync_directory(path: AnyPath) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_synced(path: Path, data: bytes | Iterable[bytes]) -> None:
    """A new file in a private directory, on disk before the directory is published."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.writelines([data] if isinstance(data, bytes) else data)
        file.flush()
        os.fsync(file)


@contextmanager
def partial_beside(path: Path) -> Iterator[Path]:
    """A hidden name for a file that will be renamed to `path`. It is removed if it never is."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Readers see the old content or the new, never a part."""
    with partial_beside(path) as partial:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file)
        partial.replace(path)
    sync_directory(path.parent)


def rename_no_replace(source: AnyPath, target: AnyPath) -> None:
    """Rename, or raise `FileExistsError` if the target's name is taken."""
    old, new = os.fsencode(source), os.fsencode(target)
    if _renameat2(_AT_FDCWD, old, _AT_FDCWD, new, _RENAME_NOREPLACE) == 0:
        return
    code = ctypes.get_errno()
    if code != errno.EINVAL:
        raise OSError(code, os.strerror(code), os.fsdecode(old), None, os.fsdecode(new))
    # NFS lacks the flag, and a link is exclusive too.
    os.link(old, new, follow_symlinks=False)
    os.unlink(old)


def is_on_network_share(path: AnyPath) -> bool:
    import psutil

    real = Path(os.fsdecode(path)).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and bool(_NETWORK_FILESYSTEM.match(innermost.fstype))


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a lock that dies with its process. Without `wait`, raise `BlockingIOError` if taken."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
