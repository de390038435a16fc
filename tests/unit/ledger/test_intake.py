"""What makes two arrivals one job."""

import base64
import hashlib
import os

import pytest

from clearline.ledger import intake, outbox
from clearline.messages import Admission, Capture, Known
from tests.support.desk import Desk, sha256

RULES = {"pass": {"path": "$.family", "op": "exists"}}
DIGEST = "sha256:" + "1" * 64


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path, completion={"onSuccess": "retainInPlace"})
    yield desk
    desk.close()


def admit(desk, path="a.png", data=b"one", capture=None, settling=()):
    source = Capture(capture).source("spool", path, len(data), sha256(data))
    admission = Admission(path.encode(), Known("stat", sha256(data), None), source)
    return intake.admit(desk.db, desk.generation, admission, 1, settling)


def by_the_formula(*parts):
    hashed = hashlib.blake2b("|".join(parts).encode(), digest_size=16).digest()
    return base64.b32encode(hashed).decode().rstrip("=").lower()


def content_id(path, data, *more):
    return by_the_formula("2", "line", path, sha256(data), DIGEST, *more)


def test_an_id_follows_from_the_capture_or_else_from_the_path_and_bytes(desk):
    assert admit(desk, capture="cap").inference_id == by_the_formula("1", "line", "cap", DIGEST)
    assert admit(desk, "büro/1.png").inference_id == content_id("büro/1.png", b"one")


def test_a_routes_own_rules_are_part_of_the_id(tmp_path):
    desk = Desk(tmp_path, decisionRules=RULES)
    expected = content_id("a.png", b"one", desk.generation.own_rules_digest)
    assert admit(desk).inference_id == expected != content_id("a.png", b"one")


def test_a_walk_a_hint_and_a_sweep_of_one_file_are_one_job(desk):
    arrivals = [admit(desk, capture="cap"), admit(desk, capture="cap"), admit(desk)]
    assert [each.new for each in arrivals] == [True, False, False]
    assert len(desk.jobs()) == 1


def test_other_bytes_at_the_same_path_are_a_new_job(desk):
    assert [admit(desk, data=data).new for data in (b"one", b"two", b"one")] == [True, True, False]


def test_a_capture_id_seen_with_other_bytes_is_flagged_under_the_second_key(desk):
    admit(desk, capture="cap")
    again = admit(desk, "b.png", b"two", "cap")
    assert again.capture_reused and again.inference_id == content_id("b.png", b"two")
    assert not admit(desk, "b.png", b"two", "cap").new


def test_a_copy_of_a_capture_under_another_name_is_judged_for_itself(desk):
    admit(desk, capture="cap")
    copy = admit(desk, "copy.png", capture="cap")
    assert copy.new and not copy.capture_reused


def test_a_file_that_is_only_touched_keeps_its_job_under_a_new_model(desk):
    first = admit(desk)
    desk.activate("2")
    assert admit(desk).job == first.job
    intake.forget_files(desk.db, "line", [b"a.png"])
    assert admit(desk).new


def test_a_file_that_is_being_completed_must_be_offered_again(desk):
    assert admit(desk, settling={admit(desk).job}) is None


@pytest.mark.parametrize("capture", [None, "cap"])
def test_a_job_that_never_saw_its_image_runs_again_when_that_returns(desk, capture):
    admit(desk, capture=capture)
    desk.judge()
    desk.settle()
    assert [(job.state, job.error_code) for job in desk.jobs()] == [
        ("INPUT_INVALID", "INPUT_MISSING")
    ]
    admit(desk)
    assert [job.state for job in desk.jobs()] == ["READY"]


def test_the_outbox_says_when_an_image_arrived_whatever_date_its_writer_gave_it(desk):
    os.utime(image := desk.drop("a.png", b"one"), (0, 0))
    desk.walk()
    desk.judge(publish=True)
    desk.settle()
    (row,) = outbox.pending(desk.db, 1)
    assert row.arrived_ms == image.stat().st_ctime_ns // 10**6


@pytest.mark.parametrize("capture", [None, "cap"])
def test_an_unseen_image_that_returns_to_a_new_model_gets_that_models_id(desk, capture):
    admit(desk, capture=capture)
    desk.judge()
    desk.settle()
    desk.activate("2")

    returned = admit(desk)

    subject = ("1", "line", capture) if capture else ("2", "line", "a.png", sha256(b"one"))
    assert returned.inference_id == by_the_formula(*subject, "sha256:" + "2" * 64)
    assert [job.state for job in desk.jobs()] == ["INPUT_INVALID", "READY"]
