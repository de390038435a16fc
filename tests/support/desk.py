"""One route's files on a real disk and a real ledger, taken through their life step by step."""

import hashlib
import json
from pathlib import Path

from clearline.bundles.facts import CPU, ModelFacts
from clearline.ledger import intake, jobs, results
from clearline.ledger.database import open_ledger, transaction
from clearline.ledger.generations import Generations
from clearline.messages import Assignment, Known, Settle
from clearline.records import to_json
from clearline.results import Failure, Result, ResultModel, Timings
from clearline.scheduler.jobs.settlement import Report, due_orders, record
from clearline.site.loading import load_site
from clearline.sources.spool_worker import SpoolWorker
from clearline.sources.trigger_worker import TriggerWorker
from clearline.states import State
from clearline.vision.outputs import Decision

EVIDENCE = ".inference.json"


class Desk:
    """Stands in for the scheduler and the cell. The source and the ledger are the real ones."""

    def __init__(
        self, directory, mode="marker", source=None, completion=None, discovery=None, **keys
    ):
        self._discovery = discovery or {}
        self.directory = directory
        self.spool, self.done, self.failed = (directory / n for n in ("spool", "done", "failed"))
        self.spool.mkdir(parents=True, exist_ok=True)
        spool = {"kind": "spool", "root": "spool", "readiness": {"mode": mode}}
        self._route = {
            "id": "line",
            "model": "model",
            "source": ({"kind": "trigger"} if mode == "trigger" else spool) | (source or {}),
            "completion": {"archiveDir": "done", "failedDir": "failed"} | (completion or {}),
        } | keys
        self.db = open_ledger(directory / "state/ledger.db")
        self.db.execute("PRAGMA synchronous = OFF")
        self.now = 0.0
        self.refusals = []
        self.worker = None
        self.activate()
        self.restart()

    def activate(self, model="1", **completion):
        """A new generation, with the model of that number."""
        self._route["completion"] |= completion
        file = self.directory / "site.json"
        site = {
            "bus": {"url": "mqtt://127.0.0.1:1"},
            "models": [{"id": "model", "uri": "model"}],
            "discovery": self._discovery,
            "routes": [self._route],
        }
        file.write_text(json.dumps(site))
        loaded = load_site(file)
        self.discovery = loaded.discovery
        self.generation = Generations(self.db).add(loaded.routes[0], _facts(model))
        self.route = self.generation.route

    def restart(self):
        """A new source, which knows only what the ledger does."""
        inode = self.worker and self.worker.root.inode
        self.close()
        kind = SpoolWorker if self.route.readiness else TriggerWorker
        assignment = Assignment(self.route, True, inode)
        self.worker = kind(assignment, self.discovery, self, lambda: self.now)
        if self.route.readiness:
            self.worker.recall()

    def close(self):
        if self.worker:
            self.worker.close()

    def drop(self, name, data, marker=True):
        path = self.spool / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        if marker:
            Path(f"{path}.done").write_bytes(b"")
        return path

    def capture(self, name, data, capture_id):
        """As a camera does it: the sidecar first."""
        (self.spool / f"{name}.json").write_text(camera_record(data, capture_id))
        return self.drop(name, data, marker=False)

    def walk(self, after_secs=0):
        self.now += after_secs
        self.worker.ask(self.worker.rescan)
        self.work()

    def work(self):
        while self.worker.turn() <= 0:
            pass

    def judge(self, *, publish=False):
        """Decide each ready job. Bytes that start with `bad` do not decode."""
        for job in self.jobs(State.READY):
            failure = self._read(job)
            result = _result(job, failure)
            evidence = to_json(
                {"inferenceId": job.inference_id, "writtenAtMs": 1, "result": result}
            )
            unseen = failure and failure.code != "IMAGE_UNDECODABLE"
            if self.route.outputs.write_result_sidecar and not unseen:
                result = results.with_artifacts(result, evidence)
                self.artifacts = result.artifacts
            ending = State.INPUT_INVALID if failure else State.COMPLETED
            publication = ("topic", b"payload") if publish else None
            conclusion = results.Conclusion(job, result, evidence, ending, True, publication, None)
            results.store(self.db, conclusion, 1)

    def settle(self):
        """One batch of orders for each generation. Gives the errors; their jobs stay due."""
        errors, generations = [], Generations(self.db)
        for generation in map(generations.__getitem__, generations.numbers()):
            if batch := due_orders(self.db, generation):
                message = Settle(generation.route, [order for _, order in batch])
                reports = [
                    Report(*asked, told)
                    for asked, told in zip(batch, self.worker.settle(message), strict=True)
                ]
                record(self.db, "line", [r for r in reports if not r.outcome.error], 1)
                errors += [r.outcome.error for r in reports if r.outcome.error]
        return errors

    def confirm(self):
        """The broker has taken everything."""
        self.db.execute("UPDATE jobs SET state = 'CLEANUP_PENDING' WHERE state = 'PUBLISH_PENDING'")
        self.db.execute("DELETE FROM outbox")

    def drain(self):
        """Until there is nothing left to do."""
        self.walk()
        for _ in range(20):
            self.judge()
            self.confirm()
            assert self.settle() == []
            self.walk(after_secs=10)
            if all(job.ended_ms for job in self.jobs()):
                return
        raise AssertionError(f"never finished: {self.jobs()}")

    def jobs(self, state=None):
        return jobs.select(self.db, "WHERE ?1 IS NULL OR state = ?1 ORDER BY id", state)

    def paths(self):
        return [job.source.relative_path for job in self.jobs()]

    def reasons(self):
        return sorted((each.relative_path, each.reason) for each in self.refusals)

    def result_count(self):
        return self.db.execute("SELECT count(*) FROM results").fetchone()[0]

    def _read(self, job):
        try:
            data = (self.route.root / job.path.decode(errors="surrogateescape")).read_bytes()
        except FileNotFoundError:
            return Failure("INPUT_MISSING", "gone", "permanent")
        if sha256(data) != job.source.sha256:
            return Failure("INPUT_CHANGED", "changed", "permanent")
        return Failure("IMAGE_UNDECODABLE", "bad", "permanent") if data[:3] == b"bad" else None

    # The source's link to the ledger

    def admit(self, route, root, admissions, refusals=(), vanished=()):
        self.refusals += refusals
        with transaction(self.db):
            intake.forget_files(self.db, route, vanished)
            admitted = [intake.admit(self.db, self.generation, a, 1, ()) for a in admissions]
        return [each.inference_id for each in admitted]

    def known_files(self, route):
        return {path: Known(*known) for path, *known in intake.known_files(self.db, route)}

    def knows_evidence(self, inference_id, sha256, written_at_ms):
        return results.knows_evidence(self.db, inference_id, sha256)

    def shared_paths(self, route):
        return set(jobs.shared_paths(self.db, Generations(self.db).numbers(route)))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def camera_record(data, capture_id, **keys):
    image = {"bytes": len(data), "sha256": sha256(data)}
    return json.dumps({"captureId": capture_id, "image": image} | keys, ensure_ascii=False)


