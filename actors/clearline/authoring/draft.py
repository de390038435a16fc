"""From a bare ONNX graph to a bundle directory."""

import json
import math
from contextlib import suppress
from pathlib import Path

import msgspec
import onnx
from msgspec.structs import replace

from clearline.authoring.choices import Choices
from clearline.authoring.graphs import read_graph, save_graph
from clearline.authoring.heads import HeadDraft, Run
from clearline.authoring.labels import parse_labels
from clearline.authoring.presets import PRESETS, preprocess_for
from clearline.authoring.trial import Trial, colour_card
from clearline.authoring.writing import (
    NOT_ANOMALOUS,
    lists_boxes,
    new_directory,
    new_manifest,
    with_golden,
    with_measured_memory,
)
from clearline.bundles.graph_check import check_graph
from clearline.bundles.manifest.model import describe
from clearline.bundles.manifest.schema import Manifest, Provenance
from clearline.bundles.model import Port
from clearline.errors import ModelError, UsageError
from clearline.executor.sessions import Session
from clearline.executor.warmup import Probes
from clearline.vision.family_params import (
    PARAMS,
    AnomalyParams,
    ClassificationParams,
    DetectionParams,
    FamilyParams,
    SegmentationParams,
)
from clearline.vision.preprocess import Preprocessor
from clearline.vision.preprocess_types import Side
from clearline.vision.rule_types import Condition, DecisionRules
from clearline.work import CellSettings


def draft_bundle(graph: Path, choices: Choices, output: Path) -> Manifest:
    with new_directory(output) as directory:
        model, external = read_graph(graph)
        choices = _with_metadata(choices, model)
        copy = save_graph(model, directory, external=bool(external))
        check_graph(copy, set(directory.iterdir()))
        manifest = with_golden(directory, _manifest(graph, model, Trial(copy), choices))
        manifest = replace(manifest, dynamic_batch=manifest.dynamic_batch and _batches(directory))
        return with_measured_memory(directory, manifest)


def _with_metadata(choices: Choices, model: onnx.ModelProto) -> Choices:
    """What the user left unsaid and the exporter wrote down."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if (task := metadata.get("task")) in ("segment", "pose", "obb"):
        raise ModelError("GRAPH_UNSUPPORTED", f"no head reads an export for the task {task!r}")
    if task == "classify":
        choices = replace(choices, normalize=choices.normalize or "unit")
    for key in ("names", "labels", "id2label"):
        with suppress(KeyError, ValueError):
            choices = replace(
                choices, labels=choices.labels or parse_labels(metadata[key], ".yaml")
            )
    with suppress(KeyError, ValueError):
        height, width = msgspec.json.decode(metadata["imgsz"], type=tuple[Side, Side])
        choices = replace(choices, size=choices.size or (width, height))
    return choices


def _manifest(source: Path, model: onnx.ModelProto, trial: Trial, choices: Choices) -> Manifest:
    if len(trial.inputs) != 1:
        names = ", ".join(port.name for port in trial.inputs)
        raise ModelError("GRAPH_UNSUPPORTED", f"the graph must take one image, not [{names}]")
    image = trial.inputs[0]
    preprocess = preprocess_for(image, choices)
    preprocessor = Preprocessor(preprocess)
    tensor, placement = preprocessor.tensor(
        preprocessor.picture(colour_card(preprocess.resize.canvas))
    )
    batched = len(image.shape) == 4
    run = Run(
        trial.run(tensor[None] if batched else tensor),
        placement.canvas,
        {name: node.op_type for node in model.graph.node for name in node.output},
        choices,
    )
    params, read = _head(run)

    varies = lists_boxes(getattr(params, "decode", None))
    outputs = [_as_seen(trial.outputs[name], run.outputs[name].shape, varies) for name in read]
    if preprocess.resize.canvas:
        image = image._replace(shape=(*image.shape[:-3], *tensor.shape))
    dynamic = batched and isinstance(image.shape[0], str)
    if dynamic:
        image, *outputs = (_with_batch_axis(port) for port in (image, *outputs))
    return new_manifest(
        source.stem,
        image,
        outputs,
        dynamicBatch=dynamic,
        family=next(family for family, kind in PARAMS.items() if isinstance(params, kind)),
        familyParams=params,
        preprocess=preprocess,
        decisionRules=replace(_rules(params), outcome_on_pass="HOLD"),
        provenance=Provenance("unknown", notes=f"Drafted with the preset {choices.preset}."),
    )


def _head(run: Run) -> HeadDraft:
    try:
        params, read = PRESETS[run.choices.preset].head(run)
    except ValueError as error:  # the family's own limits
        raise UsageError("LABELS_INVALID", str(error)) from None
    threshold = run.choices.threshold
    if threshold is None:
        return params, read
    if not isinstance(params, AnomalyParams | DetectionParams) or not math.isfinite(threshold):
        raise UsageError("PRESET_MISMATCH", "--threshold is a number, for a detector or anomalib")
    if isinstance(params, DetectionParams):
        if not 0 <= threshold <= 1:
            raise UsageError("BAD_ARGS", "a detector's --threshold is from 0 to 1, not per cent")
        params = replace(params, score_threshold=threshold)
    return params, read


def _as_seen(port: Port, seen: tuple[int, ...], varies: bool) -> Port:
    return port if varies and port.shape else port._replace(shape=seen or (1,))


def _with_batch_axis(port: Port) -> Port:
    first, *rest = port.shape
    return port._replace(shape=("N", *rest)) if first in (1, "axis0") else port


def _rules(params: FamilyParams) -> DecisionRules:
    """A likely start. Only a person can say what a good image is, so passing gives HOLD."""
    match params:
        case ClassificationParams():
            best = "$.classes[0].score"
            return DecisionRules(Condition(best, ">=", 0.8), best, 0.8)
        case DetectionParams():
            return DecisionRules(Condition("$.detections[*]", "absent"))
        case SegmentationParams(mode="threshold"):
            return DecisionRules(Condition("$.segments.*.pixels", "==", 0))
        case SegmentationParams():
            background = f"$.segments[{json.dumps(params.names[0], ensure_ascii=False)}].fraction"
            return DecisionRules(Condition(background, ">=", 0.99), background, 0.99)
        case AnomalyParams():
            return NOT_ANOMALOUS


def _batches(directory: Path) -> bool:
    """Whether distinct inputs get the same answers together as alone."""
    model = describe(directory, "draft")
    session = Session(model, CellSettings(threads=1), None)
    return Probes(model, session).agree_together(session)
