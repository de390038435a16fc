"""Finding the programs that tests run."""

import os
import shutil
import sys

import pytest

_FOLDERS = ["/usr/sbin", *(f"{sys.prefix}/tools/{folder}" for folder in ("", "bin", "sbin"))]


def program(name, *, required=False):
    """Its path. Without it the test is skipped, or fails if it is `required`."""
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *_FOLDERS]))
    give_up = pytest.fail if required else pytest.skip
    return found or give_up(f"{name} is not installed; tests/install-programs sets it up")
