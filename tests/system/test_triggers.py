"""`site.infer`: a durable job with no broker."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from clearline.errors import ClearlineError
from tests.support.pictures import picture
from tests.support.sites import evidence_of, files_in, spool_route, trigger_route


def test_infer_judges_bytes_and_files_once_each(site, tmp_path):
    archived = trigger_route("archived", completion={"archiveDir": "done/archived"})
    site.configure([trigger_route(), archived, spool_route()]).start()
    infer = site.client.infer

    large = picture(size=(640, 480))
    assert len(large) > 64 << 10
    first = infer("adhoc", large)
    assert (first.decision.outcome, first.source.kind) == ("CLEAR", "inline")
    assert infer("adhoc", large) == first

    part = tmp_path / "prüfung 1.png"
    part.write_bytes(picture((255, 0, 0)))
    red = infer("archived", part)
    assert not red.decision.passed and part.exists()
    evidence = evidence_of(site.done("archived") / red.source.relative_path)
    assert evidence["inferenceId"] == red.inference_id

    held = infer("adhoc", b"not an image")
    assert (held.decision.outcome, held.error.code) == ("HOLD", "IMAGE_UNDECODABLE")
    mistakes = [
        ("line", large, "BAD_ARGS"),
        ("no", large, "NOT_FOUND"),
        ("adhoc", b"", "EMPTY_BODY"),
    ]
    for route, image, code in mistakes:
        with pytest.raises(ClearlineError, match=code):
            infer(route, image)

    with ThreadPoolExecutor(8) as callers:
        answers = list(callers.map(lambda n: infer("archived", picture(seed=n // 4)), range(80)))
    assert {each.decision.outcome for each in answers} == {"CLEAR"}
    assert len({each.inference_id for each in answers}) == 20
    assert len(list(site.client.results(route="archived"))) == 21
    assert files_in(site.directory / "state/staging/archived") == []
