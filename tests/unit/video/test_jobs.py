import hashlib
import json
import os
import shutil
import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearline.errors import InvalidInput, UsageError
from clearline.video.epoch import Epoch
from clearline.video.jobs import open_job, open_recording, prepare_camera_job
from clearline.video.ranges import decode_range, plan_ranges
from clearline.video.seal import seal
from tests.support.clips import write_clip

EPOCH = "camera/main/epoch-1"
FILES = ["summary.json", "index.jsonl", "init.mp4", "segments/000002.m4s"]


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sealed")
    return seal(write_clip(folder / "clip.mp4"), folder / "session")


@pytest.fixture
def session(sealed, tmp_path):
    return shutil.copytree(sealed, tmp_path / "session")


def content(data):
    return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reseal(session, **summary_changes):
    """Bring every digest up to date, as a faulty recorder would."""
    epoch = session / EPOCH
    parts = [path.read_bytes() for path in sorted(epoch.glob("segments/*"))]
    lines = [json.dumps({"sequence": n, "content": content(p)}) for n, p in enumerate(parts, 1)]
    index = "\r\n".join(lines).encode()
    (epoch / "index.jsonl").write_bytes(index)
    init = (epoch / "init.mp4").read_bytes()
    stream = content(init + b"".join(parts))
    digests = {"index": content(index), "init": content(init), "stream": stream}
    edit(epoch / "summary.json", **digests | {"segments": len(parts)} | summary_changes)
    summary = content((epoch / "summary.json").read_bytes())
    edit(session / "session.json", epochs=[{"source_id": "main", "epoch": 1, "summary": summary}])


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def assert_refused(session, message):
    jobs = session.parent / "jobs"
    with pytest.raises(InvalidInput, match=message):
        prepare_camera_job(session, jobs)
    assert not list(jobs.glob("*"))


def test_a_job_is_a_copy_named_by_the_canonical_json_of_its_input(session, tmp_path):
    before = snapshot(session)
    directory = prepare_camera_job(session, tmp_path / "jobs")
    job = json.loads((directory / "job.json").read_text())
    canonical = json.dumps(job["input"], sort_keys=True, separators=(",", ":")).encode()
    assert job["input_sha256"] == hashlib.sha256(canonical).hexdigest()
    assert directory.name == job["job_id"] == f"job-{job['input_sha256'][:24]}"
    assert b"/" not in canonical
    assert snapshot(directory / "input" / EPOCH) == snapshot(session / EPOCH)
    assert snapshot(session) == before


def test_the_same_video_is_the_same_job_wherever_it_lies(session, sealed, tmp_path):
    renamed = shutil.copy(sealed.parent / "clip.mp4", tmp_path / "renamed.mp4")
    first = prepare_camera_job(session, tmp_path / "jobs")
    assert prepare_camera_job(seal(renamed, tmp_path / "other"), tmp_path / "jobs") == first
    assert list((tmp_path / "jobs").iterdir()) == [first]


@pytest.mark.parametrize("harm", [flip_a_byte, lambda path: path.unlink()])
@pytest.mark.parametrize("name", FILES)
def test_a_changed_or_missing_file_of_a_session_is_named(session, name, harm):
    harm(session / EPOCH / name)
    assert_refused(session, name)


@pytest.mark.parametrize("name", ["job.json", *(f"input/{EPOCH}/{name}" for name in FILES)])
def test_a_changed_file_of_a_job_is_named(session, tmp_path, name):
    job = prepare_camera_job(session, tmp_path / "jobs")
    flip_a_byte(job / name)
    with pytest.raises(InvalidInput, match=name):
        open_job(job)
    with pytest.raises(InvalidInput, match=name):
        prepare_camera_job(session, tmp_path / "jobs")


def test_swapped_segments_are_refused_even_with_fresh_digests(session):
    second, third = (session / EPOCH / f"segments/00000{n}.m4s" for n in (2, 3))
    held = second.read_bytes()
    third.replace(second)
    third.write_bytes(held)
    assert_refused(session, r"INPUT_CHANGED.*000002\.m4s")
    reseal(session)
    assert_refused(session, r"TIMELINE_BROKEN.*000002\.m4s")


