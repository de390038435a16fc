"""Seeded images and models. Every image has its own digest."""

import io
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from clearline.authoring.graphs import GraphBuilder
from clearline.bundles.model import Port
from tests.support.graphs import write_bundle

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
RULES = {"pass": {"path": "$.classes[0].score", "op": ">=", "value": 0.5}}


def photographs(seed, count, size, format="JPEG"):
    """Smooth shapes under sensor noise: about 0.9 MB as a 2448x2048 JPEG."""
    random = np.random.default_rng(seed)
    width, height = size
    noise = random.normal(0, 4.2, (height + 64, width + 64, 1)).round().astype(np.int16)
    for _ in range(count):
        coarse = Image.fromarray(random.integers(20, 236, (12, 16, 3), np.uint8))
        top, left = random.integers(0, 64, 2)
        pixels = np.asarray(coarse.resize(size, Image.Resampling.BILINEAR))
        pixels = pixels + noise[top : top + height, left : left + width]
        file = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, format, quality=87)
        yield file.getvalue()


class Network:
    """Random weights in a real network's shape, which costs the same to run."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.graph = GraphBuilder("network")

    def small(self):
        x = "input"
        for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
            x = self.graph.add("Relu", self.convolve(x, inputs, outputs, 3, stride=2))
        return self.classify(x, 64, classes=10, side=96)

    def resnet18(self):
        return self.resnet((2, 2, 2, 2), expansion=1)

    def resnet50(self):
        return self.resnet((3, 4, 6, 3), expansion=4)

    def resnet(self, depths, expansion):
        add = self.graph.add
        x, channels = add("Relu", self.convolve("input", 3, 64, 7, stride=2)), 64
        x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, depth in enumerate(depths):
            width = 64 << stage
            for index in range(depth):
                stride = 2 if stage and not index else 1
                x, channels = self.block(x, channels, width, expansion, stride), width * expansion
        return self.classify(x, channels, classes=1000, side=224)

    def block(self, x, channels, width, expansion, stride):
        add, outputs = self.graph.add, width * expansion
        if expansion == 1:
            y = add("Relu", self.convolve(x, channels, width, 3, stride))
        else:
            y = add("Relu", self.convolve(x, channels, width, 1))
            y = add("Relu", self.convolve(y, width, width, 3, stride))
        y = self.convolve(y, width, outputs, 3 if expansion == 1 else 1, gain=0.3)
        if stride > 1 or channels != outputs:
            x = self.convolve(x, channels, outputs, 1, stride)
        return add("Relu", add("Add", x, y))

    def convolve(self, x, inputs, outputs, size, stride=1, gain=1.0):
        kernel = self.weights(outputs, inputs, size, size) * gain
        bias = np.zeros(outputs, np.float32)
        return self.graph.add("Conv", x, kernel, bias, strides=[stride] * 2, pads=[size // 2] * 4)

    def classify(self, x, channels, classes, side):
        add = self.graph.add
        pooled = add("Flatten", add("GlobalAveragePool", x))
        add("Gemm", pooled, self.weights(classes, channels), transB=1, output="logits")
        image = Port("input", "float32", ("N", 3, side, side))
        return self.graph.build([image], [Port("logits", "float32", ("N", classes))])

    def weights(self, *shape):
        spread = np.float32(np.sqrt(2 / np.prod(shape[1:])))
        return self.random.standard_normal(shape, np.float32) * spread


class Shape(NamedTuple):
    images: int
    size: tuple[int, int]
    network: str
    models: int = 1
    resident: int | None = None
    reduced_decode: bool = False


SHAPES = {
    "camera": Shape(200, (2448, 2048), "resnet18"),
    "camera, reducedDecode": Shape(200, (2448, 2048), "resnet18", reduced_decode=True),
    "small": Shape(3000, (320, 240), "small"),
    "fleet": Shape(480, (640, 480), "resnet18", models=24, resident=4),
}


class Workload:
    """A shape's files, made on first use in a folder that all workloads share."""

    def __init__(self, shape, seed, folder, gpu=False):
        self.shape, self.seed, self.folder, self.gpu = shape, seed, folder, gpu
        self.network = "resnet50" if gpu and shape.network == "resnet18" else shape.network
        self.side = 96 if shape.network == "small" else 224

    @cached_property
    def images(self):
        count, size = self.shape.images, self.shape.size
        folder = self.folder / f"images-{self.seed}-{count}-{size[0]}"
        paths = [folder / f"{number:06}.jpg" for number in range(count)]
        if not paths[-1].exists():
            folder.mkdir(parents=True, exist_ok=True)
            for path, data in zip(paths, photographs(self.seed, count, size), strict=True):
                path.write_bytes(data)
        return paths

    @cached_property
    def bundles(self):
        return [self._bundle(number) for number in range(self.shape.models)]

    def _bundle(self, number):
        reduced = self.shape.reduced_decode
        directory = self.folder / f"{self.network}-{self.seed}-{number}{'-reduced' * reduced}"
        if not (directory / "manifest.json").exists():
            graph = getattr(Network([self.seed, number]), self.network)()
            resize = {"mode": "stretch", "width": self.side, "height": self.side}
            preprocess = {"resize": resize, "scale": 1 / 255, "mean": MEAN, "std": STD}
            write_bundle(
                directory,
                graph,
                familyParams={"numClasses": 10 if self.network == "small" else 1000},
                preprocess=preprocess | {"reducedDecode": reduced},
                decisionRules=RULES,
                estimatedDeviceMiB=graph.ByteSize() // 2**19 + 16,
            )
        return directory
