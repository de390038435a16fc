"""A root or an archive that is not as it should be."""

import asyncio
import os
import shutil
import subprocess
import threading
from types import SimpleNamespace

import pytest

from clearline.errors import ClearlineError
from clearline.messages import Assignment, FileWork
from clearline.sources import content, reading
from clearline.sources.reading import Reader
from tests.support.desk import tree


def judged(desk):
    desk.drop("a.png", b"one")
    desk.walk()
    desk.judge()


@pytest.mark.parametrize("stand_in", [False, True])
def test_a_root_that_goes_away_forgets_nothing(new_desk, tmp_path, stand_in):
    desk = new_desk(completion={"onSuccess": "retainInPlace"})
    judged(desk)
    desk.settle()
    desk.spool.rename(tmp_path / "away")
    if stand_in:
        desk.spool.mkdir()
    desk.restart()
    desk.walk(after_secs=100)
    assert str(desk.spool) in desk.worker.health().unreachable
    assert desk.spool.exists() == stand_in
    (tmp_path / "away").replace(desk.spool)
    desk.activate("2")
    desk.drain()
    assert (desk.worker.health().unreachable, desk.result_count()) == (None, 1)


def test_a_root_that_goes_during_an_order_is_not_taken_for_an_empty_one(desk, tmp_path):
    judged(desk)
    desk.spool.rename(tmp_path / "away")
    with pytest.raises(ClearlineError, match="ROOT_UNREACHABLE"):
        desk.settle()
    (tmp_path / "away").rename(desk.spool)
    desk.drain()
    assert list(tree(desk.done)) == ["a.png", "a.png.done", "a.png.inference.json"]


def test_a_new_root_with_files_in_it_is_accepted(desk, tmp_path):
    judged(desk)
    desk.spool.rename(tmp_path / "away")
    desk.drop("b.png", b"two")
    desk.drain()
    assert tree(desk.done)["b.png"] == b"two"


def test_a_root_that_another_process_has_locked_is_left_alone(desk):
    if not shutil.which("flock"):
        pytest.skip("util-linux's flock is not installed")
    desk.drop("a.png", b"one")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["flock", desk.spool, "-c", "echo; cat"], **pipes) as other:
        other.stdout.readline()
        desk.walk()
        assert "another site" in desk.worker.health().unreachable and desk.paths() == []
    desk.walk()
    assert desk.paths() == ["a.png"]


def test_an_unwritable_archive_pauses_intake_until_it_is_mended(desk):
    judged(desk)
    desk.done.write_bytes(b"in the way")
    assert len(desk.settle()) == 1
    desk.drop("b.png", b"two")
    desk.walk()
    assert f"cannot write in {desk.done}" in desk.worker.health().unwritable
    assert desk.paths() == ["a.png"]
    desk.done.unlink()
    desk.drain()
    assert (tree(desk.spool), len(tree(desk.done))) == ({}, 6)


def test_intake_resumes_when_a_reload_replaces_an_unwritable_archive(desk):
    judged(desk)
    desk.done.write_bytes(b"in the way")
    desk.settle()
    desk.activate(archiveDir="spare")
    desk.worker.assign(Assignment(desk.route, True, None), desk.discovery)
    assert len(desk.settle()) == 1
    desk.drop("b.png", b"two")
    desk.walk()
    assert desk.paths() == ["a.png", "b.png"]


def test_a_cell_is_told_why_a_file_cannot_be_read(tmp_path):
    (tmp_path / "good").write_bytes(b"one")
    (tmp_path / "link").symlink_to("good")
    os.mkfifo(tmp_path / "pipe")
    files = [FileWork(name, 3, "") for name in (b"good", b"link", b"pipe", b"gone")]
    good, *bad = asyncio.run(Reader(10).read(tmp_path, [*files, FileWork(b"good", 1 << 40, "")]))
    assert good == b"one"
    codes = ["INPUT_CHANGED", "INPUT_CHANGED", "INPUT_MISSING", "IMAGE_TOO_LARGE"]
    assert [failure.code for failure in bad] == codes


def test_a_read_that_hangs_fails_only_its_own_root(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(content, "read", lambda path, _: b"/hung/" not in path or released.wait())

    async def read_both():
        reader, files = Reader(0.2), [FileWork(b"a.png", 3, "")]
        return [await reader.read(tmp_path / root, files) for root in ("hung", "hung", "sound")]

    try:
        [first], [second], [sound] = asyncio.run(read_both())
    finally:
        released.set()
    assert (first.code, second.code, sound) == ("ROOT_UNREACHABLE", "ROOT_UNREACHABLE", True)


def test_a_slow_root_gives_a_part_of_the_batch(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def slowly(*_):
        clock.now += 4
        return b"one"

    monkeypatch.setattr(reading, "time", clock)
    monkeypatch.setattr(content, "read", slowly)
    contents = asyncio.run(Reader(10).read(tmp_path, [FileWork(b"a.png", 3, "")] * 5))
    assert contents[:3] == [b"one"] * 3
    assert [failure.code for failure in contents[3:]] == ["ROOT_UNREACHABLE"] * 2
