"""Giving up on a scheduler that keeps dying. Ray keeps the count, since the disk may be why."""

import logging
import time

from msgspec.structs import replace
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from clearline.errors import ClearlineError
from clearline.records import Record, from_json, to_json
from clearline.scheduler.context import Launch


class _Lives(Record, frozen=True):
    launch: str
    restarts: list[float]
    last_words: str = "its process was killed"


class CrashWatch(logging.Handler):
    """Hears what `crash` logs, and keeps it for the next process."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(logging.CRITICAL)
        self._key = f"clearline/{launch.config.name}/lives".encode()
        self._settings = launch.config.scheduler
        self._lives = _Lives(launch.id, [])

    def begin_life(self) -> None:
        stored = _internal_kv_get(self._key)
        earlier = from_json(stored, _Lives) if stored else None
        if earlier and earlier.launch == self._lives.launch:
            self._count_restart(earlier)
        _internal_kv_put(self._key, to_json(self._lives))
        logging.getLogger("clearline").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        words = f"{type(error).__name__}: {error}" if error else record.getMessage()
        printable = words.encode(errors="replace").decode()
        _internal_kv_put(self._key, to_json(replace(self._lives, last_words=printable)))

    def _count_restart(self, earlier: _Lives) -> None:
        now, window = time.monotonic(), self._settings.restart_window_secs
        restarts = [*(at for at in earlier.restarts if now - at < window), now]
        if len(restarts) > self._settings.max_restarts:
            raise ClearlineError(
                "SCHEDULER_FAILED",
                f"the scheduler died {len(restarts)} times within {window:g} s; "
                f"the last time: {earlier.last_words}",
            )
        self._lives = replace(self._lives, restarts=restarts)
