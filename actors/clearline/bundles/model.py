"""One description of a model, whichever bundle format it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from clearline.bundles.facts import ModelFacts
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
