"""What a release has stored opens whole in every later one.

A folder in tests/stored/ never changes. Each holds a site as that format's release left it: its
file, its bundle, its spool with evidence, its ledger, and what `clearline results --json`
printed then.
"""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from clearline.ledger import jobs, results
from clearline.ledger.database import open_ledger
from clearline.ledger.generations import Generations
from tests.support.sites import evidence_of

STORED = sorted((Path(__file__).parents[1] / "stored").glob("format-*"))


def schema_of(path):
    with closing(open_ledger(path)) as db:
        return db.execute("SELECT type, name, sql FROM sqlite_schema ORDER BY name").fetchall()


@pytest.mark.parametrize("stored", STORED, ids=lambda folder: folder.name)
def test_a_stored_site_keeps_its_results_and_judges_nothing_again(site, stored):
    shutil.copytree(stored, site.directory, dirs_exist_ok=True)
    ledger = site.directory / "ledger.db"
    then = [json.loads(line) for line in (stored / "results.jsonl").read_text().splitlines()]

    assert schema_of(ledger) == schema_of(site.directory / "new.db")
    assert site.results() == then
    with closing(open_ledger(ledger)) as db:
        for job in jobs.select(db, ""):
            assert results.explain(db, Generations(db), job.inference_id).results

    assert "0 images decided" in site.run_until_idle().stdout
    assert site.results() == then
    kept = {evidence_of(image)["inferenceId"] for image in site.spool().glob("*.png")}
    assert kept == {result["inferenceId"] for result in then if result["routeId"] == "line"}
