"""The recent past in intervals. Its cost is bounded however much the site has decided."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from random import Random
from typing import NamedTuple

from clearline.ledger import jobs, results
from clearline.ledger.database import LISTED, Database, listed
from clearline.records import Record
from clearline.states import UNDECIDED

INTERVALS = 60
MOST_COUNTED = 20_000  # results in an interval; above it, the outcomes are scaled up from so many
MOST_TIMED = 200  # likewise for latency and the queue, which cost a look-up each
MOST_WAITING_TIMED = 2_000


class Interval(Record, frozen=True):
    start_ms: int
    end_ms: int
    outcomes: dict[str, int]
    estimated: bool  # the outcomes are
    waiting: float  # jobs admitted and not yet decided, on average
    median_ms: int | None  # from admission to decision
    p95_ms: int | None


class _Stay(NamedTuple):
    admitted_ms: int
    until_ms: int
    weight: float  # the number of jobs that it stands for


def trend(db: Database, now_ms: int, span_ms: int) -> list[Interval]:
    width = span_ms // INTERVALS
    last_start = (now_ms - 1) // width * width
    edges = [*range(last_start - span_ms + width, now_ms, width), now_ms]
    end = results.newest_cursor(db) + 1
    cursors = [*(_first_result_since(db, edge, end) for edge in edges[:-1]), end]
    decided = [range(first, last) for first, last in pairwise(cursors)]
    outcomes = [_outcomes(db, ids) for ids in decided]
    stays = [
        _weighted(_timed(db, ids), sum(counts.values()))
        for ids, counts in zip(decided, outcomes, strict=True)
    ]
    waiting = _mean_waiting(edges, [*_undecided(db, now_ms), *(s for some in stays for s in some)])
    return [
        Interval(
            start,
            end_ms,
            outcomes[index],
            len(decided[index]) > MOST_COUNTED,
            round(waiting[index], 3),
            _latency(stays[index], 0.5),
            _latency(stays[index], 0.95),
        )
        for index, (start, end_ms) in enumerate(pairwise(edges))
    ]


def _first_result_since(db: Database, moment_ms: int, end: int) -> int:
    """Results are stored in order of time, so their ids are an index of it."""

    def time_of(cursor: int) -> int:
        query = "SELECT at_ms FROM results WHERE id >= ? ORDER BY id LIMIT 1"
        row = db.execute(query, (cursor,)).fetchone()
        return int(row[0]) if row else moment_ms

    oldest = db.execute("SELECT coalesce(min(id), 0) FROM results").fetchone()[0]
    return bisect_left(range(end), moment_ms, lo=min(oldest, end), key=time_of)


def _outcomes(db: Database, ids: range) -> dict[str, int]:
    counted = ids[:MOST_COUNTED]
    total, held, failed = db.execute(
        """SELECT count(*), total(outcome = 'HOLD'), total(outcome = 'FAIL')
        FROM results WHERE id >= ? AND id < ?""",
        (counted.start, counted.stop),
    ).fetchone()
    scale = max(1, len(ids) / MOST_COUNTED)
    counts = {"CLEAR": total - held - failed, "HOLD": held, "FAIL": failed}
    return {outcome: round(count * scale) for outcome, count in counts.items()}


def _timed(db: Database, ids: range) -> list[tuple[int, int]]:
    """At random, since a fixed stride could always hit one route; seeded, so plots hold still."""
    sample = Random(ids.start).sample(ids, min(len(ids), MOST_TIMED))
    return db.execute(
        f"""SELECT admitted_ms, at_ms FROM results JOIN jobs ON jobs.id = results.job
        WHERE results.id IN {LISTED}""",
        (listed(sample),),
    ).fetchall()


def _undecided(db: Database, now_ms: int) -> list[_Stay]:
    total = sum(count for _, _, count in jobs.tallies(db, UNDECIDED))
    sample = db.execute(
        f"""SELECT admitted_ms, ? FROM jobs WHERE state IN {LISTED}
        AND id * 40503 % 65536 < ?""",  # steps of the golden ratio fall evenly on any run of ids
        (now_ms, listed(UNDECIDED), 65536 * MOST_WAITING_TIMED / max(total, 1)),
    ).fetchall()
    return _weighted(sample, total)


def _weighted(sample: list[tuple[int, int]], total: int) -> list[_Stay]:
    return [
        _Stay(admitted, max(admitted, until), total / len(sample)) for admitted, until in sample
    ]


def _latency(stays: list[_Stay], share: float) -> int | None:
    waits = sorted(stay.until_ms - stay.admitted_ms for stay in stays)
    return waits[int(share * len(waits))] if waits else None


def _mean_waiting(edges: list[int], stays: Iterable[_Stay]) -> list[float]:
    """Each step of the queue counts for the rest of its interval, and wholly for later ones."""
    within, from_start = [0.0] * len(edges), [0.0] * len(edges)
    for moment, change in _steps(stays):
        following = bisect_right(edges, moment)
        if following < len(edges):
            from_start[following] += change
            if following:
                start, end = edges[following - 1], edges[following]
                within[following - 1] += change * (end - moment) / (end - start)
    levels = zip(accumulate(from_start), within, strict=True)
    return [max(0, level + rest) for level, rest in levels][:-1]


def _steps(stays: Iterable[_Stay]) -> Iterator[tuple[int, float]]:
    for admitted_ms, until_ms, weight in stays:
        yield admitted_ms, weight
        yield until_ms, -weight
