"""The built-in input and result adapters of `bundle.json` models."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from clearline.bundles.bundle_json.checks import image_options, read_labels, result_options
from clearline.bundles.bundle_json.schema import (
    BundleJson,
    ClassificationOptions,
    PicoOptions,
    TensorPort,
    require,
)
from clearline.bundles.model import Input, Prepared, Reading, Tensors
from clearline.errors import ModelError
from clearline.vision import pico
from clearline.vision.decode import decode
from clearline.vision.head import activate
from clearline.vision.outputs import Box, ClassScore, Detection, Outputs
from clearline.vision.picture import Picture
from clearline.vision.quantised import Sampler, Transform, dequantise
from clearline.vision.rule_kinds import Vocabulary
from clearline.vision.rule_types import DecisionRules
from clearline.vision.rules import check_rules

INPUT_TYPES = ("tensor", "image")
RESULT_TYPES = ("raw", "classification", "pico-detection")


class Scored(TypedDict):
    id: int
    label: str
    score: float


class Located(Scored):
    box: list[int]  # x1, y1, x2, y2 in inclusive source pixels


class Classes(TypedDict):
    kind: Literal["classification"]
    classes: list[Scored]


class Detections(TypedDict):
    kind: Literal["detection"]
    coordinates: Literal["source_pixels"]
    width: int
    height: int
    truncated: bool
    detections: list[Located]


class BundleJsonAdapter:
    def __init__(self, manifest: BundleJson, directory: Path) -> None:
        self.manifest = manifest
        self._samplers = {
            name: sampler_for(name, port, port.adapter.options)
            for name, port in manifest.inputs.items()
            if port.adapter.type == "image"
        }
        self._result = result_options(manifest)
        self._labels: list[str] = []
        self.max_result_items = 1
        if isinstance(self._result, ClassificationOptions):
            classes = manifest.outputs[self._result.tensor].shape[-1]
            self._labels = read_labels(directory / self._result.labels, classes)
            self.max_result_items = self._result.top
        elif isinstance(self._result, PicoOptions):
            self._labels = [self._result.label]
            self.max_result_items = self._result.limit

    @property
    def image_input(self) -> str | None:
        """The only input, if it is an image and no custom adapter is needed."""
        name, *others = self.manifest.inputs
        return name if name in self._samplers and not others and self._result else None

    def check_types(
        self, inputs: Collection[str] = INPUT_TYPES, results: Collection[str] = RESULT_TYPES
    ) -> None:
        """Refuse an adapter that the manifest names and nobody provides."""
        steps = [
            (f"inputs.{name}.adapter", port.adapter, inputs)
            for name, port in self.manifest.inputs.items()
        ]
        for field, step, known in [*steps, ("result", self.manifest.result, results)]:
            require(
                step.type in known,
                f"{field}.type",
                f"{step.type!r} is not one of {', '.join(known)}; a custom adapter must be "
                "registered by the program that opens the bundle, with native=False",
            )

    def prepare(self, inputs: Mapping[str, Input]) -> Prepared:
        self.check_types()
        feeds, transforms = {}, {}
        for name, port in self.manifest.inputs.items():
            if name in self._samplers:
                feeds[name], transforms[name] = self._samplers[name](as_pixels(inputs[name]))
            else:
                feeds[name] = port.named(name).tensor(inputs[name])
        return Prepared(feeds, transforms)

    def interpret(self, tensors: Tensors, transforms: Mapping[str, Any]) -> Reading:
        for name, port in self.manifest.outputs.items():
            if tensors[name].shape != port.shape:
                found = f"{name!r} has the shape {list(tensors[name].shape)}"
                raise ModelError("OUTPUT_SHAPE_MISMATCH", f"{found}, not {list(port.shape)}")
        if isinstance(self._result, ClassificationOptions):
            return self._classify(self._result, tensors)
        if isinstance(self._result, PicoOptions):
            return self._detect(self._result, tensors, transforms[self._result.input])
        return Reading(None, {"kind": "raw"})

    def check_rules(self, rules: DecisionRules) -> None:
        result, labels = self._result, self._labels
        if isinstance(result, ClassificationOptions):
            raw = result.activation == "identity"
            if len(labels) == 1 and not raw:
                raise ModelError("RULES_INVALID", "a softmax over one class is 1 for every image")
            said = Vocabulary("classification", labels, result.top == len(labels), result.top, raw)
        elif isinstance(result, PicoOptions):
            said = Vocabulary("detection", labels)
        else:
            kind = self.manifest.result.type
            raise ModelError("RULES_INVALID", f"a {kind!r} result has nothing for rules to read")
        check_rules(rules, said, self.manifest.outputs)

    def _classify(self, options: ClassificationOptions, tensors: Tensors) -> Reading:
        exponents = self.manifest.outputs[options.tensor].exponents
        values = dequantise(tensors[options.tensor], exponents).ravel()
        if not np.isfinite(values).all():
            raise ModelError("OUTPUT_NOT_FINITE", f"{options.tensor!r} holds a NaN or an infinity")
        scores = activate(values, "softmax") if options.activation == "softmax" else values
        best = np.argsort(-values, kind="stable")[: options.top].tolist()
        classes = [ClassScore(self._labels[index], index, float(scores[index])) for index in best]
        listed = [Scored(id=one.index, label=one.label, score=one.score) for one in classes]
        return Reading(
            Outputs("classification", False, classes=classes),
            Classes(kind="classification", classes=listed),
        )

    def _detect(self, options: PicoOptions, tensors: Tensors, transform: Transform) -> Reading:
        exponent = {name: port.exponents for name, port in self.manifest.outputs.items()}
        grids = [
            pico.Grid(
                tensors[stage.score],
                exponent[stage.score][0],
                tensors[stage.bbox],
                exponent[stage.bbox][0],
                stage.stride,
            )
            for stage in options.stages
        ]
        candidates = pico.decode(grids, transform, options.score_threshold)
        select = partial(pico.select, candidates, transform, options.iou_threshold)
        found = select(options.candidate_limit)
        located = [
            Located(id=0, label=options.label, score=score, box=corners)
            for score, corners in zip(found.scores, found.corners, strict=True)
        ]
        payload = Detections(
            kind="detection",
            coordinates="source_pixels",
            width=transform.source_width,
            height=transform.source_height,
            truncated=found.overflowed or len(located) > options.limit,
            detections=located[: options.limit],
        )
        # Both limits are size caps, so the rules see every box and the cell cuts the list later.
        uncapped = select() if found.overflowed else found
        detections = [
            Detection(options.label, 0, score, _as_box(corners, transform))
            for score, corners in zip(uncapped.scores, uncapped.corners, strict=True)
        ]
        return Reading(Outputs("detection", False, detections=detections), payload)


def sampler_for(name: str, port: TensorPort, options: Mapping[str, object]) -> Sampler:
    return Sampler(image_options(name, port, options), port.dtype, port.shape, port.exponents)


def as_pixels(image: Input) -> NDArray[np.uint8]:
    if not isinstance(image, np.ndarray):
        return decode(image).rgb8()
    ready = image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size
    return image if ready else Picture.of(image).rgb8()


def _as_box(corners: list[int], transform: Transform) -> Box:
    left, top, right, bottom = corners
    width, height = transform.source_width, transform.source_height
    return left / width, top / height, (right - left + 1) / width, (bottom - top + 1) / height
