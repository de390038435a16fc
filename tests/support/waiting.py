"""Waiting for another thread or process, without sleeping longer than it takes."""

import time


def eventually(condition, seconds=90):
    """The first true value that `condition` returns."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"still false after {seconds} s"
        time.sleep(0.02)
    return value
