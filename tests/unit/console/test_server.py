import hashlib
import io
from pathlib import Path

import httpx
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from clearline.console.server import Console
from clearline.console.thumbnails import thumbnail
from clearline.errors import ClearlineError
from clearline.ledger.search import Search
from clearline.messages import FileWork
from clearline.scheduler.monitoring.console_views import ImageAddress
from tests.support import cli
from tests.support.pictures import encode, picture


@pytest.fixture
def browser(console):
    with httpx.Client(base_url=console.url, trust_env=False) as client:
        yield client


def judge(line, data):
    file = FileWork(b"a.png", len(data), hashlib.sha256(data).hexdigest())
    line.verbs["image_address"] = lambda _: ImageAddress("source", Path("/"), file, True)
    line.files[b"a.png"] = data


def pixels_of(jpeg):
    return np.asarray(Image.open(io.BytesIO(jpeg), formats=["JPEG"]), int)


def test_it_listens_on_loopback_and_answers_only_to_its_names(console, browser):
    assert console.server_address[0] == "127.0.0.1"
    for host in ("localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:8420"):
        assert browser.get("/", headers={"Host": host}).status_code == 200
    for host in ("plant.test", "localhost.plant.test", "127.0.0.1.plant.test:8420", ""):
        for path in ("/", "/api/overview"):
            assert browser.get(path, headers={"Host": host}).json()["code"] == "WRONG_HOST"


def test_the_page_may_load_nothing_from_elsewhere(browser):
    policy = browser.get("/").headers["Content-Security-Policy"]
    allowed = {word for rule in policy.split(";") for word in rule.split()[1:]}
    assert policy.startswith("default-src 'none'")
    assert allowed == {"'none'", "'self'", "'script'"}


def test_it_only_reads_and_only_what_it_offers(line, browser):
    line.verbs["pause"] = pytest.fail
    for method in ("POST", "PUT", "DELETE"):
        assert browser.request(method, "/api/overview").status_code == 501
    for path in ("/api/pause", "/server.py", "/%2e%2e/server.py", "/page/index.html"):
        assert browser.get(path).status_code == 404


@pytest.mark.parametrize(
    "target, named",
    [
        ("search?outcome=MAYBE", "outcome"),
        ("search?before=" + "9" * 19, "before"),
        ("search?text=" + "x" * 1025, "text"),
        ("search?colour=red", "colour"),
        ("trend?secs=0", "secs"),
        ("image?id=a&side=9000", "side"),
        ("image?id=a&path=a.png", "path"),
        ("job", "id"),
    ],
)
def test_a_wrong_question_is_refused_by_name(browser, target, named):
    reply = browser.get(f"/api/{target}")
    assert reply.status_code == 400
    assert named in reply.json()["message"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["search", "trend", "job", "image"]),
    st.dictionaries(
        st.sampled_from(["text", "route", "outcome", "before", "after", "secs", "id", "side"]),
        st.sampled_from(["null", "1e999", "nan", "-1", "9" * 5000, "%00", "%ed%a0%80"]) | st.text(),
        max_size=2,
    ),
)
def test_any_question_is_refused_or_put_to_the_site(console, what, query):
    target = f"/api/{what}?" + "&".join(map("=".join, query.items()))
    assert console.reply("localhost", target).status in (400, 503)


def test_a_search_arrives_as_it_was_typed(line, browser):
    heard = []
    line.verbs["search"] = heard.append
    browser.get("/api/search", params={"text": "007 é&+%", "route": "12", "before": 5})
    assert heard == [Search("007 é&+%", "12", before=5)]


def test_an_image_is_served_only_while_it_is_the_one_judged(line, browser):
    judge(line, picture(size=(960, 240)))
    reply = browser.get("/api/image?id=a")
    assert pixels_of(reply.content).shape == (120, 480, 3)
    assert "immutable" in reply.headers["Cache-Control"]

    line.files[b"a.png"] = picture(size=(960, 240), seed=1)
    reply = browser.get("/api/image?id=a")
    assert (reply.json()["code"], reply.headers["Cache-Control"]) == ("INPUT_CHANGED", "no-store")


def test_a_file_that_is_no_image_is_never_passed_on(line, browser):
    judge(line, b"<h1>a page</h1>")
    reply = browser.get("/api/image?id=a")
    assert reply.json()["code"] == "IMAGE_UNDECODABLE"
    assert "a page" not in reply.text


@pytest.mark.parametrize("upright", [True, False])
def test_a_thumbnail_stands_as_the_model_saw_it_and_keeps_no_metadata(upright):
    stored = np.zeros((400, 800, 3), np.uint8)
    stored[:, :200] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    jpeg = thumbnail(encode(stored, "JPEG", exif=exif, comment="secret"), 80, upright=upright)
    expected = (np.rot90(stored, -1) if upright else stored)[5::10, 5::10]
    assert np.abs(pixels_of(jpeg) - expected).mean() < 3
    assert b"secret" not in jpeg and b"Exif" not in jpeg


@pytest.mark.parametrize(
    "pixels",
    [
        np.full((30, 2000), 200, np.uint8),
        np.full((30, 2000), 200 << 4, np.uint16),
        np.full((30, 2000), 200 << 8, np.uint16),
        np.full((30, 2000, 4), (200, 200, 200, 0), np.uint8),
    ],
    ids=["grey", "12 bits", "16 bits", "transparent"],
)
def test_every_kind_of_pixel_keeps_its_brightness(pixels):
    assert np.abs(pixels_of(thumbnail(encode(pixels), 20, upright=True)) - 200).max() <= 1


def test_a_port_in_use_is_named(line, console):
    port = console.server_address[1]
    with pytest.raises(ClearlineError, match=f"PORT_UNAVAILABLE.*{port}"):
        Console(line, port)


def test_a_wrong_site_file_ends_the_command(tmp_path):
    done = cli.clearline("console", "--port", 0, "--site", tmp_path / "absent.toml", expect=2)
    assert "absent.toml" in done.stderr and not done.stdout
