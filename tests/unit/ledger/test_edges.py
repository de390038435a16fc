import sqlite3
from collections import Counter
from random import Random

import pytest

from clearline.ledger import edges, jobs
from clearline.states import UNFINISHED, State
from tests.support.faults.bench import ANSWER, Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def reachable(db, origin):
    query = """WITH RECURSIVE later (state) AS (
        SELECT target FROM edges WHERE origin = ?
        UNION SELECT target FROM edges JOIN later ON origin = state
    ) SELECT state FROM later"""
    return {State(state) for (state,) in db.execute(query, (origin,))}


def test_every_stored_state_can_be_reached_and_none_is_a_trap(bench):
    passed_through = {State.DISCOVERED, State.CLAIMED, State.WAITING_MODEL, State.PUBLISHED}
    assert reachable(bench.db, State.READY) == set(State) - passed_through
    for state in UNFINISHED:
        assert State.COMPLETED in reachable(bench.db, state)


def test_only_listed_edges_are_taken_and_the_tallies_follow_them(bench):
    allowed, chance = set(bench.db.execute("SELECT * FROM edges")), Random(0)
    states = {bench.admit(): State.READY for _ in range(10)}
    move = "UPDATE jobs SET state = ? WHERE id = ?"
    bench.db.execute("BEGIN")
    for _ in range(2000):
        job, target = chance.choice(list(states)), chance.choice(list(State))
        if (states[job], target) in allowed:
            bench.db.execute(move, (target, job))
            states[job] = target
        else:
            with pytest.raises(sqlite3.IntegrityError, match="edge"):
                bench.db.execute(move, (target, job))
        assert jobs.counts(bench.db) == Counter(states.values())


def test_the_ledger_itself_refuses_a_second_success(bench):
    flight = bench.send(job := bench.admit())
    bench.conclusions.apply(flight, [ANSWER])
    edges.end(bench.db, [(State.RETAINED_FAILED, None, job)], 0)
    edges.run_again(bench.db, bench.job(job), bench.generation, 0, "a mistake")

    with pytest.raises(sqlite3.IntegrityError, match="UNIQUE"):
        bench.conclusions.apply(bench.send(job), [ANSWER])


def test_recovery_returns_running_jobs_unblamed_and_repeats_a_failed_completion(bench):
    running, stuck = bench.admit(), bench.admit()
    flight = bench.send(running)
    bench.conclusions.apply(bench.send(stuck), [ANSWER])
    edges.cleanup_failed(bench.db, bench.job(stuck), "no room", now=0, due=10**6)

    edges.recover(bench.db, now=5)
    edges.release_due(bench.db, now=5)

    job = bench.job(running)
    assert (job.state, job.attempts, job.strikes) == (State.READY, 0, 0)
    assert not edges.still_claimed(bench.db, flight.jobs, flight.token, now=5)
    assert bench.job(stuck).state == State.CLEANUP_PENDING
