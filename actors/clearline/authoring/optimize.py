"""A smaller, lossy copy of a bundle, with a measure of what it lost."""

import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from statistics import fmean, median
from typing import Literal, NamedTuple

from msgspec.structs import replace

from clearline.authoring.examples import Examples, Track, shown, untracked
from clearline.authoring.graphs import GRAPH, read_graph
from clearline.authoring.precision import write_fp16, write_int8
from clearline.authoring.writing import (
    manifest_of,
    save_manifest,
    with_golden,
    with_measured_memory,
)
from clearline.bundles.cache import temporary_cache
from clearline.bundles.manifest.schema import Manifest, Provenance
from clearline.bundles.model import Model, Tensors
from clearline.bundles.pack import pack
from clearline.executor.cell import Cell, local_cell
from clearline.executor.failures import raise_for
from clearline.records import Record
from clearline.results import Failure
from clearline.site.config import ModelEntry
from clearline.vision.outputs import Outputs
from clearline.work import Answer, Work

log = logging.getLogger(__name__)

Precision = Literal["int8", "fp16"]

_FEWEST_IMAGES = 4
# Devices round differently, and coarse numbers magnify that.
_GOLDEN_SLACK: dict[Precision, float] = {"int8": 0.2, "fp16": 0.05}


class Loss(Record, frozen=True, kw_only=True):
    images: int
    decisions_changed: int
    newly_passing: int  # the changes that could turn into a false CLEAR
    mean_score_change: float  # of each image's largest change
    max_score_change: float
    changed: list[str]


class Speed(Record, frozen=True, kw_only=True):
    """The median time of a lone run, without decoding."""

    device: str
    before_ms: float
    after_ms: float


class Optimized(Record, frozen=True, kw_only=True):
    digest: str
    calibrated_on: int
    skipped: int
    loss: Loss
    speed: Speed


class _Pair(NamedTuple):
    before: Answer
    after: Answer


def optimize(
    model: Model,
    images: Path,
    precision: Precision,
    output: Path,
    *,
    max_images: int = 400,
    force: bool = False,
    track: Track = untracked,
) -> Optimized:
    manifest = manifest_of(model)
    held_share = 0.5 if precision == "int8" else 1  # float16 needs no calibration
    examples = Examples(images, most=max_images, held_share=held_share, track=track)
    examples.require(_FEWEST_IMAGES)
    with tempfile.TemporaryDirectory(prefix="clearline-") as scratch:
        directory = Path(scratch)
        _convert(model, manifest, precision, examples, directory)
        version = f"{manifest.version[:58]}+{precision}"
        manifest = replace(manifest, version=version, files={GRAPH: ""}, key_id=None)
        manifest = with_golden(directory, manifest, _GOLDEN_SLACK[precision])
        manifest = with_measured_memory(directory, manifest)
        loss, speed = _compare(model, directory, examples)
        examples.require(_FEWEST_IMAGES)
        provenance = _declare(manifest.provenance, model, precision, loss)
        save_manifest(directory, replace(manifest, provenance=provenance))
        return Optimized(
            digest=pack(directory, output, replace=force),
            calibrated_on=examples.used(examples.learning),
            skipped=len(examples.skipped),
            loss=loss,
            speed=speed,
        )


def _convert(
    model: Model, manifest: Manifest, precision: Precision, examples: Examples, directory: Path
) -> None:
    """Writes the new graph, and copies what is not about the old one, such as a licence."""
    graph, weights = read_graph(model.graph)
    goldens = {path for sample in manifest.warmup for path in (sample.input, sample.expected)}
    for name in manifest.files.keys() - goldens - {manifest.graph}:
        if model.directory / name not in weights:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(model.directory / name, directory / name)
    if precision == "fp16":
        write_fp16(graph, directory)
        return
    image = model.inputs[0]
    batch = image.shape[0] if len(image.shape) == 4 and isinstance(image.shape[0], int) else 1

    def feeds(data: bytes) -> Tensors:
        tensor = model.adapter.prepare({image.name: data}).feeds[image.name]
        return {image.name: tensor.repeat(batch, axis=0)}

    calibration = examples.each(examples.learning, feeds, "Calibrating")
    write_int8(graph, (tensors for _, tensors in calibration), directory)


def _compare(original: Model, directory: Path, examples: Examples) -> tuple[Loss, Speed]:
    with temporary_cache() as cache, local_cell() as cell:
        models = original, cache.stage(ModelEntry(id="optimized", uri=str(directory)))
        for model in models:
            cell.load(model).result()

        def both(data: bytes) -> _Pair:
            return _Pair(*(_answer(cell, model, data) for model in models))

        pairs = dict(examples.each(examples.held_out, both, "Comparing"))
        gpu = cell.device.gpu
    speed = Speed(
        device=gpu.class_ if gpu else "one CPU core",
        before_ms=round(median(pair.before.inference_ms for pair in pairs.values()), 2),
        after_ms=round(median(pair.after.inference_ms for pair in pairs.values()), 2),
    )
    return _loss(pairs), speed


def _answer(cell: Cell, model: Model, data: bytes) -> Answer:
    [outcome] = cell.submit(model.facts.digest, [Work({model.inputs[0].name: data})]).result()
    if isinstance(outcome, Failure):
        raise_for(outcome)
    return outcome


def _loss(pairs: dict[Path, _Pair]) -> Loss:
    if all(_passes(before) for before, _ in pairs.values()):
        log.warning("Every held-out image passes, so nothing shows that a bad one still fails.")
    changed = {
        path: _passes(after)
        for path, (before, after) in pairs.items()
        if _passes(before) != _passes(after) or before.decision.outcome != after.decision.outcome
    }
    changes = [score_change(before.outputs, after.outputs) for before, after in pairs.values()]
    return Loss(
        images=len(pairs),
        decisions_changed=len(changed),
        newly_passing=sum(changed.values()),
        mean_score_change=round(fmean(changes), 4),
        max_score_change=round(max(changes), 4),
        changed=sorted(map(shown, changed)),
    )


def _passes(answer: Answer) -> bool:
    """By the rule and not the outcome, which is HOLD either way while the rules are a draft."""
    return answer.decision.rule == "pass"


def score_change(before: Outputs | None, after: Outputs | None) -> float:
    """The largest change in any reported number. What only one side reports is 0 on the other."""
    old, new = _scores(before), _scores(after)
    return max((abs(old.get(key, 0) - new.get(key, 0)) for key in old | new), default=0)


def _scores(outputs: Outputs | None) -> dict[Hashable, float]:
    if outputs is None:
        return {}
    if outputs.anomaly:
        return {"anomaly": outputs.anomaly.score}
    scores: dict[Hashable, float] = {k: segment.fraction for k, segment in outputs.segments.items()}
    ranks: Counter[int] = Counter()  # the second-best bottle is held against the second-best
    for item in outputs.classes or outputs.detections:
        ranks[item.index] += 1
        scores[item.index, ranks[item.index]] = item.score
    return scores


def _declare(
    provenance: Provenance | None, original: Model, precision: Precision, loss: Loss
) -> Provenance:
    provenance = provenance or Provenance("unknown")
    notes = (
        f"Lossy: converted to {precision} from {original.facts.digest}. On {loss.images} held-out"
        f" images, {loss.decisions_changed} decisions changed ({loss.newly_passing} now pass), and"
        f" scores by up to {loss.max_score_change}. {provenance.notes or ''}"
    )
    return replace(provenance, notes=notes.strip()[:2048], published_at=None)
