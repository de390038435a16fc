"""Which files of a spool become jobs, and when."""

import os
import shutil
import socket
import time

import pytest

from clearline.errors import InvalidInput
from clearline.messages import Claim
from clearline.sources import content
from tests.support.desk import camera_record, sha256, tree
from tests.support.waiting import eventually

RETAIN = {"onSuccess": "retainInPlace"}
CAMERA = {"camera": {"instance": "cam-01"}}


def tick():
    """Let the clock that stamps files move on, however coarse it is."""
    time.sleep(0.02)


def test_an_image_waits_for_its_marker(desk):
    desk.drop("a.png", b"one", marker=False)
    desk.walk(after_secs=100)
    assert desk.paths() == []
    (desk.spool / "a.png.done").touch()
    desk.walk()
    [job] = desk.jobs()
    assert (job.source.relative_path, job.source.sha256) == ("a.png", sha256(b"one"))


def test_a_marker_proves_only_one_version_even_across_a_restart(new_desk):
    desk = new_desk(completion=RETAIN)
    desk.drop("a.png", b"one")
    desk.drain()
    tick()
    desk.drop("a.png", b"half", marker=False)
    desk.drain()
    desk.restart()
    desk.drain()
    assert len(desk.jobs()) == 1
    desk.drop("a.png", b"half and half")
    desk.drain()
    assert [job.source.bytes for job in desk.jobs()] == [3, 13]


def test_a_marker_that_came_first_does_not_prove_half_a_copy(desk):
    (desk.spool / "a.png.done").touch()
    with (desk.spool / "a.png").open("wb", buffering=0) as copy:
        desk.walk()
        tick()
        copy.write(b"half")
        desk.walk(after_secs=0.9)
        copy.write(b" and half")
    desk.walk(after_secs=0.9)
    assert desk.paths() == [] and desk.worker.health().searching
    desk.drain()
    assert [job.source.bytes for job in desk.jobs()] == [13]
    assert tree(desk.spool) == {}


def test_an_empty_file_with_a_marker_is_a_job_too(desk):
    desk.drop("a.png", b"")
    desk.drain()
    assert desk.paths() == ["a.png"]


def test_stability_waits_until_the_file_has_stood_still(new_desk):
    desk = new_desk("stability")
    desk.drop("a.png", b"half", marker=False)
    desk.drop("gone.png", b"gone", marker=False)
    desk.walk()
    desk.now += 4
    desk.drop("a.png", b"half and half", marker=False)
    (desk.spool / "gone.png").unlink()
    desk.walk()
    desk.walk(after_secs=4.9)
    assert desk.paths() == []
    desk.now += 0.2
    desk.work()
    assert [job.source.bytes for job in desk.jobs()] == [13]
    assert desk.worker._spool.prover.waiting() == 0


def test_the_sample_captures_are_admitted_with_their_provenance(new_desk, data):
    desk = new_desk("cameraSidecar")
    shutil.copytree(
        data / "bus/spool", desk.spool, dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    desk.drain()
    assert len(desk.jobs()) == 2
    for job in desk.jobs():
        assert job.source.relative_path.endswith(f"{job.source.capture_id}.png")
        assert job.source.camera_id == "cam-01" and job.source.captured_at_ms
    assert tree(data / "bus/spool").items() < tree(desk.done).items()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace(", ", ",\r\n  ").encode() + b"\r\n",
        lambda text: text.replace(sha256(b"one"), sha256(b"one").upper()).encode(),
    ],
)
def test_a_camera_sidecar_is_read_as_people_save_it(new_desk, save):
    desk = new_desk("cameraSidecar")
    record = camera_record(b"one", "prüfung 1", timestamps={"persistedAt": "1970-01-01T00:00:02Z"})
    (desk.spool / "a.png.json").write_bytes(save(record))
    desk.drop("a.png", b"one", marker=False)
    desk.drain()
    [job] = desk.jobs()
    assert (job.source.capture_id, job.source.captured_at_ms) == ("prüfung 1", 2000)
    assert tree(desk.spool) == {}


