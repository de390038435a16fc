"""SIGKILL at random while images pour in. `pytest -s` shows the figures."""

import random
import time
from collections import Counter
from contextlib import closing, suppress

import psutil
import pytest

from clearline.ledger import jobs
from clearline.ledger.database import read_ledger
from tests.support.faults import assert_each_judged_once, burst
from tests.support.waiting import eventually

VICTIMS = ["Executor", "Executor", "Source", "SchedulerActor", "Executor", "Source", "site"]


def look_at_ledger(site, question):
    with closing(read_ledger(site.directory / "state/ledger.db")) as db:
        return question(db)


def completed(site):
    return look_at_ledger(site, jobs.counts)["COMPLETED"]


def kill(site, victim, chance):
    if victim == "site":
        site.kill()
        site.start(wait=False)
    else:
        with suppress(psutil.NoSuchProcess):
            chance.choice(eventually(lambda: site.actors(victim))).kill()


def run_chaos(site, images, kills, seed):
    chance, began = random.Random(seed), time.monotonic()
    victims = [VICTIMS[number % len(VICTIMS)] for number in range(kills)]
    chance.shuffle(victims)
    site.configure(runtime={"allowCpuOnly": True, "cpuCells": 2}, scheduler={"maxRestarts": 1000})
    site.start()
    expected, owed_at_kills = {}, []
    for turn, victim in enumerate(victims):
        expected |= burst(site, range(images * turn // kills, images * (turn + 1) // kills))
        if chance.random() < 0.75:  # at work; otherwise it may still be recovering from the last
            before = completed(site)
            eventually(lambda: before < completed(site) or before == len(expected))  # noqa: B023
        time.sleep(chance.expovariate(50))
        owed_at_kills.append(len(expected) - completed(site))
        kill(site, victim, chance)
    eventually(lambda: completed(site) == images, 250)

    assert_each_judged_once(site, expected)
    most_attempts = "SELECT max(attempts) FROM jobs"
    assert look_at_ledger(site, lambda db: db.execute(most_attempts).fetchone()) == (1,)
    assert "Traceback" not in site.log.read_text()
    by_strikes = "SELECT strikes, count(*) FROM jobs GROUP BY strikes"
    print(
        f"{images} images in {time.monotonic() - began:.0f} s; killed {dict(Counter(victims))},",
        f"{sum(map(bool, owed_at_kills))} times with work owed; jobs by strikes",
        look_at_ledger(site, lambda db: dict(db.execute(by_strikes))),
    )


def test_no_image_is_lost_or_judged_twice_in_a_little_chaos(site):
    run_chaos(site, images=1400, kills=7, seed=1)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_no_image_is_lost_or_judged_twice_in_much_chaos(site):
    run_chaos(site, images=10_000, kills=56, seed=2)
