"""Hosts made of namespaces, on a network with no route out. Each sees only its own processes."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[2]
HOME = "/srv/home"
USER = "clearline"

_ENVIRONMENT = {
    "HOME": HOME,
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_SSHD = f"""
HostKey {HOME}/.ssh/clearline
AuthorizedKeysFile {HOME}/.ssh/clearline.pub
StrictModes no
PasswordAuthentication no
"""
_BOOT = """
set -e
hostname {name}
ip link set lo up
for file in passwd hosts resolv.conf; do mount --bind {disk}/etc/$file /etc/$file; done
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
mkdir /run/sshd
mount --bind {disk}/srv /srv
for needed in {needed}; do mkdir -p {disk}$needed; mount --bind $needed {disk}$needed; done
mount --rbind {disk}/tmp /tmp
/usr/sbin/sshd -f /srv/sshd_config -E /srv/sshd.log
echo up
read -r  # until the test ends, however it does; meanwhile bash reaps the orphans
"""


class Host:
    """Its disk is a folder, which outlasts a loss of power."""

    def __init__(self, name, address, disk, key):
        self.name, self.address, self.disk = name, address, disk
        self.srv = disk / "srv"
        self.home = self.srv / "home"
        self._process = None
        for folder in self.home / ".ssh", disk / "etc", disk / "tmp":
            folder.mkdir(parents=True)
        (self.home / ".ssh/clearline").write_bytes(key.read_bytes())
        (self.home / ".ssh/clearline").chmod(0o600)
        (self.home / ".ssh/clearline.pub").write_bytes(key.with_suffix(".pub").read_bytes())
        (self.srv / "sshd_config").write_text(_SSHD)
        users = f"{USER}:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n"
        (disk / "etc/passwd").write_text(users)
        (disk / "etc/hosts").write_text(f"127.0.0.1 localhost\n{address} {name}\n")
        (disk / "etc/resolv.conf").write_text("nameserver 127.0.0.1\n")

    def boot(self):
        code = {REPOSITORY, Path(sys.prefix), Path(sys.base_prefix)}
        needed = shlex.join(sorted(str(path) for path in code if path.is_relative_to("/tmp")))
        script = _BOOT.format(name=self.name, disk=shlex.quote(str(self.disk)), needed=needed)
        unshare = ["unshare", "--net", "--pid", "--mount", "--uts", "--mount-proc", "--kill-child"]
        self._process = subprocess.Popen(
            [*unshare, "bash", "-c", script],
            env=_ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline() == b"up\n"
        [self.init] = psutil.Process(self._process.pid).children()

    def power_off(self):
        if self._process:
            with self._process:
                self.init.kill()
            self._process = None

    def run(self, command, expect=0):
        # `ray stop` kills every Ray that it can see, so it must never see the real machine.
        for kind in "pid", "mnt", "net":
            own = os.readlink(f"/proc/{self.init.pid}/ns/{kind}")
            assert self.init.is_running() and own != os.readlink(f"/proc/self/ns/{kind}")
        enter = ["nsenter", f"--target={self.init.pid}", "--net", "--pid", "--mount", "--uts"]
        done = subprocess.run(
            [*enter, "bash", "-c", f"cd; PATH={sys.prefix}/bin:$PATH; {command}"],
            env=_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert expect in (None, done.returncode), done.stdout + done.stderr
        return done

    def ip(self, command):
        enter = ["nsenter", f"--target={self.init.pid}", "--net"]
        subprocess.run([*enter, "ip", *command.split()], env=_ENVIRONMENT, check=True)

    def programs(self):
        return self.run("cat /proc/[0-9]*/comm", expect=None).stdout.splitlines()

    def attempts_to_leave(self):
        """How often something here has looked for a route that does not exist."""
        names, values = Path(f"/proc/{self.init.pid}/net/snmp").read_text().splitlines()[:2]
        return int(values.split()[names.split().index("OutNoRoutes")])


class Network:
    """The operator's host holds the switch, so nothing is added to the real machine's network."""

    def __init__(self, folder):
        self._folder = folder
        self._key = folder / "key"
        self.hosts = []
        subprocess.run(["ssh-keygen", "-q", "-ted25519", "-N", "", "-f", self._key], check=True)
        self.operator = self._new_host("operator")
        self.operator.boot()
        self.operator.ip("link add switch up type bridge")
        self.operator.ip(f"address add {self.operator.address}/24 dev switch")

    def add(self, name):
        host = self._new_host(name)
        self.power_on(host)
        return host

    def power_on(self, host):
        host.boot()
        card = f"eth0 address 02:00:00:00:00:{self.hosts.index(host):02x} netns {host.init.pid}"
        self.operator.ip(f"link add {self._port(host)} up type veth peer name {card}")
        host.ip(f"address add {host.address}/24 dev eth0")
        host.ip("link set eth0 up")
        self.mend(host)

    def cut(self, host):
        """Silently: neither side is told."""
        self.operator.ip(f"link set {self._port(host)} nomaster")

    def mend(self, host):
        self.operator.ip(f"link set {self._port(host)} master switch")

    def close(self):
        for host in self.hosts:
            host.power_off()

    def _new_host(self, name):
        address = f"192.0.2.{len(self.hosts) + 1}"
        self.hosts.append(Host(name, address, self._folder / name, self._key))
        return self.hosts[-1]

    def _port(self, host):
        return f"port{host.init.pid}"
