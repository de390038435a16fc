"""Draws what a model saw on the picture, so that a wrong transform shows at a glance."""

import colorsys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from clearline.vision.head import Overlay
from clearline.vision.outputs import Box, Decision, Outputs
from clearline.vision.picture import Picture, Size

Colour = tuple[int, int, int]

_VERDICT_COLOURS = {"CLEAR": (70, 200, 110), "HOLD": (255, 190, 50), "FAIL": (255, 95, 85)}
_NEUTRAL = (235, 235, 235)
_MASK_OPACITY = 115
_MOST_LINES = 8
_MOST_CAPTIONS = 100


def annotate(
    pixels: NDArray[Any],
    outputs: Outputs | None,
    decision: Decision | None,
    overlay: Overlay | None = None,
) -> Image.Image:
    """A copy of the picture with boxes, a mask or heat map, and a legend under the decision."""
    image = Image.fromarray(pixels if pixels.dtype == np.uint8 else Picture.of(pixels).rgb8())
    image = image.convert("RGB")
    if overlay:
        paint = _paint(overlay, image.size)
        image.paste(paint, mask=paint)
    pen = _Pen(image)
    lines: list[tuple[str, Colour]] = []
    if decision:
        why = "" if decision.rule == "pass" else f" ({decision.rule})"
        lines.append((decision.outcome + why, _VERDICT_COLOURS[decision.outcome]))
    if outputs:
        lines += _draw_findings(pen, outputs, overlay)
    shown = lines[:_MOST_LINES]
    for row, (text, colour) in enumerate(shown, -len(shown)):  # at the foot, clear of captions
        pen.caption((0, image.height + row * pen.line_height), text, colour)
    return image


class _Pen:
    def __init__(self, image: Image.Image) -> None:
        self._size, self._draw = image.size, ImageDraw.Draw(image)
        font_size = max(11, max(image.size) // 50)
        self._font = ImageFont.load_default(font_size)
        self._stroke = max(1, font_size // 6)
        self.line_height = round(font_size * 1.4)

    def box(self, box: Box, colour: Colour, text: str = "") -> None:
        width, height = self._size
        left, top = box[0] * width, box[1] * height
        corners = (left, top, left + box[2] * width, top + box[3] * height)
        self._draw.rectangle(corners, outline=colour, width=self._stroke)
        if text:
            self.caption((left, max(top - self.line_height, 0)), text, colour)

    def caption(self, corner: tuple[float, float], text: str, colour: Colour) -> None:
        text = " ".join(text.split())
        width = self._font.getlength(text) + 4 * self._stroke
        left, top = max(min(corner[0], self._size[0] - width), 0), corner[1]
        self._draw.rectangle((left, top, left + width, top + self.line_height), fill=colour)
        self._draw.text((left + 2 * self._stroke, top + self._stroke), text, "black", self._font)


def _draw_findings(
    pen: _Pen, outputs: Outputs, overlay: Overlay | None
) -> list[tuple[str, Colour]]:
    """Draws the boxes, and returns the legend."""
    lines = [(f"{found.label}: {found.score:.2f}", _NEUTRAL) for found in outputs.classes]
    for rank, found in reversed(list(enumerate(outputs.detections))):  # the best ends on top
        text = f"{found.label}: {found.score:.2f}" if rank < _MOST_CAPTIONS else ""
        pen.box(found.box, _colour(found.index), text)
    labels = list(overlay.labels if overlay else outputs.segments)
    for label, segment in sorted(outputs.segments.items(), key=lambda pair: -pair[1].pixels):
        if segment.bbox:
            colour = _colour(labels.index(label))
            lines.append((f"{label}: {segment.fraction:.1%}", colour))
            if not overlay:
                pen.box(segment.bbox, colour)
    if anomaly := outputs.anomaly:
        lines.append((f"score {anomaly.score:.3g}, threshold {anomaly.threshold:.3g}", _NEUTRAL))
        if anomaly.summary and anomaly.summary.bbox:
            pen.box(anomaly.summary.bbox, _VERDICT_COLOURS["FAIL"])
    return lines


def _paint(overlay: Overlay, size: Size) -> Image.Image:
    """The overlay in translucent colours, moved from the canvas back onto the source."""
    grid, placement, labels = overlay
    if grid.dtype.kind == "f":  # clear, then yellow, and red from the threshold on
        green, opacity = (
            np.interp(grid, [0.25, 0.5], [230, 0]),
            np.interp(grid, [0.2, 0.6], [0, 160]),
        )
        colours = np.stack([np.full_like(grid, 255), green, np.zeros_like(grid), opacity], axis=-1)
        method = Image.Resampling.BILINEAR
    else:
        palette = [(*_colour(index), _MASK_OPACITY) for index in range(len(labels))]
        colours = np.array([*palette, (0, 0, 0, 0)], np.uint8)[grid]
        method = Image.Resampling.NEAREST
    cells_per_pixel = np.divide(grid.shape[::-1], placement.canvas)
    near = placement.offset * cells_per_pixel
    far = near + placement.extent * cells_per_pixel
    paint = Image.fromarray(colours.astype(np.uint8))
    return paint.transform(size, Image.Transform.EXTENT, (*near, *far), method)


def _colour(index: int) -> Colour:
    """Golden-ratio steps around the hue circle keep neighbouring classes far apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.55 + index * 0.618034) % 1, 0.65, 1)
    return round(red * 255), round(green * 255), round(blue * 255)
