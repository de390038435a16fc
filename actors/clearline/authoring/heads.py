"""For each kind of export: how its outputs are to be read, worked out from one run."""

import logging
from typing import Literal, NamedTuple

import numpy as np

from clearline.authoring.choices import Choices, question
from clearline.authoring.labels import read_labels
from clearline.bundles.model import Tensors
from clearline.errors import UsageError
from clearline.vision.detection import count_cells
from clearline.vision.family_params import (
    Activation,
    AnomalyParams,
    ClassificationParams,
    DetectionParams,
    FamilyParams,
    OutputNames,
    SegmentationParams,
    unnamed,
)
from clearline.vision.head import Array
from clearline.vision.picture import Size

log = logging.getLogger(__name__)

_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_NOT_A_CLASS = ("background", "__background__", "unlabeled", "???")


class Run(NamedTuple):
    """What the graph gave for one picture."""

    outputs: Tensors
    canvas: Size
    last_operators: dict[str, str]  # by output
    choices: Choices

    def output(self, *usual: str) -> str:
        """The output that the user named, or the only one, or the one with a usual name."""
        names, given = list(self.outputs), self.choices.output_name
        found = [given] if given else [*usual, *(names if len(names) == 1 else [])]
        for name in found:
            if name in names:
                return name
        raise question(f"the graph's outputs are {', '.join(names)}", "one as --output-name")

    def table(self, name: str, layout: str) -> Array:
        """An output of shape [batch, rows, columns], for the first item."""
        if self.outputs[name].ndim != 3:
            raise self.misfit(name, layout)
        table: Array = self.outputs[name][0]
        return table

    def labels(self, classes: int) -> tuple[str, ...]:
        labels = self.choices.labels
        if labels is None:
            log.warning("The graph does not name its %d classes; --labels does.", classes)
            return tuple(map(unnamed, range(classes)))
        if len(labels) != classes:
            raise UsageError(
                "LABELS_INVALID",
                f"there are {len(labels)} labels, but as --preset {self.choices.preset} the graph"
                f" has {classes} classes; check --labels and --preset",
            )
        return labels

    def required_labels(self) -> tuple[str, ...]:
        if self.choices.labels is None:
            raise question("the outputs do not show how many classes there are", "--labels")
        return self.choices.labels

    def misfit(self, name: str, layout: str) -> UsageError:
        shape = list(self.outputs[name].shape)
        message = f"output {name!r} is {shape}, but --preset {self.choices.preset} reads {layout}"
        return UsageError("PRESET_MISMATCH", message)


HeadDraft = tuple[FamilyParams, list[str]]  # with the outputs that it reads


def classifier(run: Run) -> HeadDraft:
    name = run.output("logits")
    scores = run.outputs[name]
    scores = scores[0] if scores.ndim > 1 else scores
    if scores.size != len(scores) or scores.dtype.kind != "f":
        raise run.misfit(name, "a float for each class, as [batch, classes]")
    sums_to_one = len(scores) > 1 and scores.min() >= 0 and abs(scores.sum() - 1) < 0.005
    activation: Activation = "softmax" if len(scores) > 1 else "sigmoid"
    if sums_to_one or run.last_operators.get(name) == "Sigmoid":
        activation = "none"
    return ClassificationParams(run.labels(len(scores)), activation=activation), [name]


def yolox(run: Run) -> HeadDraft:
    name, layout = run.output("output"), "[batch, grid cells, 5 + classes]"
    table = run.table(name, layout)
    strides = _strides(len(table), run.canvas)
    if not strides or table.shape[1] < 6:
        raise run.misfit(name, layout)
    labels = run.labels(table.shape[1] - 5)
    # Exported with `decode_in_inference`, centres are pixels and so lie all over the canvas.
    if np.median(table[:, 0]) > run.canvas[0] / 4:
        return DetectionParams(labels, decode="yolov5", score_threshold=0.3), [name]
    return DetectionParams(labels, strides=strides, score_threshold=0.3), [name]


def yolov5(run: Run) -> HeadDraft:
    name, layout = run.output("output0", "output"), "[batch, boxes, 5 + classes]"
    table = run.table(name, layout)
    _check_boxes_by_row(run, name, table, layout, others=5)
    if _strides(len(table), run.canvas) and 0 < np.abs(table[:, :2]).max() < run.canvas[0] / 8:
        raise run.misfit(name, "boxes in pixels; these are grid offsets, as for --preset yolox")
    return DetectionParams(run.labels(table.shape[1] - 5), decode="yolov5"), [name]


