import struct
import zlib

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from clearline.errors import InvalidInput
from clearline.vision.decode import decode
from clearline.vision.limits import MAX_IMAGE_BYTES
from tests.support.pictures import encode

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.*")

FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF"]
NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
MEANS = {
    "png/basn0g01.png": 125,
    "png/basn0g08.png": 127,
    "png/bas?0g16.png": 144,
    "png/bas?2c08.png": 191,
    "png/basn2c16.png": (128, 128, 44),
    "png/basn3p04.png": (70, 179, 137),
    "png/bas?3p08.png": (135, 135, 111),
    "png/tbbn3p08.png": (167, 174, 169),
    "png/basn4a08.png": 127,
    "png/basn4a16.png": 126,
    "png/bas?6a08.png": (101, 191, 95),
    "png/basn6a16.png": (128, 128, 64),
    "jpeg/pil_sample_cmyk.jpg": (30, 5, 7),
    "jpeg/pil_sample_rgb.jpg": (28, 4, 3),
    "jpeg/progressive_cat.jpg": (137, 143, 128),
    "jpeg/flower.jpg": (119, 132, 94),
    "tiff/16bit.*": 1,
    "tiff/tiff_16bit_RGB.tiff": (42, 29, 22),
    "tiff/hopper.tif": (90, 80, 95),
    "bmp/rgb*": (122, 118, 123),
    "bmp/pal*": (119, 117, 120),
    "webp/hopper*": (90, 80, 96),
    "webp/lossless_simple.webp": (249, 136, 57),
    "webp/lossy_alpha.webp": (11, 58, 172),
}


def refusal(data):
    with pytest.raises(InvalidInput) as caught:
        decode(data)
    return str(caught.value)


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("pattern", MEANS)
def test_public_samples_have_their_published_colours(data, pattern):
    means = [decode(p.read_bytes()).rgb8().mean((0, 1)) for p in (data / "formats").glob(pattern)]
    assert means
    assert np.abs(np.array(means) - MEANS[pattern]).max() <= 2


@pytest.mark.parametrize(
    ("plain", "turned"),
    [("exif/Landscape_1.jpg", f"exif/Landscape_{n}.jpg") for n in range(2, 9)]
    + [("webp/hopper.webp", "webp/hopper_orientation_6.webp")],
)
def test_public_samples_come_out_upright(data, plain, turned):
    first, second = (decode((data / "formats" / name).read_bytes()) for name in (plain, turned))
    assert first.size == second.size
    assert np.abs(first.pixels[::3].astype(np.int16) - second.pixels[::3]).mean() < 4


@pytest.mark.parametrize("name", ["tiff/multipage.tiff", "webp/anim.webp"])
def test_public_samples_with_several_frames_are_refused(data, name):
    assert refusal((data / "formats" / name).read_bytes()).startswith("MULTI_FRAME_IMAGE")


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_orientation_is_applied_once_in_lossless_formats(format):
    picture = decode(encode(NOISE, format, exif=oriented(6)))
    assert picture.size == (24, 40)
    assert (picture.pixels == np.rot90(NOISE, -1)).all()


def test_orientation_can_be_ignored():
    assert decode(encode(NOISE, "JPEG", exif=oriented(6)), upright=False).size == (40, 24)


def test_16_bit_grey_keeps_its_samples():
    samples = np.arange(0, 65536, 16, np.uint16).reshape(64, 64)
    picture = decode(encode(samples))
    assert (picture.pixels == samples[..., None]).all()
    assert (picture.rgb8()[..., 2] == np.rint(samples / 257)).all()


def test_a_reduced_jpeg_is_no_smaller_than_asked_and_remembers_its_size():
    data = encode(Image.new("RGB", (803, 401)), "JPEG", exif=oriented(6))
    picture = decode(data, at_least=(100, 150))
    assert (picture.size, picture.pixels.shape) == ((401, 803), (201, 101, 3))


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"hello", "not an image"), (encode(NOISE, "PPM"), "not an image")],
)
def test_what_is_no_image_is_named_as_such(data, cause):
    assert refusal(data).startswith("IMAGE_UNDECODABLE") and cause in refusal(data)


def test_float_samples_are_refused():
    assert "floating-point" in refusal(encode(NOISE[..., 0].astype(np.float32), "TIFF"))


@pytest.mark.parametrize(
    ("format", "options"), [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("BMP", {})]
)
def test_a_file_cut_at_any_byte_is_refused(format, options):
    data = encode(NOISE[:16, :16], format, **options)
    for length in range(4, len(data)):
        assert "truncated or damaged" in refusal(data[:length])


@pytest.mark.parametrize("format", ["TIFF", "WEBP", "GIF"])
def test_other_formats_never_give_part_of_a_picture(format):
    data = encode(NOISE[:8, :8], format)
    for length in range(len(data) - 2):  # a GIF's pixels are whole without its last two bytes
        assert refusal(data[:length]).startswith("IMAGE_UNDECODABLE")


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_cut_short_and_given_an_end_marker_is_refused(mode):
    data = encode(Image.fromarray(NOISE).convert(mode), "JPEG")
    assert "truncated or damaged" in refusal(data[:-100] + b"\xff\xd9")


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_preallocated_file_that_is_half_written_is_refused(format):
    data = encode(NOISE, format)
    assert "truncated or damaged" in refusal(data[:-300] + bytes(300))


def test_stray_bytes_that_cameras_leave_in_a_jpeg_change_nothing():
    data = encode(NOISE, "JPEG")
    for padded in (
        data[:20] + bytes(2) + data[20:],
        data[:-2] + bytes(20) + data[-2:],
        data + b"x",
    ):
        assert (decode(padded).pixels == decode(data).pixels).all()


@pytest.mark.parametrize("format", FORMATS)
def test_damage_anywhere_gives_a_picture_or_a_refusal(format):
    random, sound = np.random.default_rng(1), encode(NOISE[:8, :8], format)
    outcomes = set()
    for _ in range(300):
        data = bytearray(sound)
        data[random.integers(len(data))] ^= 1 << random.integers(8)
        try:
            outcomes.add(decode(bytes(data)).image.mode)
        except InvalidInput as error:
            outcomes.add(error.code)
    assert "IMAGE_UNDECODABLE" in outcomes


@pytest.mark.parametrize("size", [(16385, 1), (7072, 7072), (12000, 12000), (60000, 60000)])
def test_size_limits_are_read_from_the_header(size):
    data = encode(NOISE)
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    data = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    assert refusal(data).startswith("IMAGE_TOO_LARGE")


def test_an_oversized_file_is_refused():
    assert refusal(bytes(MAX_IMAGE_BYTES + 1)).startswith("IMAGE_TOO_LARGE")


@pytest.mark.parametrize("format", ["PNG", "GIF", "WEBP", "TIFF"])
def test_animation_and_pages_are_refused(format):
    data = encode(NOISE, format, save_all=True, append_images=[Image.fromarray(~NOISE)])
    assert refusal(data).startswith("MULTI_FRAME_IMAGE")


def test_an_mpo_is_its_main_image():
    data = encode(NOISE, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    assert (decode(data).pixels == decode(encode(NOISE, "JPEG")).pixels).all()


@pytest.mark.parametrize("order", [1, -1])
def test_a_tiff_with_a_thumbnail_is_its_main_image(tmp_path, order):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
        for pixels, subfile_type in [(NOISE, 0), (NOISE[:4, :4], 1)][::order]:
            Image.fromarray(pixels).save(file, "TIFF", tiffinfo={254: subfile_type})
            file.newFrame()
    assert (decode((tmp_path / "a.tif").read_bytes()).pixels == NOISE).all()
