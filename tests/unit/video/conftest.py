import pytest

from tests.support.clips import colour_picture, write_clip
from tests.support.graphs import detection_bundle


@pytest.fixture(scope="package", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="package")
def bundle(tmp_path_factory):
    return detection_bundle(tmp_path_factory.mktemp("bundle"))


@pytest.fixture(scope="package")
def clip(tmp_path_factory):
    """45 frames at 10 a second: 15 red, 15 green, 15 blue."""
    return write_clip(tmp_path_factory.mktemp("clip") / "colours.mp4", picture=colour_picture)
