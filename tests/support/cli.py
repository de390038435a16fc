"""Calling the command as a user does."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

COMMAND = [sys.executable, "-m", "clearline"]


def clearline(*arguments, expect=0, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == expect, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def clearline_here(*arguments, expect=0):
    """The same in this process, which is far quicker."""
    from clearline.cli.app import main

    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with (
        patch.object(sys, "argv", ["clearline", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    assert ended.value.code == expect, err.getvalue()
    printed = out.buffer.getvalue().decode()
    return subprocess.CompletedProcess(arguments, expect, printed, err.getvalue())
