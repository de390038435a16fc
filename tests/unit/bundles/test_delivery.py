import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import boto3
import pytest
from msgspec.structs import replace

from clearline.bundles.fetch import download
from clearline.bundles.uris import check_uri, locate
from clearline.site.config import ModelSources, Secret
from tests.support.archives import digest_of, entry, refused
from tests.support.servers import Reply, redirect, s3_server, web_server

PREFIXES = ModelSources(
    allowed_uri_prefixes=("https://a.test/ok/", "https://b.test", "s3://bucket/ok/", "/srv/ok/")
)


@pytest.fixture
def body(packed):
    return packed.read_bytes()


@pytest.fixture
def secret(tmp_path):
    def write(**fields):
        (tmp_path / "credentials.json").write_text(json.dumps(fields))
        return Secret(file=tmp_path / "credentials.json")

    return write


@pytest.mark.parametrize(
    "uri",
    [
        *("HTTPS://A.test:443/no/../ok/m.tar?x=1", "https://b.test/m.tar", "s3://bucket/ok/m#1"),
        *("/srv/ok/./m.tar", "file:///srv/ok/my%20model"),
    ],
)
def test_an_address_under_a_prefix_is_allowed(uri):
    assert check_uri(uri, PREFIXES) == locate(uri)


@pytest.mark.parametrize(
    "uri",
    [
        *("https://a.test/ok/../m", "https://a.test/ok/%2e%2e/m", "https://a.test/ok/..%2fm"),
        *("https://a.test/no//../ok/m", "https://b.test.evil.test/m", "https://b.test:8443/m"),
        *("https://b.test@evil.test/m", "https://me:hunter2@b.test/m", "s3://bucket2/ok/m"),
        *("/srv/ok/../m", "file:///srv/ok/%2e%2e/m"),
    ],
)
def test_an_address_that_only_looks_like_a_prefix_is_refused(uri):
    with refused("MODEL_URI_NOT_ALLOWED") as caught:
        check_uri(uri, PREFIXES)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("uri", ["http://a.test/m", "ftp://a.test/m", "s3://bucket/m", "/srv/m"])
def test_a_scheme_must_be_allowed(uri):
    with refused("MODEL_URI_SCHEME_NOT_ALLOWED"):
        check_uri(uri, ModelSources(allowed_schemes=("https",)))


def test_a_pinned_bundle_is_downloaded_once_with_progress(cache, https, trusting, body):
    https.replies["/m.tar"] = Reply(body)
    pinned, steps = entry(f"{https.url}/m.tar", digest=digest_of(body)), []

    def stage(_):
        return cache.stage(pinned, sources=trusting, progress=lambda *step: steps.append(step))

    with ThreadPoolExecutor(3) as pool:
        assert {model.facts.digest for model in pool.map(stage, range(4))} == {digest_of(body)}
    assert len(https.requests) == 1
    assert steps[-1] == (len(body), len(body))


def test_a_certificate_is_checked_unless_the_site_says_not_to(cache, https, body):
    https.replies["/m.tar"] = Reply(body)
    with refused("DOWNLOAD_FAILED", "certificate"):
        cache.stage(entry(f"{https.url}/m.tar"))
    model = cache.stage(entry(f"{https.url}/m.tar"), sources=ModelSources(verify_tls=False))
    assert model.facts.digest == digest_of(body)


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (lambda body: Reply(body[:999], headers={"Content-Length": len(body)}), "DOWNLOAD_FAILED"),
        (lambda body: Reply(body[:999], headers={"Connection": "close"}), "DIGEST_MISMATCH"),
        (lambda body: Reply(headers={"Content-Length": 9 << 30}), "ARCHIVE_LIMIT"),
        (lambda body: Reply(status=403), "DOWNLOAD_FAILED"),
        (lambda body: redirect("/ok/m.tar"), "DOWNLOAD_FAILED"),
        (lambda body: redirect("../m.tar"), "MODEL_URI_NOT_ALLOWED"),
        (lambda body: redirect("file:///ok/m.tar"), "MODEL_URI_SCHEME_NOT_ALLOWED"),
    ],
)
def test_a_failed_download_leaves_nothing_and_can_be_repeated(
    cache, https, trusting, body, reply, code, caplog
):
    caplog.set_level(logging.INFO)
    sources = replace(trusting, allowed_uri_prefixes=(f"{https.url}/ok/", "/ok/"))
    pinned = entry(f"{https.url}/ok/m.tar?token=hunter2", digest=digest_of(body))
    https.replies["/ok/m.tar"] = reply(body)
    with refused(code) as caught:
        cache.stage(pinned, sources=sources)
    assert "hunter2" not in str(caught.value) + caplog.text
    assert all(path.startswith("/ok/") for path, _ in https.requests)
    assert not cache.digests() and not list(cache.root.glob("scratch/*"))
    https.replies["/ok/m.tar"] = Reply(body)
    assert cache.stage(pinned, sources=sources).facts.digest == digest_of(body)


