"""What comes in: the sources' admissions, and the triggers and claims that are passed to them."""

import asyncio
from collections.abc import Sequence

from clearline.errors import ClearlineError, InvalidInput
from clearline.ledger import intake, jobs, outbox
from clearline.messages import Admit, Claim, Refusal, Trigger
from clearline.results import Failure
from clearline.scheduler.context import Context
from clearline.scheduler.events import event
from clearline.scheduler.jobs.conclusions import Conclusions
from clearline.scheduler.jobs.settlement import Settlement
from clearline.scheduler.routing.routes import Routes, RouteState
from clearline.scheduler.routing.sources import Sources
from clearline.site.config import Route, SpoolSource, TriggerSource
from clearline.states import State

_ASK_AGAIN_SECS = 0.05
_CAPTURE_REUSED = Failure(
    "CAPTURE_ID_REUSED", "an earlier image with other bytes has this captureId", "permanent"
)


class Intake:
    def __init__(
        self,
        context: Context,
        routes: Routes,
        sources: Sources,
        settlement: Settlement,
        conclusions: Conclusions,
    ) -> None:
        self._context = context
        self._routes = routes
        self._sources = sources
        self._settlement = settlement
        self._conclusions = conclusions

    async def admit(self, message: Admit) -> list[str | None]:
        if message.epoch != self._context.epoch:
            raise ClearlineError("STALE_EPOCH", "that source belongs to an earlier scheduler")
        for refusal in message.refusals:
            self.refuse(message.route, refusal)
        return await self._context.commits.submit(lambda: self._admit(message))

    def refuse(self, route: str, refusal: Refusal, counter: str = "rejected") -> None:
        path, reason = refusal.relative_path, refusal.reason
        message = f"{path or 'a trigger'} is refused: {reason}: {refusal.detail}"
        self._context.events.counters[counter] += 1
        self._context.events.emit(
            event("input-rejected", route, message, relativePath=path, reason=reason)
        )

    async def admit_trigger(self, route: str, trigger: Trigger, *, patient: bool) -> str:
        """A `patient` caller waits out a failed model too, since nobody would send it again."""
        while True:
            state = self._routes.named(route)
            self._require_kind(state.config, TriggerSource, "a trigger route")
            try:
                if state.active and not self._sources.why_closed(state):
                    served = state.active.route
                    accepted: str = await self._sources.call(
                        served, "offer", served.id, served.root, trigger
                    )
                    self._context.events.counters["triggersAccepted"] += 1
                    return accepted
            except InvalidInput as refused:
                path = trigger.image.relative_path if isinstance(trigger.image, Claim) else ""
                self.refuse(route, Refusal(path, refused.code, refused.message), "triggersRejected")
                raise
            except ClearlineError as error:
                if error.code != "SOURCE_UNAVAILABLE":
                    raise
            if not state.enabled:
                self.refuse(route, Refusal("", "CONFLICT", "it is disabled"), "triggersRejected")
                raise _takes_no_input(state, "it is disabled")
            if not patient and (why := self._why_it_needs_an_operator(state)):
                raise _takes_no_input(state, why)
            await asyncio.sleep(_ASK_AGAIN_SECS)

    async def admit_claims(self, route: str, claims: Sequence[Claim]) -> list[str | None]:
        served = self._open_spool(self._routes.named(route))
        return list(await self._sources.call(served, "accept", served.id, served.root, [*claims]))

    async def rescan(self, route: str | None, *, strict: bool) -> int:
        """Unless `strict`, a route that cannot be walked is passed over."""
        spools = [
            self._open_spool(state)
            for state in self._routes.chosen(route)
            if strict or (state.config.readiness and not self._why_not_walked(state))
        ]
        walks = (self._sources.call(spool, "rescan", spool.id, spool.root) for spool in spools)
        return sum(await asyncio.gather(*walks))

    def _admit(self, message: Admit) -> list[str | None]:
        context, state = self._context, self._routes.get(message.route)
        if not (state and state.active and state.active.route.root == message.root):
            return [None] * len(message.admissions)
        generation = state.active
        now, settling = context.now_ms(), self._settlement.in_hand
        intake.forget_files(context.db, message.route, message.vanished)
        admitted = [
            intake.admit(context.db, generation, a, now, settling) for a in message.admissions
        ]
        reused = [each.job for each in admitted if each and each.capture_reused]
        for job in jobs.numbered(context.db, reused) if reused else ():
            self._conclusions.fail(job, _CAPTURE_REUSED, State.INPUT_INVALID)
        if context.bus and (repeats := [each.job for each in admitted if each and not each.new]):
            outbox.publish_again(context.db, repeats, now)
        context.commits.afterwards(lambda: self._count(state, message, admitted))
        return [each and each.inference_id for each in admitted]

    def _count(
        self, state: RouteState, message: Admit, admitted: Sequence[intake.Admitted | None]
    ) -> None:
        counters = self._context.events.counters
        for admission, each in zip(message.admissions, admitted, strict=True):
            if each:
                counters["discovered"] += 1
                counters["admitted"] += each.new
                state.record_input(admission.file.sha256, self._context.stopwatch())

    def _open_spool(self, state: RouteState) -> Route:
        self._require_kind(state.config, SpoolSource, "a spool")
        if (why := self._why_not_walked(state)) or not state.active:
            raise _takes_no_input(state, why)
        return state.active.route

    def _why_not_walked(self, state: RouteState) -> str | None:
        return self._sources.why_closed(state) or self._sources.why_troubled(state)

    def _why_it_needs_an_operator(self, state: RouteState) -> str | None:
        """Staging, back-pressure and a stop all pass by themselves."""
        sources = self._sources
        lost = state.active and sources.is_lost(state.active.route)
        return sources.why_blocked(state) or (sources.why_troubled(state) if lost else None)

    @staticmethod
    def _require_kind(route: Route, kind: type, name: str) -> None:
        if not isinstance(route.source, kind):
            raise ClearlineError("BAD_ARGS", f"route {route.id} is not {name}")


def _takes_no_input(state: RouteState, why: str | None) -> ClearlineError:
    return ClearlineError("CONFLICT", f"route {state.config.id} takes no input: {why}")