def yolov8(run: Run) -> HeadDraft:
    name, layout = run.output("output0"), "[batch, 4 + classes, boxes]"
    table = run.table(name, layout).T
    _check_boxes_by_row(run, name, table, layout, others=4)
    return DetectionParams(run.labels(table.shape[1] - 4), decode="yolov8"), [name]


def end_to_end(run: Run) -> HeadDraft:
    name, layout = run.output("output0"), "[batch, boxes, 6]: corners, a score and a whole class id"
    table = run.table(name, layout)
    if table.shape[1] != 6 or (table[:, 5] % 1).any():
        raise run.misfit(name, layout)
    return DetectionParams(run.required_labels(), decode="endToEnd"), [name]


def ssd(run: Run) -> HeadDraft:
    def named(start: str) -> str:
        found = [name for name in run.outputs if name.partition(":")[0] == start]
        if not found:
            message = f"--preset ssd reads TensorFlow's {start}, not {', '.join(run.outputs)}"
            raise UsageError("PRESET_MISMATCH", message)
        return found[0]

    read = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")
    names = [named(start) for start in read]
    labels = run.required_labels()
    if labels == read_labels("coco"):
        log.warning("TensorFlow's COCO models number 90 classes; for those, give --labels coco90.")
    params = DetectionParams(
        labels[1:] if labels[0].lower() in _NOT_A_CLASS else labels,  # ids count from 1
        decode="decodedBoxes",
        output_names=OutputNames(*names),
        box_format="yxyx",
        class_index_offset=1,
        apply_nms=False,
    )
    return params, names


def segmenter(run: Run) -> HeadDraft:
    name = run.output("out", "logits")
    if run.outputs[name].ndim != 4 or run.outputs[name].dtype.kind != "f":
        raise run.misfit(name, "a score for each class and cell, in four axes")
    first, middle, last = run.outputs[name].shape[1:]
    layouts = {"NCHW": (first, last / middle), "NHWC": (last, middle / first)}
    labels, aspect = run.choices.labels, run.canvas[0] / run.canvas[1]
    fitting = [key for key, (_, ratio) in layouts.items() if abs(ratio / aspect - 1) < 0.15]
    if labels and len(fitting) != 1:
        fitting = [key for key, (classes, _) in layouts.items() if classes == len(labels)]
    if len(fitting) != 1:
        raise question(
            f"the classes of {name!r} could be its {first} planes or its {last} channels",
            "--labels with one of those lengths, and a --size that is not square if both are equal",
        )
    labels = run.labels(layouts[fitting[0]][0])
    layout: Literal["NCHW", "NHWC"] = "NCHW" if fitting == ["NCHW"] else "NHWC"
    if len(labels) > 1:
        return SegmentationParams(labels, output_layout=layout), [name]
    activated = run.last_operators.get(name) == "Sigmoid"
    params = SegmentationParams(
        labels,
        mode="threshold",
        output_layout=layout,
        activation="none" if activated else "sigmoid",
    )
    return params, [name]


def anomalib(run: Run) -> HeadDraft:
    name, threshold = run.output("pred_score"), run.choices.threshold
    if threshold is None:
        # Only an export that also gives labels has normalised its scores around 0.5.
        if "pred_label" not in run.outputs or not 0 <= run.outputs[name].max() <= 1:
            doubt = "the graph's scores are not normalised"
            raise question(doubt, "--threshold, such as image_threshold in its metadata.json")
        threshold = 0.5
    is_map = run.outputs[name].ndim > 2
    return AnomalyParams(threshold, "mapMax" if is_map else "scalar"), [name]


def _strides(cells: int, canvas: Size) -> tuple[int, ...] | None:
    return next((each for each in _STRIDE_SETS if count_cells(canvas, each) == cells), None)


def _check_boxes_by_row(run: Run, name: str, table: Array, layout: str, *, others: int) -> None:
    """Read the wrong way round, a table's coordinates turn up among its scores."""
    scores = table[:, 4:]
    if table.shape[1] <= others or scores.min() < 0 or scores.max() > 1:
        raise run.misfit(name, f"{layout}, with scores from 0 to 1")
    if len(table) <= table.shape[1] and run.choices.labels is None:
        raise question(f"either axis of {name!r} could be its classes", "--labels")