def test_a_gap_of_one_tick_in_the_decode_timeline_is_refused(session):
    path = session / EPOCH / "segments/000003.m4s"
    data = bytearray(path.read_bytes())
    data[data.index(b"tfdt") + 15] ^= 1
    path.write_bytes(data)
    reseal(session)
    assert_refused(session, r"000003\.m4s: the decode timeline jumps")


def test_a_segment_that_is_cut_short_is_refused(session):
    path = session / EPOCH / "segments/000002.m4s"
    path.write_bytes(path.read_bytes()[:-9])
    reseal(session)
    assert_refused(session, r"000002\.m4s: a box is cut short")


def test_an_unlisted_segment_is_refused(session):
    (session / EPOCH / "segments/000099.m4s").touch()
    assert_refused(session, r"000099\.m4s")


@pytest.mark.parametrize(
    "change",
    [
        {"schema": "other/v2"},
        {"source_id": "rear"},
        {"epoch": 2},
        {"durability": "none"},
        {"session_start_ns": 5},
        {"host_start_ns": 10**400, "session_start_ns": 10**400},
        {"segments": 2},
        {"stream": content(b"")},
    ],
)
def test_a_summary_that_says_something_untrue_is_refused(session, change):
    reseal(session, **change)
    assert_refused(session, f"summary.json.*{next(iter(change))}")


def test_session_time_counts_from_the_clock_origin(session, tmp_path):
    reseal(session, host_start_ns=9_500_000_000, session_start_ns=2_500_000_000)
    edit(session / "session.json", clock_origin_ns=7_000_000_000)
    recording = open_job(prepare_camera_job(session, tmp_path / "jobs"))
    first = next(plan_ranges(recording.epoch))
    assert [moment.session_seconds for moment in first.wanted[:2]] == [2.5, 2.6]


def test_an_unsealed_session_is_refused(session):
    edit(session / "session.json", sealed=False)
    assert_refused(session, "SESSION_NOT_SEALED")


def test_one_of_several_epochs_must_be_chosen(session, tmp_path):
    [entry] = json.loads((session / "session.json").read_text())["epochs"]
    edit(session / "session.json", epochs=[entry, entry | {"epoch": 2}])
    with pytest.raises(UsageError, match="--source main --epoch 2"):
        prepare_camera_job(session, tmp_path / "jobs")
    assert prepare_camera_job(session, tmp_path / "jobs", epoch=1).is_dir()


def test_another_job_under_the_same_id_is_refused(session, tmp_path):
    directory = prepare_camera_job(session, tmp_path / "jobs")
    other = seal(write_clip(tmp_path / "other.mp4", [0, 100]), tmp_path / "other")
    shutil.rmtree(directory)
    prepare_camera_job(other, tmp_path / "jobs").rename(directory)
    with pytest.raises(InvalidInput, match="JOB_COLLISION"):
        prepare_camera_job(session, tmp_path / "jobs")


def test_a_copy_that_goes_wrong_is_not_published(session, monkeypatch):
    files = Epoch.files
    monkeypatch.setattr(Epoch, "files", lambda self: list(files(self))[:-1])
    assert_refused(session, r"INPUT_MISSING.*\.m4s")


def box(kind, *parts):
    body = b"".join(parts)
    return struct.pack(">I4s", 8 + len(body), kind) + body


def fragment(frames, start=0):
    """Frames of one tick that have no bytes."""
    header = box(b"tfhd", struct.pack(">III", 0x8, 1, 1))
    time = box(b"tfdt", struct.pack(">IQ", 1 << 24, start))
    return box(b"moof", box(b"traf", header, time, box(b"trun", struct.pack(">II", 0, frames))))


