import numpy as np
import onnx
import pytest
from onnx import helper

from tests.support.archives import edit_manifest, entry, refused


def external(*locations):
    tensor = onnx.TensorProto(name="far", data_type=onnx.TensorProto.FLOAT, dims=[1])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for location in locations:
        tensor.external_data.add(key="location", value=location)
    return tensor


def constant(tensor):
    return helper.make_node("Constant", [], ["far"], value=tensor)


def branch(tensor):
    inner = helper.make_graph([], "inner", [], [], [tensor])
    return helper.make_node("If", ["test"], ["far"], then_branch=inner)


PLACES = {
    "initializer": lambda model, tensor: model.graph.initializer.append(tensor),
    "sparse": lambda model, tensor: model.graph.sparse_initializer.add(values=tensor),
    "attribute": lambda model, tensor: model.graph.node.append(constant(tensor)),
    "subgraph": lambda model, tensor: model.graph.node.append(branch(tensor)),
    "function": lambda model, tensor: model.functions.add(name="f", node=[branch(tensor)]),
}


def stage_with(cache, draft, place, part):
    model = onnx.load(draft / "model.onnx")
    place(model, part)
    (draft / "model.onnx").write_bytes(model.SerializeToString())
    (draft / "weights.bin").write_bytes(np.float32(1).tobytes())
    edit_manifest(draft, files=None)
    return cache.stage(entry(draft))


@pytest.mark.parametrize("place", PLACES)
def test_external_data_outside_the_bundle_is_found_anywhere(cache, draft, place):
    with refused("EXTERNAL_DATA_UNSAFE", "../weights.bin"):
        stage_with(cache, draft, PLACES[place], external("../weights.bin"))
    assert cache.digests() == []


@pytest.mark.parametrize(
    "locations",
    [["/weights.bin"], ["manifest.json"], ["absent.bin"], [], ["weights.bin", "../other"]],
)
def test_external_data_must_be_a_declared_file(cache, draft, locations):
    with refused("EXTERNAL_DATA_UNSAFE"):
        stage_with(cache, draft, PLACES["initializer"], external(*locations))


def test_external_data_in_a_declared_file_is_staged_beside_its_graph(cache, draft):
    model = stage_with(cache, draft, PLACES["initializer"], external("./weights.bin"))
    assert onnx.numpy_helper.to_array(onnx.load(model.graph).graph.initializer[-1]) == 1


def test_a_graph_that_would_load_compiled_code_is_refused(cache, draft):
    node = helper.make_node("EPContext", [], [], domain="com.microsoft", ep_cache_context="x.bin")
    with refused("GRAPH_INVALID", "EPContext"):
        stage_with(cache, draft, lambda model, part: model.graph.node.append(part), node)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_file_that_is_no_graph_is_refused(cache, draft, content):
    (draft / "model.onnx").write_bytes(content)
    edit_manifest(draft, files=None)
    with refused("GRAPH_INVALID"):
        cache.stage(entry(draft))
