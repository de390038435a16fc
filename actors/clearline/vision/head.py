"""What the heads share. A head reads a model's raw outputs as one family's results."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clearline.vision.family_params import Activation
from clearline.vision.outputs import Outputs
from clearline.vision.picture import Size
from clearline.vision.placement import Placement
from clearline.vision.rule_kinds import Vocabulary

Array = NDArray[Any]
Shape = tuple[int | str, ...]  # a string is an axis of any length


class Overlay(NamedTuple):
    """A grid over the canvas: class indices (-1 for none) as integers, or heat from 0 to 1."""

    grid: Array
    placement: Placement
    labels: Sequence[str] = ()


class Head(ABC):
    """Its methods take finite arrays, in the order and the shapes of `expects`."""

    vocabulary: Vocabulary
    min_pixels = 0  # in a grid with fewer, it could never find anything

    @abstractmethod
    def expects(self, canvas: Size | None) -> Mapping[str | None, Shape]:
        """One item's shape for each output that is read. None names the model's only output."""

    @abstractmethod
    def read(self, arrays: Sequence[Array], placement: Placement) -> Outputs: ...

    def overlay(self, arrays: Sequence[Array], placement: Placement) -> Overlay | None:
        return None


def fit(shape: Shape, expected: Shape, lengths: dict[str, int]) -> Shape | None:
    """`shape` without its spare axes of length 1, or None if it is not as expected.

    `lengths` remembers the named axes, which must agree from one output to the next.
    """
    while len(shape) > len(expected) and (shape[0] == 1 or isinstance(shape[0], str)):
        shape = shape[1:]
    while len(shape) > len(expected) and shape[-1] == 1:
        shape = shape[:-1]
    if len(shape) != len(expected):
        return None
    for length, wanted in zip(shape, expected, strict=True):
        if isinstance(length, str):
            continue
        if length != (lengths.setdefault(wanted, length) if isinstance(wanted, str) else wanted):
            return None
    return shape


def activate(values: Array, activation: Activation) -> Array:
    """In float64. A softmax runs along the last axis."""
    result: Array = values.astype(np.float64)
    if activation == "sigmoid":
        result = 1 / (1 + np.exp(-np.maximum(result, -700)))
    elif activation == "softmax":
        result -= result.max(axis=-1, keepdims=True)
        np.exp(result, out=result)
        result /= result.sum(axis=-1, keepdims=True)
    return result
