"""Everything that one model's rules could ever be shown, as a tree of kinds of value."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from clearline.vision.outputs import Direction, Family


class Vocabulary(NamedTuple):
    """What one model can say."""

    family: Family
    labels: Sequence[str] = ()
    every_label: bool = False  # each label is in each result, whatever the image shows
    top_k: int | None = None
    raw_scores: bool = False  # they need not lie within 0 to 1
    summary: bool = False  # an anomaly has one
    never_empty: bool = False  # some class is in each result


class Kind(NamedTuple):
    type: Literal["number", "text", "boolean", "list", "object"]
    choices: Collection[object] | None = None  # every value that it can have, if they are few
    fields: Mapping[str, "Kind"] = {}
    item: "Kind | None" = None  # each item of a list
    most: float | None = None  # a list's greatest length, or a number's greatest value
    countable: bool = False  # its length says something

    @property
    def members(self) -> list["Kind"]:
        return [self.item] if self.item else list(self.fields.values())


NUMBER, TEXT, BOOLEAN = Kind("number"), Kind("text"), Kind("boolean")
FRACTION = Kind("number", most=1)
BOX = Kind("list", item=FRACTION, most=4)


def document_kind(vocabulary: Vocabulary, raw_outputs: Collection[str]) -> Kind:
    shapes = _object(dict.fromkeys(raw_outputs, list_of(NUMBER)))
    family = Kind("text", [vocabulary.family])
    return _object({"family": family, **_findings(vocabulary), "raw_shapes": shapes})


def list_of(item: Kind, most: int | None = None) -> Kind:
    return Kind("list", item=item, most=most, countable=True)


def _findings(vocabulary: Vocabulary) -> dict[str, Kind]:
    """Other families' members are left out: they are always empty."""
    labels = vocabulary.labels
    scored = {
        "label": Kind("text", labels),
        "index": Kind("number", range(len(labels))),
        "score": NUMBER if vocabulary.raw_scores else FRACTION,
    }
    match vocabulary.family:
        case "classification":
            most = min(vocabulary.top_k or len(labels), len(labels))
            return {"classes": list_of(_object(scored), most)}
        case "detection":
            return {"detections": list_of(_object({**scored, "box": BOX}))}
        case "segmentation":
            segment = _object({"pixels": NUMBER, "fraction": FRACTION, "bbox": BOX})
            by_label = dict.fromkeys(labels, segment)
            return {"segments": Kind("object", fields=by_label, countable=True)}
        case "anomaly":
            return {"anomaly": _anomaly(vocabulary)}


def _anomaly(vocabulary: Vocabulary) -> Kind:
    score = NUMBER if vocabulary.raw_scores else FRACTION
    fields = {"score": score, "threshold": score, "anomalous": BOOLEAN}
    fields["direction"] = Kind("text", get_args(Direction))
    if vocabulary.summary:
        cells = {"aboveThresholdPixels": NUMBER, "fraction": FRACTION, "bbox": BOX}
        fields["summary"] = _object({"min": score, "max": score, "mean": score, **cells})
    return _object(fields)


def _object(fields: Mapping[str, Kind]) -> Kind:
    return Kind("object", fields=fields)
