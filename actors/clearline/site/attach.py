"""Finding the Ray that runs a site, and sharing this process's one connection to it."""

import atexit
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from clearline.errors import ClearlineError, UsageError
from clearline.site.endpoint import RayFolder, find_endpoint

NAMESPACE = "clearline"
_CONNECT_TIMEOUT_SECS = 5
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = b"\x04"  # the fourth byte of a gRPC server's answer

_lock = threading.Lock()
_connection = ExitStack()
_users = 0


@contextmanager
def attach(
    *, state: Path | None = None, address: str | None = None, as_owner: bool = False
) -> Iterator[None]:
    """Connect by address, or else by state directory, until the last caller has left.

    The site's owner sees what its actors write to standard error. Anyone else sees nothing, and
    outlives the site.
    """
    global _users
    address, token = _locate(state, address)
    from clearline.site import driver

    with _lock:
        if driver.is_connected():
            driver.require_same_cluster(address)
        else:
            _connection.enter_context(driver.connected(address, token, NAMESPACE, as_owner))
            atexit.register(_connection.close)  # later, Ray can no longer import what it needs
            _connection.callback(atexit.unregister, _connection.close)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _connection.close()


def _locate(state: Path | None, address: str | None) -> tuple[str, Path | None]:
    """An address that answers, and the token's file unless Ray's variables are to give it."""
    if address:
        if address != "auto":
            _knock(address)
        return address, None
    if state is None:
        raise UsageError("SITE_NOT_NAMED", "give a site file or a cluster's address")
    endpoint = find_endpoint(state)
    if endpoint is None:
        raise ClearlineError(
            "SITE_NOT_RUNNING", f"no site is running in {state}; start it with `clearline run`"
        )
    _knock(endpoint.address)
    return endpoint.address, RayFolder(state).token


def _knock(address: str) -> None:
    """Ray itself would keep trying a dead or wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UsageError("ADDRESS_INVALID", f"write the address {address!r} as HOST:PORT")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECS) as peer:
            if "RAY_USE_TLS" not in os.environ:
                peer.sendall(_HTTP2_GREETING)
                if peer.recv(4096)[3:4] != _HTTP2_SETTINGS:
                    raise ConnectionError("another service does; Ray's own port is usually 6379")
    except (OSError, UnicodeError) as error:
        raise ClearlineError("SITE_NOT_RUNNING", f"no Ray answers at {address}: {error}") from None
