import json
from itertools import accumulate
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clearline.errors import InvalidInput, UsageError
from clearline.video.jobs import open_recording
from clearline.video.ranges import decode_range, plan_ranges
from clearline.video.seal import seal
from tests.support.clips import OPEN_GOP, number_of, numbered_picture, write_clip

TIMES = range(0, 4500, 100)
HEVC_OPEN_GOP = {"x265-params": "keyint=10:open-gop=1:bframes=3:b-adapt=0:scenecut=0:log-level=0"}


def frames_of(video, every=1, range_frames=1):
    with open_recording(video, video.parent) as (_, epoch):
        ranges = plan_ranges(epoch, every, range_frames)
        return [frame for each in ranges for frame in decode_range(each)]


def summary_of(session):
    return json.loads((session / "camera/main/epoch-1/summary.json").read_text())


def plainly_decoded(video):
    with av.open(str(video)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def assert_same_pictures(frames, video):
    for (_, pixels), expected in zip(frames, plainly_decoded(video), strict=True):
        assert np.array_equal(pixels, expected)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("open.mp4", {}),
        ("open.mkv", {"audio": True}),
        ("clip à 100%: a.mov", {"audio": True}),
        ("open.ts", {}),
        ("hevc.mp4", {"codec": "libx265", "options": HEVC_OPEN_GOP}),
        ("vp9.webm", {"codec": "libvpx-vp9", "options": {"g": "10", "deadline": "realtime"}}),
        ("av1.mkv", {"codec": "libsvtav1", "options": {"g": "10", "preset": "12"}}),
        ("mpeg4.mp4", {"codec": "mpeg4", "options": {"g": "10", "bf": "2"}}),
        ("deep.mp4", {"pix_fmt": "yuv422p10le"}),
        ("intra.mp4", {"options": {"g": "1"}}),
    ],
)
def test_ranges_of_a_remuxed_file_hold_exactly_its_frames(tmp_path, name, how):
    video = write_clip(tmp_path / name, **how)
    session = seal(video, tmp_path / "session")
    frames = frames_of(session)
    assert not summary_of(session)["reencoded"]
    assert summary_of(session)["segments"] > 2
    assert [(m.frame, m.session_seconds) for m, _ in frames] == [
        (t // 100, t / 1000) for t in TIMES
    ]
    assert_same_pictures(frames, video)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("vp8.webm", {"codec": "libvpx", "options": {"deadline": "realtime"}}),
        ("odd.mkv", {"codec": "ffv1", "picture": lambda n: numbered_picture(n, (129, 65))}),
        ("jpeg.mov", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}),
        ("reordered.avi", {}),
        ("refresh.mp4", {"options": {"x264-params": "intra-refresh=1:keyint=10:scenecut=0"}}),
    ],
)
def test_what_cannot_be_remuxed_is_encoded_again_and_says_so(tmp_path, name, how):
    video = write_clip(tmp_path / name, **{"options": {}, **how})
    session = seal(video, tmp_path / "session")
    frames = frames_of(session)
    assert summary_of(session)["reencoded"]
    assert summary_of(seal(video, tmp_path / "again")) == summary_of(session)
    assert [moment.session_seconds for moment, _ in frames] == [time / 1000 for time in TIMES]
    for (_, pixels), expected in zip(frames, plainly_decoded(video), strict=True):
        assert np.abs(pixels.astype(int) - expected).mean() < 2


@settings(max_examples=12)
@given(
    start=st.integers(0, 5000),
    gaps=st.lists(st.integers(1, 900), max_size=50),
    suffix=st.sampled_from(["mp4", "mkv"]),
    every=st.integers(1, 25),
    range_frames=st.integers(1, 30),
)
def test_any_timing_sampling_and_range_size_give_the_right_frames(
    tmp_path_factory, start, gaps, suffix, every, range_frames
):
    times = list(accumulate(gaps, initial=start))
    video = write_clip(tmp_path_factory.mktemp("clip") / f"clip.{suffix}", times)
    found = [
        (moment.frame, number_of(pixels), moment.session_seconds)
        for moment, pixels in frames_of(video, every, range_frames)
    ]
    assert found == [(n, n, (time - start) / 1000) for n, time in enumerate(times)][::every]


