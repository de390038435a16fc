"""ONNX Runtime sessions: opening one, and holding it to what its bundle declares."""

import contextlib
import functools
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import onnxruntime as ort

from clearline.bundles.facts import CUDA, ModelFacts, Provider
from clearline.bundles.model import Model, Port, Tensors, agree
from clearline.errors import ModelError
from clearline.executor.failures import blaming_model
from clearline.executor.providers import check_providers, provider_options, providers_for
from clearline.work import CellSettings

RUNTIME_VERSION: str = ort.__version__
WEIGHTS = "weights.bin"  # beside a saved graph

_FATAL_ONLY = 4  # errors reach us as exceptions, so the runtime's own log adds nothing
_LEAST_MAPPED_BYTES = 64 * 1024  # each mapped tensor spends one of the process's 65,530 mappings
_NUMPY_NAMES = {"float": "float32", "double": "float64"}

ort.set_default_logger_severity(_FATAL_ONLY)


class GraphPort(Protocol):
    name: str
    type: str
    shape: list[int | str | None]


class Session:
    """A graph on its providers, which have passed the policy. Safe to run from several threads."""

    def __init__(
        self,
        model: Model,
        settings: CellSettings,
        gpu: int | None,
        *,
        saved: Path | None = None,
        save_as: Path | None = None,
    ) -> None:
        """Optimise the bundle's graph, perhaps saving the result, or open one saved earlier."""
        _check_runtime(model.facts)
        wanted = providers_for(model.facts, settings, gpu)
        options = _options(settings.threads_per_run, save_as)
        if saved:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        with blaming_model("MODEL_LOAD_FAILED", f"the graph of {model.facts.id} does not load"):
            self._runtime = open_graph(saved or model.graph, wanted, gpu, options)
        self.providers: tuple[str, ...] = tuple(self._runtime.get_providers())
        check_providers(self.providers, model.facts, settings)
        _check_ports(model, self._runtime.get_inputs(), self._runtime.get_outputs())
        self.fixed_batch = _fixed_batch(self._runtime.get_inputs())
        self._outputs = [port.name for port in model.outputs]

    def run(self, feeds: Tensors) -> Tensors:
        return dict(zip(self._outputs, self._runtime.run(self._outputs, feeds), strict=True))

    def new_binding(self) -> ort.IOBinding:
        return self._runtime.io_binding()

    def run_bound(self, binding: ort.IOBinding, feeds: Mapping[str, ort.OrtValue]) -> Tensors:
        """Run on tensors that are on the device already."""
        # A binding copies an input that a node on the CPU reads, and that copy must not go stale.
        for name, value in feeds.items():
            binding.bind_ortvalue_input(name, value)
        for name in self._outputs:  # afresh, as shapes may vary and the last ones are still in use
            binding.bind_output(name)
        self._runtime.run_with_iobinding(binding)
        return dict(zip(self._outputs, binding.copy_outputs_to_cpu(), strict=True))


def open_graph(
    graph: Path | bytes,
    providers: Sequence[Provider],
    gpu: int | None,
    options: ort.SessionOptions | None = None,
) -> ort.InferenceSession:
    return ort.InferenceSession(
        graph,
        options or _options(threads=1),
        [(name, provider_options(name, gpu)) for name in providers],
        enable_fallback=False,  # neither now nor in a later run may it move to the CPU
    )


@functools.cache
def preload_cuda() -> None:
    """Make the libraries of the `cuda` extra findable. If they are missing, the policy says so."""
    with contextlib.redirect_stdout(io.StringIO()):
        ort.preload_dlls()


def cuda_works() -> bool:
    """Whether a convolution, which needs the driver, CUDA and cuDNN, runs on the first card."""
    from onnx import parser

    if CUDA not in ort.get_available_providers():
        return False
    preload_cuda()
    graph = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        "probe (float[1,1,3,3] x) => (float[1,1,1,1] y) { y = Conv(x, x) }"
    )
    try:
        session = open_graph(graph.SerializeToString(), [CUDA], 0)
        session.run(None, {"x": np.ones((1, 1, 3, 3), np.float32)})
    except Exception:  # noqa: BLE001  (whatever went wrong, the answer is no)
        return False
    return CUDA in session.get_providers()


def _options(threads: int, save_as: Path | None = None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # An arena would keep each model's largest run for good; the heap is shared by all models.
    options.enable_cpu_mem_arena = False
    if save_as:
        options.optimized_model_filepath = str(save_as)
        external = "session.optimized_model_external_initializers"
        options.add_session_config_entry(f"{external}_file_name", WEIGHTS)
        options.add_session_config_entry(f"{external}_min_size_in_bytes", str(_LEAST_MAPPED_BYTES))
    return options


def _check_runtime(facts: ModelFacts) -> None:
    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:3]]

    if numbers(RUNTIME_VERSION) < numbers(facts.min_onnx_runtime):
        raise ModelError(
            "RUNTIME_TOO_OLD",
            f"{facts.id} needs ONNX Runtime {facts.min_onnx_runtime}; this is {RUNTIME_VERSION}",
        )


def _check_ports(model: Model, inputs: list[GraphPort], outputs: list[GraphPort]) -> None:
    def refuse(declared: str, found: list[GraphPort]) -> ModelError:
        ports = ", ".join(f"{port.name} {dtype_of(port)} {port.shape}" for port in found)
        return ModelError(
            "PORT_MISMATCH", f"{model.facts.id} declares {declared}, but its graph has {ports}"
        )

    for side, ports, found in (("input", model.inputs, inputs), ("output", model.outputs, outputs)):
        for port in ports:
            if not any(_agree(port, candidate) for candidate in found):
                raise refuse(f"the {side} {port.name} {port.dtype} {list(port.shape)}", found)
    if len(inputs) > len(model.inputs):
        raise refuse(f"only {', '.join(port.name for port in model.inputs)} as input", inputs)


def _agree(declared: Port, found: GraphPort) -> bool:
    if (declared.name, declared.dtype) != (found.name, dtype_of(found)):
        return False
    return not found.shape or agree(declared.shape, found.shape)  # a graph need not state it


def dtype_of(port: GraphPort) -> str:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    return _NUMPY_NAMES.get(name, name)


def _fixed_batch(inputs: list[GraphPort]) -> int | None:
    """The length of the first axis, if all inputs fix it at the same number."""
    match list({port.shape[0] if port.shape else None for port in inputs}):
        case [int(length)]:
            return length
    return None
