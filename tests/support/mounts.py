"""Filesystems that misbehave, mounted over a test's own folder. They need root."""

import ctypes
import os
from contextlib import contextmanager

import pytest

_libc = ctypes.CDLL(None, use_errno=True)
_MNT_DETACH = 2


@contextmanager
def mounted(directory, kind, options):
    directory.mkdir(parents=True, exist_ok=True)
    if _libc.mount(b"test", bytes(directory), kind.encode(), 0, options.encode()):
        pytest.skip(f"cannot mount {kind}: {os.strerror(ctypes.get_errno())}")
    try:
        yield
    finally:
        _libc.umount2(bytes(directory), _MNT_DETACH)


@contextmanager
def hung(directory):
    """Under a FUSE mount that nobody serves, every call waits, as on a share that went silent."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("there is no /dev/fuse")
    with open("/dev/fuse", "r+b", buffering=0) as fuse:
        options = f"fd={fuse.fileno()},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
        with mounted(directory, "fuse", options):
            yield
