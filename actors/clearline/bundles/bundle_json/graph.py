"""Holding a `bundle.json` to the graph that it describes. Needed once for each bundle."""

import io
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from pathlib import Path

import numpy as np
import onnx

from clearline.bundles.bundle_json.schema import BundleJson, TensorPort, require
from clearline.bundles.espdl import reader
from clearline.bundles.espdl.convert import to_onnx
from clearline.bundles.graph_check import parse_graph
from clearline.errors import ModelError
from clearline.files import write_atomically


def convert_espdl(manifest: BundleJson, source: Path, target: Path, vector: Path) -> None:
    """Write the ONNX graph and, if the file embeds one, its test vector in the manifest's order."""
    graph = reader.read(source.read_bytes())
    _compare("inputs", manifest.inputs, graph.inputs)
    _compare("outputs", manifest.outputs, graph.outputs)
    write_atomically(target, to_onnx(graph).SerializeToString())
    tests = graph.test_inputs | graph.test_outputs
    ports = [*manifest.inputs.items(), *manifest.outputs.items()]
    if all(name in tests and tests[name].values.shape == port.shape for name, port in ports):
        archive = io.BytesIO()
        np.savez(archive, *(tests[name].values for name, _ in ports))
        write_atomically(vector, archive.getvalue())


def check_onnx(manifest: BundleJson, path: Path) -> None:
    """An ONNX graph has no exponents, and a dynamic axis may be declared at any size."""
    graph = parse_graph(path).graph
    weights = {tensor.name for tensor in graph.initializer}
    try:
        inputs = _ports([one for one in graph.input if one.name not in weights], manifest.inputs)
        outputs = _ports(graph.output, manifest.outputs)
    except KeyError:
        raise ModelError("GRAPH_INVALID", f"{path.name} is not an ONNX model of tensors") from None
    _compare("inputs", manifest.inputs, inputs)
    _compare("outputs", manifest.outputs, outputs)


def _ports(
    values: Iterable[onnx.ValueInfoProto], declared: Mapping[str, TensorPort]
) -> dict[str, reader.Port]:
    ports = {}
    for value in values:
        tensor, claim = value.type.tensor_type, declared.get(value.name)
        shape = tuple(axis.dim_value for axis in tensor.shape.dim)
        if claim and (len(shape) == len(claim.shape) or not tensor.HasField("shape")):
            pairs = zip_longest(shape, claim.shape, fillvalue=0)
            shape = tuple(size if size > 0 else claimed for size, claimed in pairs)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        ports[value.name] = reader.Port(dtype, shape, claim.exponents if claim else ())
    return ports


def _compare(
    section: str, declared: Mapping[str, TensorPort], actual: Mapping[str, reader.Port]
) -> None:
    names = ", ".join(map(repr, actual))
    for name, port in declared.items():
        require(name in actual, f"{section}.{name}", f"the model's {section} are {names}")
        for key, value in actual[name]._asdict().items():
            shown = list(value) if isinstance(value, tuple) else value
            require(
                getattr(port, key) == value, f"{section}.{name}.{key}", f"the model has {shown}"
            )
    for name in actual:
        require(name in declared, section, f"the model also has {name!r}")
