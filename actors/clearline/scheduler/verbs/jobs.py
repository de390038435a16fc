"""An operator's verbs for routes and their jobs."""

import asyncio
from collections.abc import Sequence
from functools import partial

from clearline import views
from clearline.errors import ClearlineError
from clearline.ledger import edges, intake, jobs, outbox
from clearline.ledger.generations import Generation
from clearline.ledger.jobs import Job
from clearline.messages import Trigger
from clearline.results import Result
from clearline.scheduler.jobs.settlement import action_for
from clearline.scheduler.verbs.base import VerbGroup
from clearline.states import SETTLING, SOURCES_TURN, State


class JobVerbs(VerbGroup):
    async def infer(self, route: str, image: bytes) -> Result:
        inference_id = await self._site.intake.admit_trigger(route, Trigger(image), patient=False)
        return await self._site.settlement.result_of(inference_id)

    async def pause(self, route: str | None = None) -> views.Paused:
        return await self._set_paused(route, True)

    async def resume(self, route: str | None = None) -> views.Paused:
        return await self._set_paused(route, False)

    async def rescan(self, route: str | None = None) -> views.Rescanned:
        await self._site.sources.refresh()
        return views.Rescanned(route, await self._site.intake.rescan(route, strict=bool(route)))

    async def set_enabled(self, route: str, enabled: bool | None) -> views.Override:
        state = self._site.routes.named(route)
        await self._site.routes.remember(state, override=enabled)
        await self._site.sources.refresh()
        return views.Override(route, state.config.enabled, enabled, state.enabled)

    async def retry(
        self, route: str | None = None, inference_id: str | None = None
    ) -> views.Retried:
        """Give everything that an operational failure left behind another chance."""
        site = self._site
        numbers = self._generations(route, inference_id)
        if inference_id is None:
            site.fleet.revive()
            site.catalog.try_again(route)
        requeued = await self._context.commits.submit(partial(self._requeue, numbers, inference_id))
        return views.Retried(
            requeued,
            await self.retry_publication(route, inference_id),
            await self.retry_cleanup(route, inference_id),
        )

    async def retry_publication(
        self, route: str | None = None, inference_id: str | None = None
    ) -> views.Republished:
        context, numbers = self._context, self._generations(route, inference_id)

        def revive() -> list[Job]:
            exhausted = self._in_state(State.PUBLISH_EXHAUSTED, numbers, inference_id)
            outbox.revive(self._db, exhausted)
            return exhausted

        revived = await context.commits.submit(revive)
        if revived and context.bus:
            context.bus.wake()
            patience_secs = self.config.publish.confirmation_timeout_secs
            await self._left(revived, [State.PUBLISH_PENDING], patience_secs)
        waiting = self._still_in(revived, [State.PUBLISH_PENDING, State.PUBLISH_EXHAUSTED])
        return views.Republished(_ids(revived), len(revived) - len(waiting))

    async def retry_cleanup(
        self, route: str | None = None, inference_id: str | None = None
    ) -> views.Cleaned:
        numbers = self._generations(route, inference_id)
        failed = self._in_state(State.CLEANUP_FAILED, numbers, inference_id)
        await self._context.commits.submit(partial(self._use_todays_folders, failed))
        await self._settle_now(failed)
        still_failed = set(_ids(self._still_in(failed, [State.CLEANUP_FAILED, *SOURCES_TURN])))
        return views.Cleaned(sorted(set(_ids(failed)) - still_failed), sorted(still_failed))

    async def reconcile(self, route: str | None = None) -> views.Reconciled:
        """Bring the files and the ledger into agreement now, without waiting for any timer."""
        numbers = self._generations(route, None)
        unsettled = [job for state in SETTLING for job in jobs.in_state(self._db, state, numbers)]
        await self._settle_now([job for job in unsettled if job.state == State.CLEANUP_FAILED])
        await self._site.intake.rescan(route, strict=False)
        after = jobs.numbered(self._db, (job.id for job in unsettled))
        states = {job.inference_id: State(job.state) for job in after}
        return views.Reconciled(states, dict(jobs.counts(self._db, numbers)))

    async def _set_paused(self, route: str | None, paused: bool) -> views.Paused:
        routes = self._site.routes
        chosen = routes.chosen(route)
        await asyncio.gather(*(routes.remember(state, paused=paused) for state in chosen))
        return views.Paused(paused, [state.config.id for state in chosen])

    def _generations(self, route: str | None, inference_id: str | None) -> list[int]:
        numbers = self._site.routes.generations(route)
        if inference_id is None:
            return numbers
        job = jobs.required(self._db, inference_id)
        if job.generation not in numbers:
            raise ClearlineError("NOT_FOUND", f"job {inference_id} is not of route {route}")
        return [job.generation]

    def _requeue(self, numbers: list[int], inference_id: str | None) -> list[str]:
        context, now = self._context, self._context.now_ms()
        waiting = self._in_state(State.RETRY_WAIT, numbers, inference_id)
        edges.hasten(self._db, waiting, now)
        left = _only(jobs.left_by_fault(self._db, numbers), inference_id)
        for job in left:
            pinned = context.generations[job.generation]
            state = self._site.routes.get(pinned.route.id)
            generation = state.active if state and state.active else pinned
            self._site.models.unblock(self._site.models.of(generation.facts))
            if generation.judge == pinned.judge:
                edges.run_again(self._db, job, generation, now, "an operator asked")
            else:
                intake.admit_again(self._db, generation, job, now)
        return _ids([*waiting, *left])

    def _use_todays_folders(self, failed: list[Job]) -> None:
        """A reload may have replaced an archive that will never take them."""
        for job in self._still_in(failed, [State.CLEANUP_FAILED]):
            pinned = self._context.generations[job.generation]
            state = self._site.routes.get(pinned.route.id)
            if state and state.active and _treat_alike(pinned, state.active, job):
                edges.repin(self._db, job, state.active)

    async def _settle_now(self, failed: list[Job]) -> None:
        if failed:
            await self._context.commits.submit(lambda: edges.hasten(self._db, failed, 0))
            await self._left(failed, SOURCES_TURN, self.config.discovery.root_timeout_secs)

    async def _left(
        self, watched: list[Job], states: Sequence[State], patience_secs: float
    ) -> None:
        """Wait while the jobs keep leaving these states."""
        moved_at = self._context.stopwatch()
        while watched and self._context.stopwatch() - moved_at < patience_secs:
            await asyncio.sleep(0.02 + len(watched) / 20_000)  # a long list is costly to read
            before, watched = watched, self._still_in(watched, states)
            if len(watched) < len(before):
                moved_at = self._context.stopwatch()

    def _still_in(self, watched: list[Job], states: Sequence[State]) -> list[Job]:
        as_now = jobs.numbered(self._db, (job.id for job in watched))
        return [job for job in as_now if job.state in states]

    def _in_state(self, state: State, numbers: list[int], inference_id: str | None) -> list[Job]:
        return _only(jobs.in_state(self._db, state, numbers), inference_id)


def _treat_alike(one: Generation, other: Generation, job: Job) -> bool:
    first, second = (
        (each.judge, each.route.source, action_for(job, each.route.completion))
        for each in (one, other)
    )
    return first == second


def _only(found: list[Job], inference_id: str | None) -> list[Job]:
    return [job for job in found if inference_id in (None, job.inference_id)]


def _ids(found: Sequence[Job]) -> list[str]:
    return [job.inference_id for job in found]
