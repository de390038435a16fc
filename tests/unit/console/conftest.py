import threading
from contextlib import closing

import pytest

from clearline.console.server import Console
from clearline.errors import ClearlineError
from clearline.ledger.database import open_ledger


class ScriptedLine:
    """Stands in for a site: a test gives it a function for each verb, and the files."""

    def __init__(self):
        self.verbs = {}
        self.files = {}

    def ask(self, verb, *arguments):
        if verb not in self.verbs:
            raise ClearlineError("SITE_NOT_RUNNING", "no site is running")
        return self.verbs[verb](*arguments)

    def read(self, address):
        return self.files[address.file.path]


@pytest.fixture
def db(tmp_path):
    with closing(open_ledger(tmp_path / "ledger.db")) as ledger:
        yield ledger


@pytest.fixture
def line():
    return ScriptedLine()


@pytest.fixture
def console(line):
    with Console(line, 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
