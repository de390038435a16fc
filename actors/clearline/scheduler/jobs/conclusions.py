"""What becomes of a job once a cell has answered, or once it is clear that none will."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from msgspec import Raw

from clearline.executor.failures import INVALID_INPUT_CODES
from clearline.ledger import edges, results
from clearline.ledger.generations import Generation
from clearline.ledger.jobs import Job
from clearline.records import to_json, to_pretty_json
from clearline.results import SCHEMA_VERSION, Evidence, Failure, Gpu, Result, ResultModel, Timings
from clearline.scheduler.context import Context
from clearline.scheduler.events import event
from clearline.sources.reading import ROOT_UNREACHABLE
from clearline.states import UNSEEN_INPUT, State
from clearline.vision.outputs import Decision
from clearline.work import Answer, Loaded, Outcome

# Long enough for the source to have said whether the file's whole root has gone.
_ROOT_CHECK_MS = 2500
_MOST_AT_ONCE = 512


class Flight(NamedTuple):
    """A batch on its way through a cell."""

    token: int
    jobs: list[Job]
    sent_ms: int
    session: Loaded
    loaded_ms: int
    gpu: Gpu | None


class Conclusions:
    """Every method runs inside a pass's transaction."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._words_of = cache(self._evidence_words)
        self.observers: list[Callable[[Result], None]] = []

    def apply(self, flight: Flight, outcomes: Sequence[Outcome]) -> None:
        now = self._context.now_ms()
        owed = edges.still_claimed(self._context.db, flight.jobs, flight.token, now)
        for job, outcome in zip(flight.jobs, outcomes, strict=True):
            if job.id not in owed:  # its deadline has passed meanwhile
                continue
            if isinstance(outcome, Answer):
                self._conclude(job, outcome, State.COMPLETED, flight, now)
            else:
                self._after_failure(job, outcome, flight, now)

    def fail(self, job: Job, failure: Failure, ending: State) -> None:
        self._conclude(job, failure, ending, None, self._context.now_ms())

    def fail_overdue(self) -> None:
        for job in edges.overdue(self._context.db, self._context.now_ms(), _MOST_AT_ONCE):
            limit = self._context.generations[job.generation].route.deadline_ms
            failure = Failure("DEADLINE_EXCEEDED", f"no decision within {limit} ms", "transient")
            self.fail(job, failure, State.RETAINED_FAILED)

    def _after_failure(self, job: Job, failure: Failure, flight: Flight, now: int) -> None:
        context, attempts = self._context, job.attempts + 1
        first_miss = failure.code == "INPUT_MISSING" and job.error_code != "INPUT_MISSING"
        if first_miss or failure.code == ROOT_UNREACHABLE:
            edges.postpone(context.db, job, failure, now, now + _ROOT_CHECK_MS, spent=False)
        elif failure.code in INVALID_INPUT_CODES:
            self._conclude(job, failure, State.INPUT_INVALID, flight, now)
        elif failure.class_ == "permanent" or attempts >= context.config.scheduler.max_attempts:
            self._conclude(job, failure, State.PROCESSING_EXHAUSTED, flight, now)
        else:
            due = now + round(context.backoff_secs(attempts) * 1000)
            edges.postpone(context.db, job, failure, now, due, spent=True)
            context.commits.afterwards(lambda: context.events.counters.update(["retried"]))

    def _conclude(
        self, job: Job, outcome: Outcome, ending: State, flight: Flight | None, now: int
    ) -> None:
        context, bus = self._context, self._context.bus
        generation = context.generations[job.generation]
        result = _result(job, generation, outcome, flight, now)
        evidence = self._evidence(job, generation, result, now)
        if _gets_sidecar(generation, result, ending) or (bus and bus.needs_evidence(result)):
            result = results.with_artifacts(result, evidence)
        conclusion = results.Conclusion(
            job=job,
            result=result,
            evidence=evidence,
            ending=ending,
            attempted=flight is not None,
            publication=bus.encode(result) if bus else None,
            complete_at=_end_of_grace(generation, result, now),
        )
        results.store(context.db, conclusion, now)
        context.commits.afterwards(lambda: self._announce(result, ending))

    def _evidence(self, job: Job, generation: Generation, result: Result, now: int) -> bytes:
        route, facts = generation.route, generation.facts
        transform, rules = self._words_of(generation.id)
        staged = job.source.kind != "spool"
        evidence = Evidence(
            schema_version=SCHEMA_VERSION,
            evidence_id=job.inference_id,
            inference_id=job.inference_id,
            route_id=route.id,
            config_generation=generation.id,
            written_at_ms=now,
            result=result,
            provider_policy=facts.provider_policy,
            min_onnxruntime=facts.min_onnx_runtime,
            transform_version=facts.transform_version,
            transform=transform,
            decision_rules=rules,
            staged_path=f"{route.root}/{os.fsdecode(job.path)}" if staged else None,
        )
        return to_pretty_json(evidence)

    def _evidence_words(self, number: int) -> tuple[Raw, Raw]:
        generation = self._context.generations[number]
        return Raw(to_json(generation.facts.transform)), Raw(to_json(generation.rules))

    def _announce(self, result: Result, ending: State) -> None:
        events, error = self._context.events, result.error
        events.counters["failed" if error else "succeeded"] += 1
        if not error:
            timings = result.timings_ms
            events.counters["queueMs"] += round(timings.queue or 0)
            events.counters["inferenceMs"] += round(timings.inference or 0)
            events.counters["totalMs"] += round(timings.total)
        for observer in self.observers:
            observer(result)
        if error:
            events.counters["exhausted"] += ending == State.PROCESSING_EXHAUSTED
            events.counters["blocked"] += ending == State.BLOCKED_CONFIGURATION
            message = f"{result.source.relative_path} is HOLD: {error}"
            facts = {"inferenceId": result.inference_id, "code": error.code, "error": error.message}
            events.emit(event("inference-failed", result.route_id, message, **facts))


