import struct
import tracemalloc
from random import Random

import numpy as np
import onnxruntime
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from clearline.bundles.cache import open_bundle
from clearline.bundles.espdl.convert import to_onnx
from clearline.bundles.espdl.reader import Graph, Node, Port, Tensor, read
from clearline.errors import ModelError
from tests.support.bundle_json import port, write_bundle_json

random = np.random.default_rng(0)


@pytest.fixture(scope="module")
def gemm(data):
    return (data / "espdl/linear_ishap_1_31_kshap_32_31_relu_s8.espdl").read_bytes()


@pytest.fixture(scope="module")
def pedestrian(data):
    return (data / "espdl/pedestrian_detect_pico_s8_v1.espdl").read_bytes()


def run(graph, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = to_onnx(graph).SerializeToString()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feeds)[
        0
    ]


def int8s(*shape):
    return random.integers(-128, 128, shape, np.int8)


def rounded(values):
    return np.floor(values + 0.5).clip(-128, 127)


def single(operator, x, shape, *constants, exponent=-3, **attributes):
    """A graph of one node, whose input has the exponent -3."""
    named = {f"c{n}": constant for n, constant in enumerate(constants)}
    node = Node("n", operator, ["x"] if "lut" in attributes else ["x", *named], ["y"], attributes)
    ports = {"x": Port("int8", x.shape, (-3,))}, {"y": Port("int8", shape, (exponent,))}
    return Graph([node], named, *ports, {"y": (exponent,)}, {}, {})


def assert_gives(expected, operator, x, *constants, **attributes):
    graph = single(operator, x, expected.shape, *constants, **attributes)
    np.testing.assert_array_equal(run(graph, {"x": x}), expected)


def plain(values, exponent=0):
    return Tensor(np.asarray(values), (exponent,), "UNK")


def for_the_chip(weights, depthwise):
    """Weights given as [filter, *kernel, channel], in the file's order."""
    filters, *kernel, channels = weights.shape
    whole, flat = filters // 16 * 16, weights.reshape(filters, -1)
    blocks = [flat[first : first + 16].T.ravel() for first in range(0, whole, 16)]
    rest = flat[whole:].T if depthwise else flat[whole:]
    dims = (*kernel, filters, 1) if depthwise else (*kernel, channels, filters)
    layout = "(N/16)HWC16" if len(kernel) == 2 else "(N/16)WC16"
    return Tensor(np.concatenate([*blocks, rest.ravel()]).reshape(dims), (-7,), layout)


def gemm_bundle(directory, model, exponent=-7):
    return write_bundle_json(
        directory,
        model,
        runtime={"backend": "espdl", "version": "3.3.13", "target": "esp32s3"},
        inputs={"onnx::Gemm_0": port("int8", [1, 31], [-6], "tensor")},
        outputs={"4": port("int8", [1, 32], [exponent])},
    )


def test_the_gemm_model_reproduces_its_embedded_vector_under_either_header(gemm):
    for graph in read(gemm), read(b"EDL1" + gemm[4:12] + gemm[16:]):
        feeds = {name: tensor.values for name, tensor in graph.test_inputs.items()}
        assert graph.test_outputs["4"].values.any()
        np.testing.assert_array_equal(run(graph, feeds), graph.test_outputs["4"].values)


def test_an_embedded_vector_is_the_models_warmup(gemm, tmp_path):
    ((feeds, verify),) = open_bundle(gemm_bundle(tmp_path / "gemm", gemm)).goldens()
    answer = run(read(gemm), feeds)
    verify({"4": answer})
    with pytest.raises(ModelError, match="WARMUP_MISMATCH"):
        verify({"4": answer ^ 1})


def test_a_manifest_must_have_the_models_exponents(gemm, tmp_path):
    with pytest.raises(ModelError, match=r"outputs\.4\.exponents.*\[-7\]"):
        open_bundle(gemm_bundle(tmp_path / "gemm", gemm, exponent=-6))


@pytest.mark.parametrize("kernel", [(3, 2), (3,)])
@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("filters", [5, 16, 37])
def test_convolution_follows_the_chips_weight_order(filters, depthwise, kernel):
    x = int8s(1, *(7, 6)[: len(kernel)], filters if depthwise else 3)
    weights = int8s(filters, *kernel, 1 if depthwise else 3)
    bias = random.integers(-9999, 9999, filters, np.int32)
    axes = tuple(range(1, len(kernel) + 1))
    windows = sliding_window_view(x.astype(int), kernel, axes)[:, ::2]
    windows = windows.reshape(*windows.shape[: x.ndim], -1)
    flat = weights.reshape(filters, -1, weights.shape[-1])
    sums = np.einsum("...nk,nkc->...n" if depthwise else "...ck,nkc->...n", windows, flat)
    assert_gives(
        rounded((sums + bias) / 2**8),
        "Conv",
        x,
        for_the_chip(weights, depthwise),
        plain(bias, -10),
        exponent=-2,
        group=filters if depthwise else 1,
        kernel_shape=kernel,
        strides=(2, 1)[: len(kernel)],
    )


