"""Running a graph that has no bundle yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from PIL import Image

from clearline.bundles.facts import CPU
from clearline.bundles.model import Port, Tensors
from clearline.errors import ClearlineError, ModelError
from clearline.executor.sessions import GraphPort, dtype_of
from clearline.vision.picture import Size


class Trial:
    """A graph on the CPU. Its ports name each dynamic axis `axis<position>`."""

    def __init__(self, graph: Path | bytes) -> None:
        options = ort.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with refusing("GRAPH_INVALID", "the graph does not load"):
            self._runtime = ort.InferenceSession(graph, options, [CPU])
        self.inputs = [_port(port) for port in self._runtime.get_inputs()]
        tensors = (port for port in self._runtime.get_outputs() if port.type.startswith("tensor"))
        self.outputs = {port.name: _port(port) for port in tensors}

    def run(self, tensor: NDArray[np.generic]) -> Tensors:
        """The first input is `tensor`, repeated to fill a fixed batch."""
        name, _, (batch, *_) = self.inputs[0]
        if tensor.ndim == 4 and isinstance(batch, int):
            tensor = tensor.repeat(batch, axis=0)
        with refusing("GRAPH_REFUSED", f"the graph does not run on {list(tensor.shape)}"):
            arrays = self._runtime.run(list(self.outputs), {name: tensor})
            return dict(zip(self.outputs, arrays, strict=True))


def colour_card(size: Size | None) -> NDArray[np.uint8]:
    """A fixed picture of soft coloured patches, so that no bundle carries a user's image."""
    patches = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
    return np.asarray(Image.fromarray(patches).resize(size or (320, 240)))


@contextmanager
def refusing(code: str, what: str) -> Iterator[None]:
    try:
        yield
    except ClearlineError:
        raise
    except Exception as error:  # noqa: BLE001  (the runtime's errors share no narrower base)
        raise ModelError(code, f"{what}: {error}") from None


def _port(port: GraphPort) -> Port:
    shape = [n if isinstance(n, int) and n > 0 else f"axis{at}" for at, n in enumerate(port.shape)]
    return Port(port.name, dtype_of(port), tuple(shape))
