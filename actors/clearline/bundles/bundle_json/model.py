"""A `bundle.json` bundle as a model."""

import math
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from clearline.bundles.bundle_json.adapter import BundleJsonAdapter
from clearline.bundles.bundle_json.checks import parse
from clearline.bundles.bundle_json.schema import BundleJson
from clearline.bundles.facts import CPU, CUDA, ModelFacts
from clearline.bundles.layout import BUNDLE_JSON, derived_directory
from clearline.bundles.model import Golden, Model, Tensors
from clearline.errors import ModelError
from clearline.files import write_atomically
from clearline.records import Record, from_json, to_json

_OLDEST_RUNTIME = "1.6"  # the first with opset 13, which conversions use
_SESSION_MIB = 64  # beside weights and ports


class _Checked(Record, frozen=True):
    """Written last, once the graph is known to match the manifest."""

    graph_bytes: int
    has_vector: bool


def declared_files(manifest_bytes: bytes) -> dict[str, str]:
    manifest = parse(manifest_bytes)
    return {manifest.model.file: manifest.model.sha256, **manifest.assets}


def describe(directory: Path, digest: str) -> Model:
    """Describe a verified copy. The first call checks its graph, and converts an `.espdl` one."""
    manifest = parse((directory / BUNDLE_JSON).read_bytes())
    adapter = BundleJsonAdapter(manifest, directory)
    derived = derived_directory(directory)
    converted = manifest.runtime.backend == "espdl"
    graph = derived / "converted.onnx" if converted else directory / manifest.model.file
    vector = derived / "embedded-vector.npz"
    receipt = derived / "bundle-json-1.json"  # a conversion that answers differently needs a 2
    if not receipt.exists():
        from clearline.bundles.bundle_json.graph import check_onnx, convert_espdl

        derived.mkdir(parents=True, exist_ok=True)
        if converted:
            convert_espdl(manifest, directory / manifest.model.file, graph, vector)
        else:
            check_onnx(manifest, graph)
        write_atomically(receipt, to_json(_Checked(graph.stat().st_size, vector.exists())))
    checked = from_json(receipt.read_bytes(), _Checked)
    return Model(
        facts=_facts(manifest, digest, checked, adapter.image_input),
        directory=directory,
        graph=graph,
        inputs=tuple(port.named(name) for name, port in manifest.inputs.items()),
        outputs=tuple(port.named(name) for name, port in manifest.outputs.items()),
        dynamic_batch=False,
        max_result_items=adapter.max_result_items,
        adapter=adapter,
        goldens=partial(_embedded_vector, manifest, vector) if checked.has_vector else list,
    )


def _facts(manifest: BundleJson, digest: str, checked: _Checked, image: str | None) -> ModelFacts:
    runtime = manifest.runtime
    port_bytes = sum(port.size for port in [*manifest.inputs.values(), *manifest.outputs.values()])
    return ModelFacts(
        id=manifest.id,
        version=manifest.version,
        digest=digest,
        providers_permitted=(CUDA, CPU),
        provider_policy="preferListed",
        min_onnx_runtime=_OLDEST_RUNTIME if runtime.backend == "espdl" else runtime.version,
        estimated_mib=_SESSION_MIB + math.ceil((2 * checked.graph_bytes + 16 * port_bytes) / 2**20),
        transform_version=f"bundle.json/{manifest.schema}",
        transform=msgspec.to_builtins(manifest.inputs),
        rules=None,
        image_input=image,
        warmup_samples=int(checked.has_vector),
    )


def _embedded_vector(manifest: BundleJson, path: Path) -> list[Golden]:
    with np.load(path) as archive:
        arrays = iter(archive.values())
        feeds = {name: next(arrays) for name in manifest.inputs}
        expected = {name: next(arrays) for name in manifest.outputs}

    def verify(tensors: Tensors) -> None:
        for name, values in expected.items():
            if not np.array_equal(tensors[name], values):
                raise ModelError(
                    "WARMUP_MISMATCH", f"{name!r} differs from the embedded test vector"
                )

    return [Golden(feeds, verify)]
