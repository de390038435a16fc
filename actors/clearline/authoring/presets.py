"""How each kind of export takes its image, and which head reads its answer."""

from collections.abc import Callable
from typing import Literal, NamedTuple, cast

from msgspec.structs import replace

from clearline.authoring import heads
from clearline.authoring.choices import Choices, Normalization, PresetName, question
from clearline.bundles.model import Port
from clearline.errors import ModelError, UsageError
from clearline.vision.picture import Size
from clearline.vision.preprocess_types import PerChannel, Preprocess, Resize


class Preset(NamedTuple):
    head: Callable[[heads.Run], heads.HeadDraft]
    resize: Resize  # at a size that the graph's own replaces
    channels_first: Normalization | None  # what exports of that layout do; None if they differ
    channels_last: Normalization | None = None
    color_order: Literal["RGB", "BGR"] = "RGB"


_STRETCH = Resize("stretch", 1, 1)
_LETTERBOX = Resize("letterbox", 1, 1, antialias=False, pad_color=114)

PRESETS: dict[PresetName, Preset] = {
    "imagenet": Preset(heads.classifier, Resize("centerCrop", 1, 1), "imagenet"),
    "yolox": Preset(heads.yolox, replace(_LETTERBOX, pad_mode="topLeft"), "none", "none", "BGR"),
    "yolov5": Preset(heads.yolov5, _LETTERBOX, "unit", "unit"),
    "yolov8": Preset(heads.yolov8, _LETTERBOX, "unit", "unit"),
    "yolo11": Preset(heads.yolov8, _LETTERBOX, "unit", "unit"),
    "end-to-end": Preset(heads.end_to_end, _LETTERBOX, "unit", "unit"),
    "ssd": Preset(heads.ssd, _STRETCH, None),
    "fcn": Preset(heads.segmenter, _STRETCH, "imagenet"),
    "deeplab": Preset(heads.segmenter, _STRETCH, "imagenet", "symmetric"),
    "anomalib": Preset(heads.anomalib, _STRETCH, "unit"),
}

_SCALE_MEAN_STD: dict[Normalization, tuple[float, PerChannel, PerChannel]] = {
    "imagenet": (1 / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unit": (1 / 255, 0.0, 1.0),
    "symmetric": (1.0, 127.5, 127.5),
    "none": (1.0, 0.0, 1.0),
}


def preprocess_for(image: Port, choices: Choices) -> Preprocess:
    preset = PRESETS[choices.preset]
    if len(image.shape) not in (3, 4) or 3 not in (image.shape[-3], image.shape[-1]):
        message = f"input {image.name!r} is {list(image.shape)}, which is not a 3-channel image"
        raise ModelError("GRAPH_UNSUPPORTED", message)
    if image.dtype not in ("float32", "float16", "uint8"):
        message = f"input {image.name!r} is {image.dtype}, not float32, float16 or uint8"
        raise ModelError("GRAPH_UNSUPPORTED", message)

    first = image.shape[-3] == 3
    usual = preset.channels_first if first else preset.channels_last
    normalization = "none" if image.dtype == "uint8" else choices.normalize or usual
    if normalization is None:
        doubt = f"exports like this one scale {image.name!r} in several ways"
        raise question(doubt, f"--normalize {'|'.join(_SCALE_MEAN_STD)}")
    size = _size(image, first, choices)
    return Preprocess(
        replace(preset.resize, width=size[0], height=size[1]) if size else Resize("none"),
        *_SCALE_MEAN_STD[normalization],
        color_order=preset.color_order,
        layout="NCHW" if first else "NHWC",
        dtype=cast(Literal["float32", "float16", "uint8"], image.dtype),
    )


def _size(image: Port, channels_first: bool, choices: Choices) -> Size | None:
    height, width = image.shape[-2:] if channels_first else image.shape[-3:-1]
    if isinstance(width, int) and isinstance(height, int):
        if choices.size not in (None, (width, height)):
            raise UsageError("PRESET_MISMATCH", f"the graph takes only --size {width}x{height}")
        return width, height
    if choices.size is None and choices.preset != "ssd":  # which resizes inside its graph
        raise question("the graph takes images of any size", "the --size that it was trained at")
    return choices.size