@pytest.mark.parametrize(
    ("sidecar", "reason"),
    [
        (b"", "SIDECAR_INVALID"),
        (b"{}", "SIDECAR_INVALID"),
        (b"[" * 5000, "SIDECAR_INVALID"),
        (camera_record(b"one", "c").encode("utf-16"), "SIDECAR_INVALID"),
        (camera_record(b"one", "c" * 129).encode(), "SIDECAR_INVALID"),
        (b" " * 2**20 + camera_record(b"one", "c").encode(), "SIDECAR_INVALID"),
        (camera_record(b"four", "c").encode(), "SIZE_MISMATCH"),
        (camera_record(b"two", "c").encode(), "DIGEST_MISMATCH"),
    ],
    ids=range(8),
)
def test_a_wrong_camera_sidecar_is_refused_once_and_can_be_mended(new_desk, sidecar, reason):
    desk = new_desk("cameraSidecar")
    (desk.spool / "a.png.json").write_bytes(sidecar)
    desk.drop("a.png", b"one", marker=False)
    desk.walk()
    desk.walk()
    assert (desk.paths(), desk.reasons()) == ([], [("a.png", reason)])
    (desk.spool / "a.png.json").write_text(camera_record(b"one", "c"))
    desk.walk()
    assert desk.paths() == ["a.png"]


def test_only_a_claim_that_the_file_bears_out_proves_it_under_camera_status(new_desk, tmp_path):
    desk = new_desk("cameraStatus", source=CAMERA)
    desk.drop("day/a.png", b"one")
    desk.drop("a.txt", b"one")
    (tmp_path / "out.png").write_bytes(b"one")
    (desk.spool / "outside").symlink_to(tmp_path)
    (desk.spool / "inside").symlink_to("day")
    desk.walk(after_secs=100)
    reasons = {
        "/day/a.png": "ABSOLUTE_PATH",
        "C:\\a.png": "ABSOLUTE_PATH",
        "../../out.png": "PATH_ESCAPE",
        "outside/out.png": "PATH_ESCAPE",
        "inside/a.png": "SYMLINK",
        "day": "DIRECTORY",
        "b.png": "MISSING",
        "a.txt": "NOT_INCLUDED",
        "./": "MALFORMED_RELATIVE_PATH",
    }
    assert desk.worker.accept([Claim(p, 3, sha256(b"one")) for p in reasons]) == [*reasons.values()]
    wrong = [Claim("day/a.png", 4, sha256(b"one")), Claim("day/a.png", 3, sha256(b"two"))]
    assert desk.worker.accept(wrong) == ["SIZE_MISMATCH", "DIGEST_MISMATCH"]
    assert desk.paths() == []
    spellings = [" .\\day//a.png", "spool/day/a.png"]
    assert desk.worker.accept([Claim(p, 3, sha256(b"one")) for p in spellings]) == [None, None]
    assert desk.paths() == ["day/a.png"]


