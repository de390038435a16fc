"""Making this process a Ray driver, quietly, and leaving it afterwards as it was found."""

import faulthandler
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants, services, worker
from ray._private.ray_logging import global_worker_stdstream_dispatcher
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError, RayError

from clearline.errors import ClearlineError, UsageError

# Ray reads these once, on import, which may have happened long before.
_CONSTANTS = {
    "ENABLE_RAY_CLUSTER": False,  # else it finds its own address by a route to a public one
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,  # else `uv run` makes it upload the directory
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,  # else SIGTERM prints a crash report
    "NUM_REDIS_GET_RETRIES": 2,  # the address has just answered
    "GCS_SERVER_REQUEST_TIMEOUT_SECONDS": 5,
}
# When the site dies, a client should get exceptions. Ray would end it: once it has missed the
# GCS for a minute, or as soon as it hands a large argument to the dead object store.
_CLIENT = {
    "RAY_gcs_rpc_server_reconnect_timeout_s": "2000000",
    "RAY_gcs_server_request_timeout_seconds": "10",
    "RAY_max_direct_call_object_size": str(400 * 2**20),
    "RAY_task_rpc_inlined_bytes_limit": str(400 * 2**20),
}


def is_connected() -> bool:
    return bool(ray.is_initialized())


def require_same_cluster(address: str) -> None:
    current = ray.get_runtime_context().gcs_address
    # A host has many names, so only the port tells for certain.
    if address != "auto" and address.rpartition(":")[2] != current.rpartition(":")[2]:
        raise UsageError(
            "ALREADY_ATTACHED",
            f"this process is attached to the Ray at {current}; leave it before using {address}",
        )


@contextmanager
def connected(address: str, token: Path | None, namespace: str, as_owner: bool) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(AuthenticationTokenLoader.instance().reset_cache)
        AuthenticationTokenLoader.instance().reset_cache()
        for name, value in _CONSTANTS.items():
            _override(undo, ray_constants, name, value)
        _silence(undo, as_owner)
        undo.callback(_shut_down)
        with _process_left_alone():
            os.environ.update({} if as_owner else _CLIENT)
            if token:
                os.environ.pop("RAY_AUTH_TOKEN", None)
                os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(token))
            _init(address, namespace, as_owner)
        yield


def _init(address: str, namespace: str, as_owner: bool) -> None:
    try:
        ray.init(
            address, namespace=namespace, log_to_driver=as_owner, logging_level=logging.CRITICAL
        )
    except AuthenticationError:
        raise ClearlineError(
            "TOKEN_REFUSED",
            f"the Ray at {address} needs its token: set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH",
        ) from None
    except (OSError, RuntimeError, RayError) as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        if not services.find_node_ids():  # type: ignore[no-untyped-call]
            cause = "this machine is not one of its nodes"
        raise ClearlineError(
            "SITE_NOT_RUNNING", f"cannot join a Ray at {address}: {cause}"
        ) from None


def _shut_down() -> None:
    """Ray ends the process if any thread frees an object while it can see a closed worker."""
    core_worker = vars(worker.global_worker).pop("core_worker", None)
    ray.shutdown()
    if core_worker:
        core_worker.shutdown_driver()


def _silence(undo: ExitStack, as_owner: bool) -> None:
    """Ray prints its own news, such as an actor's restart, on standard output."""
    logger = logging.getLogger("ray")
    undo.callback(logger.setLevel, logger.level)
    _override(undo, worker, "_worker_logs_enabled", False)
    if as_owner:
        global_worker_stdstream_dispatcher.add_handler(__name__, _relay)
        undo.callback(global_worker_stdstream_dispatcher.remove_handler, __name__)


def _relay(batch: Mapping[str, Any]) -> None:
    if batch["is_err"] and batch["pid"] not in ("raylet", "autoscaler", "gcs_server"):
        print(*batch["lines"], sep="\n", file=sys.stderr, flush=True)


@contextmanager
def _process_left_alone() -> Iterator[None]:
    """`ray.init` takes over SIGTERM and crash reports, and sets variables."""
    environment = dict(os.environ)
    on_terminate = signal.getsignal(signal.SIGTERM)
    reported_faults = faulthandler.is_enabled()
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        if on_terminate is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)
        if not reported_faults:
            faulthandler.disable()


def _override(undo: ExitStack, module: object, name: str, value: object) -> None:
    undo.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, value)
