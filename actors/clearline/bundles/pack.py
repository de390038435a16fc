"""From a directory to an archive whose bytes depend only on its files' names and content."""

import gzip
import io
import json
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from clearline.bundles import archive
from clearline.bundles.contents import Front, find_manifest, front_at, not_found
from clearline.bundles.layout import BUNDLE_JSON, MANIFEST, MANIFESTS, MEMBER_PATH, SIGNATURE
from clearline.errors import ModelError, UsageError
from clearline.files import rename_no_replace, sha256_of, sync_directory

_COMPRESSED = (".gz", ".tgz")
_LEFT_OUT = (".tar", ".tar.gz", ".tgz", ".key")  # earlier packs and private keys


class Draft(NamedTuple):
    """A bundle that is still a directory."""

    front: Front
    files: dict[str, Path]  # all but the manifest and signature

    @property
    def is_open(self) -> bool:
        """A signed manifest, or a bundle.json, is packed byte for byte."""
        return self.front.name == MANIFEST and self.front.signature is None

    def without(self, output: Path) -> "Draft":
        target = output.resolve()
        kept = {name: path for name, path in self.files.items() if path.resolve() != target}
        return self._replace(files=kept)

    def hashes(self) -> dict[str, str]:
        return {name: sha256_of(path) for name, path in self.files.items()}

    def rewritten(self, **keys: object) -> "Draft":
        text = json.dumps(self.front.document() | keys, sort_keys=True, indent=2) + "\n"
        return self._replace(front=self.front._replace(manifest=text.encode()))

    def as_declared(self) -> "Draft":
        """For staging: absent hashes are filled in, but a wrong one stays to be refused."""
        if not self.is_open:
            return self
        declared = self.front.document().get("files")
        return self.rewritten(files=self.hashes() if declared in (None, {}) else declared)


def pack(directory: Path, output: Path, *, replace: bool = False) -> str:
    """Pack with the manifest's `files` filled in afresh, and give the digest."""
    draft = read_draft(find_manifest(directory)).without(output)
    hashes = draft.hashes()
    if draft.is_open:
        draft = draft.rewritten(files=hashes)
    draft.front.check_files(hashes)
    return save(draft, output, replace=replace)


def read_draft(manifest: Path) -> Draft:
    front, directory = front_at(manifest), manifest.parent
    if front.name == BUNDLE_JSON:
        names = set(front.declared_files())
    else:
        names = {*_visible_files(directory), *_named_files(front)} - {MANIFEST, SIGNATURE}
    files = {name: directory / name for name in names if os.path.lexists(directory / name)}
    for name, path in files.items():
        if front.name == MANIFEST and not re.match(MEMBER_PATH, name):
            advice = "a path holds only A-Z, a-z, 0-9 and ._-/; rename the file or move it out"
            raise ModelError("MANIFEST_INVALID", f"{name!r} cannot be declared: {advice}")
        if not path.is_file():
            raise ModelError("ARCHIVE_UNSAFE_MEMBER", f"{name!r} is not a file or a link to one")
        if path.stat().st_size > archive.MAX_MEMBER_BYTES:
            raise ModelError("ARCHIVE_LIMIT", f"{name!r} is larger than 4 GiB")
    return Draft(front, files)


def save(draft: Draft, output: Path, *, replace: bool = False) -> str:
    """Write the archive whole or not at all, and give its digest."""
    with publishing(output, replace=replace) as partial:
        _write_archive(draft, partial)
        archive.check_limits(partial)
        return f"sha256:{sha256_of(partial)}"


@contextmanager
def publishing(output: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yields a path to fill, which then becomes `output` unless another file is there."""
    if output.is_dir():
        raise UsageError("OUTPUT_EXISTS", f"{output} is a directory; name the archive to write")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=output.parent) as scratch:
        partial = Path(scratch, output.name)
        yield partial
        with partial.open("rb") as file:
            os.fsync(file)
        try:
            (os.replace if replace else rename_no_replace)(partial, output)
        except FileExistsError:
            if not output.is_file() or sha256_of(output) != sha256_of(partial):
                raise UsageError(
                    "OUTPUT_EXISTS", f"{output} holds something else; --force replaces it"
                ) from None
    sync_directory(output.parent)


def copy_as_archive(source: Path, target: Path) -> None:
    """Copy an archive, or pack a directory as it is declared."""
    if source.is_dir() or source.name in MANIFESTS:
        _write_archive(read_draft(find_manifest(source)).as_declared(), target)
    elif source.is_file():
        archive.check_size(source.stat().st_size)
        shutil.copyfile(source, target)
    else:
        raise not_found(source)


def _write_archive(draft: Draft, path: Path) -> None:
    front = draft.front
    with ExitStack() as stack:
        stream: IO[bytes] | gzip.GzipFile = stack.enter_context(path.open("wb"))
        if path.suffix in _COMPRESSED:
            stream = stack.enter_context(gzip.GzipFile("", "wb", 6, stream, mtime=0))
        tar = stack.enter_context(
            tarfile.TarFile(None, "w", stream, tarfile.PAX_FORMAT, copybufsize=1 << 20)
        )
        _add(tar, front.name, io.BytesIO(front.manifest))
        if front.signature is not None:
            _add(tar, SIGNATURE, io.BytesIO(front.signature))
        for name, source in sorted(draft.files.items()):
            with source.open("rb") as file:
                _add(tar, name, file)


def _add(tar: tarfile.TarFile, name: str, file: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)  # mode 0644, with no owner and no time
    member.size = file.seek(0, os.SEEK_END)
    file.seek(0)
    tar.addfile(member, file)


def _visible_files(directory: Path, prefix: str = "") -> Iterator[str]:
    for path in directory.iterdir():
        if path.name.startswith(".") or path.name.endswith(_LEFT_OUT):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _visible_files(path, f"{prefix}{path.name}/")
        else:
            yield prefix + path.name


def _named_files(front: Front) -> list[str]:
    """The schema is checked later, so a path that leads out of the directory is passed over."""
    declared = front.document().get("files")
    names = declared if isinstance(declared, dict) else {}
    return [name for name in names if not {"", ".", ".."} & set(name.split("/"))]
