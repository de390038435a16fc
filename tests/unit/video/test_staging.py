"""The private directory in which a video's outputs are built."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from clearline.video.staging import workspace


def test_runs_that_come_and_go_each_have_the_workspace_alone(tmp_path):
    def visit(_):
        with workspace(tmp_path / "new" / "result") as work:
            (work / "mine").touch(exist_ok=False)
            (work / "mine").unlink()

    with ThreadPoolExecutor(4) as runs:
        list(runs.map(visit, range(400)))
    assert list((tmp_path / "new").iterdir()) == []


@pytest.mark.parametrize("name", ["new", "new/.result.partial"])
@pytest.mark.parametrize("make", [lambda path: path.touch(), lambda path: path.symlink_to("gone")])
def test_a_file_or_a_broken_link_in_the_way_is_an_error(tmp_path, name, make):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    make(tmp_path / name)
    with pytest.raises(OSError, match=name), workspace(tmp_path / "new" / "result"):
        pass
