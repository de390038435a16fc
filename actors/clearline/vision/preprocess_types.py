"""Preprocessing as a manifest writes it."""

from typing import Annotated, Literal

from msgspec import Meta

from clearline.records import Document
from clearline.vision.limits import MAX_IMAGE_SIDE

Interpolation = Literal["bilinear", "nearest", "bicubic", "lanczos", "box"]
PerChannel = float | tuple[float, float, float]
Side = Annotated[int, Meta(ge=1, le=MAX_IMAGE_SIDE)]


class Resize(Document, frozen=True, omit_defaults=True):
    mode: Literal["letterbox", "stretch", "centerCrop", "none"] = "letterbox"
    width: Side | None = None
    height: Side | None = None
    interpolation: Interpolation = "bilinear"
    antialias: bool = True
    short_side: Side | None = None
    pad_color: PerChannel = 0.0
    pad_mode: Literal["center", "topLeft"] = "center"

    def __post_init__(self) -> None:
        if self.mode != "none" and not self.canvas:
            raise ValueError(f"`width` and `height` are needed with mode {self.mode}")
        if self.short_side and self.mode != "centerCrop":
            raise ValueError("`shortSide` needs mode centerCrop")
        if self.short_side and self.canvas and self.short_side < max(self.canvas):
            raise ValueError("`shortSide` must be at least `width` and `height`")
        if not self.antialias and self.interpolation != "bilinear":
            raise ValueError("`antialias: false` needs bilinear interpolation")

    @property
    def canvas(self) -> tuple[int, int] | None:
        """None if the canvas is the source."""
        sized = self.mode != "none"
        return (self.width, self.height) if sized and self.width and self.height else None


class Preprocess(Document, frozen=True, omit_defaults=True):
    resize: Resize
    scale: Annotated[float, Meta(ge=-1e6, le=1e6)] = 1.0
    mean: PerChannel = 0.0
    std: PerChannel = 1.0
    color_order: Literal["RGB", "BGR"] = "RGB"
    layout: Literal["NCHW", "NHWC"] = "NCHW"
    dtype: Literal["float32", "float16", "uint8"] = "float32"
    high_bit_depth_mode: Literal["scaleTo8Bit", "raw"] = "scaleTo8Bit"
    significant_bits: Annotated[int, Meta(ge=8, le=16)] = 16
    exif_orientation: Literal["apply", "ignore"] = "apply"
    reduced_decode: bool = False
    input_name: str | None = None
    batch_axis: bool | None = None

    def __post_init__(self) -> None:
        if 0 in per_channel(self.std):
            raise ValueError("`std` must not be zero")
        if self.dtype == "uint8" and self.normalises:
            raise ValueError("dtype uint8 leaves no room for `scale`, `mean` or `std`")

    @property
    def normalises(self) -> bool:
        return self.scale != 1 or any(per_channel(self.mean)) or per_channel(self.std) != (1, 1, 1)


def per_channel(value: PerChannel) -> tuple[float, float, float]:
    return value if isinstance(value, tuple) else (value, value, value)
