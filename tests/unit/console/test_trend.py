from collections import Counter
from random import Random

import pytest

from clearline.ledger import trend as trending
from clearline.ledger.trend import INTERVALS, trend
from tests.support.pasts import Past, write_past

NOW, SPAN = 1_000_500, 60_000


def random_past(seed, jobs):
    random = Random(seed)
    moments = sorted(random.randrange(NOW - 2 * SPAN, NOW) for _ in range(jobs))
    decided = [
        Past(
            outcome=random.choice(["CLEAR", "CLEAR", "HOLD", "FAIL"]),
            admitted_ms=moment - random.choice([0, 30, 900, 20_000]),
            decided_ms=moment,
        )
        for moment in moments
    ]
    return decided + [Past(admitted_ms=moment, decided_ms=None) for moment in moments[::10]]


def mean_waiting(past, interval):
    start, end = interval.start_ms, interval.end_ms
    overlaps = (min(job.decided_ms or NOW, end) - max(job.admitted_ms, start) for job in past)
    return sum(max(0, overlap) for overlap in overlaps) / (end - start)


def decided_in(past, interval):
    return [job for job in past if interval.start_ms <= (job.decided_ms or 0) < interval.end_ms]


@pytest.mark.parametrize("seed, jobs", [(0, 0), (1, 1), (2, 40), (3, 600)])
def test_a_quiet_site_is_plotted_exactly(db, seed, jobs):
    past = random_past(seed, jobs)
    write_past(db, past)
    intervals = trend(db, NOW, SPAN)
    assert (len(intervals), intervals[-1].end_ms) == (INTERVALS, NOW)
    for interval in intervals:
        decided = decided_in(past, interval)
        waits = sorted(job.decided_ms - job.admitted_ms for job in decided)
        assert +Counter(interval.outcomes) == Counter(job.outcome for job in decided)
        assert not interval.estimated
        assert interval.waiting == pytest.approx(mean_waiting(past, interval), abs=0.001)
        assert interval.median_ms == (waits[len(waits) // 2] if waits else None)
        assert interval.p95_ms == (waits[len(waits) * 95 // 100] if waits else None)


def test_a_busy_site_is_estimated_from_samples_and_says_so(db, monkeypatch):
    monkeypatch.setattr(trending, "MOST_COUNTED", 30)
    monkeypatch.setattr(trending, "MOST_TIMED", 30)
    monkeypatch.setattr(trending, "MOST_WAITING_TIMED", 200)
    past = random_past(4, 8000)
    write_past(db, past)
    for interval in trend(db, NOW, SPAN)[:-1:6]:
        assert interval.estimated
        assert sum(interval.outcomes.values()) == pytest.approx(
            len(decided_in(past, interval)), abs=1
        )
        assert interval.waiting == pytest.approx(mean_waiting(past, interval), rel=0.15)


def test_pruned_results_are_not_counted(db):
    write_past(db, [Past(admitted_ms=NOW - 200, decided_ms=NOW - 100)] * 10)
    db.execute("DELETE FROM results WHERE id IN (1, 2, 5)")
    assert sum(interval.outcomes["CLEAR"] for interval in trend(db, NOW, SPAN)) == 7
