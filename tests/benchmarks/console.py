"""What the console costs a scheduler with a long past: `python -m tests.benchmarks.console`."""

import asyncio
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from clearline.ledger.database import open_ledger, read_ledger
from clearline.ledger.search import Search, search
from clearline.ledger.trend import trend
from tests.support.pasts import Past, write_past

DAY_MS = 86_400_000
ROUTES = 300


def busy_day(results, end_ms=DAY_MS):
    for n in range(results):
        decided = end_ms - DAY_MS + n * DAY_MS // results
        outcome = "CLEAR" if n % 97 else "HOLD"
        name = f"2027/01/frame-{n:08}.jpg"
        yield Past(name, f"cam-{n % ROUTES}", outcome, f"shot-{n}", decided - n % 400, decided)


def to_the_end(db, **asked):
    found = search(db, Search(**asked))
    while found.older:
        found = search(db, Search(**asked, before=found.older))


QUESTIONS = {
    "newest results": lambda db: search(db, Search()),
    "one route's HOLDs, one turn": lambda db: search(db, Search(route="cam-7", outcome="HOLD")),
    "an inferenceId": lambda db: search(db, Search("job-5")),
    "an absent name, one turn": lambda db: search(db, Search("absent")),
    "an absent name, every turn": partial(to_the_end, text="absent"),
    "plots of 15 min": lambda db: trend(db, DAY_MS, 900_000),
    "plots of 24 h": lambda db: trend(db, DAY_MS, DAY_MS),
}


async def measure(ledger, question):
    """As the verbs run it, beside a loop that wants to wake every millisecond."""

    def answer():
        start = time.thread_time()
        with closing(read_ledger(ledger)) as db:
            question(db)
        return time.thread_time() - start

    answering, longest_wait = asyncio.ensure_future(asyncio.to_thread(answer)), 0
    while not answering.done():
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        longest_wait = max(longest_wait, time.perf_counter() - start)
    return answering.result(), longest_wait


def main(results=1_000_000):
    with tempfile.TemporaryDirectory() as directory:
        ledger = Path(directory) / "ledger.db"
        with closing(open_ledger(ledger)) as db:
            write_past(db, busy_day(results))
        print(f"{f'{results:,} results; median of 5':32}{'CPU ms':>8}{'longest tick, ms':>20}")
        for name, question in QUESTIONS.items():
            runs = [asyncio.run(measure(ledger, question)) for _ in range(5)]
            cpu, tick = (sorted(column)[2] * 1000 for column in zip(*runs, strict=True))
            print(f"{name:32}{cpu:8.1f}{tick:20.1f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
