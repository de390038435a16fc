"""The embedded Ray and its clients, each in a real process of its own."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest

from clearline.errors import ClearlineError
from clearline.site.attach import attach
from clearline.site.embedded import embedded_ray
from clearline.site.endpoint import find_endpoint, is_running
from tests.support.waiting import eventually

OWNER = """
import os, signal, sys
from pathlib import Path
from clearline.site.embedded import embedded_ray
from clearline.site.processes import actor_options, die_with_parent

class Probe:
    def __init__(self):
        from ray.util.metrics import Gauge
        die_with_parent()
        self.gauge = Gauge("clearline_probe")
        self.gauge.set(7)
    def home(self, *padding):
        return os.environ["HOME"]
    def warn(self):
        print("chatter")
        print("a warning", file=sys.stderr)
    def stall(self):
        signal.pause()
    def crash(self):
        os._exit(1)

with embedded_ray(Path(sys.argv[1])) as instance:
    import ray
    signal.signal(signal.SIGINT, lambda *_: None)
    options = actor_options() | {"name": "probe", "max_restarts": 1, "max_concurrency": 1}
    probe = ray.remote(Probe).options(**options).remote()
    print(ray.get(probe.home.remote()), flush=True)
    for line in sys.stdin:
        print(eval(line), flush=True)
"""
CLIENT = """
import os, signal, sys
from pathlib import Path
from clearline.errors import ClearlineError
from clearline.site.attach import attach
import psutil, ray

def home():
    return ray.get(ray.get_actor("probe").home.remote())
