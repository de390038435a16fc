import json

from clearline.ledger.identity import capture_key, content_key


def test_the_inference_ids_match_the_vectors(data):
    vectors = json.loads((data / "bus/inference-ids.json").read_text("utf-8"))
    assert len(vectors) == 4
    for vector in vectors:
        form, route, subject, *digests = vector["key"].split("|")
        if form == "1":
            derived = capture_key(route, subject, *digests, None)
        else:
            derived = content_key(route, subject.encode(), *digests, None)
        assert derived == vector["inferenceId"]
