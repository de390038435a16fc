"""The keys of `bundle.json`, and reading the file strictly."""

import json
import math
from typing import Annotated, Any, Literal, NoReturn, TypeVar

import msgspec
import numpy as np
from msgspec import UNSET, Meta, UnsetType

from clearline.bundles.model import Port
from clearline.errors import ModelError
from clearline.records import (
    Document,
    Positive,
    Sha256,
    cause_and_place,
    flaws,
    saved_text,
    without_repeats,
)

T = TypeVar("T")

MAX_BYTES = 65_536
MAX_DEPTH = 32

Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,100}\Z")]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Integer = Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


class Runtime(Document, frozen=True):
    backend: Literal["espdl", "onnxruntime"]
    version: str
    target: str


class ModelFile(Document, frozen=True):
    file: str
    sha256: Sha256


class License(Document, frozen=True):
    id: Annotated[str, Meta(min_length=1)]
    file: str


class Step(Document, frozen=True):
    """An adapter by name. The options' keys depend on its type."""

    type: Name
    options: dict[str, Any] = {}


class TensorPort(Document, frozen=True):
    dtype: Literal[Integer, "float16", "float32", "float64", "bool"]
    shape: Annotated[tuple[Positive, ...], Meta(min_length=1, max_length=8)]
    exponents: tuple[Annotated[int, Meta(ge=-(2**31), lt=2**31)], ...]

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def named(self, name: str) -> Port:
        return Port(name, self.dtype, self.shape)


class InputPort(TensorPort, frozen=True):
    adapter: Step


class BundleJson(Document, frozen=True):
    schema: Literal[1]
    id: Name
    version: Name
    runtime: Runtime
    model: ModelFile
    inputs: Annotated[dict[str, InputPort], Meta(min_length=1, max_length=16)]
    outputs: Annotated[dict[str, TensorPort], Meta(min_length=1, max_length=16)]
    result: Step
    assets: Annotated[dict[str, Sha256], Meta(max_length=32)] = {}
    license: License | UnsetType = UNSET


class NoOptions(Document, frozen=True):
    """Those of `tensor` and `raw`."""


class ClassificationOptions(Document, frozen=True):
    tensor: str
    labels: str
    activation: Literal["softmax", "identity"]
    top: Annotated[int, Meta(ge=1, le=1000)] = 5


class Stage(Document, frozen=True):
    score: str
    bbox: str
    stride: Annotated[int, Meta(ge=1, le=1024)]
    bins: Annotated[int, Meta(ge=2, le=32)]


class PicoOptions(Document, frozen=True, rename=None):
    input: str
    label: Annotated[str, Meta(max_length=128)]
    stages: Annotated[tuple[Stage, ...], Meta(min_length=1, max_length=8)]
    score_threshold: Fraction = 0.7
    iou_threshold: Fraction = 0.5
    limit: Annotated[int, Meta(ge=1, le=100)] = 10
    candidate_limit: Annotated[int, Meta(ge=1, le=1024)] = 128


def refuse(field: str, reason: str) -> NoReturn:
    place = f"bundle.json, at `{field}`" if field else "bundle.json"
    raise ModelError("MANIFEST_INVALID", f"{place}: {reason}")


def require(condition: object, field: str, reason: str) -> None:
    if not condition:
        refuse(field, reason)


def convert(value: object, kind: type[T], field: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        reason, below = cause_and_place(error)
        refuse((field + below).removeprefix("."), reason)


def read_structure(data: bytes) -> BundleJson:
    """The manifest with every key and type right. What the values mean is checked elsewhere."""
    require(len(data) <= MAX_BYTES, "", f"is larger than {MAX_BYTES} bytes")
    try:
        document = json.loads(saved_text(data), object_pairs_hook=without_repeats)
        for field, problem in flaws(document, MAX_DEPTH, finite=True):
            refuse(field, problem)
    except RecursionError:
        refuse("", f"nesting is deeper than {MAX_DEPTH}")
    except ValueError as error:
        refuse("", f"is not sound JSON: {error}")
    keys = convert(document, dict[str, Any], "")
    # msgspec does not say which key of a mapping is wrong, so those are tried singly first.
    sections: dict[str, Any] = {"inputs": InputPort, "outputs": TensorPort, "assets": Sha256}
    for section, kind in sections.items():
        for name, value in convert(keys.get(section, {}), dict[str, Any], section).items():
            convert(value, kind, f"{section}.{name}")
    return convert(keys, BundleJson, "")
