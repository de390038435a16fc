"""Each deployment file, held to its own schema or checker."""

import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml
from packaging.requirements import Requirement

from clearline.client.running import running
from clearline.errors import UsageError
from tests.support.programs import program
from tests.support.sites import SiteFolder

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def check(name, *arguments):
    done = subprocess.run([program(name), *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_the_cluster_file_keeps_to_rays_schema_and_mounts_what_exists():
    from ray.autoscaler._private.util import prepare_config, validate_config

    cluster = yaml.safe_load((DEPLOY / "cluster.yaml").read_text())
    validate_config(prepare_config(cluster))
    sources = [path for path in cluster["file_mounts"].values() if not path.startswith("site/")]
    assert sources and all((ROOT / path).exists() for path in sources)


def test_the_kuberay_manifest_holds_valid_pods_and_names_our_ray():
    validate = pytest.importorskip("kubernetes_validate").validate
    claim, cluster = yaml.safe_load_all((DEPLOY / "kuberay.yaml").read_text())
    spec = cluster["spec"]
    groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in groups]
    for resource in claim, *pods:
        validate(resource, "1.34", strict=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [ray] = [each for each in map(Requirement, project["dependencies"]) if each.name == "ray"]
    assert spec["rayVersion"] in ray.specifier


def test_the_dockerfile_passes_its_linter():
    check("dockerfile-utils", "lint", DEPLOY / "Dockerfile")


def test_the_units_pass_systemds_own_check(tmp_path):
    units = [tmp_path / name for name in ("clearline.service", "clearline-node.service")]
    for unit in units:
        unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/clearline", sys.prefix))
    check("systemd-analyze", "verify", *units)


def test_a_ledger_on_a_network_share_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    site = SiteFolder(tmp_path).configure()
    share = SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4")
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: [share])
    with pytest.raises(UsageError, match="LEDGER_ON_NETWORK_SHARE"), running(site.file):
        pass
    assert not (tmp_path / "state").exists()
