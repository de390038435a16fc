"""The arithmetic on either side of a `manifest.json` bundle's graph."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from clearline.bundles.manifest.ports import Ports
from clearline.bundles.manifest.schema import Manifest
from clearline.bundles.model import Input, Prepared, Reading, Tensors
from clearline.errors import InvalidInput, ModelError
from clearline.vision.anomaly import AnomalyHead
from clearline.vision.classification import ClassificationHead
from clearline.vision.detection import DETECTION_HEADS
from clearline.vision.family_params import (
    AnomalyParams,
    ClassificationParams,
    DetectionParams,
    FamilyParams,
    SegmentationParams,
)
from clearline.vision.head import Array, Head, Overlay
from clearline.vision.placement import Placement
from clearline.vision.preprocess import Preprocessor
from clearline.vision.rule_types import DecisionRules
from clearline.vision.rules import check_rules
from clearline.vision.segmentation import SegmentationHead


class ManifestAdapter:
    def __init__(self, manifest: Manifest) -> None:
        self.params = manifest.params
        self._head = _head_for(self.params)
        self.ports = Ports(manifest, self._head)
        self.preprocessor = Preprocessor(manifest.preprocess)
        self._item_shapes = lru_cache(maxsize=64)(self.ports.item_shapes)

    def prepare(self, inputs: Mapping[str, Input], *, as_pixels: bool = False) -> Prepared:
        ports, image = self.ports, self.ports.image.name
        if inputs.keys() != ports.inputs.keys():
            message = f"the model takes the inputs {list(ports.inputs)}, not {list(inputs)}"
            raise InvalidInput("INPUT_MISMATCH", message)
        picture = self.preprocessor.picture(inputs[image])
        ports.check_source(picture.size)
        tensor, placement = self.preprocessor.tensor(picture, as_pixels=as_pixels)
        feeds = {image: tensor[None] if ports.batched else tensor}
        for name, given in inputs.items():
            if name != image:
                port = ports.inputs[name]
                feeds[name] = port._replace(shape=ports.for_one_item(port)).tensor(given)
        return Prepared(feeds, {image: placement})

    def interpret(self, tensors: Tensors, transforms: Mapping[str, Any]) -> Reading:
        placement = transforms[self.ports.image.name]
        return Reading(self._head.read(self._sound(tensors, placement), placement))

    def overlay(self, tensors: Tensors, transforms: Mapping[str, Any]) -> Overlay | None:
        """The mask or heat map for `annotate`, if the model gives one."""
        placement = transforms[self.ports.image.name]
        return self._head.overlay(self._sound(tensors, placement), placement)

    def check_rules(self, rules: DecisionRules) -> None:
        check_rules(rules, self._head.vocabulary, self.ports.outputs)

    def _sound(self, tensors: Tensors, placement: Placement) -> list[Array]:
        """The outputs that the head reads, proven finite and of the right shape."""
        arrays = []
        for name in self.ports.read:
            array = tensors.get(name)
            if array is None:
                raise ModelError("OUTPUT_SHAPE_MISMATCH", f"the graph gave no output {name!r}")
            if array.dtype == np.float16:  # NumPy's arithmetic on it is several times slower
                array = array.astype(np.float32)
            if not np.isfinite(array).all():
                raise ModelError("OUTPUT_NOT_FINITE", f"output {name!r} holds NaN or infinity")
            arrays.append(array)
        shapes = self._item_shapes(tuple([array.shape for array in arrays]), placement.canvas)
        return [array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True)]


def _head_for(params: FamilyParams) -> Head:
    match params:
        case ClassificationParams():
            return ClassificationHead(params)
        case DetectionParams():
            return DETECTION_HEADS[params.decode](params)
        case SegmentationParams():
            return SegmentationHead(params)
        case AnomalyParams():
            return AnomalyHead(params)
