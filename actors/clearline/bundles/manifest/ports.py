"""A manifest's inputs and outputs, held against its preprocessing, its head and real tensors."""

from math import inf
from typing import cast

from clearline.bundles.manifest.schema import Manifest, TensorSpecs, invalid
from clearline.bundles.model import Port, agree
from clearline.errors import ModelError
from clearline.vision.head import Head, Shape, fit
from clearline.vision.picture import Size

RealShape = tuple[int, ...]


class Ports:
    """Raises MANIFEST_INVALID if the manifest's parts do not agree."""

    def __init__(self, manifest: Manifest, head: Head) -> None:
        self._head, self._preprocess = head, manifest.preprocess
        self.inputs, self.outputs = _by_name(manifest.inputs), _by_name(manifest.outputs)
        name = self._preprocess.input_name or manifest.inputs[0].name
        if name not in self.inputs:
            raise invalid(f"`preprocess.inputName` {name!r} is not among the `inputs`")
        self.image = self.inputs[name]
        self.batched = len(self.image.shape) == 4
        self.size = self._check_image()  # width and height, each fixed or dynamic
        self.read = self._check_outputs()  # the outputs that the head reads, in its order

    def for_one_item(self, port: Port) -> Shape:
        """The port's shape with its batch axis, if it has one, at length 1."""
        first, *rest = port.shape
        return (1, *rest) if self.batched and first == self.image.shape[0] else port.shape

    def check_source(self, size: Size) -> None:
        if self._preprocess.resize.mode == "none" and not agree(self.size, size):
            wanted, given = ("x".join(map(str, pair)) for pair in (self.size, size))
            message = f"the model does not resize and takes {wanted}, but the image is {given}"
            raise ModelError("INPUT_SHAPE_MISMATCH", message)

    def item_shapes(self, shapes: tuple[RealShape, ...], canvas: Size) -> list[RealShape]:
        """The shapes in which the head is to see real outputs."""
        fitted: list[RealShape] = []
        lengths: dict[str, int] = {}
        expected = self._head.expects(canvas).values()
        for name, shape, wanted in zip(self.read, shapes, expected, strict=True):
            declared = self.for_one_item(self.outputs[name])
            if not agree(declared, shape or (1,)):
                raise _mismatch(name, shape, f"the manifest declares {_show(declared)}")
            item = fit(shape, wanted, lengths)
            if item is None or 0 in (lengths.get("height"), lengths.get("width")):
                raise _mismatch(name, shape, f"its head reads {_show(wanted)}")
            if self._misses_everything(lengths):
                raise _mismatch(name, shape, "`minPixels` is more than that whole grid")
            fitted.append(cast(RealShape, item))
        return fitted

    def _check_image(self) -> Shape:
        settings, (name, dtype, shape) = self._preprocess, self.image
        if len(shape) not in (3, 4) or settings.batch_axis not in (None, self.batched):
            raise invalid(f"input {name!r} must have rank 4, or 3 without `preprocess.batchAxis`")
        if dtype != settings.dtype:
            raise invalid(f"input {name!r} is {dtype}, but `preprocess.dtype` is {settings.dtype}")
        width, height = settings.resize.canvas or ("width", "height")
        made = (3, height, width) if settings.layout == "NCHW" else (height, width, 3)
        if not agree(shape[-3:], made):
            raise invalid(
                f"input {name!r} is {_show(shape)}, but `preprocess.layout` and"
                f" `preprocess.resize` give {_show(made)}"
            )
        taken = shape[-2:] if settings.layout == "NCHW" else shape[-3:-1]
        return settings.resize.canvas or taken[::-1]

    def _check_outputs(self) -> list[str]:
        names = []
        lengths: dict[str, int] = {}
        for given, wanted in self._head.expects(self.canvas).items():
            if given is None and len(self.outputs) > 1:
                raise invalid(f"`familyParams.outputName` must choose from {list(self.outputs)}")
            name = given or next(iter(self.outputs))
            if name not in self.outputs:
                raise invalid(f"`familyParams` reads {name!r}, which is not among the `outputs`")
            if fit(self.for_one_item(self.outputs[name]), wanted, lengths) is None:
                raise invalid(
                    f"output {name!r} is {_show(self.outputs[name].shape)}, but by"
                    f" `familyParams` and its labels, each image should give {_show(wanted)}"
                )
            if self._misses_everything(lengths):
                raise invalid(f"`familyParams.minPixels` is more than the whole grid of {name!r}")
            names.append(name)
        return names

    def _misses_everything(self, lengths: dict[str, int]) -> bool:
        return lengths.get("height", inf) * lengths.get("width", inf) < self._head.min_pixels

    @property
    def canvas(self) -> Size | None:
        """None if it varies with the image."""
        width, height = self.size
        return (width, height) if isinstance(width, int) and isinstance(height, int) else None


def _by_name(specs: TensorSpecs) -> dict[str, Port]:
    return {spec.name: Port(spec.name, spec.dtype, spec.shape) for spec in specs}


def _mismatch(name: str, shape: Shape, expectation: str) -> ModelError:
    message = f"output {name!r} is {_show(shape)}, but {expectation}"
    return ModelError("OUTPUT_SHAPE_MISMATCH", message)


def _show(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"
