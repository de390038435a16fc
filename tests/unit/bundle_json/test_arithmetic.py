"""The array code against the same rules written out one pixel or cell at a time."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearline.errors import ModelError
from clearline.vision import pico
from clearline.vision.quantised import ImageOptions, Sampler, Transform

seeds = st.integers(0, 2**32 - 1)


def plain_sample(pixels, options, width, height, dtype, exponents):
    crop_width = options.width or pixels.shape[1] - options.x
    crop_height = options.height or pixels.shape[0] - options.y
    drawn_width, drawn_height = width, height
    if options.resize == "letterbox" and width * crop_height <= height * crop_width:
        drawn_height = max(1, crop_height * width // crop_width)
    elif options.resize == "letterbox":
        drawn_width = max(1, crop_width * height // crop_height)
    stored = np.empty((height, width, options.channels), dtype)
    for row, column, channel in np.ndindex(stored.shape):
        y, x = row - (height - drawn_height) // 2, column - (width - drawn_width) // 2
        level = options.pad[channel]
        if 0 <= y < drawn_height and 0 <= x < drawn_width:
            y, x = y * crop_height // drawn_height, x * crop_width // drawn_width
            r, g, b = pixels[options.y + y, options.x + x].tolist()
            levels = {
                "RGB": (r, g, b),
                "BGR": (b, g, r),
                "GRAY": [(77 * r + 150 * g + 29 * b) >> 8],
            }
            level = levels[options.color][channel]
        value = (level - options.mean[channel]) / options.std[0]
        if exponents:
            value = math.floor(value / 2 ** exponents[channel] + 0.5)
            value = min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max)
        stored[row, column, channel] = value
    return stored if "HWC" in options.layout else stored.transpose(2, 0, 1)


@given(
    seeds,
    st.sampled_from(["NHWC", "NCHW", "HWC", "CHW"]),
    st.sampled_from(["RGB", "BGR", "GRAY"]),
    st.sampled_from(["stretch", "letterbox"]),
    st.sampled_from(["int8", "uint8", "int16", "float32"]),
)
def test_sampling_and_quantisation_are_exact(seed, layout, color, resize, dtype):
    random = np.random.default_rng(seed)

    def some(low, high, count):
        return tuple(random.integers(low, high, count).tolist())

    channels = 1 if color == "GRAY" else 3
    pixels = random.integers(0, 256, (*some(12, 40, 2), 3), np.uint8)
    mean, pad, crop = some(0, 200, channels), some(0, 256, channels), some(0, 7, 4)
    options = ImageOptions(layout, color, resize, mean, some(1, 5, 1), pad, *crop)
    exponents = () if dtype == "float32" else some(-9, 3, channels)
    width, height = some(1, 12, 2)
    shape = tuple({"N": 1, "H": height, "W": width, "C": channels}[axis] for axis in layout)

    tensor, _ = Sampler(options, dtype, shape, exponents)(pixels)

    assert (tensor.dtype, tensor.shape) == (dtype, shape)
    assert (
        tensor.tobytes() == plain_sample(pixels, options, width, height, dtype, exponents).tobytes()
    )


@pytest.mark.parametrize("crop", [{"x": 10}, {"y": 4, "height": 7}, {"width": 11}, {"y": 99}])
def test_a_crop_that_leaves_the_image_is_an_error(crop):
    sampler = Sampler(ImageOptions("HWC", "RGB", "stretch", **crop), "uint8", (4, 4, 3), (0,))
    with pytest.raises(ModelError, match="leaves the 10x10 image"):
        sampler(np.zeros((10, 10, 3), np.uint8))


def plain_candidates(grids, place, threshold):
    for squares, score_exponent, sides, side_exponent, stride in grids:
        for row, column in np.ndindex(squares.shape[1:3]):
            square = int(squares[0, row, column, 0])
            if square <= math.floor(threshold**2 / 2**score_exponent + 0.5):
                continue
            powers = np.exp(sides[0, row, column].reshape(4, -1) * 2.0**side_exponent)
            left, top, right, bottom = stride * powers @ range(powers.shape[1]) / powers.sum(axis=1)
            x, y = column * stride + stride // 2, row * stride + stride // 2
            xs = [
                (v - place.pad_left) * place.crop_width / place.resized_width + place.crop_x
                for v in (x - left, x + right)
            ]
            ys = [
                (v - place.pad_top) * place.crop_height / place.resized_height + place.crop_y
                for v in (y - top, y + bottom)
            ]
            yield (
                math.sqrt(square * 2**score_exponent),
                [int(v) for v in (xs[0], ys[0], xs[1], ys[1])],
            )


def overlap(a, b):
    def area(left, top, right, bottom):
        return max(0, right - left + 1) * max(0, bottom - top + 1)

    shared = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
    return shared / (area(*a) + area(*b) - shared)


@given(seeds, st.integers(1, 40), st.sampled_from([0.3, 0.7, 0.98, 1.0]))
def test_pico_pools_ties_suppresses_and_clips_in_the_stated_order(seed, size, threshold):
    random = np.random.default_rng(seed)
    place = Transform(101, 67, 48, 32, 3, 5, 97, 51, 48, 25, 0, 3)
    grids = [
        pico.Grid(
            random.choice(np.int8([-5, 12, 63, 64, 100, 127]), (1, 32 // stride, 48 // stride, 1)),
            -7,
            random.integers(-128, 128, (1, 32 // stride, 48 // stride, 16), np.int8),
            -5,
            stride,
        )
        for stride in (8, 16)
    ]
    candidates = list(plain_candidates(grids, place, threshold))
    pool, kept = candidates[:size], []
    for score, box in candidates[size:]:
        weakest = min(range(size), key=lambda slot: pool[slot][0])
        if score > pool[weakest][0]:
            pool[weakest] = score, box
    for score, box in sorted(pool, key=lambda one: -one[0]):
        if all(overlap(box, other) <= 0.5 for _, other in kept):
            kept.append((score, box))

    found = pico.select(pico.decode(grids, place, threshold), place, iou_threshold=0.5, limit=size)

    assert found.scores == [score for score, _ in kept]
    assert found.corners == [np.clip(box, 0, [100, 66, 100, 66]).tolist() for _, box in kept]
    assert found.overflowed == (len(candidates) > size)