"""


class Owner:
    def __init__(self, folder, prefix=()):
        self.state = folder / ("a deep état " * 12).strip()
        self.home = folder / "home"
        self.home.mkdir(parents=True, exist_ok=True)
        self.errors = folder / "stderr"
        self.temporary = folder / "tmp"
        self.temporary.mkdir(exist_ok=True)
        places = {"HOME": str(self.home), "TMPDIR": str(self.temporary)}
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-c", OWNER, self.state],
                env=places | {"PATH": "/usr/bin:/bin:/usr/sbin:/sbin"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )
        assert self.process.stdout.readline() == f"{self.home}\n", self.errors.read_text()

    def ask(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def owning(folder, prefix=()):
    owner = Owner(folder, prefix)
    with owner.process:
        yield owner


def client(script, *arguments, **variables):
    done = subprocess.run(
        [sys.executable, "-c", CLIENT + textwrap.dedent(script), *map(str, arguments)],
        env={"HOME": "/nonexistent", **variables},
        capture_output=True,
        text=True,
        timeout=100,
    )
    # Ray's native code remarks on a wrong token before its log has anywhere else to go.
    noise = [line for line in done.stderr.splitlines() if "InvalidAuthToken" not in line]
    assert (done.returncode, noise) == (0, [])
    return done.stdout.splitlines()


def all_ended(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with owning(tmp_path_factory.mktemp("site")) as owner:
        yield owner


def test_the_dashboard_and_metrics_show_actors_only_to_holders_of_the_token(site):
    token = site.state / "ray" / "token"
    assert token.stat().st_mode & 0o777 == 0o600
    actors = f"{site.ask('instance.dashboard_url')}/logical/actors"
    metrics = f"http://127.0.0.1:{find_endpoint(site.state).metrics_port}/metrics"
    with httpx.Client(trust_env=False, timeout=60) as web:
        assert [web.get(url).status_code for url in (actors, metrics)] == [401, 401]
        web.headers["Authorization"] = f"Bearer {token.read_text()}"
        eventually(lambda: '"name": "probe"' in web.get(actors).text)
        eventually(lambda: re.search(r"clearline_probe\{.*\} 7", web.get(metrics).text))


def test_it_listens_only_on_loopback_and_writes_nothing_outside_its_state(site):
    site.ask("instance.dashboard_url")
    sockets = [one for process in site.descendants() for one in process.net_connections("tcp")]
    hosts = {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
    assert [*site.home.iterdir(), *site.temporary.iterdir()] == []


def test_only_an_actors_warnings_reach_the_owners_output(site):
    site.ask("ray.wait([probe.crash.remote()]) and None")
    site.ask("ray.get(probe.warn.options(max_task_retries=-1).remote())")
    assert eventually(site.errors.read_text) == "a warning\n"
    assert site.ask("'nothing else'") == "nothing else"


def test_a_second_owner_is_refused_and_disturbs_nothing(site):
    with pytest.raises(ClearlineError, match="STATE_LOCKED"), embedded_ray(site.state):
        pass
    assert is_running(site.state)


def test_ctrl_c_reaches_only_the_owner(site):
    os.killpg(site.process.pid, signal.SIGINT)
    assert site.ask("ray.get(probe.home.remote())") == str(site.home)
    assert site.ask("instance.failure()") == "None"


def test_one_program_visits_two_sites_and_is_left_as_it_was(site, tmp_path):
    script = """
    def traces():
        return dict(os.environ), signal.getsignal(signal.SIGTERM), ray.is_initialized()
    before = traces()
    first, second = map(Path, sys.argv[1:])
    for state in first, second, first:
        with attach(state=state):
            with attach(state=state):
                pass
            print(home())
    with attach(state=first):
        try:
            attach(state=second).__enter__()
        except ClearlineError as error:
            print(error.code)
    assert traces() == before
    """
    with owning(tmp_path) as other:
        seen = client(script, site.state, other.state, RAY_AUTH_TOKEN="for another cluster")
        assert other.ask("instance.dashboard_url") != site.ask("instance.dashboard_url")
    assert seen == [str(site.home), str(other.home), str(site.home), "ALREADY_ATTACHED"]


def test_a_program_outlives_leaving_while_another_thread_frees_answers(site):
    script = """
    import threading, time
    def free(answers):
        while answers:
            answers.pop()
            time.sleep(0.0005)
    with attach(state=Path(sys.argv[1])):
        probe = ray.get_actor("probe")
        answers = [probe.home.remote() for _ in range(1000)]
        ray.get(answers)
        (thread := threading.Thread(target=free, args=[answers])).start()
    thread.join()
    print("alive")
    """
    assert client(script, site.state) == ["alive"]


def test_an_address_needs_the_right_token(site):
    script = """
    for token in "", "wrong", sys.argv[2]:
        os.environ["RAY_AUTH_TOKEN"] = token
        try:
            with attach(address=sys.argv[1]):
                print(home())
        except ClearlineError as error:
            print(error.code)
    """
    token = (site.state / "ray" / "token").read_text()
    seen = client(script, find_endpoint(site.state).address, token)
    assert seen == ["TOKEN_REFUSED", "TOKEN_REFUSED", str(site.home)]


def test_a_site_that_is_down_or_a_wrong_address_is_named(site, tmp_path):
    dashboard = site.ask("instance.dashboard_url").removeprefix("http://")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for place, code in [
            ({"state": tmp_path}, "SITE_NOT_RUNNING"),
            ({"address": f"127.0.0.1:{closed.getsockname()[1]}"}, "SITE_NOT_RUNNING"),
            ({"address": dashboard}, "another service"),
            ({"address": "head"}, "ADDRESS_INVALID"),
        ]:
            with pytest.raises(ClearlineError, match=code), attach(**place):
                pass
    assert list(tmp_path.iterdir()) == []


def test_a_killed_owner_leaves_no_process_and_can_restart_at_once(tmp_path):
    with ExitStack() as stack:
        owner = stack.enter_context(owning(tmp_path))
        for kill in os.kill, os.killpg:
            processes = owner.descendants()
            kill(owner.process.pid, signal.SIGKILL)
            owner.process.wait()
            assert not is_running(owner.state)
            owner = stack.enter_context(owning(tmp_path))
            assert all_ended(processes)
        processes = owner.descendants()
    assert owner.process.returncode == 0
    assert all_ended(processes)


@pytest.mark.parametrize("name", ["gcs_server", "raylet"])
def test_the_death_of_a_vital_process_is_reported(tmp_path, name):
    with owning(tmp_path) as owner:
        processes = owner.descendants()
        os.kill(find_endpoint(owner.state).vital_pids[name], signal.SIGKILL)
        eventually(lambda: name in owner.ask("instance.failure()"))
    assert owner.process.returncode == 0
    assert all_ended(processes)


def test_a_program_gets_exceptions_when_its_site_dies_and_can_attach_again(site, tmp_path):
    script = """
    with attach(state=Path(sys.argv[1])):
        probe = ray.get_actor("probe")
        in_flight = probe.stall.remote()
        owner = psutil.Process(int(sys.argv[2]))
        processes = [owner, *owner.children(recursive=True)]
        for end in psutil.Process.suspend, psutil.Process.kill:  # none gets to say goodbye
            for process in processes:
                end(process)
        for call in (
            lambda: ray.get(in_flight),
            lambda: ray.get(probe.home.remote(bytes(2**20))),
        ):
            try:
                call()
            except (ray.exceptions.RayError, OSError):
                print("raised")
    with attach(state=Path(sys.argv[3])):
        print(home())
    """
    with owning(tmp_path) as doomed:
        doomed.ask("instance.dashboard_url")
        seen = client(script, doomed.state, doomed.process.pid, site.state)
    assert seen == ["raised"] * 2 + [str(site.home)]


def test_nothing_reaches_for_another_host(tmp_path):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not all(map(shutil.which, ["unshare", "ip", "strace"])) or subprocess.call(
        [*isolated, "strace", "-o", os.devnull, "true"], stderr=subprocess.DEVNULL
    ):
        pytest.skip("needs strace, ip and a network namespace with only loopback")
    trace = tmp_path / "trace"
    prefix = [*isolated, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    prefix += ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-s0", "-o", trace]
    with owning(tmp_path, prefix) as owner:
        assert owner.ask("instance.dashboard_url").startswith("http://127.0.0.1:")
        # Who hosts the machine is asked, if at all, before this line is logged.
        log = owner.state / "ray" / "logs" / "dashboard.log"
        eventually(lambda: "Usage reporting is disabled" in log.read_text())
    calls = trace.read_text()
    hosts = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    assert "127.0.0.1" in {host.removeprefix("::ffff:") for host in hosts}
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "htons(53)" not in calls
