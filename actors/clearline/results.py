"""The result of a job and the evidence that records it, as users and consumers receive them."""

from typing import Literal

from msgspec import Raw

from clearline.records import Record
from clearline.vision.outputs import Decision, Outputs

SCHEMA_VERSION = "1.0"

SourceKind = Literal["spool", "inline", "reference"]
FailureClass = Literal["transient", "permanent", "contaminating"]


class ResultSource(Record, frozen=True):
    kind: SourceKind
    relative_path: str  # bytes that are not UTF-8 are percent-encoded
    bytes: int
    sha256: str
    capture_id: str | None = None
    camera_id: str | None = None
    correlation_id: str | None = None
    captured_at_ms: int | None = None


class Gpu(Record, frozen=True):
    device_id: str
    class_: str


class ResultModel(Record, frozen=True):
    id: str
    version: str
    digest: str
    runtime: Literal["onnxruntime"]
    providers: tuple[str, ...]  # as the session got them; ("none",) without a session
    gpu: Gpu | None
    transform_version: str | None = None
    runtime_version: str | None = None


class Timings(Record, frozen=True):
    total: float
    queue: float | None = None
    model_load: float | None = None
    preprocess: float | None = None
    inference: float | None = None
    postprocess: float | None = None


class Artifacts(Record, frozen=True):
    evidence_id: str
    local_relative_path: str
    sha256: str
    bytes: int


class Failure(Record, frozen=True):
    code: str
    message: str
    class_: FailureClass

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Result(Record, frozen=True, kw_only=True):
    schema_version: str
    inference_id: str
    route_id: str
    status: Literal["SUCCEEDED", "FAILED"]
    source: ResultSource
    model: ResultModel
    decision: Decision
    outputs: Outputs | None = None
    timings_ms: Timings
    artifacts: Artifacts | None = None
    error: Failure | None = None


class Evidence(Record, frozen=True):
    """The content of `<image>.inference.json`."""

    schema_version: str
    evidence_id: str
    inference_id: str
    route_id: str
    config_generation: int
    written_at_ms: int
    result: Result
    provider_policy: str
    min_onnxruntime: str
    transform_version: str
    transform: Raw  # the bundle's own description of its preprocessing
    decision_rules: Raw  # the rules that decided; null if there were none
    staged_path: str | None = None
