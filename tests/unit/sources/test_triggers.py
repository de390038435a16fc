"""Images that are handed over, or named, rather than found."""

import os
import shutil

import pytest

from clearline.messages import Claim, Trigger
from tests.support.desk import EVIDENCE, assert_evidence_is_true, sha256, tree

PNG = b"\x89PNG\r\n\x1a\n one"
STAGED = f"{sha256(PNG)[:2]}/{sha256(PNG)}.png"
RETAIN = {"onSuccess": "retainInPlace"}


@pytest.fixture
def desk(new_desk):
    return new_desk("trigger", source={"fileRoot": "spool"})


def offer(desk, *images):
    answers = [desk.worker.offer(Trigger(image, "asked")) for image in images]
    desk.work()
    return [each.exception(0).code if each.exception(0) else each.result() for each in answers]


def reference(desk, name, data=PNG):
    desk.drop(name, data, marker=False)
    return Claim(name, len(data), sha256(data).upper())


def finish(desk):
    desk.judge()
    while not all(job.ended_ms for job in desk.jobs()):
        assert desk.settle() == []


def test_an_inline_image_is_staged_under_its_digest_and_judged_once(new_desk):
    desk = new_desk("trigger", completion=RETAIN)
    first, twin = offer(desk, PNG, PNG)
    finish(desk)
    assert offer(desk, PNG) == [first] == [twin]
    finish(desk)
    [job] = desk.jobs()
    source = job.source
    assert (source.kind, source.relative_path, source.correlation_id) == ("inline", STAGED, "asked")
    assert (list(tree(desk.route.root)), desk.result_count()) == ([STAGED, STAGED + EVIDENCE], 1)


def test_a_producers_file_gets_evidence_and_is_never_moved(desk):
    offer(desk, reference(desk, "day/a.png"))
    finish(desk)
    assert list(tree(desk.spool)) == list(tree(desk.done)) == ["day/a.png", "day/a.png" + EVIDENCE]
    assert tree(desk.route.root) == {}


def test_a_producer_may_rewrite_or_delete_its_file_once_it_is_accepted(desk):
    offer(desk, reference(desk, "a.png"), reference(desk, "day/b.png", b"other"))
    offer(desk, reference(desk, "a.png", b"two"))
    shutil.rmtree(desk.spool / "day")
    finish(desk)
    assert [job.state for job in desk.jobs()] == ["COMPLETED"] * 3
    assert {PNG, b"two", b"other"} < set(tree(desk.done).values())
    assert not (desk.spool / "day").exists()
    assert_evidence_is_true(desk.spool, desk.done)


def test_a_producer_that_reuses_a_name_never_finds_the_last_images_evidence(desk):
    [first] = offer(desk, reference(desk, "a.png"))
    finish(desk)
    offer(desk, reference(desk, "a.png"))
    assert list(tree(desk.spool)) == ["a.png", "a.png" + EVIDENCE]
    offer(desk, reference(desk, "a.png", b"two"))
    assert list(tree(desk.spool)) == ["a.png", f"a.png.{first}{EVIDENCE}"]


@pytest.mark.parametrize("action", ["archive", "delete", "retainInPlace"])
def test_a_staged_file_stays_until_no_job_needs_it(new_desk, action):
    desk = new_desk("trigger", source={"fileRoot": "spool"}, completion={"onSuccess": action})
    offer(desk, PNG, reference(desk, "a.png"))
    desk.judge()
    offer(desk, reference(desk, "b.png"))
    assert desk.settle() == desk.settle() == []
    finish(desk)
    assert [job.state for job in desk.jobs()] == ["COMPLETED"] * 3
    assert (STAGED in tree(desk.route.root)) == (action == "retainInPlace")
    assert list(tree(desk.done).values()).count(PNG) == (3 if action == "archive" else 0)
    assert_evidence_is_true(desk.spool, desk.done, desk.route.root)


def test_a_reference_is_refused_with_its_reason_and_its_neighbour_is_not(desk, tmp_path):
    good = reference(desk, "day/a.png")
    (tmp_path / "out.png").write_bytes(PNG)
    (desk.spool / "outside").symlink_to(tmp_path)
    (desk.spool / "link.png").symlink_to("day/a.png")
    os.mkfifo(desk.spool / "pipe.png")
    with (desk.spool / "huge.png").open("wb") as sparse:
        sparse.truncate(1 << 32)
    reasons = {
        str(tmp_path / "out.png"): "ABSOLUTE_PATH",
        "day/../../../out.png": "PATH_ESCAPE",
        "outside/out.png": "PATH_ESCAPE",
        "link.png": "SYMLINK",
        "pipe.png": "NOT_REGULAR_FILE",
        "day": "DIRECTORY",
        "b.png": "MISSING",
        "x" * 300: "MISSING",
        "a\0.png": "MALFORMED_RELATIVE_PATH",
        "x/" * 600: "MALFORMED_RELATIVE_PATH",
        "huge.png": "IMAGE_TOO_LARGE",
    }
    claims = [Claim(path, good.bytes, good.sha256) for path in reasons]
    claims += [Claim("day/a.png", 1, good.sha256), Claim("day/a.png", good.bytes, "0" * 64)]
    *refused, accepted = offer(desk, *claims, good)
    assert refused == [*reasons.values(), "SIZE_MISMATCH", "DIGEST_MISMATCH"]
    assert [job.inference_id for job in desk.jobs()] == [accepted]
    assert list(tree(desk.route.root)) == [STAGED]


def test_a_reference_needs_a_file_root(new_desk):
    desk = new_desk("trigger")
    assert offer(desk, reference(desk, "a.png")) == ["NO_FILE_ROOT"]


def test_staging_that_is_damaged_or_removed_is_made_again(desk):
    offer(desk, PNG)
    (desk.route.root / STAGED).write_bytes(b"damaged")
    offer(desk, PNG)
    assert tree(desk.route.root) == {STAGED: PNG}
    shutil.rmtree(desk.route.root)
    offer(desk, PNG)
    assert tree(desk.route.root) == {STAGED: PNG}
