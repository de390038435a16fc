"""Every kind of picture and of name, with bad files among them, through a real site."""

import os

import pytest
from PIL import Image

from tests.support.graphs import colour_bundle
from tests.support.pictures import encode, picture
from tests.support.sites import evidence_of, files_in

# The published mean of each channel, for the kinds that are commonly misread.
MEANS = {
    "png/basn0g16.png": (144, 144, 144),
    "png/basn3p04.png": (70, 179, 137),
    "png/basn6a08.png": (101, 191, 95),
    "png/basn6a16.png": (128, 128, 64),
    "jpeg/pil_sample_cmyk.jpg": (30, 5, 7),
    "tiff/16bit.MM.cropped.tif": (1, 1, 1),
    "tiff/tiff_16bit_RGB.tiff": (42, 29, 22),
    "bmp/pal8rle.bmp": (119, 117, 120),
    "webp/lossy_alpha.webp": (11, 58, 172),
}
SEVERAL_FRAMES = ["tiff/multipage.tiff", "webp/anim.webp"]
ODD_NAMES = [
    "A.JPG",
    "really a png.jpg",
    "büro/prüfung 1.png",
    "-'\"$(x)%41;#.png",
    "new\nline.png",
]


def configure(site):
    """With raw scores, each of which is ten times its channel's mean."""
    raw = {"labels": ["red", "green", "blue"], "activation": "none", "topK": 3}
    colour_bundle(site.directory / "colour", familyParams=raw)
    site.configure()


def test_every_sample_is_read_as_published_or_refused_by_name(site, data):
    folder = data / "formats"
    kinds = ("exif", "png", "jpeg", "tiff", "bmp", "webp")
    samples = [name for name in files_in(folder) if name.startswith(kinds)]
    for name in samples:
        site.drop(name, (folder / name).read_bytes())
    configure(site)
    site.run_until_idle()

    assert files_in(site.spool()) == []
    for name in samples:
        if name in SEVERAL_FRAMES:
            assert (
                evidence_of(site.failed() / name)["result"]["error"]["code"] == "MULTI_FRAME_IMAGE"
            )
        else:
            assert evidence_of(site.done() / name)["result"]["status"] == "SUCCEEDED"
    for name, means in MEANS.items():
        classes = evidence_of(site.done() / name)["result"]["outputs"]["classes"]
        seen = [each["score"] * 25.5 for each in sorted(classes, key=lambda each: each["index"])]
        assert seen == pytest.approx(means, abs=3), name


def test_odd_names_pass_and_bad_files_harm_no_neighbour(site):
    good = {name: name for name in ODD_NAMES}
    good |= {os.fsdecode(b"caf\xe9.png"): "caf%E9.png", "x" * 236 + ".png": "x" * 236 + ".png"}
    bad = {
        "empty.png": (b"", "IMAGE_UNDECODABLE"),
        "text.jpg": (b"not an image", "IMAGE_UNDECODABLE"),
        "cut.jpg": (picture(format="JPEG")[:-200], "IMAGE_UNDECODABLE"),
        "vast.png": (encode(Image.new("1", (20_000, 20_000))), "IMAGE_TOO_LARGE"),
    }
    for seed, name in enumerate(good):
        site.drop(name, picture(seed=seed, format="JPEG" if name == "A.JPG" else "PNG"))
    for name, (data, _) in bad.items():
        site.drop(name, data)
    configure(site)
    site.run_until_idle()

    assert files_in(site.spool()) == []
    for name, shown in good.items():
        result = evidence_of(site.done() / name)["result"]
        assert (result["source"]["relativePath"], result["decision"]["outcome"]) == (shown, "CLEAR")
    for name, (_, code) in bad.items():
        result = evidence_of(site.failed() / name)["result"]
        assert (result["error"]["code"], result["decision"]["outcome"]) == (code, "HOLD")
    printed = [result["source"]["relativePath"] for result in site.results()]
    assert sorted(printed) == sorted([*good.values(), *bad])
