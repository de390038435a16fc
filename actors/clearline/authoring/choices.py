"""What a user tells `bundle init`. Importing this loads no array library."""

from typing import Literal

from clearline.errors import UsageError
from clearline.records import Record

PresetName = Literal[
    "imagenet",
    "yolox",
    "yolov5",
    "yolov8",
    "yolo11",
    "end-to-end",
    "ssd",
    "fcn",
    "deeplab",
    "anomalib",
]
Normalization = Literal["imagenet", "unit", "symmetric", "none"]


class Choices(Record, frozen=True):
    preset: PresetName
    labels: tuple[str, ...] | None = None
    size: tuple[int, int] | None = None  # width and height
    output_name: str | None = None
    normalize: Normalization | None = None
    threshold: float | None = None


def question(doubt: str, option: str) -> UsageError:
    """What the graph leaves open is asked, never guessed."""
    return UsageError("GRAPH_AMBIGUOUS", f"{doubt}; give {option}")
