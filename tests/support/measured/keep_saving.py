"""A coverage plugin. Actors end by SIGKILL, so what they have run is saved as they go."""

import threading
import time

import coverage


def coverage_init(registry, options):
    threading.Thread(target=keep_saving).start()


def keep_saving():
    while threading.main_thread().is_alive():  # so it has ended before the last save begins
        time.sleep(0.3)
        if measuring := coverage.Coverage.current():
            measuring.save()
