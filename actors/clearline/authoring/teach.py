"""An anomaly bundle from good images alone, after PatchCore (Roth et al., 2022)."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from clearline.authoring.coreset import Vectors, coreset
from clearline.authoring.examples import Examples, Track, shown, untracked
from clearline.authoring.graphs import read_graph, save_graph
from clearline.authoring.patchcore import STRIDE, distance_graph, patch_graph
from clearline.authoring.trial import Trial
from clearline.authoring.writing import (
    NOT_ANOMALOUS,
    manifest_of,
    new_manifest,
    with_golden,
    with_measured_memory,
)
from clearline.bundles.manifest.schema import Provenance
from clearline.bundles.model import Model, Port
from clearline.bundles.pack import pack
from clearline.records import Record
from clearline.vision.family_params import AnomalyParams
from clearline.vision.preprocess import Preprocessor
from clearline.vision.preprocess_types import Preprocess, Resize

_FEWEST_IMAGES = 16
_HELD_OUT_SHARE = 0.25
_BANK_PATCHES = 2048
_DEVIATIONS = 5
_LEAST_MARGIN = 1.3  # times the median, since a few images may show too little spread
_LEAST_THRESHOLD = 1e-3


class Taught(Record, frozen=True, kw_only=True):
    digest: str
    size: tuple[int, int]
    learnt_from: int
    held_out: int
    skipped: int
    threshold: float
    median_score: float  # of the held-out images
    highest_score: float
    would_hold: list[str]  # held-out images that reach the threshold


def teach(
    images: Path,
    backbone: Model,
    output: Path,
    *,
    long_side: int = 256,
    max_images: int = 1000,
    force: bool = False,
    track: Track = untracked,
) -> Taught:
    original = manifest_of(backbone)
    examples = Examples(images, most=max_images, held_share=_HELD_OUT_SHARE, track=track)
    examples.require(_FEWEST_IMAGES)
    width, height = size = _canvas(examples, original.preprocess, long_side)
    # Stretched and never cropped, since a defect outside the crop would be cleared.
    preprocess = replace(
        original.preprocess, resize=Resize("stretch", width, height), batch_axis=None
    )
    shape = (3, height, width) if preprocess.layout == "NCHW" else (height, width, 3)
    image = Port(original.inputs[0].name, preprocess.dtype, ("N", *shape))
    heat = Port("anomaly_map", "float32", ("N", 1, height // STRIDE, width // STRIDE))

    patches = patch_graph(read_graph(backbone.graph)[0], image)
    features = examples.each(examples.learning, _runner(patches, preprocess), "Learning")
    bank = coreset((grid.reshape(-1, grid.shape[-1]) for _, grid in features), _BANK_PATCHES)
    graph = distance_graph(patches, bank, image, heat)
    maps = examples.each(examples.held_out, _runner(graph, preprocess), "Testing")
    scores = {path: float(distances.max()) for path, distances in maps}
    examples.require(_FEWEST_IMAGES)
    threshold = threshold_for(list(scores.values()))

    learnt = examples.used(examples.learning)
    manifest = new_manifest(
        output.name.partition(".")[0],
        image,
        [heat],
        family="anomaly",
        familyParams=AnomalyParams(threshold, "mapMax"),
        preprocess=preprocess,
        decisionRules=NOT_ANOMALOUS,
        provenance=replace(
            original.provenance or Provenance("unknown"),
            publisher="unknown",
            published_at=None,
            source_model=f"{backbone.facts.id} {backbone.facts.digest}",
            notes=f"Taught on {learnt} good images; the threshold is from {len(scores)} others.",
        ),
    )
    with tempfile.TemporaryDirectory(prefix="clearline-") as scratch:
        directory = save_graph(graph, Path(scratch)).parent
        with_measured_memory(directory, with_golden(directory, manifest))
        digest = pack(directory, output, replace=force)
    return Taught(
        digest=digest,
        size=size,
        learnt_from=learnt,
        held_out=len(scores),
        skipped=len(examples.skipped),
        threshold=threshold,
        median_score=round(float(np.median(list(scores.values()))), 4),
        highest_score=round(max(scores.values()), 4),
        would_hold=sorted(shown(path) for path, score in scores.items() if score >= threshold),
    )


def threshold_for(scores: list[float]) -> float:
    """From medians, so that a defective image among the good ones cannot raise it."""
    median = float(np.median(scores))
    deviation = 1.4826 * float(np.median(np.abs(np.subtract(scores, median))))
    return round(max(median + _DEVIATIONS * deviation, median * _LEAST_MARGIN, _LEAST_THRESHOLD), 4)


def _canvas(examples: Examples, preprocess: Preprocess, long_side: int) -> tuple[int, int]:
    """The first image's proportions, in the multiples of 32 that a backbone halves evenly."""
    _, picture = next(examples.each(examples.learning, Preprocessor(preprocess).picture, "Sizing"))
    scale = long_side / max(picture.size)
    width, height = (max(round(side * scale / 32), 1) * 32 for side in picture.size)
    return width, height


def _runner(graph: onnx.ModelProto, preprocess: Preprocess) -> Callable[[bytes], Vectors]:
    trial, preprocessor = Trial(graph.SerializeToString()), Preprocessor(preprocess)

    def run(data: bytes) -> Vectors:
        tensor, _ = preprocessor.tensor(preprocessor.picture(data))
        [output] = trial.run(tensor[None]).values()
        return output

    return run
