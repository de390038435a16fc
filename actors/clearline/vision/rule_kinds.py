"""Everything that one model's rules could ever be shown, as a tree of kinds of value."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from clearline.vision.outputs import Direction, Family


class Kind(NamedTuple):
    type: Literal["number", "text", "boolean", "list", "object"]
    choices: Collection[object] | None = None  # every value that it can have, if they are few
    fields: Mapping[str, "Kind"] = {}
    item: "Kind | None" = None  # each item of a list, or field of an object with unknown names
    most: int | None = None  # a list's greatest length

    @property
    def members(self) -> list["Kind"]:
        return [self.item] if self.item else list(self.fields.values())


NUMBER, TEXT, BOOLEAN = Kind("number"), Kind("text"), Kind("boolean")
BOX = Kind("list", item=NUMBER, most=4)


def document_kind(
    family: Family,
    labels: Sequence[str],
    raw_outputs: Collection[str] | None,
    top_k: int | None,
    summary: bool,
) -> Kind:
    """Other families' members are left out: they are always empty."""
    scored = {
        "label": Kind("text", labels),
        "index": Kind("number", range(len(labels))),
        "score": NUMBER,
    }
    if family == "classification":
        most = min(top_k or len(labels), len(labels))
        found = {"classes": Kind("list", item=_object(scored), most=most)}
    elif family == "detection":
        found = {"detections": Kind("list", item=_object({**scored, "box": BOX}))}
    elif family == "segmentation":
        segment = _object({"pixels": NUMBER, "fraction": NUMBER, "bbox": BOX})
        found = {"segments": _object(dict.fromkeys(labels, segment))}
    else:
        found = {"anomaly": _anomaly(summary)}
    shape = Kind("list", item=NUMBER)
    shapes = (
        _object(dict.fromkeys(raw_outputs, shape)) if raw_outputs else Kind("object", item=shape)
    )
    return _object({"family": Kind("text", [family]), **found, "raw_shapes": shapes})


def _anomaly(summary: bool) -> Kind:
    fields = {"score": NUMBER, "threshold": NUMBER, "anomalous": BOOLEAN}
    fields["direction"] = Kind("text", get_args(Direction))
    if summary:
        numbers = dict.fromkeys(("min", "max", "mean", "aboveThresholdPixels", "fraction"), NUMBER)
        fields["summary"] = _object({**numbers, "bbox": BOX})
    return _object(fields)


def _object(fields: Mapping[str, Kind]) -> Kind:
    return Kind("object", fields=fields)
