import hashlib
import json
import os
import shutil
import tarfile

import pytest

from clearline.bundles.pack import pack
from tests.support.archives import digest_of, edit_manifest, entry, files_in, refused
from tests.support.cli import clearline


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_times_modes_and_the_manifests_spelling_do_not_change_a_pack(draft, tmp_path, name):
    first = pack(draft, tmp_path / name)
    other = shutil.copytree(draft, tmp_path / "dépôt 2")
    os.utime(other / "model.onnx", (5, 5))
    (other / "model.onnx").chmod(0o700)
    backwards = dict(reversed(json.loads((draft / "manifest.json").read_bytes()).items()))
    text = json.dumps(backwards, indent=4)
    (other / "manifest.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert pack(other, tmp_path / f"b{name}") == first == digest_of((tmp_path / name).read_bytes())


def test_a_pack_lists_its_files_in_order_and_leaves_the_directory_alone(draft, tmp_path):
    (draft / "docs").mkdir()
    (draft / "docs/notes.txt").write_text("notes")
    before = files_in(draft)
    pack(draft, tmp_path / "a.tar")
    files = files_in(tmp_path / "a.tar")
    assert list(files) == ["manifest.json", "docs/notes.txt", "model.onnx"]
    hashes = {name: hashlib.sha256(files[name]).hexdigest() for name in list(files)[1:]}
    assert json.loads(files["manifest.json"])["files"] == hashes
    with tarfile.open(tmp_path / "a.tar") as tar:
        assert {(each.mode, each.mtime, each.uid, each.gid) for each in tar} == {(0o644, 0, 0, 0)}
    assert files_in(draft) == before


@pytest.mark.parametrize("keys", [{}, {"files": None}, {"files": {}}])
def test_a_directory_has_the_digest_of_its_pack(cache, draft, keys):
    edit_manifest(draft, **keys)
    digest = pack(draft, draft / "inside.tar")
    for uri in (draft, draft / "manifest.json", draft.as_uri(), draft / "inside.tar"):
        assert cache.stage(entry(uri)).facts.digest == digest


def test_the_output_hidden_files_and_private_keys_stay_out(draft, packed):
    for name in (".DS_Store", "release.key", "old.tgz"):
        (draft / name).write_text("private")
    for _ in range(2):
        assert pack(draft, draft / "out.bundle") == digest_of(packed.read_bytes())


def test_a_link_is_packed_as_its_file_and_a_pipe_is_refused(draft, packed, tmp_path):
    (draft / "model.onnx").rename(tmp_path / "real.onnx")
    (draft / "model.onnx").symlink_to(tmp_path / "real.onnx")
    assert pack(draft, tmp_path / "a.tar") == digest_of(packed.read_bytes())
    os.mkfifo(draft / "pipe")
    with refused("ARCHIVE_UNSAFE_MEMBER", "pipe"):
        pack(draft, tmp_path / "b.tar")


def test_only_packing_replaces_a_wrong_hash(cache, draft, packed, tmp_path):
    edit_manifest(draft, files={"model.onnx": "0" * 64})
    with refused("FILE_DIGEST_MISMATCH", "model.onnx"):
        cache.stage(entry(draft))
    assert pack(draft, tmp_path / "a.tar") == digest_of(packed.read_bytes())


def test_a_declared_path_that_leaves_the_directory_is_refused(cache, draft, packed):
    edit_manifest(draft, files={"model.onnx": "0" * 64, f"../{packed.name}": "0" * 64})
    with refused("MANIFEST_INVALID"):
        cache.stage(entry(draft))


def test_a_file_whose_name_a_manifest_cannot_hold_is_named(draft, tmp_path):
    (draft / "lisez moi é.txt").touch()
    with refused("MANIFEST_INVALID", "'lisez moi é.txt' cannot be declared"):
        pack(draft, tmp_path / "a.tar")


def test_a_key_written_twice_is_refused_rather_than_chosen(draft, tmp_path):
    manifest = draft / "manifest.json"
    manifest.write_text(manifest.read_text().replace("{", '{"version": "9",', 1))
    with refused("MANIFEST_INVALID", "version"):
        pack(draft, tmp_path / "a.tar")


@pytest.mark.parametrize(
    ("data", "cause"), [("{}".encode("utf-16"), "save it as UTF-8"), (b"", "not valid JSON")]
)
def test_a_manifest_that_cannot_be_read_says_why(draft, tmp_path, data, cause):
    (draft / "manifest.json").write_bytes(data)
    with refused("MANIFEST_INVALID", cause):
        pack(draft, tmp_path / "a.tar")


def test_a_pack_that_staging_would_refuse_as_a_bomb_is_not_written(draft, tmp_path):
    (draft / "zeros.bin").write_bytes(bytes(2 << 20))
    with refused("ARCHIVE_LIMIT", "do not compress"):
        pack(draft, tmp_path / "a.tgz")
    assert [path.name for path in tmp_path.iterdir()] == ["draft"]


def test_a_directory_is_never_replaced_by_a_pack(draft):
    with refused("OUTPUT_EXISTS", "is a directory"):
        pack(draft, draft, replace=True)


def test_of_a_bundle_json_directory_only_the_declared_files_are_packed(cache, data, tmp_path):
    digest = pack(data / "espdl", tmp_path / "a.tar")
    files = files_in(tmp_path / "a.tar")
    assert list(files) == ["bundle.json", "pedestrian_detect_pico_s8_v1.espdl"]
    assert files["bundle.json"] == (data / "espdl/bundle.json").read_bytes()
    model = cache.stage(entry(data / "espdl/bundle.json"))
    assert model.facts.digest == digest
    assert model.graph.is_file() and model.graph.is_relative_to(cache.root / "derived")


def test_the_command_prints_only_the_digest_and_overwrites_only_when_told(draft, tmp_path):
    output = tmp_path / "a.tar"
    output.write_text("precious")
    assert "--force" in clearline("bundle", "pack", draft, "-o", output, expect=2).stderr
    assert output.read_text() == "precious"
    done = clearline("bundle", "pack", draft, "-o", output, "--force")
    assert done.stdout == digest_of(output.read_bytes()) + "\n"
