from clearline.executor.failures import failure
from clearline.ledger import edges
from tests.support.faults.bench import ANSWER, Bench, on_a_loop
from tests.support.sites import spool_route


async def fail_once(bench, job, code):
    """Gives how many seconds the job then waits, and lets them pass."""
    await bench.land(bench.send(job), failure(code, "it went wrong"))
    if bench.job(job).state != "RETRY_WAIT":
        return None
    wait_ms = edges.next_timer(bench.db) - bench.context.now_ms()
    edges.release_due(bench.db, bench.context.now_ms() + wait_ms - 1)
    assert bench.job(job).state == "RETRY_WAIT"
    bench.now += wait_ms / 1000 + 0.001
    edges.release_due(bench.db, bench.context.now_ms())
    return wait_ms / 1000


@on_a_loop
async def test_a_transient_failure_backs_off_with_jitter_and_is_then_exhausted(tmp_path):
    settings = {"maxAttempts": 6, "retryBackoffSecs": 2, "maxRetryBackoffSecs": 10}
    bench = Bench(tmp_path, scheduler=settings)
    job = bench.admit()

    *waits, last = [await fail_once(bench, job, "INFERENCE_FAILED") for _ in range(6)]

    for wait, full in zip(waits, [2, 4, 8, 10, 10], strict=True):
        assert full / 2 <= wait <= full
    assert waits[-1] != waits[-2] and last is None
    assert (bench.job(job).attempts, bench.job(job).ending) == (6, "PROCESSING_EXHAUSTED")
    assert [result.decision.outcome for result in bench.results(job)] == ["HOLD"]


@on_a_loop
async def test_a_permanent_failure_is_not_retried_and_spares_its_neighbours(tmp_path):
    bench = Bench(tmp_path)
    batch = [bench.admit() for _ in range(3)]
    outcomes = [failure("IMAGE_UNDECODABLE", "bad"), ANSWER, failure("OUTPUT_NOT_FINITE", "NaN")]

    await bench.land(bench.send(*batch), *outcomes)

    endings = [bench.job(job).ending for job in batch]
    assert endings == ["INPUT_INVALID", "COMPLETED", "PROCESSING_EXHAUSTED"]
    assert [bool(bench.results(job)[0].artifacts) for job in batch] == [True, True, False]


@on_a_loop
async def test_a_lost_root_costs_no_attempt_and_a_missing_file_is_looked_for_twice(tmp_path):
    bench = Bench(tmp_path, scheduler={"maxAttempts": 1})
    job = bench.admit()
    for code in ("ROOT_UNREACHABLE", "ROOT_UNREACHABLE", "INPUT_MISSING"):
        assert await fail_once(bench, job, code)
    assert bench.job(job).attempts == 0

    assert await fail_once(bench, job, "INPUT_MISSING") is None
    assert bench.job(job).ending == "INPUT_INVALID"


@on_a_loop
async def test_only_the_reply_to_the_current_dispatch_counts(tmp_path):
    bench = Bench(tmp_path)
    job = bench.admit()
    lost = await bench.die_with(job)
    await bench.land(lost, ANSWER)
    current = bench.send(job)
    await bench.land(lost, ANSWER)
    assert bench.results(job) == []

    await bench.land(current, ANSWER)
    await bench.land(current, ANSWER)
    assert len(bench.results(job)) == 1


@on_a_loop
async def test_a_deadline_holds_a_job_wherever_it_waits(tmp_path):
    bench = Bench(tmp_path, routes=[spool_route(deadlineMs=500)])
    waiting, running, backing_off, prompt = (bench.admit() for _ in range(4))
    slow = bench.send(running)
    await bench.land(bench.send(backing_off, prompt), failure("OUT_OF_MEMORY", "full"), ANSWER)
    bench.now += 0.25
    await bench.commit(bench.conclusions.fail_overdue)
    assert bench.results(waiting) == []

    bench.now += 0.25
    await bench.commit(bench.conclusions.fail_overdue)
    await bench.land(slow, ANSWER)

    for job in (waiting, running, backing_off):
        assert [result.error.code for result in bench.results(job)] == ["DEADLINE_EXCEEDED"]
        assert bench.job(job).ending == "RETAINED_FAILED"
    assert [result.status for result in bench.results(prompt)] == ["SUCCEEDED"]
    assert edges.next_timer(bench.db) is None


@on_a_loop
async def test_an_answer_after_the_deadline_is_discarded_even_if_no_pass_came_between(tmp_path):
    bench = Bench(tmp_path, routes=[spool_route(deadlineMs=500)])
    flight = bench.send(job := bench.admit())
    bench.now += 10  # as when the ledger could not be written

    await bench.land(flight, ANSWER)
    await bench.commit(bench.conclusions.fail_overdue)

    assert [result.error.code for result in bench.results(job)] == ["DEADLINE_EXCEEDED"]
