"""Reading a tar archive that nobody has vouched for."""

import gzip
import hashlib
import os
import re
import tarfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, BinaryIO, cast

from clearline.bundles.contents import Front
from clearline.bundles.layout import MANIFEST, MANIFESTS, MAX_MANIFEST_BYTES, SIGNATURE
from clearline.errors import ModelError
from clearline.files import sync_directory

MAX_MEMBERS = 10_000
MAX_MEMBER_BYTES = 4 << 30
MAX_TOTAL_BYTES = 8 << 30
MAX_EXPANSION = 100
MAX_HEADER_BYTES = 8 << 10
MAX_ALL_HEADERS_BYTES = 32 << 20
MAX_ARCHIVE_BYTES = MAX_TOTAL_BYTES + 2 * MAX_ALL_HEADERS_BYTES

_CHUNK = 1 << 20
_DAMAGE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError)


def read_front(archive: Path) -> Front:
    """The manifest and signature alone, so that they can be checked before anything is written."""
    found: dict[str, bytes] = {}
    with closing(_members(archive)) as members:
        for member, chunks in members:
            name = _without_leading_dot(member.name)
            if name in (*MANIFESTS, SIGNATURE) and member.isreg():
                if member.size > MAX_MANIFEST_BYTES:
                    raise _over_limit(f"{name} is larger than 4 MiB")
                found.setdefault(name, b"".join(chunks))
            if MANIFEST in found and SIGNATURE in found:
                break
    for name in MANIFESTS:
        if name in found:
            return Front(name, found[name], found.get(SIGNATURE))
    raise ModelError(
        "MANIFEST_MISSING", "the archive has no manifest.json or bundle.json at its root"
    )


def extract(archive: Path, directory: Path) -> dict[str, str]:
    """Write the files durably into a new directory, and give the SHA-256 of each."""
    directory.mkdir()
    hashes = {}
    with closing(_members(archive)) as members:
        for member, chunks in members:
            name = _safe_name(member)
            if member.isdir():
                continue
            try:
                hashes[name] = _write(directory / name, chunks)
            except (FileExistsError, NotADirectoryError):
                raise _unsafe(member, "its name is used twice") from None
    for folder, _, _ in os.walk(directory):
        sync_directory(folder)
    return hashes


def check_size(size: int, most: int = MAX_ARCHIVE_BYTES) -> None:
    if size > most:
        raise _over_limit(f"the file is larger than {most >> 20:,} MiB")


def check_limits(archive: Path) -> None:
    for _ in _members(archive):
        pass


def _members(archive: Path) -> Generator[tuple[tarfile.TarInfo, Iterator[bytes]], None, None]:
    """Each member with its content, for as long as the archive keeps within the limits."""
    with ExitStack() as stack:
        stream: BinaryIO = stack.enter_context(archive.open("rb"))
        room = max(MAX_EXPANSION * os.fstat(stream.fileno()).st_size, 1 << 20)
        if os.pread(stream.fileno(), 2, 0) == b"\x1f\x8b":
            stream = cast(BinaryIO, stack.enter_context(gzip.GzipFile(fileobj=stream)))
        total = 0
        try:
            headers = cast(IO[bytes], _Headers(stream))
            for count, member in enumerate(tarfile.TarFile(fileobj=headers), 1):
                total += member.size
                _check_member(member, count, total, room)
                yield member, _content(stream, member)
            stream.read(_CHUNK)  # gzip tests its checksum only at the very end
        except _DAMAGE as error:
            raise _damaged(error) from None


class _Headers:
    """All that `tarfile` sees. It would read a header of any size into memory."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._left = MAX_ALL_HEADERS_BYTES
        self.seek, self.tell = stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        self._left -= size
        if not 0 <= size <= MAX_HEADER_BYTES or self._left < 0:
            raise _over_limit("the archive's headers are too large")
        return self._stream.read(size)


def _check_member(member: tarfile.TarInfo, count: int, total: int, room: int) -> None:
    if count > MAX_MEMBERS:
        raise _over_limit(f"the archive has more than {MAX_MEMBERS:,} members")
    if not 0 <= member.size <= MAX_MEMBER_BYTES:
        raise _over_limit(f"{member.name!r} is larger than 4 GiB")
    if total > MAX_TOTAL_BYTES:
        raise _over_limit("the archive holds more than 8 GiB")
    if total > room:
        raise _over_limit(
            f"the archive expands more than {MAX_EXPANSION} times; do not compress it"
        )
    if member.issparse():
        raise _unsafe(member, "it is a sparse file")


def _content(stream: BinaryIO, member: tarfile.TarInfo) -> Iterator[bytes]:
    left = member.size
    try:
        stream.seek(member.offset_data)
        while left:
            if not (chunk := stream.read(min(left, _CHUNK))):
                raise EOFError(f"it ends within {member.name!r}")
            left -= len(chunk)
            yield chunk
    except _DAMAGE as error:
        raise _damaged(error) from None


def _safe_name(member: tarfile.TarInfo) -> str:
    name = _without_leading_dot(member.name)
    parts = name.split("/")
    if not (member.isreg() or member.isdir()):
        raise _unsafe(member, "it is neither a file nor a directory")
    if name in ("", "."):
        raise _unsafe(
            member, "it is the root itself; `clearline bundle pack` makes a sound archive"
        )
    if {"", ".", ".."} & set(parts) or re.search(r"^[A-Za-z]:|[\\\0]", name):
        raise _unsafe(member, "it is not a plain relative path")
    if len(name) > 512 or any(len(os.fsencode(part)) > 255 for part in parts):
        raise _unsafe(member, "its name is too long")
    return name


def _without_leading_dot(name: str) -> str:
    return re.sub(r"^(\./)+", "", name)


def _write(path: Path, chunks: Iterator[bytes]) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with path.open("xb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.utime(path, (0, 0))  # so that any later write shows, however coarse the clock
        os.fsync(file)
    return digest.hexdigest()


def _unsafe(member: tarfile.TarInfo, why: str) -> ModelError:
    return ModelError("ARCHIVE_UNSAFE_MEMBER", f"{member.name[:200]!r} is refused: {why}")


def _over_limit(why: str) -> ModelError:
    return ModelError("ARCHIVE_LIMIT", why)


def _damaged(error: Exception) -> ModelError:
    return ModelError(
        "ARCHIVE_INVALID",
        f"not a whole tar or tar.gz archive ({error}); "
        "a bare model needs `clearline bundle init` first",
    )
