import pytest

from tests.support.sites import SiteFolder


@pytest.fixture
def site(tmp_path):
    folder = SiteFolder(tmp_path)
    yield folder
    folder.close()
    if folder.log.exists():
        print(folder.log.read_text(errors="replace")[-6000:])
