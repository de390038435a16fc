"""A real Prometheus on loopback, run from the files in deploy/monitoring."""

import json
import shutil
import socket
import subprocess
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import yaml

from tests.support.programs import program

DEPLOY = Path(__file__).parents[2] / "deploy" / "monitoring"
EXAMPLE_STATE = "/var/lib/clearline/state"


def get(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    with build_opener(ProxyHandler({})).open(Request(url, headers=headers), timeout=60) as reply:
        return reply.read()


def alert_rules():
    groups = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"]
    return {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}


def dashboard_queries(site):
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [query.replace("$site", site).replace("$__rate_interval", "5m") for query in queries]


class Prometheus:
    def __init__(self, folder, state):
        folder.mkdir()
        shutil.copy(DEPLOY / "alerts.yml", folder)
        config = (DEPLOY / "prometheus.yml").read_text().replace(EXAMPLE_STATE, str(state))
        (folder / "prometheus.yml").write_text(config.replace("15s", "1s"))
        check = [program("promtool"), "check", "config", "prometheus.yml"]
        subprocess.run(check, cwd=folder, check=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._address = f"127.0.0.1:{free.getsockname()[1]}"
        options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
        command = [program("prometheus"), *options, f"--web.listen-address={self._address}"]
        self._process = subprocess.Popen(command, cwd=folder)

    def query(self, expression):
        """Each series' labels and value, but those that are not a number. Empty as it starts."""
        try:
            reply = get(f"http://{self._address}/api/v1/query?{urlencode({'query': expression})}")
        except URLError as error:
            if isinstance(error, HTTPError) and error.code != 503:
                raise
            return []
        series = json.loads(reply)["data"]["result"]
        return [(s["metric"], float(s["value"][1])) for s in series if s["value"][1] != "NaN"]

    def value(self, expression):
        return next((value for _, value in self.query(expression)), None)

    def close(self):
        self._process.kill()
        self._process.wait()
