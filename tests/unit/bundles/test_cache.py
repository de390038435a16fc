import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from clearline.bundles import cache as cache_module
from clearline.bundles import stamps
from clearline.bundles.cache import open_bundle
from clearline.bundles.layout import derived_directory
from clearline.bundles.pack import pack
from clearline.bundles.workspace import Workspace
from tests.support.archives import digest_of, edit_manifest, entry, files_in, refused

STAGE = """
import os, sys
from pathlib import Path
from clearline.bundles import cache
from clearline.site.config import ModelEntry
{before}
cache.BundleCache(Path(sys.argv[1])).stage(ModelEntry("mine", sys.argv[2]))
print(*sys.modules)
"""


def stage_elsewhere(cache, source, before=""):
    command = [sys.executable, "-c", STAGE.format(before=before), cache.root, source]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(stamps, "SETTLE_SECS", 0)


def test_a_staged_bundle_opens_by_digest_without_its_source(cache, packed):
    digest = digest_of(packed.read_bytes())
    with refused("MODEL_NOT_STAGED"):
        cache.open(digest)
    staged = cache.stage(entry(packed, version="1.0", digest=digest))
    packed.unlink()
    assert staged.directory == cache.root / digest.removeprefix("sha256:")
    assert cache.digests() == [digest]
    assert cache.open(digest).facts == cache.stage(entry(packed, digest=digest)).facts
    with refused("BUNDLE_NOT_FOUND"):
        cache.stage(entry(packed))


def test_a_hit_is_still_held_to_the_entry(cache, packed, settled):
    cache.stage(entry(packed))
    with refused("MANIFEST_MISMATCH", "1.0"):
        cache.stage(entry(packed, version="2.0"))
    with refused("DIGEST_MISMATCH"):
        cache.stage(entry(packed, digest=digest_of(b"")))


@pytest.mark.parametrize("as_archive", [False, True])
def test_an_unchanged_source_is_not_read_again(cache, draft, tmp_path, settled, as_archive):
    (draft / "weights.bin").write_bytes(bytes(4 << 20))
    edit_manifest(draft, files=None)
    digest = pack(draft, tmp_path / "a.tar")
    source = entry(tmp_path / "a.tar" if as_archive else draft)
    cache.stage(source)
    before = psutil.Process().io_counters().read_chars
    assert cache.stage(source).facts.digest == digest
    assert psutil.Process().io_counters().read_chars - before < 100_000


def test_a_source_rewritten_with_the_same_size_and_time_is_noticed(cache, draft, settled):
    first = cache.stage(entry(draft))
    manifest = draft / "manifest.json"
    stat = manifest.stat()
    manifest.write_text(manifest.read_text().replace('"1.0"', '"1.1"'))
    os.utime(manifest, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (first.facts.version, cache.stage(entry(draft)).facts.version) == ("1.0", "1.1")


def test_a_source_that_changes_while_it_is_read_is_refused(cache, packed, monkeypatch):
    def copy_and_append(source, target):
        shutil.copyfile(source, target)
        source.write_bytes(source.read_bytes() + bytes(512))

    monkeypatch.setattr(cache_module, "copy_as_archive", copy_and_append)
    with refused("BUNDLE_CHANGED"):
        cache.stage(entry(packed))


@pytest.mark.parametrize(
    "damage",
    [
        lambda model: model.graph.write_bytes(model.graph.read_bytes()[::-1]),
        lambda model: model.graph.unlink(),
        lambda model: edit_manifest(model.directory, maxResultItems=1),
        lambda model: (model.directory / "manifest.sig").write_bytes(bytes(64)),
        lambda model: shutil.rmtree(model.directory.parent / "receipts"),
    ],
)
def test_a_damaged_copy_is_staged_again_without_what_came_of_it(cache, packed, settled, damage):
    model = cache.stage(entry(packed))
    derived_directory(model.directory).mkdir(parents=True)
    damage(model)
    assert files_in(cache.stage(entry(packed)).directory) == files_in(packed)
    assert not derived_directory(model.directory).exists()


def test_a_restored_cache_is_hashed_and_kept(cache, packed):
    model = cache.stage(entry(packed))
    packed.unlink()
    model.graph.touch()
    assert cache.stage(entry(packed, digest=model.facts.digest)).facts == model.facts


def test_collection_spares_what_is_kept_and_what_is_not_a_bundle(cache, draft, packed, settled):
    edit_manifest(draft, version="2.0")
    kept, dropped = cache.stage(entry(draft)), cache.stage(entry(packed))
    for model in (kept, dropped):
        derived_directory(model.directory).mkdir(parents=True)
    (cache.root / "notes.txt").write_text("mine")
    assert cache.collect({kept.facts.digest}) == [dropped.facts.digest]
    assert cache.digests() == [kept.facts.digest]
    assert list(cache.root.glob("derived/*")) == [derived_directory(kept.directory)]
    assert (cache.root / "notes.txt").exists()
    assert cache.stage(entry(packed)).graph.is_file()


def test_a_crash_while_staging_shows_no_bundle_and_is_cleaned_up(cache, packed):
    die = "cache.write_receipt = lambda *_: os.kill(os.getpid(), 9)"
    with stage_elsewhere(cache, packed, die) as process:
        assert process.wait() == -signal.SIGKILL
    assert cache.digests() == [] and list(cache.root.glob("scratch/*/*/model.onnx"))
    with Workspace(cache.root).scratch() as in_use:
        assert files_in(cache.stage(entry(packed)).directory) == files_in(packed)
        assert list(cache.root.glob("scratch/*")) == [in_use]


def test_threads_and_processes_share_one_copy_and_only_a_miss_imports_onnx(cache, draft):
    processes = [stage_elsewhere(cache, draft) for _ in range(2)]
    imported = [set(process.communicate()[0].split()) for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert sorted("onnx" in modules for modules in imported) == [False, True]
    assert not {"onnxruntime", "ray", "httpx"} & set.union(*imported)
    edit_manifest(draft, version="2.0")
    with ThreadPoolExecutor(8) as pool:
        models = list(pool.map(cache.stage, [entry(draft)] * 16))
    assert len({model.graph.stat().st_ino for model in models}) == 1
    assert len(cache.digests()) == 2


def test_work_without_a_site_uses_the_users_cache(draft, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.chdir(draft)
    assert open_bundle(".").directory.parent == tmp_path / "xdg/clearline/models"
