import gzip
import tarfile
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearline.bundles import archive
from clearline.errors import ModelError
from tests.support.archives import digest_of, entry, files_in, member, refused, write_tar


@pytest.mark.parametrize(
    "unsafe",
    [
        member("../outside"),
        member("a/../../outside"),
        member("/outside"),
        member("C:/outside"),
        member("a\\b"),
        member("x", pax_headers={"path": "a\0b"}),
        member("a" * 300),
        member("model.onnx"),
        member("./model.onnx"),
        member("model.onnx/below"),
        member(".", type=tarfile.DIRTYPE),
        member("..", type=tarfile.DIRTYPE),
        member("link", type=tarfile.SYMTYPE, linkname="model.onnx"),
        member("link", type=tarfile.LNKTYPE, linkname="model.onnx"),
        member("pipe", type=tarfile.FIFOTYPE),
        member("device", type=tarfile.CHRTYPE),
        member("holes", type=tarfile.GNUTYPE_SPARSE),
    ],
    ids=lambda each: each.name[:20],
)
def test_an_unsafe_member_is_refused_and_leaves_nothing(cache, draft, tmp_path, unsafe):
    path = write_tar(tmp_path / "bad.tar", files_in(draft), unsafe)
    with refused("ARCHIVE_UNSAFE_MEMBER"):
        cache.stage(entry(path))
    assert cache.digests() == []
    assert not [*tmp_path.rglob("outside"), *cache.root.glob("scratch/*")]


@pytest.mark.parametrize(
    ("extra", "saying"),
    [
        ([member(f"{n}", type=tarfile.DIRTYPE) for n in range(10_000)], "10,000 members"),
        ([member("huge", size=(4 << 30) + 1)], "4 GiB"),
        ([member("x", pax_headers={"comment": "9" * 100_000})], "headers"),
    ],
)
def test_an_archive_past_a_limit_is_refused(cache, draft, tmp_path, extra, saying):
    path = write_tar(tmp_path / "big.tar", files_in(draft), *extra)
    with refused("ARCHIVE_LIMIT", saying):
        cache.stage(entry(path))


def test_the_total_size_is_limited(tmp_path):
    with (tmp_path / "big.tar").open("wb") as file:
        for name in "abc":
            file.write(member(name, size=3 << 30).tobuf())
            file.seek(3 << 30, 1)
    with refused("ARCHIVE_LIMIT", "8 GiB"):
        archive.check_limits(tmp_path / "big.tar")


def test_a_compression_bomb_is_refused(cache, draft, tmp_path):
    files = files_in(draft) | {"zeros": bytes(2 << 20)}
    with refused("ARCHIVE_LIMIT", "100 times"):
        cache.stage(entry(write_tar(tmp_path / "bomb.tgz", files, mode="w:gz")))


def test_an_oversized_manifest_is_refused(cache, draft, tmp_path):
    files = files_in(draft)
    files["manifest.json"] += b" " * (4 << 20)
    with refused("ARCHIVE_LIMIT", "4 MiB"):
        cache.stage(entry(write_tar(tmp_path / "big.tar", files)))


def test_content_tells_the_compression_and_a_leading_dot_is_dropped(cache, draft, tmp_path):
    files = {f"./{name}": data for name, data in files_in(draft).items()}
    path = write_tar(tmp_path / "plain.tar", files, mode="w:gz")
    model = cache.stage(entry(path))
    assert model.facts.digest == digest_of(path.read_bytes())
    assert files_in(model.directory) == files_in(draft)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: b"not an archive" * 100,
        lambda data: data[:700],
        lambda data: gzip.compress(data)[:-20],
        lambda data: gzip.compress(data)[:-8] + bytes(8),
    ],
)
def test_a_damaged_archive_is_named_as_such(cache, packed, spoil):
    packed.write_bytes(spoil(packed.read_bytes()))
    with refused("ARCHIVE_INVALID"):
        cache.stage(entry(packed))


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"manifest.json": None}, "MANIFEST_MISSING"),
        ({"manifest.json": b"{}", "model.onnx": None}, "MANIFEST_INVALID"),
        ({"model.onnx": None, "extra": b""}, "FILE_MISSING"),
        ({"model.onnx": b"other", "extra": b""}, "FILE_DIGEST_MISMATCH"),
        ({"extra": b""}, "FILE_UNDECLARED"),
        ({}, "MANIFEST_MISMATCH"),
    ],
)
def test_the_first_failing_check_names_the_refusal(cache, draft, tmp_path, change, code):
    files = {name: data for name, data in (files_in(draft) | change).items() if data is not None}
    path = write_tar(tmp_path / "bad.tar", files)
    with refused("DIGEST_MISMATCH"):
        cache.stage(entry(path, version="2", digest=digest_of(b"")))
    with refused(code):
        cache.stage(entry(path, version="2"))
    assert cache.digests() == []


@given(st.lists(st.tuples(st.integers(0, 2047), st.integers(0, 255)), max_size=6))
def test_spoiled_headers_never_crash_or_write_elsewhere(tmp_path_factory, edits):
    folder = tmp_path_factory.mktemp("spoiled")
    data = bytearray(write_tar(folder / "a.tar", {"é/name": b"x", "b": b""}).read_bytes())
    for at, value in edits:
        data[at] = value
    for start in (0, 1024):  # a true checksum lets the damage reach the parser
        data[start + 148 : start + 156] = b" " * 8
        data[start + 148 : start + 155] = b"%06o\0" % sum(data[start : start + 512])
    (folder / "a.tar").write_bytes(data)
    with suppress(ModelError):
        archive.extract(folder / "a.tar", folder / "out")
    assert {path.name for path in folder.iterdir()} == {"a.tar", "out"}
