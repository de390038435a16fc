"""What a state directory says about the Ray that runs its site. Imports no Ray."""

import fcntl
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from clearline.errors import ClearlineError
from clearline.files import locked, write_atomically
from clearline.records import Record, from_json

# A probe holds the lock for an instant, and a killed owner until the kernel has cleared it away.
_LOCK_PATIENCE_SECS = 0.5


class Endpoint(Record, frozen=True):
    address: str
    metrics_port: int  # Prometheus scrapes it on loopback, with the token as bearer
    vital_pids: dict[str, int]  # the processes that Ray cannot do without, by name
    dashboard_url: str | None = None  # set once the dashboard answers


class RayFolder:
    """Everything that an embedded Ray keeps in the state directory."""

    def __init__(self, state: Path) -> None:
        self.state = state.absolute()
        self.root = self.state / "ray"
        self.endpoint = self.root / "address.json"
        self.token = self.root / "token"
        self.owner_lock = self.root / "owner.lock"
        self.head_lock = self.root / "head.lock"
        self.head_log = self.root / "head.log"
        self.logs = self.root / "logs"  # a link to those of the latest start
        self.home = self.root / "home"

    @contextmanager
    def owned(self) -> Iterator[None]:
        self.state.mkdir(parents=True, exist_ok=True)
        self.root.mkdir(mode=0o700, exist_ok=True)
        with ExitStack() as stack:
            self._take_lock(stack)
            self.endpoint.unlink(missing_ok=True)
            stack.callback(self.endpoint.unlink, missing_ok=True)
            # The token outlives a restart, so that scrapers and browsers stay signed in.
            if not self.token.exists():
                write_atomically(self.token, secrets.token_hex(32).encode(), mode=0o600)
            self.token.chmod(0o600)
            yield

    def _take_lock(self, stack: ExitStack) -> None:
        give_up = time.monotonic() + _LOCK_PATIENCE_SECS
        while time.monotonic() < give_up:
            try:
                return stack.enter_context(locked(self.owner_lock, wait=False))
            except BlockingIOError:
                time.sleep(0.01)
        raise ClearlineError(
            "STATE_LOCKED",
            f"a running site already owns {self.state}; stop it, or set another `paths.state`",
        )


def find_endpoint(state: Path) -> Endpoint | None:
    """None unless the owner is alive, whatever files a crash has left behind."""
    folder = RayFolder(state)
    try:
        with folder.owner_lock.open("rb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return from_json(folder.endpoint.read_bytes(), Endpoint)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        pass
    return None


def is_running(state: Path) -> bool:
    return find_endpoint(state) is not None
