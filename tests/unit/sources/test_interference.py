"""A crash, a failing disk or a writer, before each single call that settling makes to the disk."""

import errno
import itertools
import os
import random
import shutil
import threading
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from clearline import files
from clearline.errors import ClearlineError
from clearline.sources import content
from tests.support.desk import EVIDENCE, assert_evidence_is_true, sha256, tree

WRITES = ["open", "write", "fsync", "unlink", "mkdir", "link", "_renameat2"]
READS = ["lstat", "access", "read"]


class Crash(BaseException):
    pass


def crash():
    raise Crash


def disk_error():
    raise OSError(errno.EIO, "Input/output error")


@contextmanager
def before_call(number, event, calls):
    """Gives a list that says whether settling got that far."""
    count, happened, ours = itertools.count(), [], threading.get_ident()

    def intercepted(real, *arguments, **options):
        if threading.get_ident() == ours and next(count) == number:
            happened.append(True)
            event()
        return real(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, suppress(Crash):
        for name in calls:
            module = files if name == "_renameat2" else os
            patch.setattr(module, name, partial(intercepted, getattr(module, name)))
        yield happened


def rewrite_in_place(desk, data):
    desk.drop("a.png", data)


def rewrite_by_rename(desk, data):
    desk.drop("next.tmp", data, marker=False).replace(desk.spool / "a.png")
    (desk.spool / "a.png.done").write_bytes(b"")


def first_image(desk):
    desk.capture("a.png", b"one", "cap")
    desk.drop("a.png", b"one")
    desk.drop("day/b.png", b"bad")


def name_taken(desk):
    desk.drop("a.png", b"earlier")
    desk.drain()
    first_image(desk)


def same_bytes_from_another_capture(desk):
    desk.capture("a.png", b"one", "earlier")
    desk.drop("a.png", b"one")
    desk.drain()
    desk.activate("2")
    first_image(desk)


def judged_by_another_model(desk):
    first_image(desk)
    desk.drain()
    desk.activate("2")
    first_image(desk)


def everything(desk):
    folders = (desk.spool, desk.route.completion.archive_dir, desk.failed)
    ends = [(job.state, job.location and os.path.basename(job.location)) for job in desk.jobs()]
    return [tree(folder) for folder in folders], ends


@pytest.mark.parametrize("event", [crash, disk_error])
@pytest.mark.parametrize(
    ("story", "action", "publish", "far"),
    [
        (first_image, "archive", False, False),
        (first_image, "archive", True, True),
        (first_image, "delete", True, False),
        (first_image, "retainInPlace", False, False),
        (name_taken, "archive", False, False),
        (name_taken, "retainInPlace", False, False),
        (same_bytes_from_another_capture, "archive", False, False),
        (judged_by_another_model, "archive", True, False),
    ],
)
def test_settling_cut_at_any_step_and_repeated_ends_the_same(
    new_desk, request, story, action, publish, far, event
):
    archive = request.getfixturevalue("other_filesystem") / "done" if far else None

    def run(number):
        if archive:
            shutil.rmtree(archive, ignore_errors=True)
        desk = new_desk(completion={"onSuccess": action, "archiveDir": str(archive or "done")})
        story(desk)
        desk.walk()
        desk.judge(publish=publish)
        with before_call(number, event, WRITES) as happened:
            desk.settle()
            desk.confirm()
            desk.settle()
        desk.restart()
        desk.drain()
        return happened, everything(desk)

    _, undisturbed = run(-1)
    for number in itertools.count():
        happened, end = run(number)
        assert end == undisturbed, f"cut before call {number}"
        if not happened:
            break
    assert number > 5


@pytest.mark.parametrize("rewrite", [rewrite_in_place, rewrite_by_rename])
@pytest.mark.parametrize(
    ("action", "publish"),
    [("archive", False), ("archive", True), ("delete", False), ("retainInPlace", False)],
)
def test_an_image_rewritten_at_any_step_is_judged_and_lies_by_its_own_evidence(
    new_desk, rewrite, action, publish
):
    for number in itertools.count():
        desk = new_desk(completion={"onSuccess": action})
        desk.drop("a.png", b"one")
        desk.walk()
        desk.judge(publish=publish)
        with before_call(number, partial(rewrite, desk, b"two"), WRITES + READS) as happened:
            desk.settle()
            desk.confirm()
            desk.settle()
        if not happened:
            break
        desk.drain()
        judged = [(job.source.sha256, job.state) for job in desk.jobs()]
        assert judged == [(sha256(data), "COMPLETED") for data in (b"one", b"two")], number
        assert_evidence_is_true(desk.spool, desk.done)
        kept = tree(desk.spool if action == "retainInPlace" else desk.done)
        if action != "delete":
            assert b"two" in kept.values(), number
            assert sum(name.endswith(EVIDENCE) for name in kept) == 2, number
    assert number > 5


def test_a_writer_that_no_lease_reveals_is_caught_by_what_it_writes(desk, monkeypatch):
    monkeypatch.setattr(content, "_has_a_writer", lambda _: False)
    image = desk.drop("a.png", b"one")
    desk.walk()
    desk.judge()
    with (
        image.open("ab", buffering=0) as writer,
        before_call(0, lambda: writer.write(b" more"), ["fsync"]),
    ):
        [error] = desk.settle()
    assert error.startswith("FILE_IN_USE") and image.read_bytes() == b"one more"
    desk.drop("a.png", b"one more")
    desk.drain()
    assert tree(desk.done)["a.png"] == b"one more"
    assert_evidence_is_true(desk.spool, desk.done)


@pytest.mark.parametrize("seed", [*range(100), 409, 555, 715, 1487])
def test_no_order_of_writes_crashes_and_steps_loses_the_last_version(new_desk, seed):
    chance, retained = random.Random(seed), seed % 4 == 0
    desk = new_desk(completion={"onSuccess": "retainInPlace" if retained else "archive"})
    written = []

    def write():
        written.append(b"version %d" % chance.randrange(6))  # so that versions return
        chance.choice([rewrite_in_place, rewrite_by_rename])(desk, written[-1])

    def settle_under(event):
        calls = WRITES + READS if event is write else WRITES
        with before_call(chance.randrange(30), event, calls), suppress(ClearlineError):
            desk.settle()
        if event is crash:
            desk.restart()

    write()
    steps = [
        write,
        desk.walk,
        desk.walk,
        desk.judge,
        partial(desk.judge, publish=True),
        desk.confirm,
    ]
    steps += [partial(settle_under, event) for event in (write, crash, disk_error)]
    for _ in range(80):
        chance.choice(steps)()
    desk.drain()
    assert_evidence_is_true(desk.spool, desk.done)
    kept = tree(desk.spool if retained else desk.done)
    assert any(data == written[-1] and name + EVIDENCE in kept for name, data in kept.items())
    assert retained or not [name for name in tree(desk.spool) if name.endswith(".png")]
