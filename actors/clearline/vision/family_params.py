"""Each family's `familyParams`, as a manifest writes them."""

from typing import Annotated, Literal

from msgspec import Meta

from clearline.records import Document
from clearline.vision.limits import MAX_RESULT_ITEMS
from clearline.vision.outputs import Direction, Family

MAX_CLASSES = 1000

Activation = Literal["none", "sigmoid", "softmax"]
Count = Annotated[int, Meta(ge=1, le=MAX_RESULT_ITEMS)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Label = Annotated[str, Meta(min_length=1, max_length=256)]
Natural = Annotated[int, Meta(ge=0)]
Strides = Annotated[tuple[Annotated[int, Meta(ge=1)], ...], Meta(min_length=1, max_length=8)]


class _Labelled(Document, frozen=True, omit_defaults=True):
    labels: Annotated[tuple[Label, ...], Meta(min_length=1, max_length=MAX_CLASSES)] | None = None
    num_classes: Annotated[int, Meta(ge=1, le=MAX_CLASSES)] | None = None
    output_name: str | None = None

    def __post_init__(self) -> None:
        if not self.names:
            raise ValueError("`labels` or `numClasses` is needed")
        if self.num_classes not in (None, len(self.names)):
            raise ValueError(f"`numClasses` is {self.num_classes}, for {len(self.names)} `labels`")

    @property
    def names(self) -> tuple[str, ...]:
        return self.labels or tuple(map(unnamed, range(self.num_classes or 0)))


def unnamed(index: int) -> str:
    return f"class-{index}"


class ClassificationParams(_Labelled, frozen=True):
    activation: Activation = "softmax"
    top_k: Count = 5
    score_threshold: Fraction = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation == "softmax" and len(self.names) == 1:
            raise ValueError("a softmax over one class is always 1; set `activation`")


class OutputNames(Document, frozen=True, omit_defaults=True):
    boxes: str = "boxes"
    scores: str = "scores"
    classes: str = "classes"
    count: str | None = None

    def __post_init__(self) -> None:
        if len({self.boxes, self.scores, self.classes, self.count}) < 4:
            raise ValueError("`boxes`, `scores`, `classes` and `count` must name different outputs")


class DetectionParams(_Labelled, frozen=True):
    decode: Literal["yoloxGrid", "decodedBoxes", "yolov5", "yolov8", "endToEnd"] = "yoloxGrid"
    score_threshold: Fraction = 0.25
    iou_threshold: Fraction = 0.45
    max_detections: Count | None = None
    score_activation: Activation = "none"
    strides: Strides | None = None
    objectness: bool = True
    objectness_activation: Literal["none", "sigmoid"] = "none"
    output_names: OutputNames = OutputNames()
    scores_layout: Literal["perBox", "perClass"] = "perBox"
    box_format: Literal["xyxy", "yxyx", "cxcywh"] | None = None  # the default is the head's
    box_coordinates: Literal["normalized", "pixels"] | None = None  # likewise
    class_index_offset: Annotated[int, Meta(ge=-1000, le=1000)] = 0
    apply_nms: bool | None = None  # likewise

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decode == "yoloxGrid" and not self.strides:
            raise ValueError("`strides` is needed with decode yoloxGrid")
        per_box = self.decode == "decodedBoxes" and self.scores_layout == "perBox"
        if self.score_activation == "softmax" and (per_box or self.decode == "endToEnd"):
            raise ValueError("`scoreActivation` softmax needs a score for each class")
        if self.score_activation == "softmax" and len(self.names) == 1:
            raise ValueError("a softmax over one class is always 1; set `scoreActivation`")


class SegmentationParams(_Labelled, frozen=True):
    mode: Literal["argmax", "threshold"] = "argmax"
    output_layout: Literal["NCHW", "NHWC"] = "NCHW"
    min_pixels: Natural = 0
    ignore_index: Natural | None = None
    activation: Activation = "none"
    threshold: float = 0.5
    positive_label: Label | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode == "threshold" and self.activation == "softmax":
            raise ValueError("a softmax over one channel is always 1; set `activation`")
        if self.activation == "sigmoid" and not 0 <= self.threshold <= 1:
            raise ValueError("`threshold` must be within 0 to 1, as a sigmoid is")
        if self.mode == "argmax" and len(self.names) == 1:
            raise ValueError("an argmax over one class always finds it; set `mode` to threshold")
        if self.mode == "argmax" and len(set(self.names)) < len(self.names):
            raise ValueError("`labels` must be distinct, since each names a segment")


class Normalization(Document, frozen=True):
    min: float = 0.0
    max: float = 1.0

    def __post_init__(self) -> None:
        if self.max <= self.min:
            raise ValueError("`max` must be above `min`")


class AnomalyParams(Document, frozen=True, omit_defaults=True):
    threshold: float
    source: Literal["scalar", "mapMax", "mapMean"] = "scalar"
    activation: Literal["none", "sigmoid"] = "none"
    normalization: Normalization | None = None
    direction: Direction = "higherIsAnomalous"
    output_name: str | None = None

    def __post_init__(self) -> None:
        if self.is_bounded and not 0 <= self.threshold <= 1:
            raise ValueError("`threshold` must be within 0 to 1, as the score is")

    @property
    def is_bounded(self) -> bool:
        return self.normalization is not None or self.activation == "sigmoid"


FamilyParams = ClassificationParams | DetectionParams | SegmentationParams | AnomalyParams

PARAMS: dict[Family, type[FamilyParams]] = {
    "classification": ClassificationParams,
    "detection": DetectionParams,
    "segmentation": SegmentationParams,
    "anomaly": AnomalyParams,
}
