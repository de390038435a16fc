"""What a model is believed to need, and when that blocks it."""

from random import Random

import pytest

from clearline.bundles.facts import CPU, ModelFacts
from clearline.results import Failure
from clearline.scheduler.cells.capacity import Capacity
from clearline.scheduler.cells.models import PINNED, Measured, Tracked
from clearline.scheduler.planner.residency import CellState, Price
from clearline.work import Loaded


def model(name="m", estimate=100, keeper=None, **facts):
    facts = ModelFacts(
        id=name,
        version="1",
        digest=name,
        providers_permitted=(CPU,),
        provider_policy="preferListed",
        min_onnx_runtime="1",
        estimated_mib=estimate,
        transform_version="1",
        transform={},
        rules=None,
        image_input="input",
        warmup_samples=0,
        **facts,
    )
    return Tracked(facts, Measured(), Price(estimate), keepers={keeper: False} if keeper else {})


def measure(tracked, steady, peak, *, disturbed=False, first=False):
    loaded = Loaded(
        digest="m",
        providers=(CPU,),
        runtime_version="1",
        load_ms=5,
        first_load=first,
        steady_mib=steady,
        peak_mib=peak,
    )
    tracked.measured = tracked.measured.after(loaded, disturbed=disturbed)
    tracked.reprice()


def cell(*held, id="a", budget=1000, spare=10_000):
    state = CellState(id, budget, spare)
    for each in held:
        state.begin_load(each.facts.digest, each.price, 0, first_copy=True)
        state.end_load(each.facts.digest, each.facts.estimated_mib, 0)
    return state


def capacity(*held, most=None, **keys):
    return Capacity([cell(*held, **keys)], held, most)


def test_a_model_larger_than_every_budget_is_told_so():
    large = model(estimate=1001)
    why = capacity().why_never(large)

    assert why.code == "MODEL_TOO_LARGE"
    assert why.message == "it needs 1001 MiB, and cell a has a budget of 1000 MiB"
    assert not Capacity([cell(), cell(id="b", budget=1001)], [], None).why_never(large)
    assert not Capacity([], [], None).why_never(large)


def test_a_model_is_blocked_only_when_each_cell_has_refused_it_or_is_too_small():
    refused = model(estimate=500)
    refused.refusals["b"] = Failure("MODEL_LOAD_FAILED", "no", "permanent")

    assert not Capacity([cell(), cell(id="b")], [], None).why_never(refused)
    assert Capacity([cell(budget=10), cell(id="b")], [], None).why_never(refused)


@pytest.mark.parametrize("limit", [{"budget": 650}, {"most": 1}], ids=str)
def test_a_pin_in_the_way_blocks_a_model_and_a_lease_only_delays_it(limit):
    pinned = capacity(model("gauge", 600, PINNED), **limit)
    leased = capacity(model("gauge", 600, "stream"), **limit)

    assert pinned.why_never(model()).message.endswith("beside what is pinned (gauge)")
    assert not leased.why_never(model())
    assert not leased.could_make_room_for(model())
    assert capacity(model("gauge", 600), **limit).could_make_room_for(model())


def test_memory_that_other_processes_hold_delays_a_model_and_never_blocks_it():
    assert not capacity(spare=99).could_make_room_for(model())
    assert not capacity(spare=99).why_never(model())


def test_the_need_follows_the_last_undisturbed_peak_down_as_well_as_up():
    tracked, needs = model(), []
    for peak in (900, 300, 400, 20):
        measure(tracked, 20, peak)
        needs.append(tracked.price.need_mib)
    assert needs == [900, 300, 400, 100]


def test_the_bundles_figure_for_the_card_counts_until_the_model_has_loaded():
    tracked = model(measured_mib={"this-card": 700, "another": 900})
    cards = Capacity([cell()], [], None, {"this-card"})
    assert cards.room_to_ask_for(tracked) == 700
    measure(tracked, 200, 300)
    assert cards.room_to_ask_for(tracked) == 300


def test_an_undisturbed_load_can_prove_that_a_model_does_not_fit():
    tracked = model()
    measure(tracked, 900, 3000, first=True)
    assert not capacity().why_never(tracked)
    measure(tracked, 900, 1100)
    assert "it needs 1100 MiB" in capacity().why_never(tracked).message


@pytest.mark.parametrize("seed", range(10))
def test_decoding_during_loads_never_raises_the_need_nor_keeps_the_model_out(seed):
    random, tracked, needs = Random(seed), model(), []
    cells = capacity(model("other", 200), spare=500)
    for _ in range(30):
        decoding = random.randint(0, 5000)
        measure(tracked, 150 + decoding, 200 + 2 * decoding, disturbed=True)
        needs.append(tracked.price.need_mib)
        assert not cells.why_never(tracked)
        assert cells.room_to_ask_for(tracked) <= 700
    assert needs == sorted(needs, reverse=True)


def test_a_disturbed_load_does_not_overturn_an_undisturbed_one():
    tracked = model()
    measure(tracked, 150, 200)
    for steady, peak in ((4000, 5000), (10, 10)):
        measure(tracked, steady, peak, disturbed=True)
        assert (tracked.measured.steady_mib, tracked.price.need_mib) == (150, 200)


def test_a_load_is_disturbed_by_a_batch_or_a_load_that_overlaps_it():
    state = cell(model("busy"))
    state.begin_load("quiet", Price(1), 1, first_copy=True)
    state.end_load("quiet", 1, 0)
    state.begin_load("overtaken", Price(1), 1, first_copy=True)
    state.begin_batch("busy", 1, 0, last=True)
    state.end_load("overtaken", 1, 0)
    state.begin_load("late", Price(1), 1, first_copy=True)
    assert [name for name, s in state.sessions.items() if s.disturbed] == ["overtaken", "late"]


def test_running_out_of_memory_raises_the_headroom_and_halves_the_batch():
    tracked = model(estimate=400)
    tracked.record_speed(0.001)
    tracked.record_out_of_memory(32)
    assert (tracked.price.need_mib, tracked.batch_size(32, 1)) == (500, 16)

    measure(tracked, 400, 400)
    tracked.record_speed(0.001)
    assert (tracked.price.need_mib, tracked.batch_size(32, 1)) == (500, 17)


def test_headroom_asks_for_an_empty_cell_at_most():
    tracked = model(estimate=400)
    for _ in range(5000):
        tracked.record_out_of_memory(1)
    assert capacity().room_to_ask_for(tracked) == 1000
    assert not capacity().why_never(tracked)
    assert tracked.batch_size(32, 4) == 1
