"""Adapters that run in the caller's process, and the tables in which it registers its own."""

import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from clearline.bundles.bundle_json.adapter import (
    RESULT_TYPES,
    BundleJsonAdapter,
    as_pixels,
    sampler_for,
)
from clearline.bundles.bundle_json.checks import MAX_PORT_MIB
from clearline.bundles.model import Input, Prepared, Reading, Tensors
from clearline.errors import ModelError, UsageError
from clearline.sources.named_files import read_input
from clearline.vision.quantised import Transform

if TYPE_CHECKING:
    from clearline.client.model_bundle import ModelBundle

Value = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | NDArray[Any]
Options = Mapping[str, Any]

# (bundle, name, value, options) -> (buffer, transform or None, microseconds)
InputAdapter = Callable[["ModelBundle", str, Any, Options], tuple[Any, Any, int]]
# (bundle, outputs, transforms, options) -> payload
ResultAdapter = Callable[["ModelBundle", Tensors, Mapping[str, Any], Options], Any]

MAX_FILE_BYTES = max(MAX_PORT_MIB.values()) << 20  # an adapter has its own, lower limit
_IMAGE_DEFAULTS = {"layout": "NHWC", "color": "RGB", "resize": "stretch"}


class PreparedImage(NamedTuple):
    data: bytearray  # the port's bytes
    transform: Transform
    preprocess_us: int  # without decoding


def prepare_image(
    model: "ModelBundle", name: str, image: Value, options: Options | None = None
) -> PreparedImage:
    """Sample and quantise an image for an input; by default as its `image` adapter does."""
    port = _built_in(model).manifest.inputs.get(name)
    if port is None:
        raise UsageError("INPUT_MISMATCH", f"the model has no input {name!r}")
    if options is None:
        options = port.adapter.options if port.adapter.type == "image" else {}
    try:
        sampler = sampler_for(name, port, {**_IMAGE_DEFAULTS, **options})
    except ModelError as error:
        raise UsageError("OPTIONS_INVALID", error.message.removeprefix("bundle.json, ")) from None
    pixels = as_pixels(as_input(image))
    start = time.perf_counter_ns()
    tensor, transform = sampler(pixels)
    return PreparedImage(bytearray(tensor.data), transform, _us_since(start))


def _pass_tensor(
    _model: object, _name: str, value: Value, _options: Options
) -> tuple[Value, None, int]:
    return value, None, 0


def _built_in_result(
    model: "ModelBundle", outputs: Tensors, transforms: Mapping[str, Any], _options: Options
) -> Any:
    return _built_in(model).interpret(outputs, transforms).payload


INPUT_ADAPTERS: dict[str, InputAdapter] = {"tensor": _pass_tensor, "image": prepare_image}
RESULT_ADAPTERS: dict[str, ResultAdapter] = dict.fromkeys(RESULT_TYPES, _built_in_result)


class OwnAdapter:
    """A `manifest.json` bundle's own arithmetic, which nothing replaces."""

    def __init__(self, model: "ModelBundle") -> None:
        self._adapter = model.model.adapter
        self.interpret = self._adapter.interpret

    def prepare(self, inputs: Mapping[str, Value]) -> tuple[Prepared, int]:
        values = {name: as_input(value) for name, value in inputs.items()}
        start = time.perf_counter_ns()
        return self._adapter.prepare(values), _us_since(start)


class RegisteredAdapters:
    """The functions that a `bundle.json` names, as they were registered when it was opened."""

    def __init__(self, model: "ModelBundle") -> None:
        _built_in(model).check_types(INPUT_ADAPTERS, RESULT_ADAPTERS)
        self._model = model
        self._manifest = _built_in(model).manifest
        self._inputs = dict(INPUT_ADAPTERS)
        self._result = RESULT_ADAPTERS[self._manifest.result.type]

    def prepare(self, inputs: Mapping[str, Value]) -> tuple[Prepared, int]:
        feeds, transforms, total_us = {}, {}, 0
        for name, port in self._manifest.inputs.items():
            adapt = self._inputs[port.adapter.type]
            buffer, transform, us = adapt(self._model, name, inputs[name], port.adapter.options)
            feeds[name] = port.named(name).tensor(as_input(buffer))
            total_us += us
            if transform is not None:
                transforms[name] = transform
        return Prepared(feeds, transforms), total_us

    def interpret(self, tensors: Tensors, transforms: Mapping[str, Any]) -> Reading:
        options = self._manifest.result.options
        return Reading(None, self._result(self._model, tensors, transforms, options))


def as_input(value: Value) -> Input:
    """What a cell takes."""
    if isinstance(value, bytes | np.ndarray):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Image.Image):
        return _pixels_of(value)
    if isinstance(value, str | os.PathLike):
        return read_input(value, MAX_FILE_BYTES)
    kind = type(value).__name__
    raise UsageError("INPUT_MISMATCH", f"an input is a path, bytes, image or array, not {kind}")


def _pixels_of(image: Image.Image) -> NDArray[Any]:
    upright = ImageOps.exif_transpose(image)
    deep = upright.mode.startswith(("I", "F"))  # converting would clip these to white
    return np.asarray(upright if deep else upright.convert("RGB"))


def _us_since(start_ns: int) -> int:
    return (time.perf_counter_ns() - start_ns) // 1000


def _built_in(model: "ModelBundle") -> BundleJsonAdapter:
    if not isinstance(model.model.adapter, BundleJsonAdapter):
        raise UsageError("INPUT_MISMATCH", "only a bundle.json model has these adapters")
    return model.model.adapter
