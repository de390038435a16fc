"""A ledger with a made-up past, written straight into its tables."""

from typing import NamedTuple

from clearline.bundles.facts import CPU, ModelFacts
from clearline.ledger.database import transaction
from clearline.ledger.generations import Generations
from clearline.records import from_json, to_json
from clearline.results import ResultSource
from clearline.site.config import Route

_DIGEST = "sha256:" + "0" * 64
_FACTS = ModelFacts(
    id="model",
    version="1",
    digest=_DIGEST,
    providers_permitted=(CPU,),
    provider_policy="preferListed",
    min_onnx_runtime="1",
    estimated_mib=1,
    transform_version="1",
    transform={},
    rules=None,
    image_input="image",
    warmup_samples=0,
)


class Past(NamedTuple):
    name: str = "image.jpg"
    route: str = "line"
    outcome: str = "CLEAR"
    capture: str | None = None
    admitted_ms: int = 0
    decided_ms: int | None = 0  # None if it still waits


def write_past(db, past):
    """Results are stored in the order given. A job's `inferenceId` is `job-` and its row's id."""
    generations = {}
    with transaction(db):
        first = db.execute("SELECT coalesce(max(id), 0) + 1 FROM jobs").fetchone()[0]
        for number, job in enumerate(past, first):
            if job.route not in generations:
                generations[job.route] = _generation(db, job.route)
            _write(db, number, generations[job.route], job)


def _generation(db, name):
    source = {"kind": "spool", "root": "/nowhere", "readiness": {"mode": "marker"}}
    route = from_json(to_json({"id": name, "model": "model", "source": source}), Route)
    return Generations(db).add(route, _FACTS).id


def _write(db, number, generation, job):
    source = ResultSource("spool", job.name, 1, "0" * 64, job.capture)
    state = "READY" if job.decided_ms is None else "COMPLETED"
    db.execute(
        """INSERT INTO jobs (id, inference_id, generation, state, path, stat, source, admitted_ms)
        VALUES (?1, 'job-' || ?1, ?, ?, ?, '', ?, ?)""",
        (number, generation, state, job.name.encode(), to_json(source), job.admitted_ms),
    )
    if job.decided_ms is not None:
        cursor = db.execute(
            """INSERT INTO results (job, succeeded, generation, outcome, capture_id, at_ms)
            VALUES (?, 1, ?, ?, ?, ?)""",
            (number, generation, job.outcome, job.capture, job.decided_ms),
        ).lastrowid
        evidence = to_json(_evidence(f"job-{number}", generation, job, source))
        db.execute("INSERT INTO evidence (result, document) VALUES (?, ?)", (cursor, evidence))


def _evidence(name, generation, job, source):
    model = {"id": "model", "version": "1", "digest": _DIGEST, "runtime": "onnxruntime"}
    decision = {"outcome": job.outcome, "pass": job.outcome == "CLEAR", "rule": "pass"}
    shared = {"schemaVersion": "1.0", "inferenceId": name, "routeId": job.route}
    result = shared | {
        "status": "SUCCEEDED",
        "source": source,
        "model": model | {"providers": [CPU], "gpu": None},
        "decision": decision | {"confidence": None, "threshold": None},
        "timingsMs": {"total": job.decided_ms - job.admitted_ms},
    }
    return shared | {
        "evidenceId": name,
        "configGeneration": generation,
        "writtenAtMs": job.decided_ms,
        "result": result,
        "providerPolicy": "preferListed",
        "minOnnxruntime": "1",
        "transformVersion": "1",
        "transform": {},
        "decisionRules": None,
    }
