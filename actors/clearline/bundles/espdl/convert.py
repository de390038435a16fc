"""A whole `.espdl` graph as an ONNX model with the same int8 ports."""

import onnx

from clearline.bundles.espdl.builder import Builder, Value
from clearline.bundles.espdl.operators import OPERATORS, Operation, look_up, only_exponent
from clearline.bundles.espdl.reader import Graph, corrupt, unsupported

MAX_OPERATORS = 4096

# What a node with nonsense for inputs or attributes comes to.
_NONSENSE = (LookupError, ValueError, TypeError, ArithmeticError)


def to_onnx(graph: Graph) -> onnx.ModelProto:
    """Raises `ModelError` with GRAPH_UNSUPPORTED or GRAPH_INVALID."""
    _refuse_unsupported(graph)
    if not graph.outputs:
        raise corrupt("it has no outputs")
    builder = Builder()
    values = {
        name: Value(builder.input(name, port), only_exponent(port.exponents), len(port.shape))
        for name, port in graph.inputs.items()
    }
    for node in graph.nodes:
        translate = look_up if "lut" in node.attributes else OPERATORS[node.operator]
        try:
            operation = Operation(node, graph, values, builder)
            values[operation.output] = translate(operation)
        except _NONSENSE as error:
            raise corrupt(f"{node.operator} {node.name!r} makes no sense: {error!r}") from error
    if missing := graph.outputs.keys() - values:
        raise corrupt(f"nothing computes the output {min(missing)!r}")
    return builder.finish(graph.outputs, values)


def _refuse_unsupported(graph: Graph) -> None:
    if len(graph.nodes) > MAX_OPERATORS:
        raise unsupported(f"more than {MAX_OPERATORS} operators")
    kinds = {str(node.attributes.get("quant_type", "S8")) for node in graph.nodes}
    unknown = {node.operator for node in graph.nodes if "lut" not in node.attributes}
    found = [
        *(f"the operator {name!r}" for name in sorted(unknown - OPERATORS.keys())),
        *(f"{kind} quantisation" for kind in sorted(kinds - {"S8"})),
        *(
            f"the {port.dtype} port {name!r}"
            for name, port in (graph.inputs | graph.outputs).items()
            if port.dtype != "int8"
        ),
    ]
    if found:
        raise unsupported(" and ".join(found[:16]))
