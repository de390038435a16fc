"""What the scheduler knows of a model. Importing this loads no array library."""

from typing import Any, Literal

from clearline.records import Record
from clearline.vision.rule_types import DecisionRules

Provider = Literal["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]
ProviderPolicy = Literal["requireListed", "preferListed"]

CPU: Provider = "CPUExecutionProvider"
CUDA: Provider = "CUDAExecutionProvider"
GpuSpeedUp = Literal["savedGraph", "batches", "pixels"]


class ModelFacts(Record, frozen=True, kw_only=True):
    """Stored in the ledger with each generation, so a new field needs a default."""

    id: str
    version: str
    digest: str  # "sha256:" and the hex digest of the archive, or of a directory's pack
    providers_permitted: tuple[Provider, ...]
    provider_policy: ProviderPolicy
    min_onnx_runtime: str
    estimated_mib: int
    measured_mib: dict[str, int] = {}  # the bundle's peak while loading, by device class
    transform_version: str
    transform: dict[str, Any]  # the bundle's own words for its preprocessing, kept as evidence
    rules: DecisionRules | None
    image_input: str | None  # set if the model's only input is an image, so it can serve a route
    warmup_samples: int
