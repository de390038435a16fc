"""Names below a root: which are ours, which are safe to follow, and how they are shown."""

import os
import re
import stat

from clearline.errors import InvalidInput

EVIDENCE_SUFFIX = b".inference.json"
CAMERA_SUFFIX = b".json"
WORKING_PREFIX = b".clearline-"
CAMERA_WORKING_PREFIX = b".camera-adapter-"

_MAX_PATH_BYTES = 1024


def shown(path: bytes) -> str:
    """The name as text, with any byte that is not UTF-8 percent-encoded."""
    text = path.decode(errors="surrogateescape")
    if text.isascii():
        return text
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) - 0xDC00:02X}", text)


def normalised(supplied: str) -> bytes:
    """A path from a message, as a plain relative one."""
    text = supplied.strip().replace("\\", "/")
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if re.match("/|[A-Za-z]:", text):
        raise InvalidInput("ABSOLUTE_PATH", "the path must be relative to the root")
    if ".." in parts:
        raise InvalidInput("PATH_ESCAPE", "the path must not contain '..'")
    path = "/".join(parts).encode()
    if not path or b"\0" in path or len(path) > _MAX_PATH_BYTES:
        raise InvalidInput("MALFORMED_RELATIVE_PATH", "the path is empty, too long or holds a NUL")
    return path


def contained_stat(root: bytes, path: bytes) -> os.stat_result:
    """The stat of a plain file that no link takes out of `root`. Nothing is opened."""
    directory = os.path.dirname(root + path)
    expected = os.path.join(os.path.realpath(root), os.path.dirname(path)).rstrip(b"/")
    real = os.path.realpath(directory)
    if real != expected:
        inside = real.startswith(os.path.realpath(root) + b"/")
        raise InvalidInput("SYMLINK" if inside else "PATH_ESCAPE", "the path leads through a link")
    try:
        status = os.lstat(root + path)
    except OSError as error:
        raise InvalidInput("MISSING", error.strerror or "no such file") from None
    require_regular(status)
    return status


def require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        reason = _REFUSED_KINDS.get(stat.S_IFMT(status.st_mode), "NOT_REGULAR_FILE")
        raise InvalidInput(reason, "only plain files are read")


def as_root(directory: os.PathLike[str]) -> bytes:
    """With its trailing slash, so that `root + path` names a file."""
    return os.path.join(os.fsencode(directory), b"")


def working_name(beside: bytes, inference_id: str, purpose: bytes) -> bytes:
    """A hidden name that depends only on the job, so that a repeat finds what a crash left."""
    directory = beside[: beside.rindex(b"/") + 1]
    return b"%s%s%s.%s" % (directory, WORKING_PREFIX, inference_id.encode(), purpose)


_REFUSED_KINDS = {
    stat.S_IFLNK: "SYMLINK",
    stat.S_IFDIR: "DIRECTORY",
    stat.S_IFCHR: "DEVICE_FILE",
    stat.S_IFBLK: "DEVICE_FILE",
}
