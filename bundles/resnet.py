"""ResNet weights, as timm or Transformers name them, to an ONNX graph."""

import re
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import load_file

from clearline.authoring.graphs import GraphBuilder
from clearline.bundles.model import Port

_EPSILON = 1e-5
_TO_TIMM_NAMES = {
    r"resnet\.embedder\.embedder\.convolution": "conv1",
    r"resnet\.embedder\.embedder\.normalization": "bn1",
    r"resnet\.encoder\.stages\.(\d)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"classifier\.1": "fc",
}


def convert(safetensors: Path) -> onnx.ModelProto:
    weights = {_timm_name(name): array for name, array in load_file(safetensors).items()}
    return _ResNet(weights).build()


def _timm_name(name: str) -> str:
    for pattern, replacement in _TO_TIMM_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


class _ResNet:
    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.weights = weights
        self.graph = GraphBuilder("resnet")

    def build(self) -> onnx.ModelProto:
        add = self.graph.add
        x = add("Relu", self.convolve("input", "conv1", "bn1", stride=2))
        x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage in range(1, 5):
            for index in self.numbers(f"layer{stage}.{{}}.conv1", first=0):
                x = self.block(x, f"layer{stage}.{index}", halves=stage > 1 and index == 0)
        x = add("Flatten", add("GlobalAveragePool", x))
        add(
            "Gemm", x, self.weights["fc.weight"], self.weights["fc.bias"], transB=1, output="logits"
        )
        return self.graph.build(
            [Port("input", "float32", ("N", 3, 224, 224))], [Port("logits", "float32", ("N", 1000))]
        )

    def block(self, x: str, name: str, *, halves: bool) -> str:
        stride = 2 if halves else 1
        steps = self.numbers(f"{name}.conv{{}}", first=1)
        first_3x3 = 2 if len(steps) == 3 else 1
        y = x
        for step in steps:
            y = self.convolve(
                y, f"{name}.conv{step}", f"{name}.bn{step}", stride if step == first_3x3 else 1
            )
            if step != steps[-1]:
                y = self.graph.add("Relu", y)
        if f"{name}.downsample.0.weight" in self.weights:
            x = self.convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.graph.add("Relu", self.graph.add("Add", x, y))

    def convolve(self, x: str, convolution: str, norm: str, stride: int) -> str:
        """A convolution with the batch norm that follows it folded in."""
        kernel = self.weights[f"{convolution}.weight"]
        gamma, beta, mean, variance = (
            self.weights[f"{norm}.{part}"]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gamma / np.sqrt(variance + _EPSILON)
        folded = kernel * gain[:, None, None, None], beta - mean * gain
        pads = [kernel.shape[-1] // 2] * 4
        return self.graph.add("Conv", x, *folded, strides=[stride] * 2, pads=pads)

    def numbers(self, layer: str, *, first: int) -> list[int]:
        """The numbers for which the checkpoint has this layer."""
        return list(takewhile(lambda n: f"{layer.format(n)}.weight" in self.weights, count(first)))
