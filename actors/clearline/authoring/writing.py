"""The steps that every new bundle shares: its manifest, its golden sample and a first load."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from clearline.authoring.trial import Trial, colour_card
from clearline.bundles.cache import temporary_cache
from clearline.bundles.facts import CPU, CUDA
from clearline.bundles.layout import MANIFEST
from clearline.bundles.manifest.adapter import ManifestAdapter
from clearline.bundles.manifest.schema import (
    Manifest,
    MeasuredMemory,
    Tolerances,
    WarmupSample,
    parse_manifest,
)
from clearline.bundles.model import Model, Port
from clearline.errors import UsageError
from clearline.executor.cell import local_cell
from clearline.files import sha256_of
from clearline.records import to_json, to_pretty_json
from clearline.site.config import ModelEntry
from clearline.vision.rule_types import Condition, DecisionRules

NOT_ANOMALOUS = DecisionRules(
    Condition("$.anomaly.anomalous", "==", False),
    confidence="$.anomaly.score",
    threshold="$.anomaly.threshold",
)

_INPUT, _EXPECTED = "warmup/input.bin", "warmup/expected.json"
_MOST_GOLDEN_VALUES = 1_000_000
_LARGEST_SCALE = 2.5  # or the pixel coordinates in an output would excuse any score beside them


def new_manifest(name: str, image: Port, outputs: list[Port], **keys: Any) -> Manifest:
    """`keys` are the manifest's own, and replace the defaults."""
    defaults = {
        "schemaVersion": 1,
        "modelId": re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("._-")[:128] or "model",
        "version": "1.0",
        "files": {"model.onnx": "0" * 64},
        "minOnnxRuntime": "1.18",
        "providersPermitted": [CUDA, CPU],
        "providerPolicy": "preferListed",
        "inputs": [image._asdict()],
        "outputs": [port._asdict() for port in outputs],
        "dynamicBatch": isinstance(image.shape[0], str),
        "maxResultItems": 100,
        "estimatedDeviceMiB": 16,
        "transformVersion": "1",
    }
    return parse_manifest(to_json(defaults | keys))


def manifest_of(model: Model) -> Manifest:
    if not (model.directory / MANIFEST).exists() or not model.facts.image_input:
        message = f"{model.facts.id} must be a manifest.json bundle whose one input is an image"
        raise UsageError("BUNDLE_UNSUPPORTED", message)
    return parse_manifest((model.directory / MANIFEST).read_bytes())


def save_manifest(directory: Path, manifest: Manifest) -> Manifest:
    """Declares whatever the directory holds."""
    files = {
        str(path.relative_to(directory)): sha256_of(path)
        for path in sorted(directory.rglob("*"))
        if path.is_file() and path != directory / MANIFEST
    }
    manifest = replace(manifest, files=files)
    (directory / MANIFEST).write_bytes(to_pretty_json(manifest))
    return manifest


def with_golden(directory: Path, manifest: Manifest, slack: float = 0.02) -> Manifest:
    """Records the CPU's answer to a fixed picture, which any device must match within `slack`."""
    adapter = ManifestAdapter(manifest)
    ports = adapter.ports
    # Given the canvas's own size, the source and the canvas share their coordinates.
    prepared = adapter.prepare({ports.image.name: colour_card(ports.canvas)})
    tensor = prepared.feeds[ports.image.name]
    outputs = Trial(directory / manifest.graph).run(tensor)
    if ports.batched and ports.image.shape[0] != 1 and isinstance(ports.image.shape[0], int):
        outputs = {name: outputs[name][:1] for name in ports.read}
    reading = adapter.interpret(outputs, prepared.transforms).outputs  # refuses NaN, too

    sample = WarmupSample(_INPUT, _EXPECTED, shape=tensor.shape)
    values = outputs[ports.read[0]].astype(np.float64).ravel()
    if lists_boxes(manifest.family_params.get("decode")) or values.size > _MOST_GOLDEN_VALUES:
        sample, expected = replace(sample, compare="normalized"), to_json(reading)
        # One stray cell moves a mask's box anywhere.
        tolerances = Tolerances(slack, slack, 0.85 if manifest.family == "detection" else 0)
    else:
        expected = to_json({ports.read[0]: values.round(6).tolist()})
        scale = min(float(np.abs(values).max()), _LARGEST_SCALE)
        tolerances = Tolerances(max(round(slack * scale, 4), 1e-4), slack)
    (directory / _INPUT).parent.mkdir(exist_ok=True)
    (directory / _INPUT).write_bytes(tensor.tobytes())
    (directory / _EXPECTED).write_bytes(expected)
    return save_manifest(directory, replace(manifest, warmup=(sample,), tolerances=tolerances))


def lists_boxes(decode: object) -> bool:
    """Whether the graph chooses its own boxes, so that their number and order can vary."""
    return decode in ("decodedBoxes", "endToEnd")


def with_measured_memory(directory: Path, manifest: Manifest) -> Manifest:
    """Stages and loads the bundle as a site would, so that one that cannot serve is refused."""
    with temporary_cache() as cache, local_cell() as cell:
        model = cache.stage(ModelEntry(id="draft", uri=str(directory.absolute())))
        loaded = cell.load(model).result()
        gpu = cell.device.gpu
    measured = MeasuredMemory(loaded.steady_mib, loaded.peak_mib)
    manifest = replace(
        manifest,
        estimated_device_mib=loaded.peak_mib,
        measured_device_mib={gpu.class_: measured} if gpu else {},
    )
    return save_manifest(directory, manifest)


@contextmanager
def new_directory(output: Path) -> Iterator[Path]:
    """Yields a directory to fill, which then becomes `output`, whole or not at all."""
    output = output.resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UsageError("OUTPUT_EXISTS", f"{output} exists; name a new or empty directory")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=output.parent) as scratch:
        partial = Path(scratch, "bundle")
        partial.mkdir()
        yield partial
        partial.rename(output)  # fails if the name has been given to anything but an empty folder
