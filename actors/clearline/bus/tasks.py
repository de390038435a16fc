"""Background work that is stopped together, and whose failures are heard."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine

log = logging.getLogger(__name__)


class Tasks:
    def __init__(self) -> None:
        # In order: tasks that queue for a semaphore leave it quickly only from the front.
        self._running: dict[asyncio.Task[None], None] = {}

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[object, object, None]) -> None:
        task = asyncio.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._finished)

    def keep_running(self, step: Callable[[], Awaitable[None]]) -> None:
        """Repeat a step for ever."""
        self.spawn(_repeat(step))

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def stop(self) -> None:
        self.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _finished(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("work on the bus failed", exc_info=error)


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await step()
        except Exception:  # a full disk, say, must not end publication for good
            log.exception("work on the bus failed, and starts again")
            await asyncio.sleep(1)