def tree(directory):
    """The bytes of every file below it, hidden ones too, by relative name."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def assert_evidence_is_true(*directories):
    """Nothing is left hidden, and each plain sidecar lies beside the very image that it judged."""
    for files in map(tree, directories):
        assert not [name for name in files if ".clearline-" in name]
        for name, data in files.items():
            if name.endswith(".png" + EVIDENCE):
                judged = json.loads(data)["result"]["source"]["sha256"]
                assert judged == sha256(files[name.removesuffix(EVIDENCE)]), name


def _facts(model):
    return ModelFacts(
        id="model",
        version=model,
        digest=f"sha256:{model * 64}",
        providers_permitted=(CPU,),
        provider_policy="preferListed",
        min_onnx_runtime="1.18",
        estimated_mib=1,
        transform_version="1",
        transform={},
        rules=None,
        image_input="input",
        warmup_samples=0,
    )


def _result(job, failure):
    return Result(
        schema_version="1.0",
        inference_id=job.inference_id,
        route_id="line",
        status="FAILED" if failure else "SUCCEEDED",
        source=job.source,
        model=ResultModel("model", "1", "sha256:", "onnxruntime", (CPU,), None),
        decision=Decision.hold("no cell looked"),
        timings_ms=Timings(0),
        error=failure,
    )
