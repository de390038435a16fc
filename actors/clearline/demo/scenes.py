"""Rendered trays of biscuits on a belt, each placed and lit a little differently."""

import math
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

Colour = tuple[int, int, int]
Point = tuple[float, float]

BISCUIT: Colour = (205, 158, 92)
FOREIGN_COLOURS: tuple[Colour, ...] = ((30, 90, 210), (30, 160, 80), (200, 30, 60), (130, 50, 170))

_WIDTH, _HEIGHT = 640, 480
_WELLS = [(x, y) for y in (165, 315) for x in (170, 320, 470)]


def render_tray(seed: int, *, foreign: bool, size: tuple[int, int] = (640, 480)) -> Image.Image:
    """One seed gives one scene, and `foreign` changes nothing in it but the dropped object."""
    random = Random(seed)
    scene = Image.new("RGB", (_WIDTH, _HEIGHT), _grey(52))
    draw = ImageDraw.Draw(scene)
    _draw_tray(draw, random)
    if foreign:
        _draw_foreign_object(draw, Random(f"foreign {seed}"))
    scene = scene.rotate(
        random.uniform(-3, 3),
        Image.Resampling.BILINEAR,
        translate=(random.randint(-24, 24), random.randint(-18, 18)),
        fillcolor=_grey(52),
    )
    return _photograph(scene.filter(ImageFilter.BoxBlur(0.5)).resize(size), random)


def _draw_tray(draw: ImageDraw.ImageDraw, random: Random) -> None:
    draw.rounded_rectangle((72, 72, 578, 420), 30, _grey(34))
    draw.rounded_rectangle((66, 64, 574, 416), 30, _grey(186), _grey(212), 7)
    for x, y in _WELLS:
        draw.circle((x, y), 64, _grey(164), _grey(146), 3)
        _draw_biscuit(draw, (x + random.uniform(-5, 5), y + random.uniform(-5, 5)), random)


def _draw_biscuit(draw: ImageDraw.ImageDraw, centre: Point, random: Random) -> None:
    bake, turn = random.uniform(0.92, 1.06), random.uniform(0, math.tau)
    draw.circle((centre[0] + 3, centre[1] + 4), 50, _grey(120))
    draw.circle(centre, 50, _shade(BISCUIT, bake), _shade(BISCUIT, bake * 0.85), 5)
    holes = [_toward(centre, turn + step * math.tau / 6, 26) for step in range(6)]
    for hole in (centre, *holes):
        draw.circle(hole, 3.5, _shade(BISCUIT, bake * 0.6))


def _draw_foreign_object(draw: ImageDraw.ImageDraw, random: Random) -> None:
    """A bottle cap, a cable tie or a shard of plastic."""
    centre = (random.uniform(115, 525), random.uniform(110, 370))
    colour, turn = random.choice(FOREIGN_COLOURS), random.uniform(0, math.tau)
    match random.randrange(3):
        case 0:
            draw.circle(centre, random.uniform(15, 22), colour, _shade(colour, 0.7), 4)
        case 1:
            head = _toward(centre, turn, 36)
            draw.line([head, centre, _toward(centre, turn + 2.7, 36)], colour, 9, "curve")
            draw.regular_polygon((head, 11), 4, fill=colour)
        case _:
            angles = (turn + step * math.tau / 5 for step in range(5))
            draw.polygon([_toward(centre, a, random.uniform(16, 34)) for a in angles], colour)


def _photograph(scene: Image.Image, random: Random) -> Image.Image:
    """Uneven light and sensor noise."""
    across = np.linspace(-1, 1, scene.width, dtype=np.float32) * random.uniform(-0.08, 0.08)
    down = np.linspace(-1, 1, scene.height, dtype=np.float32) * random.uniform(-0.08, 0.08)
    light = random.uniform(0.8, 1.1) + across + down[:, None]
    noise = np.random.default_rng(random.getrandbits(64)).integers(-3, 4, light.shape, np.int8)
    pixels = np.asarray(scene) * light[..., None] + noise[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _toward(start: Point, angle: float, distance: float) -> Point:
    return start[0] + distance * math.cos(angle), start[1] + distance * math.sin(angle)


def _shade(colour: Colour, gain: float) -> Colour:
    red, green, blue = (round(channel * gain) for channel in colour)
    return red, green, blue


def _grey(level: int) -> Colour:
    return level, level, level
