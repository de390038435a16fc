import copy

import pytest

from clearline.scheduler.planner.demand import TURN_SECS, Lane, Standing
from clearline.scheduler.planner.eviction import Evictions
from clearline.scheduler.planner.planning import LoadModel, RunBatch, plan
from clearline.scheduler.planner.residency import CellState, Price, Session
from clearline.site.config import SchedulerSettings

NOW = 1000.0


def lane(digest, queued=1, mib=100, waited=1.0, served_ago=NOW, priority=0, **keys):
    standing = Standing(NOW - waited, NOW - served_ago, priority)
    return Lane(digest, Price(mib), standing, queued, 8, mib, **keys)


def session(digest, mib=100, age=100.0, uses=0, burst=0, flights=0, only_warmed=False, **price):
    price = Price(mib, **price)
    for _ in range(uses):
        price.record_use(NOW)
    return Session(digest, price, mib, burst, only_warmed, loaded_at=NOW - age, flights=flights)


def cell(*sessions, id="a", budget=1000, spare=10_000):
    flights = sum(each.flights for each in sessions)
    held = {each.digest: each for each in sessions}
    return CellState(id, budget, spare, 1, held, flights, 8 * flights)


def planned(lanes, *cells, now=NOW, **settings):
    return plan(lanes, cells, SchedulerSettings(**settings), now)


def actions(lanes, *cells, **settings):
    return planned(lanes, *cells, **settings).actions


def test_a_cold_model_loads_once_while_resident_work_goes_on():
    cells = cell(session("warm")), cell(id="b")
    before = copy.deepcopy(cells)
    assert actions([lane("cold", queued=500), lane("warm")], *cells) == [
        LoadModel("b", "cold", ()),
        RunBatch("a", "warm", 1),
    ]
    assert repr(cells) == repr(before)


def test_memory_that_other_processes_hold_counts_as_much_as_the_budget():
    assert actions([lane("new", mib=300)], cell(session("old"), spare=199)) == []
    assert actions([lane("new", mib=300)], cell(session("old"), spare=200)) == [
        LoadModel("a", "new", ("old",))
    ]


@pytest.mark.parametrize(
    "dearer", [{"uses": 3}, {"reload_secs": 1.0}, {"priority": 100}, {"mib": 100}], ids=str
)
def test_the_least_value_for_each_mib_goes_first(dearer):
    plain = {"uses": 1, "mib": 200}
    full = cell(session("dear", **plain | dearer), session("cheap", **plain))
    assert actions([lane("new")], full, max_resident_models=2) == [
        LoadModel("a", "new", ("cheap",))
    ]


def test_a_small_model_stays_if_a_large_one_has_to_go_anyway():
    full = cell(session("small", 100), session("large", 900, uses=5))
    assert actions([lane("new", mib=800)], full) == [LoadModel("a", "new", ("large",))]


@pytest.mark.parametrize(
    ("held", "its_lane"),
    [
        (session("old", flights=1), lane("other")),
        (session("old", burst=5), lane("old", queued=5)),
        (session("old", age=29), lane("other")),
        (session("old"), lane("old", queued=0, kept=True)),
    ],
    ids=["running", "burst", "young", "kept"],
)
def test_not_even_an_overdue_lane_evicts_a_protected_session(held, its_lane):
    lanes = [lane("new", waited=500), its_lane]
    taken = actions(lanes, cell(held), max_resident_models=1, min_residency_secs=30)
    assert not any(isinstance(action, LoadModel) for action in taken)


def test_a_model_that_was_only_warmed_gives_way_at_once():
    warmed = cell(session("old", age=0, only_warmed=True), budget=100)
    assert actions([lane("new")], warmed, min_residency_secs=30) == [
        LoadModel("a", "new", ("old",))
    ]


def test_a_clock_that_is_set_back_holds_nothing_up():
    lanes, held = [lane("new"), lane("busy")], cell(session("old"), session("busy", flights=1))
    assert actions(lanes, held, now=NOW - 3600, max_resident_models=2) == [
        LoadModel("a", "new", ("old",)),
        RunBatch("a", "busy", 1),
    ]


def test_a_busy_model_is_fed_until_a_cold_lane_is_overdue_and_then_drains():
    busy, full = lane("busy", queued=8), cell(session("busy", flights=2), budget=100)
    patient = planned([busy, lane("new", waited=100)], full)

    assert patient == ([RunBatch("a", "busy", 8)], NOW + 20)
    assert actions([busy, lane("new", waited=120)], full) == []
    assert actions([busy, lane("new", waited=60, priority=100)], full) == []


def test_an_overdue_lane_reserves_one_cell_and_leaves_the_others_open():
    cells = cell(session("x", 500, age=2)), cell(session("y", 500, age=1), id="b")
    lanes = [lane("large", mib=900, waited=200), lane("small")]
    assert planned(lanes, *cells, min_residency_secs=10) == ([LoadModel("b", "small", ())], NOW + 8)


