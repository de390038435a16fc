"""Names below a root: which are ours, which are safe to follow, and how they are shown."""

import itertools
import os
import re
import stat
from collections.abc import Iterator

from clearline.errors import ClearlineError, InvalidInput
from clearline.names import EVIDENCE_SUFFIX, extended, shown

CAMERA_SUFFIX = b".json"
WORKING_PREFIX = b".clearline-"
CAMERA_WORKING_PREFIX = b".camera-adapter-"

MAX_PATH_LENGTH = 1024  # of a result's `relativePath`


def normalised(supplied: str) -> bytes:
    """A path from a message, as a plain relative one."""
    text = supplied.strip().replace("\\", "/")
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if re.match("/|[A-Za-z]:", text):
        raise InvalidInput("ABSOLUTE_PATH", "the path must be relative to the root")
    if ".." in parts:
        raise InvalidInput("PATH_ESCAPE", "the path must not contain '..'")
    path = "/".join(parts).encode()
    if not path or b"\0" in path or len(path) > MAX_PATH_LENGTH:
        raise InvalidInput("MALFORMED_RELATIVE_PATH", "the path is empty, too long or holds a NUL")
    return path


def require_no_links(root: bytes, directory: bytes) -> None:
    real_root, real = os.path.realpath(root), os.path.realpath(root + directory)
    if real != os.path.normpath(os.path.join(real_root, directory)):
        inside = os.path.commonpath([real_root, real]) == real_root
        raise InvalidInput("SYMLINK" if inside else "PATH_ESCAPE", "the path leads through a link")


def contained_stat(root: bytes, path: bytes) -> os.stat_result:
    """The stat of a plain file that no link takes out of `root`. Nothing is opened."""
    require_no_links(root, directory_of(path))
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


def directory_of(path: bytes) -> bytes:
    """With its trailing slash, or empty at the top of a relative path."""
    return path[: path.rfind(b"/") + 1]


def alternatives(path: bytes, *tags: str) -> Iterator[bytes]:
    """The name, then others for when it is taken. They keep its extension."""
    yield path
    stem, extension = os.path.splitext(path)
    numbered = (f"{tags[-1]}-{number}" for number in itertools.count(2))
    for tag in itertools.chain(tags, numbered):
        yield extended(stem, b"." + tag.encode() + extension, spare=len(EVIDENCE_SUFFIX))


def working_name(beside: bytes, inference_id: str, purpose: bytes) -> bytes:
    """A hidden name that depends only on the job, so that a repeat finds what a crash left."""
    return b"%s%s%s.%s" % (directory_of(beside), WORKING_PREFIX, inference_id.encode(), purpose)


def describe(error: OSError | ClearlineError) -> str:
    if isinstance(error, OSError) and (name := error.filename2 or error.filename):
        return f"{error.strerror}: {shown(os.fsencode(name))}"
    return str(error)


_REFUSED_KINDS = {
    stat.S_IFLNK: "SYMLINK",
    stat.S_IFDIR: "DIRECTORY",
    stat.S_IFCHR: "DEVICE_FILE",
    stat.S_IFBLK: "DEVICE_FILE",
}