def _result(
    job: Job, generation: Generation, outcome: Outcome, flight: Flight | None, now: int
) -> Result:
    name, session = generation.model, flight.session if flight else None
    model = ResultModel(
        id=name.id,
        version=name.version,
        digest=name.digest,
        runtime="onnxruntime",
        providers=session.providers if session else ("none",),
        gpu=flight.gpu if flight else None,
        transform_version=generation.facts.transform_version,
        runtime_version=session.runtime_version if session else None,
    )
    answer = outcome if isinstance(outcome, Answer) else None
    return Result(
        schema_version=SCHEMA_VERSION,
        inference_id=job.inference_id,
        route_id=generation.route.id,
        status="SUCCEEDED" if answer else "FAILED",
        source=job.source,
        model=model,
        decision=outcome.decision if isinstance(outcome, Answer) else Decision.hold(outcome.code),
        outputs=answer.outputs if answer else None,
        timings_ms=_timings(job, answer, flight, now),
        error=outcome if isinstance(outcome, Failure) else None,
    )


def _timings(job: Job, answer: Answer | None, flight: Flight | None, now: int) -> Timings:
    total = float(max(0, now - job.admitted_ms))
    if not (answer and flight):
        return Timings(total)
    waited_for_load = flight.loaded_ms > job.admitted_ms
    return Timings(
        total,
        float(max(0, flight.sent_ms - job.admitted_ms)),
        round(flight.session.load_ms, 3) if waited_for_load else 0.0,
        round(answer.preprocess_ms, 3),
        round(answer.inference_ms, 3),
        round(answer.postprocess_ms, 3),
    )


def _gets_sidecar(generation: Generation, result: Result, ending: State) -> bool:
    """An image that stays for another try has no verdict yet to lie beside it."""
    route = generation.route
    unseen = result.error and result.error.code in UNSEEN_INPUT
    if unseen or not route.outputs.write_result_sidecar:
        return False
    moves_anyway = route.completion.directory_for(route.completion.on_operational_failure)
    stays = ending == State.RETAINED_FAILED or not moves_anyway
    return ending in (State.COMPLETED, State.INPUT_INVALID) or not stays


def _end_of_grace(generation: Generation, result: Result, now: int) -> int | None:
    """Under `stability`, a file that does not decode may only have a writer that stalled."""
    readiness = generation.route.readiness
    undecodable = result.error and result.error.code == "IMAGE_UNDECODABLE"
    if undecodable and readiness and readiness.mode == "stability" and readiness.grace_secs:
        return now + round(readiness.grace_secs * 1000)
    return None
