"""Background pipelines, as the ledger has them, and the stream actor that runs them.

Progress is committed before anyone is shown it, so a restart never repeats a sequence number.
"""

import asyncio
import os
from pathlib import Path

from msgspec.structs import replace

from clearline.errors import ClearlineError
from clearline.files import write_atomically
from clearline.ledger import notes
from clearline.names import shown
from clearline.records import from_json
from clearline.scheduler.cells.models import Models
from clearline.scheduler.clients.holds import Held
from clearline.scheduler.context import Context, Peer, PeerLost
from clearline.sources.stream_address import is_live, without_secrets
from clearline.sources.stream_messages import PipelineOrder, PipelineState
from clearline.supervised import spawn
from clearline.views import PipelineView

MAX_PIPELINES = 64

_SILENCE_SECS = 30


class Pipelines:
    def __init__(self, context: Context, models: Models) -> None:
        self._context = context
        self._models = models
        self._states: dict[int, PipelineState] = {}
        self._peer: Peer | None = None
        self._turn = asyncio.Lock()
        for note in notes.starting(context.db, "pipeline/").values():
            self._adopt(from_json(note, PipelineState))

    async def current(self) -> list[PipelineState]:
        async with self._turn:
            await self._sync()
            return [self._states[number] for number in sorted(self._states)]

    async def get(self, number: int) -> PipelineState:
        async with self._turn:
            await self._sync()
            return self._state(number)

    def tend(self) -> None:
        if not self._turn.locked() and any(not s.view.done for s in self._states.values()):
            spawn(self.current())

    def require_room(self) -> None:
        if len(self._states) >= MAX_PIPELINES:
            reason = f"a site keeps at most {MAX_PIPELINES} pipelines; destroy one"
            raise ClearlineError("TOO_MANY_PIPELINES", reason)

    async def start(self, held: Held, source: str, limit: int, interval_ms: int) -> PipelineView:
        db = self._context.db
        if shown(os.fsencode(source)) != source:
            raise ClearlineError("SOURCE_INVALID", "a pipeline's source must be named in UTF-8")
        async with self._turn:
            self.require_room()
            number = (notes.read(db, "pipelines", int) or 0) + 1
            await self._context.commits.submit(lambda: notes.write(db, "pipelines", number))
            await asyncio.to_thread(_write_private, self._source_file(number), source)
            view = PipelineView(
                id=number,
                source=without_secrets(source),
                model=held.handle,
                model_id=held.facts.id,
                limit=limit,
                interval_ms=interval_ms,
            )
            return await self._run(PipelineState(view, held.facts.digest, None))

    async def restart(self, number: int) -> PipelineView:
        async with self._turn:
            state = self._state(number)
            if not state.view.done:
                return state.view
            await self._sync()  # which clears its last run out of the actor
            return await self._run(state)

    async def stop(self, number: int) -> PipelineView:
        async with self._turn:
            await self._sync()
            return await self._stop(self._state(number))

    async def destroy(self, number: int) -> None:
        db = self._context.db
        async with self._turn:
            await self._stop(self._state(number))
            self._source_file(number).unlink(missing_ok=True)
            await self._context.commits.submit(lambda: notes.write(db, f"pipeline/{number}", None))
            del self._states[number]

    def _state(self, number: int) -> PipelineState:
        if number not in self._states:
            raise ClearlineError("NOT_FOUND", f"there is no pipeline {number}")
        return self._states[number]

    async def _run(self, state: PipelineState) -> PipelineView:
        view = replace(state.view, done=False, last_error=None)
        count = view.limit or (None if is_live(view.source) else 1)
        await self._save(replace(state, view=view, last_sequence=count and view.sequence + count))
        await self._sync()
        return view

    async def _stop(self, state: PipelineState) -> PipelineView:
        if not state.view.done:
            await self._save(_ended(state, None))
            await self._sync()
        return self._states[state.view.id].view

    async def _sync(self) -> None:
        """Tell the actor what to run, and commit how far it has got."""
        orders = await self._orders()
        if orders and not self._peer:
            cluster = self._context.cluster
            home = next(node for node in await cluster.nodes() if node.is_home)
            self._peer = await cluster.start_streams(home, self._context.config.paths.cache)
        if not self._peer:
            return
        try:
            states = await asyncio.wait_for(self._peer.call("sync", orders), _SILENCE_SECS)
        except TimeoutError:
            self._peer.restart()
        except PeerLost as error:
            self._peer = None if error.for_good else self._peer
        else:
            await asyncio.gather(*(self._save(s) for s in states if s != self._states[s.view.id]))

    async def _orders(self) -> list[PipelineOrder]:
        orders = []
        for state in [state for state in self._states.values() if not state.view.done]:
            try:
                source = os.fsdecode(self._source_file(state.view.id).read_bytes())
            except OSError as error:
                await self._save(_ended(state, f"SOURCE_INVALID: its address is lost: {error}"))
            else:
                orders.append(PipelineOrder(state, source))
        return orders

    async def _save(self, state: PipelineState) -> None:
        db, key = self._context.db, f"pipeline/{state.view.id}"
        await self._context.commits.submit(lambda: notes.write(db, key, state))
        self._adopt(state)

    def _adopt(self, state: PipelineState) -> None:
        self._states[state.view.id] = state
        keeper = f"pipeline {state.view.id}"
        if state.view.done:
            self._models.release(state.digest, keeper)
        elif model := self._models.tracked.get(state.digest):
            self._models.keep(model.facts, keeper)

    def _source_file(self, number: int) -> Path:
        """An address may hold a password, so it stays out of the ledger and its backups."""
        return self._context.config.paths.state / "pipelines" / str(number)


def _ended(state: PipelineState, error: str | None) -> PipelineState:
    return replace(state, view=replace(state.view, done=True, last_error=error))


def _write_private(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        write_atomically(path, os.fsencode(text), 0o600)
    except OSError as error:
        raise ClearlineError("OPERATION_FAILED", f"cannot write {path}: {error.strerror}") from None
