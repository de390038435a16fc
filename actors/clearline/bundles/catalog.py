"""An index of bundles at a path or an HTTPS address, and installing from one."""

import tempfile
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from clearline.bundles.cache import temporary_cache
from clearline.bundles.contents import read_small
from clearline.bundles.fetch import Progress, download
from clearline.bundles.pack import copy_as_archive, publishing
from clearline.bundles.uris import Location, absolute, check_uri
from clearline.errors import ModelError, UsageError
from clearline.records import Document, from_saved_json
from clearline.site.config import Digest, ModelEntry, ModelSources, Secret, Signing, Text

MAX_INDEX_BYTES = 16 << 20

Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+-]*\Z", max_length=120)]


class Listing(Document, frozen=True):
    id: Name
    version: Name
    uri: Text  # a relative one starts at the index
    digest: Digest
    description: str | None = None
    license: str | None = None

    @property
    def reference(self) -> str:
        return f"{self.id}@{self.version}"


class Index(Document, frozen=True):
    schema_version: Literal[1]
    bundles: tuple[Listing, ...]


class Catalog(NamedTuple):
    location: Location
    listings: tuple[Listing, ...]
    sources: ModelSources
    credentials: Secret | None

    def find(self, reference: str) -> Listing:
        found = [each for each in self.listings if reference in (each.id, each.reference)]
        if not found:
            raise UsageError("BUNDLE_NOT_LISTED", f"{self.location} does not list {reference}")
        if len(found) > 1:
            choices = ", ".join(each.reference for each in found)
            raise UsageError("BUNDLE_AMBIGUOUS", f"{reference} could be any of {choices}")
        return found[0]

    def install(
        self,
        listing: Listing,
        directory: Path,
        signing: Signing,
        progress: Progress | None = None,
        *,
        replace: bool = False,
    ) -> Path:
        """Put the archive in a directory, once it has passed every check that staging makes."""
        source = self._resolve(listing)
        suffix = ".tar.gz" if source.path.endswith((".tar.gz", ".tgz")) else ".tar"
        output = directory / f"{listing.id}-{listing.version}{suffix}"
        with publishing(output, replace=replace) as partial, temporary_cache() as cache:
            if source.scheme == "file":
                copy_as_archive(Path(source.path), partial)
            else:
                credentials = self.credentials if self._may_be_sent_to(source) else None
                download(source, partial, self.sources, credentials, progress)
            entry = ModelEntry(listing.id, absolute(partial), listing.version, listing.digest)
            if (found := cache.stage(entry, signing).facts.id) != listing.id:
                raise ModelError("MANIFEST_MISMATCH", f"the bundle is {found}, not {listing.id}")
        return output

    def _may_be_sent_to(self, source: Location) -> bool:
        """The user chose a local index's addresses, but a server chose a remote one's."""
        return self.location.scheme == "file" or source.origin == self.location.origin

    def _resolve(self, listing: Listing) -> Location:
        source = check_uri(self.location.join(listing.uri), self.sources)
        if source.scheme == "file" and self.location.scheme != "file":
            raise ModelError("CATALOG_INVALID", f"{self.location} names a local file")
        return source


def read_catalog(address: str, sources: ModelSources, credentials: Secret | None = None) -> Catalog:
    location = check_uri(absolute(address), ModelSources(("https", "file")))
    with tempfile.TemporaryDirectory(prefix="clearline-") as scratch:
        if location.scheme == "file":
            path = Path(location.path)
        else:
            path = Path(scratch, "index.json")
            download(location, path, sources, credentials, most=MAX_INDEX_BYTES)
        try:
            index = from_saved_json(read_small(path, MAX_INDEX_BYTES), Index)
        except ValueError as error:
            raise ModelError("CATALOG_INVALID", f"{location}: {error}") from None
    return Catalog(location, index.bundles, sources, credentials)
