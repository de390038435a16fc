"""From a verified `manifest.json` bundle to the one description of a model."""

from functools import partial
from pathlib import Path
from typing import Any

from clearline.bundles.facts import ModelFacts
from clearline.bundles.layout import MANIFEST
from clearline.bundles.manifest.adapter import ManifestAdapter
from clearline.bundles.manifest.goldens import load_goldens
from clearline.bundles.manifest.schema import Manifest, invalid, parse_manifest
from clearline.bundles.model import Model
from clearline.records import from_saved_json
from clearline.vision.family_params import DetectionParams


def describe(directory: Path, digest: str) -> Model:
    """Raises MANIFEST_INVALID or RULES_INVALID if the manifest's parts do not agree."""
    data = (directory / MANIFEST).read_bytes()
    manifest = parse_manifest(data)
    _check_strides(manifest)
    _check_warmup(manifest)
    adapter = ManifestAdapter(manifest)
    adapter.check_rules(manifest.decision_rules)
    ports, params = adapter.ports, adapter.params
    most = manifest.max_result_items
    if isinstance(params, DetectionParams):  # a size cap too, so the rules see every detection
        most = min(most, params.max_detections or most)
    facts = ModelFacts(
        id=manifest.model_id,
        version=manifest.version,
        digest=digest,
        providers_permitted=manifest.providers_permitted,
        provider_policy=manifest.provider_policy,
        min_onnx_runtime=manifest.min_onnx_runtime,
        estimated_mib=manifest.estimated_device_mib,
        measured_mib={
            device: max(measured.steady_mib, measured.load_peak_mib)
            for device, measured in manifest.measured_device_mib.items()
        },
        transform_version=manifest.transform_version,
        transform=from_saved_json(data, dict[str, Any])["preprocess"],
        rules=manifest.decision_rules,
        image_input=ports.image.name if len(ports.inputs) == 1 else None,
        warmup_samples=len(manifest.warmup),
    )
    return Model(
        facts=facts,
        directory=directory,
        graph=directory / manifest.graph,
        inputs=tuple(ports.inputs.values()),
        outputs=tuple(ports.outputs.values()),
        dynamic_batch=manifest.dynamic_batch,
        max_result_items=most,
        adapter=adapter,
        goldens=partial(load_goldens, directory, manifest, adapter),
    )


def _check_strides(manifest: Manifest) -> None:
    params, canvas = manifest.params, manifest.preprocess.resize.canvas
    if isinstance(params, DetectionParams) and params.decode == "yoloxGrid" and canvas:
        for stride in params.strides or ():
            if canvas[0] % stride or canvas[1] % stride:
                size = "x".join(map(str, canvas))
                raise invalid(f"`familyParams.strides`: {stride} does not divide {size}")


def _check_warmup(manifest: Manifest) -> None:
    for index, sample in enumerate(manifest.warmup):
        for path in (sample.input, sample.expected):
            if path not in manifest.files:
                raise invalid(f"`warmup[{index}]` names {path}, which is not among the `files`")
        if sample.input_name not in (None, *(spec.name for spec in manifest.inputs)):
            raise invalid(f"`warmup[{index}].inputName` is not among the `inputs`")
