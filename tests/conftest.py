import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

import clearline  # noqa: F401  (switches off telemetry before any test imports a runtime)

# A shell starts a background job with Ctrl-C ignored, which the tests' commands would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data():
    """The folder of public photographs, format samples and small real models."""
    folder = os.environ.get("CLEARLINE_TEST_DATA")
    if not folder:
        pytest.skip("CLEARLINE_TEST_DATA does not name the folder of test data")
    return Path(folder).resolve(strict=True)
