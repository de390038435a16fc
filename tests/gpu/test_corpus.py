import statistics

import pytest

from clearline.bundles.facts import CUDA
from clearline.executor.devices import Card
from tests.support.corpus import serve_corpus, sizes_past
from tests.support.sites import SiteFolder

BUDGET_MIB = 13 * 1024


@pytest.mark.timeout(3600)
def test_a_corpus_past_the_budget_is_served_with_no_out_of_memory_and_no_recycle(tmp_path):
    """It writes about 23 GiB of bundles, and the site's cache takes twice that."""
    total_mib = Card(0).device.total_mib
    percent = min(80, 100 * BUDGET_MIB // total_mib)
    budget_mib = total_mib * percent // 100
    site = SiteFolder(tmp_path)
    try:
        evidence = serve_corpus(
            site,
            sizes_past(budget_mib, largest=min(1500, budget_mib // 4)),
            total_mib,
            percent,
            images=960,
            rate=8,
            session_mib=128,
            runtime={"providers": [CUDA]},
            gpu={"devices": ["0"]},
        )
    finally:
        site.close()

    results = [each["result"] for each in evidence]
    assert {result["model"]["providers"][0] for result in results} == {CUDA}
    median_ms = statistics.median(result["timingsMs"]["total"] for result in results)
    print(f"median latency: {median_ms / 1000:.2f} s")
