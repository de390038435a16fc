"""What a model saw, in the same terms for every model, and what was decided about it."""

from typing import Literal

from msgspec import field

from clearline.records import Record

Family = Literal["classification", "detection", "segmentation", "anomaly"]
Verdict = Literal["CLEAR", "HOLD", "FAIL"]
Direction = Literal["higherIsAnomalous", "lowerIsAnomalous"]
Box = tuple[float, float, float, float]  # x, y, width, height, as fractions of the upright image


class ClassScore(Record, frozen=True):
    label: str
    index: int
    score: float


class Detection(Record, frozen=True):
    label: str
    index: int
    score: float
    box: Box


class Segment(Record, frozen=True):
    pixels: int
    fraction: float
    bbox: Box | None


class AnomalySummary(Record, frozen=True):
    min: float
    max: float
    mean: float
    above_threshold_pixels: int
    fraction: float
    bbox: Box | None


class Anomaly(Record, frozen=True):
    score: float
    threshold: float
    anomalous: bool
    direction: Direction
    summary: AnomalySummary | None = None


class Outputs(Record, frozen=True):
    family: Family
    truncated: bool  # a size cap cut a list; topK and thresholds select, and do not set it
    classes: list[ClassScore] = []
    detections: list[Detection] = []
    segments: dict[str, Segment] = {}
    anomaly: Anomaly | None = None


class Decision(Record, frozen=True):
    outcome: Verdict
    passed: bool = field(name="pass")
    confidence: float | None
    threshold: float | None
    rule: str

    @classmethod
    def hold(cls, rule: str) -> "Decision":
        """The decision for anything unproven."""
        return cls("HOLD", False, None, None, rule)
