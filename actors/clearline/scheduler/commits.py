"""Group commit: whatever is waiting goes into the next pass, and a pass is one transaction."""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from clearline.ledger.database import Database, transaction

T = TypeVar("T")

_RETRY_SECS = 0.5
_STORAGE_ERRORS = ("FULL", "IOERR", "BUSY", "READONLY", "CANTOPEN", "NOMEM")


class Commits:
    """A change may be run more than once, so it touches nothing but the ledger.

    Whatever else should follow from it is handed to `afterwards`.
    """

    def __init__(self, db: Database) -> None:
        self.fault: str | None = None  # why the ledger cannot be written
        self._db = db
        self._waiting: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []
        self._afterwards: list[Callable[[], object]] = []
        self._woken = asyncio.Event()

    def submit(self, change: Callable[[], T]) -> asyncio.Future[T]:
        """The future has the change's answer once that is durable."""
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append((change, answer))
        self.wake()
        return answer

    def afterwards(self, effect: Callable[[], object]) -> None:
        self._afterwards.append(effect)

    def wake(self) -> None:
        self._woken.set()

    async def run(
        self, decide: Callable[[], float], prepare: Callable[[], None] = lambda: None
    ) -> None:
        """`prepare` begins each transaction. `decide` ends it, and says when the next is due."""
        loop = asyncio.get_running_loop()
        while True:
            self._woken.clear()
            try:
                rest = self._pass(prepare, decide)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorname.split("_")[1] not in _STORAGE_ERRORS:
                    raise
                self.fault = f"the ledger cannot be written: {error}"
                await asyncio.sleep(_RETRY_SECS)
                continue
            timer = loop.call_later(rest, self.wake)
            await asyncio.sleep(0)  # replies that are already here join the next pass
            await self._woken.wait()
            timer.cancel()

    def _pass(self, prepare: Callable[[], None], decide: Callable[[], float]) -> float:
        self._afterwards = []
        taken = self._waiting[:]  # what is submitted from inside this pass waits for the next
        with transaction(self._db):
            prepare()
            answers = [change() for change, _ in taken]
            rest = decide()
        self.fault = None
        del self._waiting[: len(taken)]
        for (_, future), answer in zip(taken, answers, strict=True):
            with suppress(asyncio.InvalidStateError):  # its caller has given up
                future.set_result(answer)
        for effect in self._afterwards:
            effect()
        return rest
