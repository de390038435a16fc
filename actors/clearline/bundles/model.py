"""One description of a model, whichever bundle format it came from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from clearline.bundles.facts import ModelFacts
from clearline.errors import InvalidInput
from clearline.vision.outputs import Outputs
from clearline.vision.rule_types import DecisionRules

Tensors = Mapping[str, NDArray[Any]]

# For an image port: an encoded file, or upright RGB pixels shaped (height, width, 3).
# For a tensor port: its little-endian bytes, or the array itself.
Input = bytes | NDArray[Any]


class Port(NamedTuple):
    name: str
    dtype: str  # a NumPy name
    shape: tuple[int | str, ...]  # a string is a dynamic axis

    @property
    def smallest(self) -> tuple[int, ...]:
        return tuple(1 if isinstance(axis, str) else axis for axis in self.shape)

    def tensor(self, given: Input) -> NDArray[Any]:
        """An array is never cast or reshaped. Bytes are read with each dynamic axis at 1."""
        dtype = np.dtype(self.dtype)
        size = math.prod(self.smallest) * dtype.itemsize
        if isinstance(given, np.ndarray):
            if given.dtype == dtype and agree(self.shape, given.shape):
                return given
            found = f"{given.dtype} {list(given.shape)}"
        elif len(given) == size:
            return np.frombuffer(given, dtype).reshape(self.smallest)
        else:
            found = f"{len(given)} bytes"
        wanted = f"{dtype} {list(self.shape)} ({size} bytes)"
        raise InvalidInput("INPUT_MISMATCH", f"{self.name!r} takes {wanted}, not {found}")


def agree(first: Sequence[int | str], second: Sequence[int | str | None]) -> bool:
    """Whether two shapes are the same but for their dynamic axes."""
    return len(first) == len(second) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(first, second, strict=True)
    )


class Prepared(NamedTuple):
    feeds: Tensors  # for one item, so a batch axis has length 1
    transforms: Mapping[str, Any]  # by image input: a struct that maps the canvas to the source


class Reading(NamedTuple):
    outputs: Outputs | None  # before any size cap; None if the model has no family
    payload: Any = None  # a `bundle.json` model's own result


class Adapter(Protocol):
    """The arithmetic on either side of the graph. Safe to call from several threads."""

    def prepare(self, inputs: Mapping[str, Input]) -> Prepared:
        """Raises `InvalidInput`."""

    def interpret(self, tensors: Tensors, transforms: Mapping[str, Any]) -> Reading:
        """Read one item's outputs. Raises `ModelError` for a wrong shape, NaN or infinity."""

    def check_rules(self, rules: DecisionRules) -> None:
        """Raises `ModelError` if the rules name a field or label that never comes out."""


class Golden(NamedTuple):
    """A recorded answer that a session must reproduce before it serves."""

    feeds: Tensors
    verify: Callable[[Tensors], None]  # raises `ModelError` with WARMUP_MISMATCH


@dataclass(frozen=True, kw_only=True)
class Model:
    facts: ModelFacts
    directory: Path  # the verified copy in the cache
    graph: Path  # always ONNX
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    dynamic_batch: bool  # as declared; a cell believes it only after trying it
    max_result_items: int
    adapter: Adapter
    goldens: Callable[[], list[Golden]]
