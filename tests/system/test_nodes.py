"""A site on a cluster of several Ray nodes, all on loopback."""

import subprocess
from contextlib import closing

import pytest

import clearline
from clearline.ledger.database import open_ledger
from tests.support import cli
from tests.support.nodes import LoopbackCluster
from tests.support.pictures import picture
from tests.support.sites import evidence_of, files_in, spool_route
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with closing(LoopbackCluster(tmp_path_factory.mktemp("nodes"))) as cluster:
        cluster.start_head()
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", shared_cluster.token)
    return shared_cluster


def detach(site, cluster, **options):
    return cli.clearline("run", site.file, "--address", cluster.address, "--detach", **options)


def drop(site, seeds):
    for seed in seeds:
        site.drop(f"{seed}.png", picture((0, 255, 0) if seed % 2 else (255, 0, 0), seed=seed))


def count(client, state):
    return client.get_queue().counts.get(state, 0)


def living_cells(client):
    return sorted(cell.cell_id for cell in client.get_queue().scheduler.cells if cell.alive)


def test_a_site_outlives_its_workers_and_its_head(site, cluster):
    routes = [spool_route(source={"node": "camera"})]
    site.configure(routes, name="plant", runtime={"allowCpuOnly": True})
    site.spool().mkdir(parents=True)
    assert detach(site, cluster).stdout.startswith("ready plant")
    assert "SITE_RUNNING" in detach(site, cluster, expect=1).stderr

    with clearline.connect(address=cluster.address, name="plant") as client:
        assert not client.status().ready
        cluster.join("camera", cpus=0)
        first = cluster.join("first", cpus=1)
        drop(site, range(10))
        eventually(lambda: count(client, "COMPLETED") == 10)
        assert living_cells(client) == ["first/cpu-0"]
        assert len(list(first.home.glob(".cache/clearline/sites/*/*/manifest.json"))) == 1

        first.freeze()
        drop(site, range(10, 20))
        eventually(lambda: count(client, "INFERENCING"))
        first.kill()
        eventually(lambda: count(client, "READY") == 10)

        second = cluster.join("second", cpus=1)
        eventually(lambda: count(client, "COMPLETED") == 20)
        assert living_cells(client) == ["second/cpu-0"]

        second.freeze()
        drop(site, range(20, 30))
        eventually(lambda: count(client, "INFERENCING"))
    cluster.kill()

    cluster.start_head()
    cluster.join("camera", cpus=1)
    detach(site, cluster)
    with clearline.connect(site.file) as client:
        eventually(lambda: count(client, "COMPLETED") == 30)
        client.stop()
    decided = [result["source"]["relativePath"] for result in site.results()]
    assert sorted(decided) == sorted(f"{seed}.png" for seed in range(30))
    assert files_in(site.spool()) == []
    for seed in range(30):
        decision = evidence_of(site.done() / f"{seed}.png")["result"]["decision"]
        assert (decision["outcome"] == "CLEAR") == bool(seed % 2)


def test_stop_ends_a_foreground_run_well_and_frees_its_name(site, cluster):
    site.configure(routes=[], models=[], name="twice")
    command = [*cli.COMMAND, "run", site.file, "--address", cluster.address]
    site.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert site.process.stdout.readline().startswith("ready twice")
    cli.clearline("stop", "--address", cluster.address, "--name", "twice")
    assert site.process.wait(60) == 0
    detach(site, cluster)
    site.command("stop")


def test_stop_ends_a_run_on_an_embedded_ray_well(site):
    site.configure(routes=[], models=[]).start(wait=False)
    eventually(lambda: (site.directory / "state/ledger.db").exists())
    site.command("stop")
    assert site.process.wait(60) == 0, site.log.read_text()


def test_a_scheduler_that_keeps_crashing_ends_the_run_with_the_cause(site, cluster):
    site.configure(routes=[], models=[], name="doomed", scheduler={"maxRestarts": 1})
    with closing(open_ledger(site.directory / "state/ledger.db")) as db:
        db.execute("CREATE TRIGGER t BEFORE INSERT ON notes BEGIN SELECT raise(FAIL, 'worn'); END")
    command = [*cli.COMMAND, "run", site.file, "--address", cluster.address, "--detach"]
    done = subprocess.run(command, capture_output=True, text=True)
    [verdict] = [line for line in done.stderr.splitlines() if "SCHEDULER_FAILED" in line]
    assert (done.returncode, done.stdout) == (1, "")
    assert "died 2 times" in verdict and "worn" in verdict
    with pytest.raises(clearline.ClearlineError, match="no site named doomed"):
        clearline.connect(site.file)
