"""The shipped cluster.yaml, by a real `ray up` over SSH, on three hosts that share no disk."""

import itertools
import json
import os
import shutil
import sqlite3
import sys
import threading
from contextlib import closing, contextmanager

import pytest
import yaml

from tests.support.graphs import colour_bundle
from tests.support.hosts import REPOSITORY, Network
from tests.support.pictures import picture
from tests.support.sites import evidence_of, files_in
from tests.support.waiting import eventually

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]

PATIENCE_SECS = 400
SITE = """
name = "plant"
runtime = { allowCpuOnly = true }
models = [{ id = "colour", uri = "bundles/colour" }]

[[routes]]
id = "line"
model = "colour"
source = { kind = "spool", node = "camera", root = "/srv/spool", readiness = { mode = "marker" } }
completion = { archiveDir = "/srv/done" }
"""


class Plant:
    """The ledger is on `head`, the spool on `camera`, and the only cell on `worker`."""

    def __init__(self, network):
        self.network = network
        self.head, self.camera, self.worker = map(network.add, ("head", "camera", "worker"))
        self.dropped = {}
        for host in self.head, self.camera:
            (host.home / ".bashrc").write_text("""export RAY_OVERRIDE_RESOURCES='{"CPU":0}'\n""")
        (self.camera.srv / "spool").mkdir()
        self._check_out(network.operator.home)

    def up(self):
        return self.network.operator.run("ray up --yes --no-config-cache cluster.yaml").stdout

    def ask(self, verb):
        return json.loads(self.head.run(f"clearline {verb} --address auto --name plant").stdout)

    def jobs(self, state):
        ledger = self.head.home / "clearline/site/state/ledger.db"
        with closing(sqlite3.connect(f"{ledger.as_uri()}?mode=ro", uri=True)) as db:
            return db.execute("SELECT count(*) FROM jobs WHERE state = ?", [state]).fetchone()[0]

    def archived(self):
        return len(list(self.camera.srv.glob("done/*.png")))

    @contextmanager
    def mid_burst(self):
        """Images flow when the block begins. After it, every one must have its decision."""
        before, enough = self.archived(), threading.Event()
        camera = threading.Thread(target=self._shoot, args=[enough])
        camera.start()
        try:
            eventually(lambda: self.archived() > before + 20, PATIENCE_SECS)
            yield
        finally:
            enough.set()
            camera.join()
        eventually(lambda: self.jobs("COMPLETED") == len(self.dropped), PATIENCE_SECS)
        self._audit()

    def _shoot(self, enough):
        for seed in itertools.islice(itertools.count(len(self.dropped)), 4000):
            image, is_good = self.camera.srv / f"spool/{seed}.png", seed % 3 > 0
            image.write_bytes(picture((0, 255, 0) if is_good else (255, 0, 0), seed=seed))
            image.with_name(f"{image.name}.done").touch()
            self.dropped[image.name] = is_good
            if enough.wait(0.1):
                return

    def _audit(self):
        assert files_in(self.camera.srv / "spool") == []
        for name, is_good in self.dropped.items():
            result = evidence_of(self.camera.srv / "done" / name)["result"]
            assert result["status"] == "SUCCEEDED"
            assert (result["decision"]["outcome"] == "CLEAR") == is_good
        lines = self.head.run("clearline results --json --site clearline/site/site.toml").stdout
        decided = [json.loads(line)["source"]["relativePath"] for line in lines.splitlines()]
        assert sorted(decided) == sorted(self.dropped)

    def _check_out(self, folder):
        shutil.copytree(REPOSITORY / "actors", folder / "actors")
        for name in "pyproject.toml", "README.md":
            shutil.copy(REPOSITORY / name, folder)
        (folder / "site/bundles").mkdir(parents=True)
        colour_bundle(folder / "site/bundles/colour")
        (folder / "site/site.toml").write_text(SITE)
        cluster = yaml.safe_load((REPOSITORY / "deploy/cluster.yaml").read_text())
        workers = [self.camera.address, self.worker.address]
        cluster["provider"] |= {"head_ip": self.head.address, "worker_ips": workers}
        cluster["setup_commands"][0] = f"ln -sfn {sys.prefix} ~/clearline/venv"
        (folder / "cluster.yaml").write_text(yaml.safe_dump(cluster))


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    if os.geteuid() or not all(map(shutil.which, ["/usr/sbin/sshd", "ssh", "rsync", "ip"])):
        pytest.skip("needs root, and the packages openssh-server, rsync and iproute2")
    with closing(Network(tmp_path_factory.mktemp("hosts"))) as network:
        plant = Plant(network)
        assert "ready plant" in plant.up()
        yield plant


def test_a_spool_on_one_host_is_decided_on_another(plant):
    with plant.mid_burst():
        [cell] = plant.ask("queue --json")["scheduler"]["cells"]
    assert cell["cellId"] == "worker/cpu-0"
    [delivered] = plant.worker.home.glob(".cache/clearline/sites/*/*/manifest.json")
    assert cell["resident"] == [f"sha256:{delivered.parent.name}"]
    for host in plant.head, plant.worker:
        host.run("test -e /srv/spool", expect=1)


def test_a_client_without_the_token_is_refused(plant):
    status = f"clearline status --address {plant.head.address}:6379 --name plant"
    plant.worker.run(status)
    for disguise in "HOME=/tmp", "RAY_AUTH_TOKEN=wrong", "HOME=/tmp RAY_AUTH_MODE=disabled":
        assert "TOKEN_REFUSED" in plant.worker.run(f"{disguise} {status}", expect=1).stderr


def test_a_worker_that_loses_power_loses_nothing(plant):
    with plant.mid_burst():
        plant.worker.power_off()
        eventually(lambda: plant.jobs("INFERENCING"))
        plant.network.power_on(plant.worker)


def test_a_worker_behind_a_cut_link_hands_back_its_jobs(plant):
    with plant.mid_burst():
        plant.network.cut(plant.worker)
        eventually(lambda: plant.jobs("INFERENCING"))
        eventually(lambda: not plant.jobs("INFERENCING"), PATIENCE_SECS)
        plant.network.mend(plant.worker)


def test_a_head_that_loses_power_recovers_from_its_ledger(plant):
    with plant.mid_burst():
        plant.head.power_off()
        plant.network.power_on(plant.head)
        assert "ready plant" in plant.up()


def test_no_host_has_looked_for_a_way_out(plant):
    attempts = {host.name: host.attempts_to_leave() for host in plant.network.hosts}
    assert not any(attempts.values()), attempts


def test_stop_and_ray_down_leave_no_ray_running(plant):
    plant.head.run("clearline stop --site clearline/site/site.toml")
    plant.network.operator.run("ray down --yes cluster.yaml")
    hosts = plant.network.hosts  # a worker ends once it has missed its head for a minute
    eventually(lambda: not any("raylet" in host.programs() for host in hosts), PATIENCE_SECS)
