"""A root or an archive in trouble degrades its own route, and heals by itself."""

import itertools
import shutil
from contextlib import contextmanager

import pytest

from tests.support.mounts import hung, mounted
from tests.support.pictures import picture
from tests.support.sites import evidence_of, files_in, spool_route
from tests.support.waiting import eventually

SEEDS = itertools.count()


@pytest.fixture
def site(site):
    routes = [spool_route(), spool_route("other")]
    return site.configure(routes, discovery={"rootTimeoutSecs": 2})


@contextmanager
def vanished(root):
    away = root.rename(root.with_name("away"))
    yield
    away.replace(root)


@contextmanager
def swapped(root):
    with vanished(root):
        root.mkdir()
        yield


@contextmanager
def blocked(archive):
    archive.parent.mkdir(exist_ok=True)
    archive.write_bytes(b"in the way")
    yield
    archive.unlink()


@contextmanager
def nearly_full(archive):
    """Room for evidence, and not for an image."""
    with (archive / "ballast").open("wb") as ballast:
        ballast.write(bytes(shutil.disk_usage(archive).free - (32 << 10)))
    yield
    (archive / "ballast").unlink()


def drop(site, route="line", size=(64, 48)):
    seed = next(SEEDS)
    return site.drop(f"{seed}.png", picture(seed=seed, size=size), route).name


def wait_until_degraded(site, why):
    eventually(lambda: why in (site.route_status().detail or ""))
    assert site.route_status().state == "DEGRADED"
    assert why in site.command("status", "--json", expect=1, timeout=90).stdout
    name = drop(site, "other")
    eventually((site.done("other") / name).exists)


def assert_healed(site, names):
    eventually(lambda: all((site.done() / name).exists() for name in names))
    eventually(lambda: site.client.status().ready and not files_in(site.spool()))
    results = [r for r in site.client.results(route="line") if r.source.relative_path in names]
    assert [r.status for r in results] == ["SUCCEEDED"] * len(names)
    assert all(evidence_of(site.done() / name) for name in names)
    assert site.client.get_queue().scheduler.recycle_count == 0


def survives_in_the_root(site, trouble, why):
    site.client.pause("line")
    names = [drop(site) for _ in range(5)]
    site.wait_for_state("READY", len(names))
    with trouble(site.spool()):
        site.client.resume("line")  # so that the cell meets the trouble first
        wait_until_degraded(site, why)
    assert_healed(site, names)


def survives_in_the_archive(site, trouble, why):
    with trouble(site.done()):
        names = [drop(site, size=(320, 240))]
        wait_until_degraded(site, f"cannot write in {site.done()}: {why}")
        names.append(drop(site))
        assert sum(site.client.get_queue("line").counts.values()) == 1
    assert_healed(site, names)


def test_a_blocked_archive_and_a_root_that_vanishes_or_is_swapped(site):
    site.start()
    survives_in_the_archive(site, blocked, "File exists")
    survives_in_the_root(site, vanished, "No such file or directory")
    survives_in_the_root(site, swapped, "replaced by an empty directory")


def test_a_full_archive_and_a_root_that_hangs(site):
    with mounted(site.done(), "tmpfs", "size=2m"):
        site.start()
        survives_in_the_archive(site, nearly_full, "No space left on device")
        survives_in_the_root(site, hung, "does not answer")