def hide_keyframe(segment):
    data = bytearray(segment.read_bytes())
    data[data.index(b"trun") + 17] |= 1  # in the first frame's flags
    segment.write_bytes(data)


def frames_in(session):
    with open_recording(session, session) as (_, epoch):
        return sum(1 for each in plan_ranges(epoch) for _ in decode_range(each))


@pytest.mark.parametrize(
    ("segment", "cause"),
    [
        (fragment(2**32 - 1) + box(b"mdat", bytes(2**20)), "VIDEO_TOO_LARGE.*100,000 frames"),
        (fragment(2**32 - 1), "TIMELINE_BROKEN.*more frames than it has bytes"),
        (fragment(0), "TIMELINE_BROKEN.*no frame"),
        (fragment(1, start=2**63), "TIMELINE_BROKEN.*out of range"),
        (box(b"moof"), "TIMELINE_BROKEN.*0 traf boxes"),
    ],
    ids=["billions", "bare billions", "none", "late", "hollow"],
)
def test_a_segment_that_declares_the_impossible_is_refused(session, segment, cause):
    (session / EPOCH / "segments/000001.m4s").write_bytes(segment)
    reseal(session)
    assert_refused(session, cause)


@pytest.mark.parametrize(("name", "mib"), [("session.json", 64), (f"{EPOCH}/{FILES[3]}", 128)])
def test_a_huge_file_is_refused_unread(session, name, mib):
    os.truncate(session / name, 2**36)
    assert_refused(session, f"VIDEO_TOO_LARGE.*{name}: it is over {mib} MiB")


def test_too_many_bytes_between_keyframes_are_refused(session, monkeypatch):
    segments = sorted((session / EPOCH).glob("segments/*"))
    size = max(path.stat().st_size for path in segments)
    monkeypatch.setattr("clearline.video.epoch.MAX_SEGMENT_BYTES", size)
    for path in segments[1:]:
        hide_keyframe(path)
    reseal(session)
    assert_refused(session, "VIDEO_TOO_LARGE.*without a keyframe")


@pytest.mark.parametrize("width", [1, 128], ids=["understated", "stated"])
def test_a_sessions_frames_have_a_limit_whatever_it_says_of_them(session, monkeypatch, width):
    monkeypatch.setattr("clearline.video.contract.MAX_IMAGE_PIXELS", 128 * 64 - 1)
    media = json.loads((session / EPOCH / "summary.json").read_text())["media"]
    reseal(session, media=media | {"width": width})
    with pytest.raises(InvalidInput, match=r"VIDEO_TOO_LARGE.*over 8,191 pixels"):
        frames_in(session)


def test_a_track_name_need_not_be_utf_8(session):
    init = session / EPOCH / "init.mp4"
    assert b"VideoHandler" in init.read_bytes()
    init.write_bytes(init.read_bytes().replace(b"VideoHandler", b"Kamera T\xfcr 2"))
    reseal(session)
    assert frames_in(session) == 45


@given(name=st.sampled_from(FILES[2:]), place=st.integers(0, 699), junk=st.binary(max_size=4))
def test_a_session_with_damaged_boxes_gives_every_frame_or_is_refused(
    sealed, tmp_path_factory, name, place, junk
):
    session = shutil.copytree(sealed, tmp_path_factory.mktemp("damaged") / "session")
    with (session / EPOCH / name).open("r+b") as file:
        file.seek(place if name == "init.mp4" else place % 240)
        file.write(junk)
    reseal(session)
    with suppress(InvalidInput):
        assert frames_in(session) == 45


def test_a_box_may_state_its_size_in_64_bits(session):
    path = session / EPOCH / FILES[3]
    path.write_bytes(path.read_bytes() + struct.pack(">I4sQ", 1, b"free", 16))
    reseal(session)
    assert frames_in(session) == 45


def test_a_stream_must_start_with_a_keyframe(session):
    hide_keyframe(session / EPOCH / "segments/000001.m4s")
    reseal(session)
    assert_refused(session, "TIMELINE_BROKEN.*does not start with a keyframe")
