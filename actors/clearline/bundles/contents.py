"""What a bundle of either format says that it holds."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from clearline.bundles.layout import BUNDLE_JSON, MANIFEST, MANIFESTS, MAX_MANIFEST_BYTES, SIGNATURE
from clearline.errors import ModelError
from clearline.files import read_within
from clearline.records import saved_text, without_repeats

if TYPE_CHECKING:
    from clearline.bundles.model import Model


class Front(NamedTuple):
    """A bundle's manifest and signature, as stored."""

    name: str  # manifest.json or bundle.json
    manifest: bytes
    signature: bytes | None

    def document(self) -> dict[str, object]:
        """The manifest as plain JSON, before its schema is checked."""
        try:
            parsed = json.loads(saved_text(self.manifest), object_pairs_hook=without_repeats)
            return msgspec.convert(parsed, dict[str, object])
        except json.JSONDecodeError as error:
            problem = f"{self.name} is not valid JSON: {error}"
        except (ValueError, RecursionError) as error:
            problem = f"{self.name}: {error}"
        raise ModelError("MANIFEST_INVALID", problem)

    def declared_files(self) -> Mapping[str, str]:
        """The SHA-256 of each file by its path, from a manifest that keeps to its schema."""
        if self.name == MANIFEST:
            from clearline.bundles.manifest.schema import parse_manifest

            self.document()  # the schema's decoder would take the last of a repeated key
            files = parse_manifest(self.manifest).files
        else:
            from clearline.bundles.bundle_json.model import declared_files

            files = declared_files(self.manifest)
        if reserved := files.keys() & {self.name, MANIFEST, SIGNATURE}:
            raise ModelError("MANIFEST_INVALID", f"{self.name} may not declare {min(reserved)}")
        return files

    def check_files(self, hashes: Mapping[str, str]) -> None:
        """Raises unless the files that are there are the files that are declared."""
        declared = self.declared_files()
        if missing := declared.keys() - hashes.keys():
            raise ModelError(
                "FILE_MISSING", f"{self.name} declares {min(missing)!r}, which is absent"
            )
        for name, wanted in declared.items():
            if hashes[name] != wanted:
                raise ModelError(
                    "FILE_DIGEST_MISMATCH",
                    f"{name!r} has the SHA-256 {hashes[name]}, but {self.name} declares {wanted}",
                )
        extra = hashes.keys() - declared.keys() - {self.name, SIGNATURE}
        if extra and self.name != BUNDLE_JSON:
            raise ModelError("FILE_UNDECLARED", f"{min(extra)!r} is not in the manifest's `files`")


def find_manifest(source: Path) -> Path:
    """The manifest of a bundle that is named by its directory, or by that manifest."""
    if not source.exists():
        raise not_found(source)
    candidates = [source / name for name in MANIFESTS] if source.is_dir() else [source]
    for path in candidates:
        if path.name in MANIFESTS and path.is_file():
            return path
    raise ModelError(
        "MANIFEST_MISSING", f"{source} is not a directory with a manifest.json or bundle.json"
    )


def not_found(source: Path) -> ModelError:
    return ModelError("BUNDLE_NOT_FOUND", f"there is no file or directory {source}")


def front_at(manifest: Path) -> Front:
    signature = manifest.with_name(SIGNATURE)
    signed = read_small(signature) if signature.is_file() else None
    return Front(manifest.name, read_small(manifest), signed)


def describe(directory: Path, digest: str) -> "Model":
    """Imports only the reader that this bundle needs."""
    if (directory / MANIFEST).is_file():
        from clearline.bundles.manifest import model as manifest

        return manifest.describe(directory, digest)
    from clearline.bundles.bundle_json import model as bundle_json

    return bundle_json.describe(directory, digest)


def read_small(path: Path, most: int = MAX_MANIFEST_BYTES, code: str = "ARCHIVE_LIMIT") -> bytes:
    if (data := read_within(path, most)) is None:
        raise ModelError(code, f"{path.name} is larger than {most / 2**20:.4g} MiB")
    return data
