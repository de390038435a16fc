import os

import pytest
import trustme

from clearline.bundles.cache import BundleCache
from clearline.bundles.pack import pack
from clearline.site.config import ModelSources
from tests.support.graphs import colour_bundle
from tests.support.servers import web_server


@pytest.fixture
def cache(tmp_path):
    return BundleCache(tmp_path / "cache")


@pytest.fixture
def draft(tmp_path):
    """A bundle directory."""
    return colour_bundle(tmp_path / "draft", modelId="colours", version="1.0")


@pytest.fixture
def packed(draft, tmp_path):
    pack(draft, tmp_path / "colours.tar")
    return tmp_path / "colours.tar"


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def https(authority, no_proxy):
    with web_server(authority) as server:
        yield server


@pytest.fixture
def trusting(authority, tmp_path):
    """Sources that trust the `https` server."""
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return ModelSources(ca_file=tmp_path / "ca.pem")
