import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from clearline.console.line import Line
from clearline.errors import ClearlineError


class EchoLink:
    """Raises the argument that it is given, or else answers with its thread."""

    closed = False

    def call(self, verb, failure=None, **options):
        if failure:
            raise failure
        return threading.current_thread()

    def close(self):
        self.closed = True


@pytest.mark.parametrize(
    "failure, code, hangs_up",
    [
        (ClearlineError("SITE_NOT_RUNNING", "gone"), "SITE_NOT_RUNNING", True),
        (TimeoutError(), "SITE_NOT_ANSWERING", True),
        (ClearlineError("NOT_FOUND", "no such job"), "NOT_FOUND", False),
    ],
)
def test_it_connects_afresh_only_after_losing_the_site(failure, code, hangs_up):
    first, second = links = EchoLink(), EchoLink()
    with closing(Line(iter(links).__next__)) as line:
        with pytest.raises(ClearlineError, match=code):
            line.ask("status", failure)
        assert first.closed == hangs_up
        line.ask("status")
    assert (first.closed, second.closed) == (True, hangs_up)


def test_every_page_shares_one_thread_to_the_site():
    with closing(Line(EchoLink)) as line, ThreadPoolExecutor(8) as pages:
        assert len(set(pages.map(line.ask, ["status"] * 50))) == 1
