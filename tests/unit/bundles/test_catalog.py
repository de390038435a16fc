import json
import os

import pytest

from clearline.bundles.catalog import read_catalog
from clearline.site.config import ModelSources, Secret, Signing
from tests.support.archives import digest_of, refused
from tests.support.cli import clearline
from tests.support.servers import Reply, web_server


def index_of(packed, *changes):
    digest = digest_of(packed.read_bytes())
    listing = {"id": "colours", "version": "1.0", "uri": packed.name, "digest": digest}
    return json.dumps(
        {"schemaVersion": 1, "bundles": [listing | each for each in changes]}
    ).encode()


def install(index, into, sources=None, signing=None, credentials=None):
    catalog = read_catalog(str(index), sources or ModelSources(), credentials)
    return catalog.install(catalog.find("colours"), into, signing or Signing())


def test_a_user_lists_and_installs_over_https(https, trusting, packed, tmp_path):
    https.replies["/zoo/index.json"] = Reply(index_of(packed, {"description": "Tells colours"}))
    https.replies["/zoo/colours.tar"] = Reply(packed.read_bytes())
    index, env = (
        f"{https.url}/zoo/index.json",
        os.environ | {"SSL_CERT_FILE": str(trusting.ca_file)},
    )
    assert "Tells colours" in clearline("bundle", "catalog", index, env=env).stdout
    done = clearline("bundle", "install", index, "colours@1.0", "--into", tmp_path / "new", env=env)
    [installed] = (tmp_path / "new").iterdir()
    assert done.stdout == f"{installed}\n"
    assert installed.read_bytes() == packed.read_bytes()


@pytest.mark.parametrize("uri", ["colours.tar", "draft"])
def test_a_local_index_may_list_an_archive_or_a_directory(packed, tmp_path, uri):
    (tmp_path / "index.json").write_bytes(b"\xef\xbb\xbf" + index_of(packed, {"uri": uri}))
    for _ in range(2):
        assert install(tmp_path / "index.json", tmp_path).read_bytes() == packed.read_bytes()


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ([{"digest": digest_of(b"")}], "DIGEST_MISMATCH"),
        ([{"version": "2.0"}], "MANIFEST_MISMATCH"),
        ([{"version": "../../up"}], "CATALOG_INVALID"),
        ([{"id": "other"}], "BUNDLE_NOT_LISTED"),
        ([{}, {"version": "2.0"}], "BUNDLE_AMBIGUOUS"),
        ([{"uri": "absent.tar"}], "BUNDLE_NOT_FOUND"),
    ],
)
def test_nothing_is_installed_unless_it_is_what_the_index_says(packed, tmp_path, changes, code):
    (tmp_path / "index.json").write_bytes(index_of(packed, *changes))
    with refused(code):
        install(tmp_path / "index.json", tmp_path / "new")
    assert not list(tmp_path.glob("new/*"))


def test_installing_obeys_the_signing_policy(packed, tmp_path):
    (tmp_path / "index.json").write_bytes(index_of(packed, {}))
    with refused("SIGNATURE_MISSING"):
        install(tmp_path / "index.json", tmp_path / "new", signing=Signing(required=True))


def test_a_remote_index_cannot_name_a_local_file(https, trusting, packed, tmp_path):
    https.replies["/index.json"] = Reply(index_of(packed, {"uri": packed.as_uri()}))
    with refused("CATALOG_INVALID"):
        install(f"{https.url}/index.json", tmp_path / "new", trusting)


def test_an_indexs_credentials_do_not_follow_it_elsewhere(
    https, authority, trusting, packed, tmp_path, monkeypatch
):
    monkeypatch.setenv("ZOO", '{"bearerToken": "t"}')
    with web_server(authority) as mirror:
        https.replies["/index.json"] = Reply(index_of(packed, {"uri": f"{mirror.url}/m"}))
        mirror.replies["/m"] = Reply(packed.read_bytes())
        install(f"{https.url}/index.json", tmp_path, trusting, credentials=Secret(env="ZOO"))
    sent = [headers["Authorization"] for _, headers in https.requests + mirror.requests]
    assert sent == ["Bearer t", None]
