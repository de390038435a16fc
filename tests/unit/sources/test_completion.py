"""Where an image, its companions and its evidence end up."""

import json
import os

import pytest

from tests.support.desk import EVIDENCE, assert_evidence_is_true, camera_record, sha256, tree

RETAIN = {"onSuccess": "retainInPlace"}
GROUP = ["day/a.png", "day/a.png.done", "day/a.png" + EVIDENCE, "day/a.png.json"]


def drop_group(desk, data):
    desk.drop("day/a.png.json", camera_record(data, "cap").encode(), marker=False)
    desk.drop("day/a.png", data)


def suffixed(data, extension=".png"):
    return f"a.{sha256(data)[:12]}{extension}"


@pytest.mark.parametrize("publish", [False, True])
@pytest.mark.parametrize(
    ("data", "completion", "place", "state"),
    [
        (b"good", {}, "done", "COMPLETED"),
        (b"good", RETAIN, "spool", "COMPLETED"),
        (b"good", {"onSuccess": "delete"}, None, "COMPLETED"),
        (b"good", {"onSuccess": "quarantine"}, "failed", "COMPLETED"),
        (b"bad", {}, "failed", "QUARANTINED"),
        (b"bad", {"failedDir": None}, "spool", "INPUT_INVALID"),
        (b"bad", {"onInvalidInput": "delete"}, None, "INPUT_INVALID"),
    ],
)
def test_each_action_takes_the_companions_along(new_desk, data, completion, place, state, publish):
    desk = new_desk(completion=completion)
    drop_group(desk, data)
    desk.walk()
    desk.judge(publish=publish)
    if publish:
        desk.settle()
        assert list(tree(desk.spool)) == GROUP
    desk.drain()
    assert [job.state for job in desk.jobs()] == [state]
    for folder in (desk.spool, desk.done, desk.failed):
        assert list(tree(folder)) == (GROUP if folder.name == place else [])
        assert_evidence_is_true(folder)


def test_an_archive_on_another_filesystem_gets_the_bytes_and_the_times(new_desk, other_filesystem):
    desk, data = new_desk(completion={"archiveDir": str(other_filesystem)}), os.urandom(3 << 20)
    drop_group(desk, data)
    os.utime(desk.spool / "day/a.png", (1000, 1000))
    desk.drain()
    assert (list(tree(other_filesystem)), tree(desk.spool)) == (GROUP, {})
    assert (other_filesystem / "day/a.png").stat().st_mtime == 1000
    assert_evidence_is_true(other_filesystem)


def test_a_file_that_only_looks_like_a_companion_stays(desk):
    desk.drop("a.png.json", b'{"operator": "notes"}', marker=False)
    desk.drop("a.png", b"one")
    desk.drop("b.png", b"two")
    (desk.spool / "b.png.json").symlink_to("a.png.json")
    desk.drain()
    assert list(tree(desk.spool)) == ["a.png.json", "b.png.json"]


def test_the_sidecar_of_the_next_capture_stays_even_if_the_bytes_are_alike(new_desk):
    desk = new_desk("cameraSidecar")
    desk.capture("a.png", b"one", "first")
    desk.walk()
    desk.judge()
    (desk.spool / "a.png.json").write_text(camera_record(b"one", "second"))
    desk.settle()
    desk.drop("a.png", b"one", marker=False)
    desk.drain()
    assert [job.source.capture_id for job in desk.jobs()] == ["first", "second"]


def test_the_same_image_again_drains_with_no_second_inference(desk):
    desk.drop("a.png", b"one")
    desk.drain()
    archived = tree(desk.done)
    desk.drop("a.png", b"one")
    desk.drain()
    assert (tree(desk.spool), tree(desk.done), desk.result_count()) == ({}, archived, 1)


def test_a_collision_renames_the_image_and_its_companions_together(desk):
    for data in (b"one", b"two"):
        desk.drop("a.png", data)
        desk.drain()
    names = [n + suffix for n in ("a.png", suffixed(b"two")) for suffix in ("", ".done", EVIDENCE)]
    assert list(tree(desk.done)) == sorted(names)
    assert desk.jobs()[1].location == bytes(desk.done / suffixed(b"two"))
    assert_evidence_is_true(desk.done)


@pytest.mark.parametrize("taken", ["a.png", "a.png.done", "a.png" + EVIDENCE, "a.png/inside"])
def test_a_strangers_file_in_the_archive_is_never_touched(desk, taken):
    (desk.done / taken).parent.mkdir(parents=True)
    (desk.done / taken).write_bytes(b"a stranger's")
    (desk.done / suffixed(b"one")).write_bytes(b"a stranger's")
    desk.drop("a.png", b"one")
    desk.drain()
    files = tree(desk.done)
    assert files[taken] == files[suffixed(b"one")] == b"a stranger's"
    assert files[f"a.{desk.jobs()[0].inference_id}.png"] == b"one"