def test_arithmetic_rounds_half_up_and_saturates():
    x, other = np.arange(-128, 128, dtype=np.int8).reshape(1, 8, 8, 4), int8s(4)
    wide, table = x.astype(int), int8s(256)
    assert_gives(rounded(wide / 2), "RequantizeLinear", x, exponent=-2)
    assert_gives(rounded(wide + other), "Add", x, plain(other, -3))
    assert_gives(rounded(wide * other / 16), "Mul", x, plain(other, -4))
    assert_gives(table[wide + 128], "Tanh", x, plain(table), lut="c0")


def test_pooling_is_exact_even_on_ties():
    x = int8s(1, 6, 14, 400)
    expected = rounded(x.mean(axis=(1, 2), keepdims=True) * 2)
    assert_gives(expected, "GlobalAveragePool", x, exponent=-4)
    expected = rounded(x.reshape(1, 2, 3, 7, 2, 400).mean(axis=(2, 4)))
    assert_gives(expected, "AveragePool", x, kernel_shape=(3, 2), strides=(3, 2))


def test_copying_operators_use_the_stored_axes():
    x, other = int8s(1, 2, 3, 4), int8s(1, 2, 3, 1)
    assert_gives(x.transpose(0, 3, 1, 2), "Transpose", x, perm=(0, 3, 1, 2))
    assert_gives(x.reshape(1, -1), "Flatten", x)
    assert_gives(x[..., 1:3], "Slice", x, plain([1]), plain([3]), plain([3]))
    assert_gives(np.concatenate([x, other], 3), "Concat", x, plain(other, -3), axis=3)
    scales = plain(np.float32([1, 1, 2, 3]))
    assert_gives(x.repeat(2, 1).repeat(3, 2), "Resize", x, plain([]), scales)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (b"\4\0\0\0Gemm", b"\4\0\0\0LSTM", "the operator 'LSTM'"),
        (b"\2\0\0\0S8\0", b"\3\0\0\0S16", "S16 quantisation"),
        (b"\4\0\0\0Relu", b"\4\0\0\0Tanh", "Gemm with activation = 'Tanh'"),
        (b"EDL2\0", b"EDL2\1", "encryption"),
        (b"EDL2", b"PDL2", "several models"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(gemm, old, new, named):
    with pytest.raises(ModelError, match=f"GRAPH_UNSUPPORTED.*{named}"):
        to_onnx(read(gemm.replace(old, new)))


def test_a_graph_that_would_take_huge_memory_is_refused():
    x, scales = int8s(1, 64, 64, 4), plain(np.float32([1, 1, 1000, 1000]))
    graph = single("Resize", x, (1, 64000, 64000, 4), plain([]), scales)
    with pytest.raises(ModelError, match="64000"):
        to_onnx(graph)


def test_a_graph_past_a_limit_is_refused(monkeypatch):
    x = int8s(1, 4, 4, 1)
    graph = single("Flatten", x, (1, 16))
    with pytest.raises(ModelError, match=r"GRAPH_UNSUPPORTED.*4096 operators"):
        to_onnx(graph._replace(nodes=graph.nodes * 4097))
    with pytest.raises(ModelError, match=r"GRAPH_INVALID.*kernel_shape is out of range"):
        to_onnx(single("AveragePool", x, x.shape, kernel_shape=(1025, 1)))
    monkeypatch.setattr("clearline.bundles.espdl.builder.MAX_CONSTANT_BYTES", x.size)
    with pytest.raises(ModelError, match=r"GRAPH_INVALID.*its weights pass"):
        to_onnx(single("Mul", x, x.shape, plain(x)))


def test_a_graph_that_damage_has_emptied_is_refused():
    with pytest.raises(ModelError, match=r"GRAPH_INVALID.*no outputs"):
        to_onnx(Graph([], {}, {}, {}, {}, {}, {}))


def test_every_cut_is_refused(gemm):
    for length in range(16 + struct.unpack_from("<I", gemm, 8)[0]):
        with pytest.raises(ModelError, match="GRAPH_INVALID"):
            read(gemm[:length])


def convert_damaged(model, seed):
    model, choose = bytearray(model), Random(seed)
    for _ in range(choose.randint(1, 3)):
        word = choose.choice(
            [0, 1, 2**16, 2**31 - 1, 2**31, 2**32 - 1, *choose.sample(range(4000), 6)]
        )
        struct.pack_into("<I", model, choose.randrange(12, len(model) - 4) & ~1, word)
    try:
        assert to_onnx(read(bytes(model))).graph.node
    except ModelError as error:
        assert error.code in ("GRAPH_INVALID", "GRAPH_UNSUPPORTED")


def test_a_corrupt_file_converts_or_is_refused_in_little_memory(gemm):
    convert_damaged(gemm, -1)  # what the first conversion loads is not counted
    tracemalloc.start()
    try:
        for seed in range(300):
            convert_damaged(gemm, seed)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_corrupt_detector_converts_or_is_refused(pedestrian):
    for seed in range(20):
        convert_damaged(pedestrian, seed)
