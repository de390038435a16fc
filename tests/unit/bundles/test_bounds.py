"""Past each stated limit of a manifest, its rules or an index, the refusal names the cause."""

import json
import os
import socket
import tarfile
from functools import reduce

import pytest

from clearline.bundles import archive, fetch
from clearline.bundles.catalog import read_catalog
from clearline.bundles.manifest.model import describe
from clearline.site.config import ModelSources
from tests.support.archives import digest_of, edit_manifest, entry, member, refused, write_tar
from tests.support.graphs import colour_bundle

ALWAYS = {"path": "$.family", "op": "exists"}
SAMPLE = {"input": "in.bin", "expected": "out.json"}


def ports(count=1, name="p", axes=1):
    return [{"name": f"{name}{n}", "dtype": "float32", "shape": [1] * axes} for n in range(count)]


def nested(levels):
    return {"pass": reduce(lambda inner, _: {"all": [inner]}, range(levels), ALWAYS)}


PAST_THE_LIMIT = [
    ("files", {f"f{n}": "0" * 64 for n in range(1001)}, "<= 1000"),
    ("inputs", ports(17), "<= 16"),
    ("outputs", ports(17), "<= 16"),
    ("outputs", ports(axes=9), "<= 8"),
    ("outputs", ports(name="p" * 256), "<= 256"),
    ("familyParams", {"labels": ["a"] * 1001}, "<= 1000"),
    ("familyParams", {"numClasses": 10**12}, "<= 1000"),
    ("familyParams", {"labels": ["a" * 257]}, "<= 256"),
    ("warmup", [SAMPLE] * 17, "<= 16"),
    ("measuredDeviceMiB", {f"g{n}": {"steadyMiB": 1} for n in range(33)}, "<= 32"),
    ("compatibilityKeys", {f"k{n}": "v" for n in range(33)}, "<= 32"),
    ("modelId", "m" * 129, "<= 128"),
    ("version", "1" * 65, "<= 64"),
    ("maxResultItems", 1001, "<= 1000"),
    ("provenance", {"publisher": "p", "notes": "n" * 2049}, "<= 2048"),
    ("decisionRules", {"pass": ALWAYS | {"path": "$" + ".a" * 256}}, "2 to 512 characters"),
    ("decisionRules", nested(33), "nested too deeply"),
]


@pytest.mark.parametrize(("key", "value", "limit"), PAST_THE_LIMIT, ids=range(len(PAST_THE_LIMIT)))
def test_a_manifest_past_a_limit_is_refused_by_its_key(draft, key, value, limit):
    edit_manifest(draft, **{key: value})
    with refused("MANIFEST_INVALID", limit) as caught:
        describe(draft, "sha256:test")
    assert key in caught.value.message


def test_rules_may_nest_up_to_their_limit(draft):
    edit_manifest(draft, decisionRules=nested(32))
    assert describe(draft, "sha256:test").facts.rules.condition.all


def test_a_huge_warmup_file_is_refused(tmp_path):
    for name in SAMPLE.values():
        (tmp_path / name).touch()
    model = describe(colour_bundle(tmp_path, warmup=[SAMPLE]), "sha256:test")
    os.truncate(tmp_path / "in.bin", 1 << 40)
    with refused("MANIFEST_INVALID", "in.bin is larger than 64 MiB"):
        model.goldens()


@pytest.mark.parametrize(
    ("name", "limit"),
    [("manifest.json", "4 MiB"), ("manifest.sig", "4 MiB"), ("model.onnx", "4 GiB")],
)
def test_a_directory_with_a_huge_file_is_refused_unread(cache, draft, name, limit):
    (draft / name).touch()
    os.truncate(draft / name, 1 << 40)
    with refused("ARCHIVE_LIMIT", limit):
        cache.stage(entry(draft))


def test_a_huge_archive_is_refused_before_it_is_copied(cache, packed):
    os.truncate(packed, 1 << 40)
    with refused("ARCHIVE_LIMIT", "8,256 MiB"):
        cache.stage(entry(packed))


def test_all_headers_together_are_limited(tmp_path):
    wordy = member("a", type=tarfile.DIRTYPE, pax_headers={"comment": "x" * 8000})
    with refused("ARCHIVE_LIMIT", "headers"):
        archive.check_limits(write_tar(tmp_path / "big.tar", {}, *[wordy] * 4200))


def test_an_index_past_a_limit_is_refused(tmp_path):
    with refused("ARCHIVE_LIMIT", "16 MiB"):
        read_catalog("/dev/zero", ModelSources())
    listing = {"id": "a" * 121, "version": "1", "uri": "a.tar", "digest": digest_of(b"")}
    (tmp_path / "index.json").write_text(json.dumps({"schemaVersion": 1, "bundles": [listing]}))
    with refused("CATALOG_INVALID", "<= 120"):
        read_catalog(str(tmp_path / "index.json"), ModelSources())


def test_a_silent_server_is_given_up_on(no_proxy, monkeypatch):
    monkeypatch.setattr(fetch, "TIMEOUT_SECS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute, refused("DOWNLOAD_FAILED", "timed out"):
        read_catalog(f"https://127.0.0.1:{mute.getsockname()[1]}/index.json", ModelSources())
