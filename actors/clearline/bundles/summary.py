"""What `bundle show` and `bundle verify` say of a bundle."""

from typing import Literal

from clearline.bundles.cache import temporary_cache
from clearline.bundles.contents import find_manifest, front_at
from clearline.bundles.facts import ModelFacts
from clearline.bundles.model import Port
from clearline.bundles.signing import signer
from clearline.records import Record
from clearline.site.config import ModelEntry, ModelSources, Signing


class Summary(Record, frozen=True, kw_only=True):
    facts: ModelFacts
    format: str
    signature: Literal["absent", "unchecked", "trusted"]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    files: dict[str, int]  # sizes in bytes
    manifest: dict[str, object]


def summarise(entry: ModelEntry, signing: Signing, sources: ModelSources) -> Summary:
    """Makes every check that staging makes, afresh."""
    with temporary_cache() as cache:
        model = cache.stage(entry, signing, sources)
        front = front_at(find_manifest(model.directory))
        sizes = {name: (model.directory / name).stat().st_size for name in front.declared_files()}
    unproven: Literal["absent", "unchecked"] = "absent" if front.signature is None else "unchecked"
    return Summary(
        facts=model.facts,
        format=front.name,
        signature="trusted" if signer(front, signing) else unproven,
        inputs=model.inputs,
        outputs=model.outputs,
        files=sizes,
        manifest=front.document(),
    )
