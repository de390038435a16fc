"""A simulated camera adapter: files with sidecars, hints, and a catalog that it serves in pages."""

import hashlib
import json
import time
import uuid

from clearline.bus.formats import Message
from clearline.bus.reports import timestamp
from tests.support.broker import DEVICE, Peer

STATUS = "sb/capture-status"


class SimulatedCamera(Peer):
    def __init__(self, broker, output_root, instance="cam-01", format="edgecommons", page=7):
        self.output_root = output_root
        self.instance = instance
        self.catalog = []
        self.questions = []
        self.fail_later_pages = False
        self._page = page
        self._cursors = {}
        self._topic = f"ecv1/{DEVICE}/camera-adapter/{instance}"
        super().__init__(broker, format, [f"{self._topic}/cmd/{STATUS}"])

    def capture(self, image, *, sidecar=True, at_ms=None):
        """Installs a JPEG as the adapter does, lists it in the catalog and gives its record."""
        at_ms = at_ms or time.time_ns() // 10**6
        record = self._record(image, at_ms)
        path = self.output_root / record["image"]["relativePath"]
        path.parent.mkdir(parents=True, exist_ok=True)
        if sidecar:
            _install(path.with_name(f"{path.name}.json"), json.dumps(record).encode(), "sidecar")
        _install(path, image, "image")
        times = {"acceptedAtMs": at_ms, "terminalAtMs": at_ms}
        names = {"captureId": record["captureId"], "instance": self.instance}
        self.catalog.append({**names, **times, "state": "SUCCEEDED", "result": record})
        return record

    def announce(self, record):
        hint = Message("ImageCaptured", record, correlation_id=record["correlationId"])
        self.send(f"{self._topic}/app/image/captured", hint)

    def receive(self, topic, payload):
        request = self.format.decode(payload)
        question = {k: v for k, v in request.body.items() if k not in ("replyTo", "correlationId")}
        self.questions.append(question)
        body = {"verb": STATUS, **self._answer(question)}
        self.send(request.reply_to, Message(STATUS, body, "command", None, request.correlation_id))

    def _answer(self, question):
        cursor = question.get("cursor")
        if question.keys() - {"states", "instance", "limit", "cursor"} or not question["states"]:
            return _failure("BAD_ARGS")
        if cursor and (self.fail_later_pages or cursor not in self._cursors):
            return _failure("DEVICE_UNAVAILABLE" if self.fail_later_pages else "BAD_ARGS")
        listed = [
            job
            for job in sorted(self.catalog, key=_position, reverse=True)
            if job["state"] in question["states"]
            and question.get("instance") in (None, job["instance"])
            and (not cursor or _position(job) < self._cursors[cursor])
        ]
        jobs, following = listed[: min(self._page, question.get("limit", 100))], None
        if len(listed) > len(jobs):
            following = uuid.uuid4().hex
            self._cursors[following] = _position(jobs[-1])
        return {"ok": True, "result": {"jobs": jobs, "nextCursor": following}}

    def _record(self, image, at_ms):
        capture_id, moment = f"cap_{uuid.uuid4()}", timestamp(at_ms)
        relative = f"{self.instance}/{moment[:10].replace('-', '/')}/{at_ms}-{capture_id}.jpg"
        return {
            "schemaVersion": 1,
            "eventId": f"evt_{uuid.uuid4().hex}",
            "captureId": capture_id,
            "cameraId": self.instance,
            "correlationId": str(uuid.uuid4()),
            "captureProfile": "inspection",
            "captureMode": "simulated",
            "trigger": {"type": "command", "requestId": uuid.uuid4().hex},
            "timestamps": {"requestedAt": moment, "persistedAt": moment},
            "durationsMs": {"total": 0},
            "image": {
                "absolutePath": f"/as/the/camera/sees/it/{relative}",
                "relativePath": relative,
                "contentType": "image/jpeg",
                "encoding": "jpeg",
                "bytes": len(image),
                "sha256": hashlib.sha256(image).hexdigest(),
            },
            "camera": {"backend": "sim"},
            "metadata": {},
        }


def _position(job):
    return job["acceptedAtMs"], job["captureId"]


def _failure(code):
    return {"ok": False, "error": {"code": code, "message": "simulated"}}


def _install(path, data, kind):
    partial = path.with_name(f".camera-adapter-{uuid.uuid4().hex}.{kind}.partial")
    partial.write_bytes(data)
    partial.rename(path)
