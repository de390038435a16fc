"""Verified bundles by digest. Only the copy in the cache is ever run."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from clearline.bundles import archive
from clearline.bundles.contents import Front, describe, find_manifest, front_at, not_found
from clearline.bundles.layout import MANIFESTS, SIGNATURE, derived_directory
from clearline.bundles.pack import copy_as_archive, read_draft
from clearline.bundles.stamps import (
    Receipt,
    Sighting,
    Stamp,
    matches_receipt,
    recall,
    remember,
    stamp_of,
    write_receipt,
)
from clearline.bundles.uris import Location, absolute, check_uri
from clearline.bundles.workspace import Workspace
from clearline.errors import ModelError
from clearline.files import sha256_of, sync_directory, write_synced
from clearline.site.config import ModelEntry, ModelSources, Signing

if TYPE_CHECKING:
    from clearline.bundles.fetch import Progress
    from clearline.bundles.model import Model

CHUNK_BYTES = 4 << 20

_HEX = re.compile(r"[0-9a-f]{64}")
_SIGNING_OPTIONAL = Signing()
_ANY_SOURCE = ModelSources()


class BundleCache:
    """Safe to share between threads and processes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._workspace = Workspace(root)

    def stage(
        self,
        entry: ModelEntry,
        signing: Signing = _SIGNING_OPTIONAL,
        sources: ModelSources = _ANY_SOURCE,
        progress: "Progress | None" = None,
    ) -> "Model":
        """Fetch, verify and cache a bundle, repeating no work that an earlier call did."""
        location = check_uri(entry.uri, sources)
        try:
            if location.scheme == "file":
                return self._stage_local(Path(location.path), entry, signing)
            return self._stage_remote(location, entry, signing, sources, progress)
        except OSError as error:
            raise ModelError("STAGING_FAILED", f"cannot stage {location}: {error}") from error

    def reuse(self, digest: str | None, entry: ModelEntry, signing: Signing) -> "Model | None":
        """The cached copy, checked against these settings, if there is one."""
        if digest is None:
            return None
        with self._lock(digest):
            return self._cached(digest, entry, signing)

    def open(self, digest: str) -> "Model":
        directory = self.directory(digest)
        if not directory.is_dir():
            raise self._not_staged(digest)
        return describe(directory, digest)

    def directory(self, digest: str) -> Path:
        name = digest.removeprefix("sha256:")
        if not _HEX.fullmatch(name):
            raise ModelError("MODEL_NOT_STAGED", f"{digest!r} is not a digest")
        return self.root / name

    def digests(self) -> list[str]:
        return _digests_in(self.root)

    def collect(self, keep: set[str]) -> list[str]:
        """Remove the other bundles with what was derived from them, and give their digests."""
        cached = self.digests()
        traces = _digests_in(self.root / "derived") + _digests_in(self.root / "receipts")
        removed = self.remove({*cached, *traces} - keep)
        return [digest for digest in cached if digest in removed]

    def remove(self, digests: set[str]) -> set[str]:
        """Gives those that went: one that is being staged stays."""
        removed = set()
        self._workspace.sweep()
        for digest in digests:
            with suppress(BlockingIOError), self._lock(digest, wait=False):
                self._discard(digest)
                removed.add(digest)
        for path in self.root.glob("sources/[0-9a-f]*"):
            if (seen := recall(path, Sighting)) and seen.digest in removed:
                path.unlink(missing_ok=True)
        return removed

    def hashes(self, digest: str) -> dict[str, str]:
        """The SHA-256 that each file of a bundle had when it was verified."""
        if not (receipt := recall(self._receipt(digest), Receipt)):
            raise self._not_staged(digest)
        return receipt.hashes

    def chunk(self, digest: str, name: str, offset: int) -> bytes:
        with (self.directory(digest) / name).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK_BYTES)

    def open_if_whole(self, digest: str) -> "Model | None":
        with self._lock(digest):
            return self.open(digest) if self._is_whole(digest) else None

    def receive(
        self, digest: str, hashes: dict[str, str], chunks: Callable[[str], Iterable[bytes]]
    ) -> "Model":
        """Copy a bundle that another cache has verified, unless someone else just has."""
        with self._lock(digest), self._workspace.scratch() as scratch:
            if not self._is_whole(digest):
                trial = scratch / "bundle"
                for name, wanted in hashes.items():
                    write_synced(trial / name, chunks(name))
                    if sha256_of(trial / name) != wanted:
                        raise OSError(f"{name!r} is not the file that was verified")
                write_receipt(self._receipt(digest), trial, hashes)
                trial.rename(self.directory(digest))
            return self.open(digest)

    def _stage_local(self, source: Path, entry: ModelEntry, signing: Signing) -> "Model":
        if not source.is_file() and not source.is_dir():
            if model := self.reuse(entry.digest, entry, signing):
                return model
            raise not_found(source)
        if source.is_dir():
            source = find_manifest(source)
        note = self.root / "sources" / _key(source)
        stamp, seen = _stamp(source), recall(note, Sighting)
        if seen and seen.stamp == stamp.value:
            _check_digest(seen.digest, entry)
            if model := self.reuse(seen.digest, entry, signing):
                return model
        with self._workspace.scratch() as scratch:
            copy = scratch / "bundle.tar"  # private, so the bytes hashed are the bytes extracted
            copy_as_archive(source, copy)
            if _stamp(source).value != stamp.value:
                raise ModelError("BUNDLE_CHANGED", f"{source} changed while it was being read")
            model = self._take(copy, entry, signing)
        if stamp.settled:
            remember(note, Sighting(stamp.value, model.facts.digest))
        return model

    def _stage_remote(
        self,
        location: Location,
        entry: ModelEntry,
        signing: Signing,
        sources: ModelSources,
        progress: "Progress | None",
    ) -> "Model":
        with self._workspace.lock(_key(location.url)):
            if model := self.reuse(entry.digest, entry, signing):
                return model
            from clearline.bundles.fetch import download

            with self._workspace.scratch() as scratch:
                download(location, scratch / "bundle.tar", sources, entry.credentials, progress)
                return self._take(scratch / "bundle.tar", entry, signing)

    def _take(self, copy: Path, entry: ModelEntry, signing: Signing) -> "Model":
        digest = f"sha256:{sha256_of(copy)}"
        _check_digest(digest, entry)
        with self._lock(digest):
            return self._cached(digest, entry, signing) or self._install(
                copy, digest, entry, signing
            )

    def _cached(self, digest: str, entry: ModelEntry, signing: Signing) -> "Model | None":
        """The cached copy, if it is whole. The settings may have changed since it was staged."""
        if not self._is_whole(digest):
            return None
        directory = self.directory(digest)
        _check_signature(front_at(find_manifest(directory)), signing)
        model = describe(directory, digest)
        _check_version(model, entry)
        return model

    def _is_whole(self, digest: str) -> bool:
        """A damaged copy is thrown away."""
        directory = self.directory(digest)
        if directory.exists() and not matches_receipt(self._receipt(digest), directory):
            self._discard(digest)
        return directory.exists()

    def _install(self, copy: Path, digest: str, entry: ModelEntry, signing: Signing) -> "Model":
        from clearline.bundles.graph_check import check_graph

        final = self.directory(digest)
        trial = copy.with_name(final.name)
        front = archive.read_front(copy)
        _check_signature(front, signing)
        hashes = archive.extract(copy, trial)
        front.check_files(hashes)
        model = describe(trial, digest)
        _check_version(model, entry)
        check_graph(model.graph, {trial / name for name in front.declared_files()})

        write_receipt(self._receipt(digest), trial, hashes)
        derived = derived_directory(final)
        if derived_directory(trial).exists() and not derived.exists():
            derived.parent.mkdir(exist_ok=True)
            derived_directory(trial).rename(derived)
        trial.rename(final)
        sync_directory(self.root)
        return describe(final, digest)

    def _discard(self, digest: str) -> None:
        """By renaming first, so that a crash never leaves half a bundle under its digest."""
        directory = self.directory(digest)
        with self._workspace.scratch() as scratch:
            doomed = directory, derived_directory(directory), self._receipt(digest)
            for number, path in enumerate(doomed):
                with suppress(FileNotFoundError):
                    path.rename(scratch / str(number))

    def _not_staged(self, digest: str) -> ModelError:
        return ModelError("MODEL_NOT_STAGED", f"{digest} is not in the cache at {self.root}")

    def _receipt(self, digest: str) -> Path:
        return self.root / "receipts" / self.directory(digest).name

    def _lock(self, digest: str, *, wait: bool = True) -> AbstractContextManager[None]:
        return self._workspace.lock(self.directory(digest).name, wait=wait)


