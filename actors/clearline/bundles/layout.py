"""The names inside a bundle, and where the cache keeps what is made from one."""

from pathlib import Path

MANIFEST = "manifest.json"
BUNDLE_JSON = "bundle.json"
MANIFESTS = (MANIFEST, BUNDLE_JSON)  # where both are present, the first decides the format
SIGNATURE = "manifest.sig"
MAX_MANIFEST_BYTES = 4 << 20
MEMBER_PATH = r"^(?!/)(?!(.*/)?\.\.(/|\Z))[A-Za-z0-9._/-]+\Z"  # in a manifest.json


def derived_directory(bundle_directory: Path) -> Path:
    """The place for a cached bundle's converted and optimised graphs. It may not exist yet."""
    return bundle_directory.parent / "derived" / bundle_directory.name