def test_frames_that_an_edit_list_hides_stay_hidden(tmp_path):
    video = write_clip(tmp_path / "trimmed.mp4", [time - 400 for time in TIMES])
    frames = frames_of(video)
    assert [number_of(pixels) for _, pixels in frames] == list(range(4, 45))
    assert (frames[0][0].frame, frames[0][0].session_seconds) == (0, 0)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_metadata_is_applied(tmp_path, degrees, mirrored):
    plain = write_clip(tmp_path / "plain.mp4", TIMES[:12])
    turned = write_clip(tmp_path / "turned.mp4", TIMES[:12], display=(degrees, mirrored))
    session = seal(turned, tmp_path / "session")
    expected = np.rot90(plainly_decoded(plain)[11], degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.array_equal(frames_of(session)[11][1], expected)
    media = summary_of(session)["media"]
    assert (media["height"], media["width"], 3) == expected.shape


def test_the_public_clips_give_their_documented_frames_and_times(data, tmp_path):
    folder = data / "formats/video"
    joined = tmp_path / "joined.mp4"
    joined.write_bytes(b"".join((folder / "fmp4" / n).read_bytes() for n in ["init.mp4", "1.m4s"]))
    for video, frames, last in [
        (folder / "bottle-detection.mp4", 1189, 456192 / 11456),
        (folder / "car-detection.mp4", 377, 752000 / 25000),
        (joined, 60, (183000 - 6000) / 90000),
    ]:
        with open_recording(video, tmp_path) as (_, epoch):
            times = [m.session_seconds for each in plan_ranges(epoch) for m in each.wanted]
        assert times == pytest.approx(np.linspace(0, last, frames))
    assert_same_pictures(frames_of(joined), joined)


@pytest.mark.parametrize(
    ("name", "muxer"), [("a.mp4", {}), ("b.mp4", {"movflags": "faststart"}), ("c.mkv", {})]
)
def test_half_a_file_is_refused_and_nothing_is_published(tmp_path, name, muxer):
    video = write_clip(tmp_path / name, range(0, 20000, 100), options=OPEN_GOP, muxer=muxer)
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    with pytest.raises(InvalidInput, match=f"VIDEO_UNDECODABLE.*{name}"):
        seal(video, tmp_path / "session")
    assert list(tmp_path.iterdir()) == [video]


@pytest.mark.parametrize("content", [b"", b"words", b"ffconcat version 1.0\nfile other.mp4\n"])
def test_what_is_no_video_is_refused(tmp_path, content):
    write_clip(tmp_path / "other.mp4", TIMES[:3])
    (tmp_path / "clip.mp4").write_bytes(content)
    with pytest.raises(InvalidInput, match=r"VIDEO_UNDECODABLE.*clip\.mp4"):
        seal(tmp_path / "clip.mp4", tmp_path / "session")


def test_sealing_overwrites_nothing(tmp_path):
    video = write_clip(tmp_path / "clip.mp4", TIMES[:3])
    (tmp_path / "session").mkdir()
    session = seal(video, tmp_path / "session")
    with pytest.raises(UsageError, match="OUTPUT_EXISTS"):
        seal(video, session)


def test_a_session_may_be_sealed_into_the_current_directory(tmp_path, monkeypatch):
    video = write_clip(tmp_path / "clip.mp4", TIMES[:3])
    (tmp_path / "session").mkdir()
    monkeypatch.chdir(tmp_path / "session")
    seal(video, Path())
    assert len(frames_of(tmp_path / "session")) == 3


def test_a_title_need_not_be_utf_8(tmp_path):
    video = write_clip(tmp_path / "clip.mp4", TIMES[:3])
    assert b"VideoHandler" in video.read_bytes()
    video.write_bytes(video.read_bytes().replace(b"VideoHandler", b"Kamera T\xfcr 2"))
    assert len(frames_of(video)) == 3


def test_a_frame_of_too_many_pixels_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("clearline.video.contract.MAX_IMAGE_PIXELS", 128 * 64 - 1)
    with pytest.raises(InvalidInput, match=r"VIDEO_TOO_LARGE.*clip\.mp4.*over 8,191 pixels"):
        seal(write_clip(tmp_path / "clip.mp4", TIMES[:3]), tmp_path / "session")


@pytest.mark.parametrize("limit", ["MAX_SEGMENT_BYTES", "MAX_GROUP_FRAMES"])
def test_a_video_whose_keyframes_are_too_far_apart_is_encoded_again(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"clearline.video.remux.{limit}", 10)
    session = seal(write_clip(tmp_path / "clip.mp4", TIMES[:12]), tmp_path / "session")
    assert summary_of(session)["reencoded"]
    assert [number_of(pixels) for _, pixels in frames_of(session)] == list(range(12))