def test_a_body_of_unstated_length_is_bounded(https, trusting, tmp_path):
    https.replies["/m"] = Reply(bytes(2 << 20), headers={"Connection": "close"})
    with refused("ARCHIVE_LIMIT"):
        download(locate(f"{https.url}/m"), tmp_path / "m", trusting, most=1 << 20)
    assert (tmp_path / "m").stat().st_size <= 1 << 20


def test_a_redirect_to_plain_http_is_not_followed(cache, https, trusting):
    with web_server() as plain:
        https.replies["/m.tar"] = redirect(f"{plain.url}/m.tar")
        with refused("MODEL_URI_SCHEME_NOT_ALLOWED"):
            cache.stage(entry(f"{https.url}/m.tar"), sources=trusting)
    assert plain.requests == []


@pytest.mark.parametrize(
    ("fields", "header", "value"),
    [
        ({"bearerToken": "t"}, "Authorization", "Bearer t"),
        ({"headers": {"X-Key": "k"}}, "X-Key", "k"),
        ({"username": "u", "password": "p"}, "Authorization", "Basic dTpw"),
    ],
)
def test_credentials_stay_with_their_origin(
    cache, https, authority, trusting, body, secret, fields, header, value
):
    with web_server(authority) as mirror:
        https.replies |= {"/a": redirect("/b"), "/b": redirect(f"{mirror.url}/c")}
        mirror.replies["/c"] = Reply(body)
        cache.stage(entry(f"{https.url}/a", credentials=secret(**fields)), sources=trusting)
    sent = [headers[header] for _, headers in https.requests + mirror.requests]
    assert sent == [value, value, None]


@pytest.mark.parametrize("fields", [{"bearerToken": "hunter2\n"}, {"hunter2": "x"}])
def test_malformed_credentials_are_refused_unseen(cache, https, secret, fields):
    with refused("CREDENTIALS_INVALID") as caught:
        cache.stage(entry(f"{https.url}/a", credentials=secret(**fields)))
    assert "hunter2" not in str(caught.value)


@pytest.fixture
def metadata(tmp_path, no_proxy):
    """A clean AWS environment whose instance metadata service is a server of ours."""
    with web_server() as server:
        kept = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        ours = {"HOME": str(tmp_path), "AWS_EC2_METADATA_SERVICE_ENDPOINT": server.url}
        with mock.patch.dict(os.environ, kept | ours, clear=True):
            yield server


def test_a_bundle_comes_from_s3(cache, body, secret, metadata):
    with s3_server() as endpoint:
        client = boto3.Session("id", "hunter2", None, "us-east-1").client(
            "s3", endpoint_url=endpoint
        )
        client.create_bucket(Bucket="models")
        client.put_object(Bucket="models", Key="line 1/m#2.tar", Body=body)
        keys = secret(accessKeyId="id", secretAccessKey="hunter2", endpointUrl=endpoint)
        with refused("DOWNLOAD_FAILED", "NoSuchKey"):
            cache.stage(entry("s3://models/absent.tar", credentials=keys))
        model = cache.stage(entry("s3://models/line 1/m#2.tar", credentials=keys))
    assert model.facts.digest == digest_of(body)


def test_an_s3_download_cut_short_is_refused(cache, https, trusting, body, secret, metadata):
    https.replies["/models/m.tar"] = Reply(body[:999], headers={"Content-Length": len(body)})
    keys = secret(endpointUrl=https.url)
    with refused("DOWNLOAD_FAILED"):
        cache.stage(entry("s3://models/m.tar", credentials=keys), sources=trusting)
    assert len(https.requests) == 1 and cache.digests() == []


@pytest.mark.parametrize("enabled", [False, True])
def test_instance_metadata_is_asked_only_if_the_user_enables_it(
    cache, https, trusting, body, secret, metadata, enabled
):
    if enabled:
        os.environ["AWS_EC2_METADATA_DISABLED"] = "false"
    https.replies["/models/m.tar"] = Reply(body)
    keys = secret(endpointUrl=https.url)
    cache.stage(entry("s3://models/m.tar", credentials=keys), sources=trusting)
    assert bool(metadata.requests) == enabled