def test_a_lane_that_a_pin_keeps_out_reserves_nothing():
    lanes = [lane("large", mib=900, waited=200), lane("small"), lane("x", queued=0, kept=True)]
    assert actions(lanes, cell(session("x", 500))) == [LoadModel("a", "small", ())]


def test_a_quiet_resident_lane_gets_its_turn_beside_an_older_backlog():
    one_slot = cell(session("flood", flights=2), session("quiet"))
    flood = lane("flood", queued=10_000, waited=100, served_ago=0.1)

    assert actions([flood, lane("quiet", waited=0.1)], one_slot) == [RunBatch("a", "flood", 8)]
    assert actions([flood, lane("quiet", waited=TURN_SECS)], one_slot) == [
        RunBatch("a", "quiet", 1)
    ]


def test_only_a_busy_cell_waits_for_a_batch_to_fill():
    idle, busy = cell(session("m")), cell(session("m", flights=1))

    def outcome(held, **keys):
        return planned([lane("m", **keys)], held, max_batch_latency_ms=500)

    assert outcome(busy, queued=3, waited=0.25) == ([], NOW + 0.25)
    assert outcome(busy, queued=3, waited=0.5) == ([RunBatch("a", "m", 3)], None)
    assert outcome(busy, queued=8, waited=0) == ([RunBatch("a", "m", 8)], None)
    assert outcome(idle, queued=3, waited=0) == ([RunBatch("a", "m", 3)], None)


def test_a_pin_protects_the_eldest_copy_unless_it_is_for_every_cell():
    cells = cell(session("m", age=50)), cell(session("m", age=60), id="b")

    def outcome(**keys):
        lanes = [lane("m", queued=0, kept=True, **keys), lane("x"), lane("y")]
        return actions(lanes, *cells, max_resident_models=1)

    assert outcome() == [LoadModel("a", "x", ("m",))]
    assert outcome(everywhere=True) == []


def test_a_model_wanted_everywhere_enters_busy_cells_too():
    cells = cell(session("m")), cell(session("x", flights=3), id="b")
    wanted = lane("m", queued=0, kept=True, everywhere=True)
    assert actions([wanted], *cells) == [LoadModel("b", "m", ())]


def test_a_cell_that_failed_to_load_a_model_is_passed_over_until_its_retry():
    failed = lane("m", barred={"a"}, retry_at=NOW + 4)
    assert planned([failed], cell()) == ([], NOW + 4)
    assert actions([failed], cell(), cell(id="b")) == [LoadModel("b", "m", ())]
    assert actions([failed, lane("n", waited=0)], cell()) == [LoadModel("a", "n", ())]


def test_a_suspect_job_waits_for_an_empty_cell_and_then_shares_it_with_nothing():
    lanes = [lane("m", queued=5, waited=9, alone=True), lane("x"), lane("cold", waited=500)]
    assert actions(lanes, cell(session("m"), session("x", flights=1))) == []
    assert actions(lanes, cell(session("m"), session("x"))) == [RunBatch("a", "m", 1)]


def test_a_suspect_model_loads_in_an_empty_cell_that_then_runs_nothing():
    lanes = [lane("m", alone=True), lane("x")]
    assert actions(lanes, cell(session("x", flights=1))) == []
    assert actions(lanes, cell(session("x"))) == [LoadModel("a", "m", ())]


def test_a_thousand_lanes_that_find_no_room_are_not_each_tried_in_every_cell(monkeypatch):
    tried, best_offer = [], Evictions.best_offer

    def counting(self, lane, *arguments, **options):
        tried.append(lane)
        return best_offer(self, lane, *arguments, **options)

    monkeypatch.setattr(Evictions, "best_offer", counting)
    cells = [cell(session(f"held{n}", 1000, age=0), id=str(n)) for n in range(8)]
    assert actions([lane(f"m{n}", mib=100 + n * 7 % 10) for n in range(1000)], *cells) == []
    assert len(tried) <= 10


@pytest.mark.parametrize("loaders", [1, 2, 3])
def test_a_cell_starts_a_load_only_while_it_has_a_free_loader(loaders):
    busy = cell()
    for digest in "xy":
        busy.begin_load(digest, Price(100), 1, first_copy=True)
    taken = plan([lane("new")], [busy], SchedulerSettings(), NOW, loaders).actions
    assert taken == ([LoadModel("a", "new", ())] if loaders > 2 else [])


def test_a_long_backlog_keeps_its_new_model_for_1024_jobs_and_no_more():
    held = cell(budget=100)
    held.begin_load("old", Price(100), 10**6, first_copy=True)
    held.end_load("old", 100, NOW - 100)
    lanes = [lane("new", waited=500), lane("old", queued=10**6)]
    for jobs, evicted in ((1023, False), (1, True)):
        held.begin_batch("old", jobs, NOW, last=False)
        held.end_batch("old", jobs)
        assert (LoadModel("a", "new", ("old",)) in actions(lanes, held)) == evicted
