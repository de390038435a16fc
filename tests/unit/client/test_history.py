"""`results` and `explain` on the ledger of a site that is down."""

import csv
import io
import json
import time
from contextlib import closing, suppress
from datetime import UTC, datetime

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from clearline.client.history import result_filter
from clearline.errors import UsageError
from clearline.ledger.database import open_ledger
from tests.support.cli import clearline_here
from tests.support.pasts import Past, write_past
from tests.support.sites import SiteFolder, spool_route

NEW_YEAR_MS = round(datetime(2020, 1, 1, tzinfo=UTC).timestamp() * 1000)
AWKWARD = 'prüfung, "2"\x1b[2J.png'


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = SiteFolder(tmp_path_factory.mktemp("ligne d'été ?#%"))
    folder.configure([spool_route(), spool_route("new")])
    with closing(open_ledger(folder.directory / "state/ledger.db")) as db:
        past = [
            Past("old.png", "removed", decided_ms=NEW_YEAR_MS - 1),
            Past(AWKWARD, outcome="FAIL", capture="c-1", decided_ms=NEW_YEAR_MS),
        ]
        write_past(db, past)
    return folder


def results(site, *options, **expecting):
    return clearline_here("results", "--site", site.file, *options, **expecting)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--route", "line"], [AWKWARD]),
        (["--route", "removed"], ["old.png"]),
        (["--route", "new"], []),
        (["--capture", "c-1"], [AWKWARD]),
        (["--since", "2020-01-01T01:00+01:00"], [AWKWARD]),
        (["--since", "999999999d"], ["old.png", AWKWARD]),
    ],
)
def test_each_filter_selects_its_results(site, options, expected):
    lines = results(site, "--json", *options).stdout.splitlines()
    assert [json.loads(line)["source"]["relativePath"] for line in lines] == expected


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["--route", "lien"], 1, "NOT_FOUND: there is no route 'lien'"),
        (["--route", ""], 1, "NOT_FOUND"),
        (["--outcome", "pass"], 2, "not CLEAR, HOLD or FAIL"),
        (["--outcome", ""], 2, "not CLEAR, HOLD or FAIL"),
        (["--since", "01/02/2020"], 2, "write '01/02/2020' as"),
        (["--csv", "--json"], 2, "not both"),
    ],
)
def test_a_mistyped_filter_is_refused_before_anything_is_printed(site, options, status, cause):
    done = results(site, *options, expect=status)
    assert cause in done.stderr
    assert not done.stdout


def test_a_name_is_whole_in_csv_and_harmless_in_a_table(site):
    _, row = csv.DictReader(io.StringIO(results(site, "--csv").stdout))
    assert (row["relativePath"], row["captureId"], row["errorCode"]) == (AWKWARD, "c-1", "")
    assert datetime.fromisoformat(row["decidedAt"]).timestamp() * 1000 == NEW_YEAR_MS
    for command in (["results"], ["explain", row["inferenceId"]]):
        assert '"2"\\x1b[2J.png' in clearline_here(*command, "--site", site.file).stdout


def test_a_ledger_that_is_damaged_past_its_header_is_named(tmp_path):
    site, ledger = SiteFolder(tmp_path).configure(), tmp_path / "state/ledger.db"
    with closing(open_ledger(ledger)) as db:
        write_past(db, [Past()])
        query = (
            "SELECT (rootpage - 1) * page_size FROM sqlite_schema, pragma_page_size WHERE name = ?"
        )
        (offset,) = db.execute(query, ["results"]).fetchone()
    with ledger.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 100)
    assert "LEDGER_UNUSABLE" in results(site, expect=1).stderr


@pytest.mark.parametrize(("age", "seconds"), [("90m", 5400), ("1.5h", 5400), ("7d", 604_800)])
def test_an_age_counts_back_from_now(age, seconds, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 2e9)
    assert result_filter(since=age).since_ms == (2e9 - seconds) * 1000


@given(st.text("0123456789-+:.,TWZsmhd e", max_size=30) | st.datetimes().map(datetime.isoformat))
@example("0001-01-01")
@example("9999-12-31T23:59:59-23:59")
@example("1." + "9" * 5000 + "d")
def test_any_since_is_refused_or_a_moment_that_the_ledger_can_hold(text):
    with suppress(UsageError):
        assert abs(result_filter(since=text).since_ms) < 2**63
