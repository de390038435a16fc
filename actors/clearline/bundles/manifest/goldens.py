"""A manifest's warmup samples: recorded answers that a session must reproduce."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from clearline.bundles.contents import read_small
from clearline.bundles.manifest.adapter import ManifestAdapter
from clearline.bundles.manifest.schema import Manifest, Tolerances, WarmupSample, invalid
from clearline.bundles.model import Golden, Port, Tensors
from clearline.errors import InvalidInput, ModelError
from clearline.records import from_saved_json, to_json
from clearline.vision.outputs import Box, ClassScore, Detection, Outputs
from clearline.vision.placement import place
from clearline.vision.preprocess_types import Resize

MAX_SAMPLE_BYTES = 64 << 20

Difference = Callable[[Tensors], str | None]  # says how the outputs differ, if they do


def load_goldens(directory: Path, manifest: Manifest, adapter: ManifestAdapter) -> list[Golden]:
    goldens = []
    for index, sample in enumerate(manifest.warmup):
        try:
            feeds = _feeds(directory, sample, adapter.ports.inputs)
            expected = _expected(directory, sample)
            if sample.compare == "tensors":
                difference = _tensor_comparison(expected, manifest.tolerances)
            else:
                difference = _reading_comparison(expected, manifest, adapter, feeds)
        except InvalidInput as error:
            raise invalid(f"`warmup[{index}].input`: {error.message}") from error
        except (ValueError, TypeError, OverflowError) as error:
            raise invalid(f"`warmup[{index}].expected` is malformed: {error}") from error
        goldens.append(Golden(feeds, partial(_verify, sample, difference)))
    return goldens


def _verify(sample: WarmupSample, difference: Difference, tensors: Tensors) -> None:
    if how := difference(tensors):
        raise ModelError("WARMUP_MISMATCH", f"{sample.expected} is not reproduced: {how}")


def _read(directory: Path, path: str) -> bytes:
    return read_small(directory / path, MAX_SAMPLE_BYTES, "MANIFEST_INVALID")


def _feeds(directory: Path, sample: WarmupSample, inputs: Mapping[str, Port]) -> Tensors:
    """The sample's tensor, and zeros for any other input."""
    name, dtype, shape = inputs[sample.input_name or next(iter(inputs))]
    given = Port(name, sample.dtype or dtype, sample.shape or shape)
    others = [port for port in inputs.values() if port.name != name]
    zeros = {port.name: np.zeros(port.smallest, port.dtype) for port in others}
    return {name: given.tensor(_read(directory, sample.input)), **zeros}


def _expected(directory: Path, sample: WarmupSample) -> dict[str, Any]:
    expected = from_saved_json(_read(directory, sample.expected), dict[str, Any])
    inner = expected.get("outputs")
    return inner if isinstance(inner, dict) and "values" not in inner else expected


def _close(got: Any, wanted: Any, tolerances: Tolerances) -> Any:
    """False for NaN."""
    return abs(got - wanted) <= tolerances.absolute + tolerances.relative * abs(wanted)


def _tensor_comparison(expected: dict[str, Any], tolerances: Tolerances) -> Difference:
    if not expected:
        raise ValueError("it names no output")
    arrays = {
        name: np.array(entry.get("values") if isinstance(entry, dict) else entry, float).ravel()
        for name, entry in expected.items()
    }

    def difference(tensors: Tensors) -> str | None:
        for name, wanted in arrays.items():
            if name not in tensors:
                return f"the graph gave no output {name!r}"
            got = tensors[name].astype(np.float64).ravel()
            if got.size != wanted.size:
                return f"output {name!r} has {got.size} values, not {wanted.size}"
            if len(wrong := np.flatnonzero(~_close(got, wanted, tolerances))):
                at = wrong[0]
                return (
                    f"{len(wrong)} of the {got.size} values of {name!r} differ;"
                    f" value {at} is {got[at]:.6g}, not {wanted[at]:.6g}"
                )
        return None

    return difference


def _reading_comparison(
    expected: dict[str, Any], manifest: Manifest, adapter: ManifestAdapter, feeds: Tensors
) -> Difference:
    """Compares what the head reads from the first item, taking the canvas as the source."""
    if not expected.keys() & {"family", "classes", "detections", "segments", "anomaly"}:
        raise ValueError("`compare: normalized` needs a result's `outputs`, not tensors")
    members = {key: value for key, value in expected.items() if value != {}}
    wanted = msgspec.convert({"family": manifest.family, "truncated": False, **members}, Outputs)
    ports, shape = adapter.ports, feeds[adapter.ports.image.name].shape
    height, width = shape[-2:] if manifest.preprocess.layout == "NCHW" else shape[-3:-1]
    transforms = {ports.image.name: place((width, height), Resize("none"))}

    def difference(tensors: Tensors) -> str | None:
        if ports.batched and shape[0] > 1:
            tensors = {name: array[:1] for name, array in tensors.items() if name in ports.read}
        got = adapter.interpret(tensors, transforms).outputs
        if got and _alike(got, wanted, manifest.tolerances):
            return None
        return f"the model gave {to_json(got).decode()[:600]}"

    return difference


def _alike(got: Outputs, wanted: Outputs, tolerances: Tolerances) -> bool:
    if got.anomaly and wanted.anomaly:
        same_side = got.anomaly.anomalous == wanted.anomaly.anomalous
        return same_side and _close(got.anomaly.score, wanted.anomaly.score, tolerances)
    return (
        got.anomaly == wanted.anomaly
        and _paired(got.classes, wanted.classes, tolerances)
        and _paired(got.detections, wanted.detections, tolerances)
        and got.segments.keys() == wanted.segments.keys()
        and all(
            _close(got.segments[label].fraction, segment.fraction, tolerances)
            and _overlap(got.segments[label].bbox, segment.bbox) >= tolerances.box_iou
            for label, segment in wanted.segments.items()
        )
    )


def _paired(
    got: Sequence[ClassScore | Detection],
    wanted: Sequence[ClassScore | Detection],
    tolerances: Tolerances,
) -> bool:
    """Whether they match one to one. Order is free, since near ties may swap."""
    unmatched = list(got)
    for item in wanted:
        for other in unmatched:
            if (
                other.label == item.label
                and _close(other.score, item.score, tolerances)
                and _overlap(getattr(other, "box", None), getattr(item, "box", None))
                >= tolerances.box_iou
            ):
                unmatched.remove(other)
                break
        else:
            return False
    return not unmatched


def _overlap(a: Box | None, b: Box | None) -> float:
    """Intersection over union."""
    if a is None or b is None:
        return float(a == b)
    width, height = (
        max(min(a[i] + a[i + 2], b[i] + b[i + 2]) - max(a[i], b[i]), 0) for i in (0, 1)
    )
    union = a[2] * a[3] + b[2] * b[3] - width * height
    return width * height / union if union and a != b else 1.0
