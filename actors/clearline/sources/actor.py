"""The source actor: every route of one kind on one node, each on its own thread."""

import asyncio
import resource
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from ray.exceptions import RayError

from clearline.errors import ClearlineError
from clearline.messages import (
    Admission,
    Admit,
    Assignment,
    Claim,
    FileWork,
    Known,
    Refusal,
    RootHealth,
    Settle,
    Settled,
    Trigger,
)
from clearline.results import Failure
from clearline.site.config import Discovery, SpoolSource
from clearline.sources.expiry import Expired, expire
from clearline.sources.reading import Reader
from clearline.sources.spool_worker import SpoolWorker
from clearline.sources.trigger_worker import TriggerWorker
from clearline.sources.worker import Worker
from clearline.supervised import become_actor, crash
from clearline.transport import Handle, send

W = TypeVar("W", bound=Worker)

_FIRST_CHECK_SECS = 0.5


class Source:
    def __init__(
        self, name: str, source: str, epoch: int, scheduler: Handle, discovery: Discovery
    ) -> None:
        become_actor()
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._name = name
        self._ledger = _SchedulerLink(scheduler, epoch)
        self._reader = Reader(discovery.root_timeout_secs)
        self._workers: dict[tuple[str, Path], Worker] = {}
        scheduler.source_started.remote(source)

    def __repr__(self) -> str:
        return self._name

    async def sync(self, news: tuple[list[Assignment], Discovery] | None) -> list[RootHealth]:
        if news:
            self._assign(*news)
            await asyncio.to_thread(_wait_until_checked, list(self._workers.values()))
        reports = ((worker.checked.is_set(), worker.health()) for worker in self._workers.values())
        return [health for checked, health in reports if checked or health.unreachable]

    def _assign(self, assignments: list[Assignment], discovery: Discovery) -> None:
        wanted = {(each.route.id, each.route.root): each for each in assignments}
        for key in self._workers.keys() - wanted.keys():
            self._workers.pop(key).stop()
        for key, assignment in wanted.items():
            if key in self._workers:
                self._workers[key].assign(assignment, discovery)
                continue
            kind = (
                SpoolWorker if isinstance(assignment.route.source, SpoolSource) else TriggerWorker
            )
            worker = self._workers[key] = kind(assignment, discovery, self._ledger, time.monotonic)
            threading.Thread(target=worker.run, name=key[0], daemon=True).start()

    async def settle(self, message: Settle) -> list[Settled]:
        worker = self._worker(message.route.id, message.route.root, Worker)
        return await asyncio.wrap_future(worker.ask(lambda: worker.settle(message)))

    async def expire(
        self, route: str, root: Path, batch: list[Expired], age_secs: float
    ) -> list[int]:
        worker = self._worker(route, root, Worker)
        return await asyncio.wrap_future(worker.ask(lambda: expire(batch, age_secs)))

    async def rescan(self, route: str, root: Path) -> int:
        worker = self._worker(route, root, SpoolWorker)
        return await asyncio.wrap_future(await asyncio.wrap_future(worker.ask(worker.rescan)))

    async def accept(self, route: str, root: Path, claims: list[Claim]) -> list[str | None]:
        worker = self._worker(route, root, SpoolWorker)
        return await asyncio.wrap_future(worker.ask(lambda: worker.accept(claims)))

    async def offer(self, route: str, root: Path, trigger: Trigger) -> str:
        return await asyncio.wrap_future(self._worker(route, root, TriggerWorker).offer(trigger))

    async def read(self, root: Path, files: list[FileWork]) -> list[bytes | Failure]:
        """For an executor on another node."""
        return await self._reader.read(root, files)

    def _worker(self, route: str, root: Path, kind: type[W]) -> W:
        worker = self._workers.get((route, root))
        if not isinstance(worker, kind):
            raise ClearlineError(
                "SOURCE_UNAVAILABLE", f"route {route} has not reached its source yet"
            )
        return worker


def _wait_until_checked(workers: list[Worker]) -> None:
    """Briefly, so that a new route need not wait a heartbeat to be reported."""
    give_up = time.monotonic() + _FIRST_CHECK_SECS
    for worker in workers:
        worker.checked.wait(give_up - time.monotonic())


class _SchedulerLink:
    def __init__(self, scheduler: Handle, epoch: int) -> None:
        self._scheduler = scheduler
        self._epoch = epoch

    def admit(
        self,
        route: str,
        root: Path,
        admissions: Sequence[Admission],
        refusals: Sequence[Refusal] = (),
        vanished: Sequence[bytes] = (),
    ) -> list[str | None]:
        message = Admit(self._epoch, route, root, [*admissions], [*refusals], [*vanished])
        return list(self._call("admit", message))

    def known_files(self, route: str) -> dict[bytes, Known]:
        return {path: Known(*known) for path, *known in self._call("known_files", route)}

    def knows_evidence(self, inference_id: str, sha256: str, written_at_ms: int) -> bool:
        return bool(self._call("knows_evidence", inference_id, sha256, written_at_ms))

    def shared_paths(self, route: str) -> set[bytes]:
        return set(self._call("shared_paths", route))

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return send(self._scheduler, method, *arguments).future().result()
        except RayError as error:
            crash(f"the scheduler did not take our word: {error}")