def test_a_collision_that_may_not_rename_leaves_the_image_with_its_evidence(new_desk):
    desk = new_desk(completion={"onCollision": "fail"})
    desk.done.mkdir()
    (desk.done / "a.png").write_bytes(b"a stranger's")
    desk.drop("a.png", b"one")
    desk.drop("b.png", b"two")
    desk.walk()
    desk.judge()
    [error] = desk.settle()
    assert error.startswith("COLLISION")
    assert list(tree(desk.spool)) == ["a.png", "a.png.done", "a.png" + EVIDENCE]
    (desk.done / "a.png").unlink()
    desk.drain()
    assert (tree(desk.spool), len(tree(desk.done)), desk.result_count()) == ({}, 6, 2)


def test_evidence_of_an_earlier_version_steps_aside_before_the_next_is_judged(new_desk):
    desk = new_desk(completion=RETAIN)
    desk.drop("a.png", b"one")
    desk.drain()
    first = tree(desk.spool)["a.png" + EVIDENCE]
    desk.drop("a.png", b"three", marker=False)
    desk.walk()
    assert "a.png" + EVIDENCE not in tree(desk.spool)
    desk.drop("a.png", b"three")
    desk.drain()
    assert tree(desk.spool)[f"a.png.{desk.jobs()[0].inference_id}{EVIDENCE}"] == first
    assert "a.png" + EVIDENCE in tree(desk.spool)
    assert_evidence_is_true(desk.spool)


def test_under_a_new_model_the_plain_name_is_the_newer_evidence(desk):
    for model in "12":
        desk.activate(model)
        desk.drop("a.png", b"one")
        desk.drain()
    first, second = (job.inference_id for job in desk.jobs())
    sidecars = {n: json.loads(d)["inferenceId"] for n, d in tree(desk.done).items() if "json" in n}
    assert sidecars == {f"a.png.{first}{EVIDENCE}": first, "a.png" + EVIDENCE: second}


@pytest.mark.parametrize("forged", [False, True])
def test_a_sidecar_that_the_ledger_does_not_know_is_left_and_named(new_desk, forged):
    desk = new_desk(completion=RETAIN)
    desk.drop("a.png", b"one")
    desk.walk()
    desk.judge()
    claim = {"inferenceId": desk.jobs()[0].inference_id, "writtenAtMs": 1}
    stranger = json.dumps(claim).encode() if forged else b"\xff notes"
    sidecar = desk.drop("a.png" + EVIDENCE, stranger, marker=False)
    [error] = desk.settle()
    assert error.startswith("SIDECAR_COLLISION") and sidecar.read_bytes() == stranger
    sidecar.unlink()
    desk.drain()
    assert_evidence_is_true(desk.spool)


@pytest.mark.parametrize("completion", [{}, RETAIN], ids=["archive", "retain"])
@pytest.mark.parametrize("length", [213, 214, 240, 241, 250])
def test_a_name_near_the_limit_is_still_judged_and_keeps_its_evidence(new_desk, completion, length):
    desk, name = new_desk(completion=completion), "é" * 100 + "x" * (length - 204) + ".png"
    for data in (b"one", b"three"):
        desk.drop(name, data)
        desk.drain()
    files = tree(desk.spool) | tree(desk.done)
    assert [job.state for job in desk.jobs()] == ["COMPLETED"] * 2
    assert sum(name.endswith(EVIDENCE) for name in files) == 2
    assert b"three" in files.values() and (completion or b"one" in files.values())
    assert_evidence_is_true(desk.spool, desk.done)


@pytest.mark.parametrize("length", [240, 241])
def test_a_result_names_its_evidence_however_long_the_name(new_desk, length):
    desk = new_desk(completion=RETAIN)
    desk.drop("x" * (length - 4) + ".png", b"one")
    desk.drain()
    artifacts = desk.artifacts
    assert sha256((desk.spool / artifacts.local_relative_path).read_bytes()) == artifacts.sha256


def test_a_name_that_is_not_utf8_is_kept_as_bytes_and_shown_encoded(desk):
    name = os.fsdecode(b"caf\xe9 \xc3\xa9.png")
    desk.drop(name, b"one")
    desk.drain()
    assert desk.paths() == ["caf%E9 é.png"]
    assert list(tree(desk.done)) == [name, name + ".done", name + EVIDENCE]


def test_an_image_that_its_writer_still_has_open_is_not_moved(desk):
    image = desk.drop("a.png", b"one")
    desk.walk()
    desk.judge()
    with image.open("ab"):
        [error] = desk.settle()
    assert error.startswith("FILE_IN_USE") and image.read_bytes() == b"one"
    desk.drain()
    assert (tree(desk.spool), desk.result_count()) == ({}, 1)


def test_no_sidecar_is_written_if_the_route_wants_none(new_desk):
    desk = new_desk(outputs={"writeResultSidecar": False})
    desk.drop("a.png", b"one")
    desk.drain()
    assert list(tree(desk.done)) == ["a.png", "a.png.done"]
