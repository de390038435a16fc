"""Bundles reaching a node, from a real cache behind a stand-in for the scheduler's handle."""

import asyncio
import hashlib
import json
import random
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorUnavailableError

from clearline.bundles.cache import CHUNK_BYTES, BundleCache, user_cache
from clearline.errors import ModelError
from clearline.executor.delivery import cache_away_from_head, open_model
from clearline.executor.failures import classify
from clearline.site.config import ModelEntry
from tests.support.graphs import colour_bundle

MIRROR = BundleCache(cache_away_from_head("../a site"))


class Head:
    def __init__(self, folder):
        self.folder = folder
        self.cache = BundleCache(folder / "models")
        self.sent = []
        self.on_the_way = lambda chunk: chunk
        self.cached_bundles = remote(self.cache.digests)
        self.bundle_hashes = remote(self.cache.hashes)
        self.bundle_chunk = remote(self._chunk)

    def stage(self, ballast_bytes):
        bundle = self.folder / str(ballast_bytes)
        colour_bundle(bundle)
        ballast = random.Random(0).randbytes(ballast_bytes)
        (bundle / "notes").mkdir()
        (bundle / "notes/ballast.bin").write_bytes(ballast)
        manifest = json.loads((bundle / "manifest.json").read_text())
        manifest["files"]["notes/ballast.bin"] = hashlib.sha256(ballast).hexdigest()
        (bundle / "manifest.json").write_text(json.dumps(manifest))
        return self.cache.stage(ModelEntry(id="colour", uri=str(bundle)))

    def deliver(self, model, cache=MIRROR):
        return asyncio.run(open_model(cache, model.facts.digest, self))

    def _chunk(self, *place):
        chunk = self.cache.chunk(*place)
        self.sent.append(len(chunk))
        return self.on_the_way(chunk)


def remote(function):
    def start(*arguments):
        answer = Future()
        answer.set_result(function(*arguments))
        return SimpleNamespace(future=lambda: answer)

    return SimpleNamespace(remote=start)


def contents(model):
    files = (path for path in model.directory.rglob("*") if path.is_file())
    return {path.relative_to(model.directory): path.read_bytes() for path in files}


def lose(_):
    raise ActorUnavailableError("it is restarting", None)


@pytest.fixture
def head(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node"))
    return Head(tmp_path)


@pytest.mark.parametrize("size", [0, CHUNK_BYTES, 2 * CHUNK_BYTES + 1])
def test_racing_cells_fetch_a_bundle_once_in_bounded_chunks(head, size):
    original = head.stage(size)

    async def race():
        digest = original.facts.digest
        return await asyncio.gather(*(open_model(MIRROR, digest, head) for _ in range(3)))

    for copy in asyncio.run(race()):
        assert copy.directory.parents[1] == head.folder / "node/clearline/sites"
        assert (copy.facts, contents(copy)) == (original.facts, contents(original))
    assert sum(head.sent) == sum(map(len, contents(original).values()))
    assert max(head.sent) <= CHUNK_BYTES


@pytest.mark.parametrize("mishap", [lose, lambda chunk: chunk[1:], bytes.swapcase])
def test_a_failed_fetch_is_transient_and_leaves_nothing(head, mishap):
    original = head.stage(100)
    head.on_the_way = mishap
    with pytest.raises(ModelError, match="DELIVERY_FAILED") as raised:
        head.deliver(original)
    assert not list(head.folder.glob("node/**/*.onnx"))
    head.on_the_way = bytes
    assert contents(head.deliver(original)) == contents(original)
    assert classify(raised.value).class_ == "transient"


def test_a_copy_is_fetched_again_only_if_it_is_damaged(head):
    original = head.stage(100)
    copy = head.deliver(original)
    head.sent.clear()
    head.deliver(original)
    assert head.sent == []
    copy.graph.write_bytes(b"rot")
    assert contents(head.deliver(original)) == contents(original)


def test_a_node_drops_what_the_head_has_dropped_but_a_user_keeps_it(head):
    old, kept, new = map(head.stage, (1, 2, 3))
    copies = [head.deliver(old), head.deliver(kept), head.deliver(old, user_cache())]
    head.cache.remove({old.facts.digest})
    head.deliver(new)
    head.deliver(new, user_cache())
    assert [copy.directory.exists() for copy in copies] == [False, True, True]
