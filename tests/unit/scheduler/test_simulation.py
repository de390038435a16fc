"""The simulated devices check the budget, pins, leases, bursts and residency in every test."""

from random import Random

import pytest

from tests.support.simulation import (
    PATTERNS,
    Model,
    Simulation,
    corpus,
    first_come_with_lru,
    steady,
)


def assert_nothing_starved(run):
    bounds = {model.priority: run.starvation_bound(model) for model in one_of_each_priority(run)}
    assert all(wait <= bounds[model.priority] for model, wait in run.waits)


def one_of_each_priority(run):
    return {model.priority: model for model in run.models.values()}.values()


def waits_of(run, wanted):
    return [wait for model, wait in run.waits if model is wanted]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_thousand_models_on_eight_devices_load_less_than_first_come_with_lru(pattern):
    models = corpus()
    jobs = PATTERNS[pattern](models, 24, 120, Random(1))
    run = Simulation(models, hot_ttl_secs=20).run(jobs)
    yardstick = first_come_with_lru(jobs)

    assert_nothing_starved(run)
    assert run.figures.load_secs < 0.9 * yardstick.load_secs
    assert run.figures.percentile(99) < yardstick.percentile(99)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_pins_and_leases_hold_among_a_thousand_models(pattern):
    models, random = corpus(), Random(2)
    run = Simulation(models, max_resident_models=6, min_residency_secs=4, hot_ttl_secs=10)
    for model in models[:4]:
        run.keep(model)
    for model in models[4:40]:
        since = random.uniform(0, 60)
        run.keep(model, since, until=since + random.uniform(1, 15))
    run.run(PATTERNS[pattern](models, 10, 60, random))

    assert all(run.holders(model) for model in models[:4])
    assert_nothing_starved(run)


@pytest.mark.parametrize("seed", range(24))
def test_no_lane_starves_on_small_overloaded_sites_with_any_settings(seed):
    random = Random(seed)
    priorities = random.choice([[0], [0, 0, 100, 1000]])
    models = [
        Model(f"m{n}", random.choice([60, 200, 780]), random.choice(priorities), item_secs=0.02)
        for n in range(random.randint(3, 12))
    ]
    devices = random.randint(1, 3)
    run = Simulation(
        models,
        devices,
        budget_mib=1000,
        hot_ttl_secs=random.choice([0, 2, 10]),
        min_residency_secs=random.choice([None, 0, 3]),
        max_resident_models=random.choice([None, 1, 3]),
        max_batch_latency_ms=random.choice([0, 100]),
    )
    popularity = [random.random() ** 4 for _ in models]
    assert_nothing_starved(run.run(steady(models, 55 * devices, 30, random, popularity)))


@pytest.mark.parametrize("small_models", [4, 30], ids=["always busy", "always young"])
def test_a_large_model_gets_in_behind_small_ones_that_never_rest(small_models):
    small = [Model(f"s{n}", 150, item_secs=0.02) for n in range(small_models)]
    large = Model("large", 780)
    run = Simulation([*small, large], 1, budget_mib=1000, hot_ttl_secs=20)
    rate = 55 if small_models == 4 else 1.5
    run.run([*steady(small, rate, 200, Random(0)), (30, large)])

    longest_residency = 10 * small[0].load_secs
    assert waits_of(run, large)[0] < 20 + longest_residency + large.load_secs + 3


def test_a_hot_model_spreads_to_idle_devices_and_gives_them_back_although_it_is_pinned():
    hot, *others = [Model(f"m{n}", 200, item_secs=0.02) for n in range(4)]
    flood = [(0, hot)] * 20_000
    run = Simulation([hot, *others], 4, max_resident_models=1)
    run.keep(hot)
    run.run([*flood, *((30, model) for model in others)])

    assert max(run.figures.latencies) < 1.1 * len(flood) * hot.item_secs / 4
    assert all(waits_of(run, model)[0] < 2 for model in others)
    assert len(run.holders(hot)) == 4


def test_a_backlog_that_clears_sooner_than_a_load_gets_no_second_copy():
    model = Model("m", 1500)
    run = Simulation([model]).run([(0, model)] * 200)
    assert run.figures.loads == 1


def test_priority_buys_a_larger_share_of_a_saturated_device_and_not_all_of_it():
    urgent = Model("urgent", 100, priority=300, item_secs=0.02)
    plain = [Model(f"m{n}", 100, item_secs=0.02) for n in range(8)]
    run = Simulation([urgent, *plain], 1).run([(0, m) for m in (*plain, urgent)] * 800)
    served = [model for model, _ in run.waits][20:120]

    assert all(2 * served.count(model) < served.count(urgent) for model in plain)
    assert all(served.count(model) >= 5 for model in plain)


def test_a_lane_that_waits_for_time_alone_costs_a_few_passes():
    first, second = Model("first", 100), Model("second", 100)
    run = Simulation([first, second], 1, max_resident_models=1, min_residency_secs=600)
    run.run([(0, first), (1, second)])

    assert waits_of(run, second)[0] == pytest.approx(600, abs=1)
    assert run.passes < 15
