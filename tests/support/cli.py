"""Calling the command as a user does."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "clearline"]


def clearline(*arguments, expect=0, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == expect, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done
