import pytest

from clearline.bundles.facts import CUDA
from tests.support.corpus import serve_corpus_on_card
from tests.support.sites import SiteFolder


@pytest.mark.timeout(3600)
def test_a_corpus_past_the_budget_is_served_with_no_out_of_memory_and_no_recycle(tmp_path):
    site = SiteFolder(tmp_path)
    try:
        serve_corpus_on_card(site)
        assert {result.model.providers[0] for result in site.client.results()} == {CUDA}
    finally:
        site.close()
