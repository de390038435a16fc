import asyncio

from clearline.ledger import edges
from clearline.messages import Outcomes
from clearline.scheduler.cells.blame import CONVICTED, RUNS_ALONE
from tests.support.faults.bench import ANSWER, CELL, MEMORY, NODES, Bench, on_a_loop


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def with_a_live_cell(directory, **settings):
    bench = Bench(directory, scheduler=settings)
    bench.fleet.tend(NODES)
    await until(bench.fleet.live)
    return bench, bench.fleet.cells[CELL]


async def convict_a_job(bench):
    job = bench.admit()
    for _ in range(CONVICTED):
        await bench.die_with(job)
    return job


@on_a_loop
async def test_one_death_alone_does_not_convict_a_job_and_two_do(tmp_path):
    bench = Bench(tmp_path)
    unlucky, killer = bench.admit(), bench.admit()
    for _ in range(RUNS_ALONE):
        await bench.die_with(unlucky, killer)
    assert edges.next_in_line(bench.db, 1, 10) == []

    await bench.die_with(unlucky)
    assert [job.id for job in edges.suspects(bench.db)] == [killer, unlucky]
    await bench.die_with(killer)
    await bench.land(bench.send(unlucky), ANSWER)
    await bench.die_with(killer)

    assert [result.status for result in bench.results(unlucky)] == ["SUCCEEDED"]
    assert bench.job(unlucky).attempts == 1
    [result] = bench.results(killer)
    assert (result.decision.outcome, result.error.code) == ("HOLD", "EXECUTOR_KILLED")


@on_a_loop
async def test_killer_images_count_against_a_device_only_until_it_serves_again(tmp_path):
    bench = Bench(tmp_path, scheduler={"maxRestarts": 1})
    for _ in range(3):
        await convict_a_job(bench)
        assert not bench.blame.dies_too_often(CELL)
        bench.blame.cell_served(CELL)

    await convict_a_job(bench)
    await convict_a_job(bench)
    assert bench.blame.dies_too_often(CELL)


@on_a_loop
async def test_unexplained_deaths_count_until_they_leave_the_window(tmp_path):
    bench = Bench(tmp_path, scheduler={"maxRestarts": 2, "restartWindowSecs": 100})
    for _ in range(3):
        assert not bench.blame.dies_too_often(CELL)
        bench.now += 40
        await bench.die_with(bench.admit())
        bench.blame.cell_served(CELL)
    assert bench.blame.dies_too_often(CELL)
    assert not bench.blame.dies_too_often("another")
    bench.now += 21
    assert not bench.blame.dies_too_often(CELL)


@on_a_loop
async def test_a_model_that_kills_while_loading_is_blocked_and_its_strikes_are_durable(tmp_path):
    bench = Bench(tmp_path, scheduler={"maxRestarts": 1})
    for _ in range(CONVICTED):
        bench.models.tracked.clear()  # as when the scheduler restarts
        model = bench.models.of(bench.generation.facts)
        assert not model.blocked
        bench.blame.cell_died(CELL, "it died", [], [model])
        await bench.commit()
        assert not bench.blame.dies_too_often(CELL)
    assert model.blocked.code == "EXECUTOR_KILLED"


@on_a_loop
async def test_a_new_process_gets_no_work_until_ray_can_call_it(tmp_path):
    bench, cell = await with_a_live_cell(tmp_path)
    [actor], flight = bench.actors, bench.send(job := bench.admit())
    cell.flights[flight.token] = flight
    answer = asyncio.ensure_future(bench.fleet.call(cell, "run", None))
    await asyncio.sleep(0)

    actor.started, actor.lost = 100, "it is restarting"
    bench.fleet.process_started(CELL, 100)
    await bench.commit()
    assert (bench.job(job).state, bench.fleet.live()) == ("READY", [])
    actor.lost = None
    await until(bench.fleet.live)
    actor.reply.set_result(Outcomes([ANSWER], MEMORY))

    assert await answer is None  # from the process that was written off
    assert bench.context.events.counters["recycles"] == 1


@on_a_loop
async def test_a_batch_that_hangs_is_noticed_even_while_others_are_answered(tmp_path):
    bench, cell = await with_a_live_cell(tmp_path, batchTimeoutSecs=60)
    hung = bench.send(job := bench.admit())
    for _ in range(8):
        assert not bench.actors[0].stopped
        other = bench.send(bench.admit())
        cell.flights = {hung.token: hung, other.token: other}
        cell.pings_answered += 1
        bench.fleet.tend(NODES)
        bench.now += 10
    await bench.commit()

    assert bench.actors[0].stopped
    assert (bench.job(job).state, bench.job(job).attempts) == ("READY", 0)
    await until(bench.fleet.live)


@on_a_loop
async def test_a_load_has_its_own_timeout_and_one_that_hangs_is_a_strike(tmp_path):
    bench, cell = await with_a_live_cell(tmp_path, batchTimeoutSecs=1, loadTimeoutSecs=100)
    model = bench.models.of(bench.generation.facts)
    cell.state.begin_load(model.facts.digest, model.price, 1, first_copy=True)
    for secs in (0, 100, 1):
        assert not bench.actors[0].stopped
        bench.now += secs
        bench.fleet.tend(NODES)

    assert bench.actors[0].stopped and model.measured.strikes == 1


@on_a_loop
async def test_a_cell_that_dies_while_starting_stays_down_until_it_is_revived(tmp_path):
    bench, cell = await with_a_live_cell(tmp_path, maxRestarts=2)
    bench.actors[0].lost = "it is restarting"
    for started in (100, 101, 102):
        assert not cell.down
        bench.fleet.process_started(CELL, started)

    assert bench.actors[0].stopped and not bench.fleet.starting()
    assert "stays down" in bench.fleet.problems()[0]
    bench.fleet.revive()
    await until(lambda: not bench.fleet.problems())
