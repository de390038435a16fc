"""How an actor's process lives and dies. Whatever it cannot explain, a restart puts right."""

import asyncio
import gc
import logging
import os
import sys
import threading
from collections.abc import Coroutine
from typing import Any, NoReturn

log = logging.getLogger(__name__)

_ALLOCATIONS_PER_COLLECTION = 20_000  # a batch makes thousands, and almost no cycles
_tasks: set["asyncio.Task[Any]"] = set()


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("clearline")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def become_actor() -> None:
    from clearline.site.processes import die_with_parent

    die_with_parent()
    gc.freeze()  # Ray's own objects are many, and live for ever
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    log_to_stderr()
    threading.excepthook = lambda failed: crash(f"{failed.thread} failed", failed.exc_value)


def crash(why: str, error: BaseException | None = None) -> NoReturn:
    """End this process, which Ray then starts again. The ledger has everything that matters."""
    log.critical("restarting: %s", why, exc_info=error)
    sys.stderr.flush()
    os._exit(1)


def spawn(work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
    """Run in the background. An exception that nobody handled is not left to pass silently."""
    task = asyncio.get_running_loop().create_task(work)
    _tasks.add(task)
    task.add_done_callback(_reap)
    return task


def _reap(task: "asyncio.Task[Any]") -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        crash(f"{task.get_coro()} failed", error)