def test_whatever_is_no_plain_file_is_refused_once_and_stops_nothing(desk, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/b.png").write_bytes(b"outside")
    monkeypatch.chdir(desk.spool)
    os.symlink(tmp_path / "elsewhere/b.png", "link.png")
    os.symlink("nowhere", "dangling.png")
    os.symlink(tmp_path / "elsewhere", "folder")
    for number in range(20):
        os.symlink(f"loop{number}", f"loop{number}")
    os.mkfifo("pipe.png")
    with socket.socket(socket.AF_UNIX) as unix:
        unix.bind("socket.png")
    for name in ("link", "dangling", "pipe", "socket", "folder/b"):
        (desk.spool / f"{name}.png.done").touch()
    deep = "/".join(["d" * 250] * 5) + ".png"
    desk.drop(deep[:-10] + ".png", b"deep")
    desk.drop("folder.png/good.png", b"good")
    desk.drain()
    desk.walk()
    assert desk.paths() == ["folder.png/good.png"]
    assert desk.reasons() == [
        ("dangling.png", "SYMLINK"),
        (deep[:-10] + ".png", "PATH_TOO_LONG"),
        ("folder", "SYMLINK"),
        ("link.png", "SYMLINK"),
        ("pipe.png", "NOT_REGULAR_FILE"),
        ("socket.png", "NOT_REGULAR_FILE"),
    ]


def test_a_device_is_never_read():
    with pytest.raises(InvalidInput, match="DEVICE_FILE"):
        content.read(b"/dev/zero", 1)


def test_a_watched_folder_that_becomes_a_link_leads_nowhere(desk, tmp_path):
    (desk.spool / "day").mkdir()
    desk.walk()
    (desk.spool / "day").rename(tmp_path / "outside")
    (desk.spool / "day").symlink_to(tmp_path / "outside")
    desk.drop("day/a.png", b"one")
    eventually(lambda: desk.work() or ("day/a.png", "PATH_ESCAPE") in desk.reasons(), 10)
    assert desk.paths() == []


def test_globs_ignore_case_and_exclude_wins(new_desk):
    desk = new_desk(source={"exclude": ["**/thumbs/**", "*_tmp.*"]})
    wanted = ["A.JPG", "b.webp", "new\nline.Tiff", "x/[1]/c.bmp"]
    for name in [*wanted, "x/Thumbs/d.png", "e_TMP.png", "notes.txt", "._A.JPG", ".trash/f.png"]:
        desk.drop(name, name.encode())
    desk.walk()
    assert desk.paths() == wanted


def test_metadata_is_never_input_whatever_the_globs_say(new_desk):
    desk = new_desk("stability", source={"include": ["**", "**/.*"]}, completion=RETAIN)
    for name in ["a.raw", "a.raw.json", ".camera-adapter-1.image.partial", ".clearline-1.partial"]:
        desk.drop(name, b"one", marker=False)
    desk.drain()
    desk.drain()
    assert desk.paths() == ["a.raw"]


def test_a_file_that_changes_while_it_is_hashed_is_not_admitted_as_it_was(desk, monkeypatch):
    image, real_hash = desk.drop("a.png", b"one"), content._hash

    def hash_under_a_writer(*arguments):
        monkeypatch.undo()
        digest = real_hash(*arguments)
        desk.drop(image.name, b"three")
        return digest

    monkeypatch.setattr(content, "_hash", hash_under_a_writer)
    desk.drain()
    assert [job.source.sha256 for job in desk.jobs()] == [sha256(b"three")]


def test_a_walk_after_a_restart_reads_no_file_that_was_judged(new_desk, monkeypatch):
    desk = new_desk(completion=RETAIN)
    for number in range(300):
        desk.drop(f"{number % 3}/{number}.png", b"%d" % number)
    desk.drain()
    desk.restart()
    monkeypatch.setattr(content, "_hash", lambda *_: pytest.fail("a file was hashed"))
    desk.walk()
    assert desk.result_count() == len(desk.jobs()) == 300


@pytest.mark.filterwarnings("ignore:Callback with id")
def test_notifications_find_new_files_and_folders_with_no_walk(desk):
    desk.walk()
    desk.drop("new/deep/a.png", b"one")
    eventually(lambda: desk.work() or desk.paths(), 10)
    (desk.spool / "new").rename(desk.spool / "renamed")
    eventually(lambda: desk.work() or len(desk.paths()) == 2, 10)
    desk.drop("renamed/deep/b.png", b"two")
    eventually(lambda: desk.work() or "renamed/deep/b.png" in desk.paths(), 10)
    assert desk.worker.health().walks == 1


@pytest.mark.parametrize(("discovery", "secs"), [({}, 60), ({"rescanSecs": 5}, 5)])
def test_the_periodic_walk_finds_what_no_notification_announced(new_desk, discovery, secs):
    desk = new_desk(discovery=discovery)
    desk.walk()
    desk.worker._notifications.close()
    desk.drop("a.png", b"one")
    desk.now += secs - 1
    desk.work()
    assert desk.paths() == []
    desk.now += 2
    desk.work()
    assert desk.paths() == ["a.png"]


def test_a_walk_follows_lost_notifications_once_they_have_calmed(new_desk):
    desk = new_desk(discovery={"debounceMs": 2000})
    desk.walk()
    desk.worker._notifications.close()
    desk.drop("a.png", b"one")
    desk.worker._notifications.on_events_lost()
    desk.now += 1.9
    desk.work()
    assert desk.paths() == []
    desk.now += 0.2
    desk.work()
    assert desk.paths() == ["a.png"]


def test_a_route_may_choose_its_marker(new_desk):
    desk = new_desk(source={"readiness": {"mode": "marker", "markerSuffix": ".ok"}})
    desk.drop("a.png", b"one")
    desk.drain()
    assert desk.paths() == []
    desk.drop("a.png.ok", b"", marker=False)
    desk.drain()
    assert list(tree(desk.done)) == ["a.png", "a.png.inference.json", "a.png.ok"]
    assert list(tree(desk.spool)) == ["a.png.done"]


def test_of_a_huge_file_only_the_start_is_hashed(desk, monkeypatch):
    monkeypatch.setattr(content, "MAX_HASHED_BYTES", 4)
    desk.drop("a.png", b"four and more")
    desk.walk()
    [job] = desk.jobs()
    assert (job.source.bytes, job.source.sha256) == (13, sha256(b"four"))


def test_a_file_that_was_missing_for_its_job_is_judged_on_its_return(desk, tmp_path):
    desk.drop("day/a.png", b"one")
    desk.walk()
    (desk.spool / "day").rename(tmp_path / "away")
    desk.judge()
    desk.settle()
    (tmp_path / "away").rename(desk.spool / "day")
    desk.restart()
    desk.drain()
    assert [job.state for job in desk.jobs()] == ["COMPLETED"]
    assert tree(desk.done)["day/a.png"] == b"one"
