import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from clearline.errors import InvalidInput, ModelError
from clearline.vision.preprocess import Preprocessor
from clearline.vision.preprocess_types import Preprocess
from tests.support.pictures import encode

sizes = st.tuples(st.integers(16, 150), st.integers(16, 150))
NONE = {"mode": "none"}


def prepare(source, **keys):
    preprocessor = Preprocessor(msgspec.convert(keys, Preprocess))
    return preprocessor.tensor(preprocessor.picture(source))


def noise(size, seed=0):
    """Much of it is black or white, where filters overshoot."""
    values = np.random.default_rng(seed).integers(-200, 456, (size[1], size[0], 3))
    return values.clip(0, 255).astype(np.uint8)


def reference(pixels, mode, canvas, interpolation, pad):
    (h, w), (width, height) = pixels.shape[:2], canvas
    scale = (min if mode == "letterbox" else max)(width / w, height / h)
    dw, dh = canvas if mode == "stretch" else (round(w * scale), round(h * scale))
    method = Image.Resampling[interpolation.upper()]
    planes = [Image.fromarray(p.astype(np.float32)) for p in pixels.transpose(2, 0, 1)]
    drawn = np.array([np.asarray(plane.resize((dw, dh), method)) for plane in planes])
    if mode == "centerCrop":
        return drawn[:, (dh - height) // 2 :, (dw - width) // 2 :][:, :height, :width]
    result = np.full((3, height, width), pad, np.float32)
    result[:, (height - dh) // 2 :, (width - dw) // 2 :][:, :dh, :dw] = drawn
    return result


@pytest.mark.parametrize("interpolation", ["bilinear", "nearest", "bicubic", "lanczos", "box"])
@given(sizes, sizes, st.sampled_from(["letterbox", "stretch", "centerCrop"]), st.integers(1, 3))
@settings(max_examples=100)
def test_resizing_is_within_one_level_of_float32(interpolation, source, canvas, mode, kind):
    pixels = given_pixels = noise(source)
    if kind == 1:  # grey
        given_pixels, pixels = pixels[..., 0], pixels[..., [0, 0, 0]]
    elif kind == 2:  # with an alpha that must not count
        given_pixels = np.dstack([pixels, noise(source, 1)[..., 0]])
    resize = {"mode": mode, "width": canvas[0], "height": canvas[1], "padColor": 114}
    tensor, _ = prepare(given_pixels, resize={**resize, "interpolation": interpolation})
    assert np.abs(tensor - reference(pixels, mode, canvas, interpolation, 114)).max() <= 1.001


@given(sizes, sizes)
def test_without_antialiasing_each_pixel_mixes_its_four_neighbours(source, canvas):
    expected = noise(source).astype(float)
    for axis, (old, new) in zip((1, 0), zip(source, canvas, strict=True), strict=True):
        at = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        weights = np.maximum(1 - np.abs(at[:, None] - np.arange(old)), 0)
        expected = np.moveaxis(np.tensordot(weights, expected, (1, axis)), 0, axis)
    resize = {"mode": "stretch", "width": canvas[0], "height": canvas[1], "antialias": False}
    tensor, _ = prepare(noise(source), resize=resize, layout="NHWC")
    assert np.abs(tensor - expected).max() <= 1.001


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_padding_mean_and_std_are_in_the_models_colour_order(layout, dtype):
    mean, std, pad = [0.1, 0.2, 0.3], [0.5, 0.25, 2], [1, 2, 3]
    tensor, _ = prepare(
        np.full((4, 8, 3), (10, 20, 30), np.uint8),
        resize={"width": 4, "height": 4, "padMode": "topLeft", "padColor": pad},
        colorOrder="BGR",
        scale=0.1,
        mean=mean,
        std=std,
        layout=layout,
        dtype=dtype,
    )
    rows = np.array([[30, 20, 10]] * 2 + [pad] * 2)
    expected = np.repeat(((rows * 0.1 - mean) / std)[:, None], 4, axis=1)
    assert tensor.dtype == dtype and tensor.flags.c_contiguous
    got = tensor if layout == "NHWC" else tensor.transpose(1, 2, 0)
    np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-6)


def test_uint8_without_resizing_is_the_pixels_themselves():
    tensor, _ = prepare(encode(noise((9, 7))), resize=NONE, layout="NHWC", dtype="uint8")
    assert tensor.dtype == np.uint8 and (tensor == noise((9, 7))).all()


def test_short_side_scales_before_the_centre_is_cropped():
    pixels = noise((80, 40))
    resize = {"mode": "centerCrop", "width": 16, "height": 16, "shortSide": 40}
    tensor, placement = prepare(pixels, resize=resize, layout="NHWC")
    assert (tensor == pixels[12:28, 32:48]).all()
    assert placement.boxes(np.array([[0, 0, 16, 16]])) == [pytest.approx((0.4, 0.3, 0.2, 0.4))]


@pytest.mark.parametrize(
    ("keys", "sample", "pad"),
    [
        ({}, 4095 / 257, 2),
        ({"significantBits": 12}, 255, 2),
        ({"highBitDepthMode": "raw"}, 4095, 2 * 257),
        ({"dtype": "uint8"}, 16, 2),
    ],
)
def test_16_bit_grey_is_scaled_as_the_manifest_says(keys, sample, pad):
    resize = {"width": 4, "height": 4, "padColor": 2, "padMode": "topLeft"}
    tensor, _ = prepare(encode(np.full((4, 8), 4095, np.uint16)), resize=resize, **keys)
    np.testing.assert_allclose(tensor[:, :, 0], [[sample, sample, pad, pad]] * 3, rtol=1e-6)


@pytest.mark.parametrize("name", ["png/basn2c16.png", "tiff/tiff_16bit_RGB.tiff"])
def test_12_bit_colour_is_refused_rather_than_read_as_black(data, name):
    with pytest.raises(ModelError, match="significantBits"):
        prepare((data / "formats" / name).read_bytes(), resize=NONE, significantBits=12)


def test_a_manifest_may_ignore_orientation():
    exif = Image.Exif()
    exif[0x0112] = 8
    data = encode(noise((9, 7)), "JPEG", exif=exif)
    assert prepare(data, resize=NONE)[0].shape == (3, 9, 7)
    assert prepare(data, resize=NONE, exifOrientation="ignore")[0].shape == (3, 7, 9)


def test_a_reduced_decode_keeps_the_geometry_and_nearly_the_pixels():
    data = encode(Image.fromarray(noise((8, 6))).resize((800, 600)), "JPEG", quality=95)
    resize = {"mode": "centerCrop", "width": 64, "height": 64}
    exact, reduced = (prepare(data, resize=resize, reducedDecode=on) for on in (False, True))
    assert exact[1] == reduced[1]
    assert 0 < np.abs(exact[0] - reduced[0]).mean() < 2


@pytest.mark.parametrize("mode", ["letterbox", "centerCrop"])
@pytest.mark.parametrize("interpolation", ["bilinear", "nearest", "bicubic", "box"])
@pytest.mark.parametrize("shape", [(1, 16384, 3), (16384, 1, 3), (1, 1, 3)])
def test_a_sliver_is_drawn_without_blowing_up(mode, interpolation, shape):
    resize = {"mode": mode, "width": 224, "height": 224, "interpolation": interpolation}
    tensor, _ = prepare(np.full(shape, 200, np.uint8), resize=resize)
    assert tensor[:, 111, 111] == pytest.approx(200)


@pytest.mark.parametrize("pixels", [np.zeros((4, 4, 3)), np.zeros((3, 8, 8), "u1"), np.uint8([])])
def test_an_array_that_is_not_pixels_is_refused(pixels):
    with pytest.raises(InvalidInput, match="must be uint8 shaped"):
        prepare(pixels, resize=NONE)
