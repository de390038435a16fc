import unicodedata
from random import Random

import pytest

from clearline.ledger import search as searching
from clearline.ledger.search import PAGE, Search, search
from tests.support.pasts import Past, write_past


def names(db, **asked):
    """Everything that matches, however many turns it takes."""
    found = search(db, Search(**asked))
    results = found.results
    while found.older:
        found = search(db, Search(**asked, before=found.older))
        assert len(found.results) <= PAGE
        results = results + found.results
    return [stored.result.source.relative_path for stored in results]


@pytest.mark.parametrize("stretch", [7, PAGE, 1000])
def test_turn_by_turn_it_finds_every_match_once_and_newest_first(db, monkeypatch, stretch):
    monkeypatch.setattr(searching, "STRETCH", stretch)
    random = Random(stretch)
    past = [
        Past(f"{n}.jpg", random.choice("ab"), random.choice(["CLEAR", "HOLD"]), f"shot-{n % 9}")
        for n in range(300)
    ]
    write_past(db, past)
    for route, outcome, text, after in [
        (None, None, "", 0),
        ("a", None, "", 0),
        ("b", "HOLD", "1", 0),
        (None, "CLEAR", "SHOT-4", 120),
        (None, "FAIL", "", 0),
        ("unknown", None, "", 0),
    ]:
        assert names(db, route=route, outcome=outcome, text=text, after=after) == [
            job.name
            for job in reversed(past[after:])
            if route in (None, job.route) and outcome in (None, job.outcome)
            if text.lower() in job.name or text.lower() in job.capture
        ]


@pytest.mark.parametrize("text", ["%", "_", "\\", "'", '"', "<b>"])
def test_what_means_something_to_sql_or_json_is_only_text(db, text):
    write_past(db, [Past("plain.jpg"), Past(f"a{text}b.jpg")])
    assert names(db, text=text) == [f"a{text}b.jpg"]


def test_an_accent_is_found_however_it_was_composed(db):
    spellings = [unicodedata.normalize(form, "café.jpg") for form in ("NFC", "NFD")]
    write_past(db, [Past(name) for name in ["cafe.jpg", *spellings]])
    assert names(db, text=spellings[0]) == names(db, text=spellings[1]) == spellings[::-1]


def test_an_inference_id_is_found_in_one_turn_however_old(db, monkeypatch):
    monkeypatch.setattr(searching, "STRETCH", 5)
    write_past(db, [Past(f"{n}.jpg") for n in range(1, 50)])
    found = search(db, Search("job-2"))
    assert [stored.result.source.relative_path for stored in found.results] == ["2.jpg"]
    assert (found.newest, found.older) == (49, None)


def test_it_does_not_search_on_through_what_has_been_pruned(db, monkeypatch):
    monkeypatch.setattr(searching, "STRETCH", 10)
    write_past(db, [Past()] * 100)
    db.execute("DELETE FROM results WHERE id <= 90")
    assert search(db, Search("absent")).older is None