def user_cache() -> BundleCache:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return BundleCache(Path(base, "clearline", "models").absolute())


@contextmanager
def temporary_cache() -> Iterator[BundleCache]:
    """Remembers nothing, so that staging into it checks every byte."""
    with tempfile.TemporaryDirectory(prefix="clearline-") as root:
        yield BundleCache(Path(root))


def open_bundle(path_or_url: str | os.PathLike[str]) -> "Model":
    return user_cache().stage(ModelEntry(id="bundle", uri=absolute(path_or_url)))


def _digests_in(directory: Path) -> list[str]:
    names = sorted(path.name for path in directory.glob("*"))
    return [f"sha256:{name}" for name in names if _HEX.fullmatch(name)]


def _key(source: Path | str) -> str:
    return hashlib.sha256(os.fsencode(source)).hexdigest()


def _stamp(source: Path) -> Stamp:
    if source.name not in MANIFESTS:
        return stamp_of([source])
    signature = source.parent.glob(SIGNATURE)
    return stamp_of([source, *signature, *read_draft(source).files.values()])


def _check_digest(digest: str, entry: ModelEntry) -> None:
    if entry.digest not in (None, digest):
        raise ModelError("DIGEST_MISMATCH", f"the bundle is {digest}, not {entry.digest}")


def _check_signature(front: Front, signing: Signing) -> None:
    if signing.required or front.signature is not None:
        from clearline.bundles.signing import check_signature

        check_signature(front, signing)


def _check_version(model: "Model", entry: ModelEntry) -> None:
    if entry.version not in (None, model.facts.version):
        raise ModelError(
            "MANIFEST_MISMATCH", f"the bundle is version {model.facts.version}, not {entry.version}"
        )
