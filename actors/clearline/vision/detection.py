"""Boxes. Each head finds its candidates; suppression and the way back to the source are shared."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clearline.errors import ModelError
from clearline.vision.family_params import DetectionParams, unnamed
from clearline.vision.head import Array, Head, Shape, activate
from clearline.vision.outputs import Detection, Outputs
from clearline.vision.picture import Size
from clearline.vision.placement import Placement
from clearline.vision.rule_kinds import Vocabulary
from clearline.vision.suppression import suppress

_MOST_ID = 2**31


class Candidates(NamedTuple):
    """The rows that reach the score threshold."""

    rows: Array
    scores: Array
    classes: Array


class DetectionHead(Head):
    # What `boxFormat`, `boxCoordinates` and `applyNms` are unless the manifest says.
    box_format = "cxcywh"
    box_coordinates = "pixels"
    apply_nms = True

    def __init__(self, params: DetectionParams) -> None:
        self._params = params
        self.labels = params.names
        self.vocabulary = Vocabulary("detection", self.labels)

    @abstractmethod
    def _find(self, arrays: Sequence[Array], canvas: Size) -> tuple[Array, Candidates]:
        """The candidates, and their corners in canvas pixels."""

    def read(self, arrays: Sequence[Array], placement: Placement) -> Outputs:
        corners, (_, scores, classes) = self._find(arrays, placement.canvas)
        if self._suppresses():
            kept = suppress(corners, scores, classes, self._params.iou_threshold)
        else:
            kept = (-scores).argsort(kind="stable")
        labels, boxes = self.labels, placement.boxes(corners[kept])
        found = zip(classes[kept].tolist(), scores[kept].tolist(), boxes, strict=True)
        detections = [
            Detection(labels[at] if 0 <= at < len(labels) else unnamed(at), at, score, box)
            for at, score, box in found
        ]
        return Outputs("detection", False, detections=detections)

    def _suppresses(self) -> bool:
        return self.apply_nms if self._params.apply_nms is None else self._params.apply_nms

    def _per_class(self, table: Array, objectness: Array | None = None) -> Candidates:
        """From a row of class scores for each box."""
        params, activation = self._params, self._params.score_activation
        if activation == "softmax":
            table, activation = activate(table, activation), "none"
        scores = activate(table.max(axis=1), activation)
        if objectness is not None:
            scores *= activate(objectness, params.objectness_activation)
        rows = np.flatnonzero(scores >= params.score_threshold)
        return Candidates(rows, scores[rows], table[rows].argmax(axis=1))

    def _per_box(self, scores: Array, ids: Array) -> Candidates:
        """From one score and one class id for each box."""
        params = self._params
        scores = activate(scores, params.score_activation)
        rows = np.flatnonzero(scores >= params.score_threshold)
        ids = np.rint(ids[rows].astype(np.float64)).clip(-_MOST_ID, _MOST_ID)
        return Candidates(rows, scores[rows], ids.astype(np.int64) - params.class_index_offset)

    def _corners(self, boxes: Array, canvas: Size) -> Array:
        box_format = self._params.box_format or self.box_format
        boxes = boxes.astype(np.float64)
        if box_format == "yxyx":
            boxes = boxes[:, [1, 0, 3, 2]]
        if (self._params.box_coordinates or self.box_coordinates) == "normalized":
            boxes *= canvas * 2
        first, second = boxes[:, :2], boxes[:, 2:]
        if box_format == "cxcywh":
            first, second = first - second / 2, first + second / 2
        return np.hstack([np.minimum(first, second), np.maximum(first, second)])


class Yolov5(DetectionHead):
    """A row for each box: the box, its objectness and the class scores."""

    def expects(self, canvas: Size | None) -> Mapping[str | None, Shape]:
        return {self._params.output_name: ("boxes", self._columns())}

    def _columns(self) -> int:
        return 4 + self._params.objectness + len(self.labels)

    def _candidates(self, table: Array) -> Candidates:
        objectness = table[:, 4] if self._params.objectness else None
        return self._per_class(table[:, -len(self.labels) :], objectness)

    def _find(self, arrays: Sequence[Array], canvas: Size) -> tuple[Array, Candidates]:
        found = self._candidates(arrays[0])
        return self._corners(arrays[0][found.rows, :4], canvas), found


class YoloxGrid(Yolov5):
    """The same columns, with a row for each grid cell and the box relative to it."""

    def expects(self, canvas: Size | None) -> Mapping[str | None, Shape]:
        cells = count_cells(canvas, self._params.strides or ()) if canvas else "cells"
        return {self._params.output_name: (cells, self._columns())}

    def _find(self, arrays: Sequence[Array], canvas: Size) -> tuple[Array, Candidates]:
        found = self._candidates(arrays[0])
        boxes = arrays[0][found.rows, :4].astype(np.float64)
        cells = _grid(canvas, self._params.strides)[found.rows]
        centres = (boxes[:, :2] + cells[:, :2]) * cells[:, 2:]
        halves = np.exp(boxes[:, 2:].clip(-30, 30)) * cells[:, 2:] / 2
        return np.hstack([centres - halves, centres + halves]), found

    def _suppresses(self) -> bool:
        return True


class Yolov8(DetectionHead):
    """A column for each box: the box and the class scores."""

    def expects(self, canvas: Size | None) -> Mapping[str | None, Shape]:
        return {self._params.output_name: (4 + len(self.labels), "boxes")}

    def _find(self, arrays: Sequence[Array], canvas: Size) -> tuple[Array, Candidates]:
        table = arrays[0].T
        found = self._per_class(table[:, 4:])
        return self._corners(table[found.rows, :4], canvas), found


class EndToEnd(DetectionHead):
    """A row for each final box: its corners, score and class."""

    box_format = "xyxy"
    apply_nms = False

    def expects(self, canvas: Size | None) -> Mapping[str | None, Shape]:
        return {self._params.output_name: ("boxes", 6)}

    def _find(self, arrays: Sequence[Array], canvas: Size) -> tuple[Array, Candidates]:
        table = arrays[0]
        found = self._per_box(table[:, 4], table[:, 5])
        return self._corners(table[found.rows, :4], canvas), found


class DecodedBoxes(DetectionHead):
    """Boxes, scores and classes in tensors of their own."""

    box_format = "xyxy"
    box_coordinates = "normalized"

    def expects(self, canvas: Size | None) -> Mapping[str | None, Shape]:
        names = self._params.output_names
        shapes: dict[str | None, Shape] = {names.boxes: ("boxes", 4)}
        if self._params.scores_layout == "perClass":
            shapes[names.scores] = ("boxes", len(self.labels))
        else:
            shapes[names.scores] = shapes[names.classes] = ("boxes",)
        if names.count:
            shapes[names.count] = ()
        return shapes

    def _find(self, arrays: Sequence[Array], canvas: Size) -> tuple[Array, Candidates]:
        if name := self._params.output_names.count:
            count = round(arrays[-1].item())
            if count < 0:
                raise ModelError("OUTPUT_SHAPE_MISMATCH", f"output {name!r} counts {count} boxes")
            arrays = [array[:count] for array in arrays[:-1]]
        boxes, scores, *ids = arrays
        found = self._per_box(scores, ids[0]) if ids else self._per_class(scores)
        return self._corners(boxes[found.rows], canvas), found


DETECTION_HEADS: dict[str, type[DetectionHead]] = {
    "yoloxGrid": YoloxGrid,
    "decodedBoxes": DecodedBoxes,
    "yolov5": Yolov5,
    "yolov8": Yolov8,
    "endToEnd": EndToEnd,
}


def count_cells(canvas: Size, strides: Sequence[int]) -> int:
    return sum((canvas[0] // stride) * (canvas[1] // stride) for stride in strides)


@lru_cache(maxsize=32)
def _grid(canvas: Size, strides: tuple[int, ...]) -> Array:
    """Column, row and stride of each cell: stride by stride, row by row."""
    levels = []
    for stride in strides:
        rows, columns = np.indices((canvas[1] // stride, canvas[0] // stride)).reshape(2, -1)
        levels.append(np.column_stack([columns, rows, np.full_like(rows, stride)]))
    return np.concatenate(levels)
