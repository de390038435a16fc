"""What only the bus asks of the scheduler: triggers, cameras' claims and the outbox."""

from collections.abc import Sequence

from clearline.ledger import notes, outbox
from clearline.ledger.outbox import Outgoing
from clearline.messages import Claim, Refusal, Trigger
from clearline.results import Result
from clearline.scheduler.events import event
from clearline.scheduler.verbs.base import VerbGroup


class BusVerbs(VerbGroup):
    async def admit_trigger(self, route: str, trigger: Trigger) -> str:
        return await self._site.intake.admit_trigger(route, trigger, patient=True)

    def refuse_trigger(self, route: str, refusal: Refusal) -> None:
        self._site.intake.refuse(route, refusal, "triggersRejected")

    async def result_of(self, inference_id: str) -> Result:
        return await self._site.settlement.result_of(inference_id)

    async def admit_claims(self, route: str, claims: Sequence[Claim]) -> list[str | None]:
        return await self._site.intake.admit_claims(route, claims)

    def count(self, measure: str, amount: int = 1) -> None:
        self._context.events.counters[measure] += amount

    def outbox(self, most: int) -> list[Outgoing]:
        return outbox.pending(self._db, most)

    async def confirm(self, jobs: Sequence[int]) -> None:
        await self._context.commits.submit(lambda: outbox.confirm(self._db, jobs))
        self.count("published", len(jobs))

    async def count_attempt(self, jobs: Sequence[int], error: str) -> None:
        context, most = self._context, self.config.publish.max_attempts
        exhausted = await context.commits.submit(
            lambda: outbox.count_attempt(self._db, jobs, most, error, context.now_ms())
        )
        context.events.counters.update(publishFailed=len(jobs), publishExhausted=len(exhausted))
        for job in exhausted:
            route = context.generations[job.generation].route.id
            message = f"the result of {job.source.relative_path} is not confirmed: {error}"
            facts = {"inferenceId": job.inference_id, "configuredAction": "retainInPlace"}
            context.events.emit(event("publish-exhausted", route, message, error=error, **facts))

    def recall(self, prefix: str) -> dict[str, bytes]:
        return notes.starting(self._db, prefix)

    async def remember(self, key: str, value: bytes | None) -> None:
        await self._context.commits.submit(lambda: notes.write_bytes(self._db, key, value))
