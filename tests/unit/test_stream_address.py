"""Live sources, as far as they can be tried without a video."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clearline.errors import UsageError
from clearline.sources.frames import LiveFrames
from clearline.sources.stream_address import StreamAddress, without_secrets
from tests.support.archives import refused

PIECES = st.lists(st.sampled_from([*":/@?#&=% \r\n\0é1", "://", "rtsp"]), max_size=4).map("".join)


@pytest.mark.parametrize("scheme", ["rtsp://", "rtsp:/", ""])
def test_a_password_is_hidden_even_in_a_mistyped_address(scheme):
    assert without_secrets(f"{scheme}admin:hunter2@camera/main") == f"{scheme}***@camera/main"


@pytest.mark.parametrize(
    "url", ["rtsp://a:x@/hush@h", "rtsp://h/user=a&password=hush&c=1", "rtsp://h/1?Token=hush"]
)
def test_a_secret_is_hidden_wherever_cameras_put_it(url):
    assert "hush" not in without_secrets(url)


def test_an_ordinary_path_is_left_as_it_is():
    assert without_secrets("/shots/12:30/logo@2x.png") == "/shots/12:30/logo@2x.png"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("rtps://a:hush@h/1", "a live source is"),
        ("rtsp://", "a live source is"),
        ("stream:../sda", "a live source is"),
        ("rtsp://a:hush/x@h/1", "percent-encode"),
        ("rtsp://a:hush@h/1\r", "control character"),
        ("rtsp://a:hush" + ":/a" * 10**6, "at most 4,096"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_mistyped_live_source_is_refused_before_anything_is_opened(source, cause):
    with refused("SOURCE_INVALID", cause) as caught:
        StreamAddress(source)
    assert "hush" not in str(caught.value)


@settings(max_examples=300)
@given(before=PIECES, after=PIECES)
def test_no_password_is_shown_or_taken_for_the_host(before, after):
    source = f"rtsp://line:{before}hush{after}@camera/main"
    assert "hush" not in without_secrets(source)
    with suppress(UsageError):
        as_c_reads_it = StreamAddress(source).location.partition("\0")[0]
        assert urlsplit(as_c_reads_it).hostname == "camera"


def describe_and_hang_up(server, description):
    """An RTSP server that goes as far as PLAY."""
    headers = b"Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1"
    with server.accept()[0] as peer, peer.makefile("rb") as lines:
        for number, request in enumerate(lines, 1):
            while lines.readline().strip():
                pass
            body = description if request.startswith(b"DESCRIBE") else b""
            answer = b"RTSP/1.0 200 OK\r\nCSeq: %d\r\n%s\r\nContent-Length: %d\r\n\r\n%s"
            peer.sendall(answer % (number, headers, len(body), body))
            if request.startswith(b"PLAY"):
                return


@pytest.mark.parametrize(
    ("title", "codec", "cause"),
    [(b"T\xfcr 2", b"JPEG", "it has ended"), (b"Door", b"H267", "no video that can be decoded")],
)
def test_a_latin_title_is_no_obstacle_and_an_unknown_codec_is_named(title, codec, cause):
    description = b"v=0\r\ns=%s\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 %s/90000\r\n" % (
        title,
        codec,
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(
            target=describe_and_hang_up, args=(server, description), daemon=True
        ).start()
        url = f"rtsp://127.0.0.1:{server.getsockname()[1]}/"
        with LiveFrames(url, silence=60) as frames, refused("STREAM_UNAVAILABLE", cause):
            list(frames)
