import itertools
import tempfile
from pathlib import Path

import pytest

from tests.support.desk import Desk


@pytest.fixture
def new_desk(tmp_path):
    numbers, made = itertools.count(), []

    def new_desk(*arguments, **keys):
        while made:
            end(made.pop())
        made.append(Desk(tmp_path / str(next(numbers)), *arguments, **keys))
        return made[-1]

    def end(desk):
        desk.close()
        desk.db.close()

    yield new_desk
    for desk in made:
        end(desk)


@pytest.fixture
def desk(new_desk):
    return new_desk()


@pytest.fixture
def other_filesystem(tmp_path):
    shared_memory = Path("/dev/shm")
    if not shared_memory.is_dir() or shared_memory.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("/dev/shm is not a second filesystem")
    with tempfile.TemporaryDirectory(dir=shared_memory) as directory:
        yield Path(directory)
