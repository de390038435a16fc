"""Sending a GPU 8-bit pixels, a quarter of the bytes, and normalising them there.

The normalising graph stands in front of the model as a session of its own, and the two share
their tensor on the device. The model stays as it is, so it still takes goldens and 16-bit pictures.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from clearline.bundles.facts import CPU, CUDA
from clearline.bundles.manifest.adapter import ManifestAdapter
from clearline.bundles.model import Input, Model, Prepared, Tensors
from clearline.executor.sessions import Session, open_graph
from clearline.vision.preprocess import Preprocessor

PIXELS = "clearline/pixels"  # the feed that takes the place of the model's input


def can_take_pixels(model: Model) -> bool:
    adapter = model.adapter
    if not isinstance(adapter, ManifestAdapter) or not model.facts.image_input:
        return False
    settings = adapter.preprocessor.settings
    return settings.dtype != "uint8" and settings.resize.canvas is not None


def prepare_pixels(model: Model, inputs: Mapping[str, Input]) -> Prepared:
    """A picture that does not come out of resizing in 8 bits gets the model's usual feed."""
    assert isinstance(model.adapter, ManifestAdapter)
    prepared = model.adapter.prepare(inputs, as_pixels=True)
    [tensor] = prepared.feeds.values()
    return prepared._replace(feeds={PIXELS: tensor}) if tensor.dtype == np.uint8 else prepared


class _Buffers(NamedTuple):
    """Device memory for one batch size, and each session's binding to it."""

    pixels: ort.OrtValue
    tensor: ort.OrtValue
    normalising: ort.IOBinding
    running: ort.IOBinding


class PixelSession:
    """A session that takes `PIXELS` too. Its runs share buffers, so only one thread may run it."""

    def __init__(self, model: Model, plain: Session, gpu: int) -> None:
        assert isinstance(model.adapter, ManifestAdapter)
        self.fixed_batch = plain.fixed_batch
        self._plain = plain
        [self._input] = model.inputs
        on_card = plain.providers[0] != CPU
        self._device = ("cuda", gpu) if on_card else ("cpu", 0)
        graph = _normalising_graph(model.adapter.preprocessor)
        self._normaliser = open_graph(graph, [CUDA if on_card else CPU], gpu)
        self._buffers: dict[tuple[int, ...], _Buffers] = {}

    def run(self, feeds: Tensors) -> Tensors:
        if PIXELS not in feeds:
            return self._plain.run(feeds)
        buffers = self._normalise(feeds[PIXELS])
        return self._plain.run_bound(buffers.running, {self._input.name: buffers.tensor})

    def normalised(self, pixels: NDArray[np.uint8]) -> NDArray[Any]:
        """What the model is given for these pixels."""
        return np.array(self._normalise(pixels).tensor.numpy())

    def _normalise(self, pixels: NDArray[np.uint8]) -> _Buffers:
        if pixels.shape not in self._buffers:
            self._buffers[pixels.shape] = self._allocate(pixels.shape)
        buffers = self._buffers[pixels.shape]
        buffers.pixels.update_inplace(pixels)
        buffers.normalising.synchronize_inputs()
        self._normaliser.run_with_iobinding(buffers.normalising)
        return buffers

    def _allocate(self, shape: tuple[int, ...]) -> _Buffers:
        allocate = ort.OrtValue.ortvalue_from_shape_and_type
        pixels = allocate(shape, np.uint8, *self._device)
        tensor = allocate(shape, np.dtype(self._input.dtype), *self._device)
        normalising = self._normaliser.io_binding()
        normalising.bind_ortvalue_input("pixels", pixels)
        normalising.bind_ortvalue_output("tensor", tensor)
        return _Buffers(pixels, tensor, normalising, self._plain.new_binding())


def _normalising_graph(preprocessor: Preprocessor) -> bytes:
    """The preprocessor's own steps in its own order, so that they round in the same way."""
    from onnx import helper, numpy_helper, parser

    dtype, layout = preprocessor.settings.dtype, preprocessor.settings.layout
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        normalise (uint8[] pixels) => ({dtype.removesuffix("32")}[] tensor) {{
            levels = Cast<to = 1>(pixels)
            scaled = Mul(levels, gain)
            shifted = Add(scaled, bias)
            tensor = Cast<to = {element}>(shifted)
        }}""")
    for name, column in (("gain", preprocessor.gain), ("bias", preprocessor.bias)):
        by_channel = column if layout == "NCHW" else column.ravel()
        model.graph.initializer.append(numpy_helper.from_array(by_channel, name))
    return bytes(model.SerializeToString())
