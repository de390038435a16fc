"""The schema of `manifest.json`. Importing this loads no array library."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from clearline.bundles.facts import Provider, ProviderPolicy
from clearline.bundles.layout import MEMBER_PATH
from clearline.errors import ModelError
from clearline.records import Document, Positive, Sha256, cause_and_place, from_saved_json
from clearline.vision.family_params import PARAMS, Count, FamilyParams, Fraction, Natural
from clearline.vision.outputs import Family
from clearline.vision.preprocess_types import Preprocess
from clearline.vision.rule_types import DecisionRules
from clearline.vision.rules import validate_rules

_MOST_CAUSE_CHARACTERS = 2000  # a cause may quote the manifest

_ID = r"^[A-Za-z0-9][A-Za-z0-9._-]*\Z"
_IDENTIFIER = r"^[A-Za-z_][A-Za-z0-9_]*\Z"
_RFC_3339 = r"^\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d:\d\d(\.\d+)?([Zz]|[+-]\d\d:\d\d)\Z"

Id = Annotated[str, Meta(pattern=_ID, max_length=128)]
MemberPath = Annotated[str, Meta(pattern=MEMBER_PATH, max_length=512)]
Dtype = Literal["float32", "float16", "uint8", "int8", "int32", "int64", "bool"]
Axis = Positive | Annotated[str, Meta(pattern=_IDENTIFIER, max_length=32)]
GpuClass = Annotated[str, Meta(pattern=_ID, max_length=64)]
CompatibilityKey = Annotated[str, Meta(pattern=_IDENTIFIER, max_length=64)]
CompatibilityValue = Annotated[str, Meta(min_length=1, max_length=128)]


class TensorSpec(Document, frozen=True):
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    dtype: Dtype
    shape: Annotated[tuple[Axis, ...], Meta(min_length=1, max_length=8)]


TensorSpecs = Annotated[tuple[TensorSpec, ...], Meta(min_length=1, max_length=16)]


class MeasuredMemory(Document, frozen=True, omit_defaults=True):
    steady_mib: Natural
    load_peak_mib: Natural = 0


class WarmupSample(Document, frozen=True, omit_defaults=True):
    input: MemberPath
    expected: MemberPath
    input_name: str | None = None
    dtype: Dtype | None = None
    shape: Annotated[tuple[Axis, ...], Meta(min_length=1, max_length=8)] | None = None
    compare: Literal["tensors", "normalized"] = "tensors"


class Tolerances(Document, frozen=True, omit_defaults=True):
    absolute: Annotated[float, Meta(ge=0)] = 1e-4
    relative: Annotated[float, Meta(ge=0)] = 1e-3
    box_iou: Fraction = 0.9


class Provenance(Document, frozen=True, omit_defaults=True):
    publisher: Annotated[str, Meta(max_length=256)]
    published_at: Annotated[str, Meta(pattern=_RFC_3339)] | None = None
    source_model: Annotated[str, Meta(max_length=512)] | None = None
    training_run: Annotated[str, Meta(max_length=256)] | None = None
    dataset_version: Annotated[str, Meta(max_length=256)] | None = None
    license: Annotated[str, Meta(max_length=128)] | None = None
    git_revision: Annotated[str, Meta(max_length=64)] | None = None
    notes: Annotated[str, Meta(max_length=2048)] | None = None


class Manifest(Document, frozen=True, kw_only=True, omit_defaults=True):
    schema_version: Literal[1]
    model_id: Id
    version: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+-]*\Z", max_length=64)]
    files: Annotated[dict[MemberPath, Sha256], Meta(min_length=1, max_length=1000)]
    min_onnx_runtime: Annotated[str, Meta(pattern=r"^[0-9]{1,9}(\.[0-9]{1,9}){1,2}\Z")]
    providers_permitted: Annotated[tuple[Provider, ...], Meta(min_length=1)]
    provider_policy: ProviderPolicy
    inputs: TensorSpecs
    outputs: TensorSpecs
    dynamic_batch: bool
    family: Family
    family_params: dict[str, Any] = {}  # typed by `params`
    preprocess: Preprocess
    decision_rules: DecisionRules
    max_result_items: Count
    estimated_device_mib: Positive
    transform_version: Annotated[str, Meta(min_length=1, max_length=64)]
    measured_device_mib: Annotated[dict[GpuClass, MeasuredMemory], Meta(max_length=32)] = {}
    warmup: Annotated[tuple[WarmupSample, ...], Meta(max_length=16)] = ()
    tolerances: Tolerances = Tolerances()
    compatibility_keys: Annotated[
        dict[CompatibilityKey, CompatibilityValue], Meta(max_length=32)
    ] = {}
    provenance: Provenance | None = None
    key_id: Id | None = None

    def __post_init__(self) -> None:
        lists = {
            "providersPermitted": self.providers_permitted,
            "inputs": [spec.name for spec in self.inputs],
            "outputs": [spec.name for spec in self.outputs],
        }
        for key, names in lists.items():
            if len(set(names)) < len(names):
                raise ValueError(f"`{key}` has the same name twice")

    @property
    def params(self) -> FamilyParams:
        try:
            return msgspec.convert(self.family_params, PARAMS[self.family])
        except msgspec.ValidationError as error:
            cause, place = cause_and_place(error)
            raise invalid(f"{cause} - at `$.familyParams{place}`") from error

    @property
    def graph(self) -> str:
        """The path of the ONNX graph within the bundle."""
        if "model.onnx" in self.files:
            return "model.onnx"
        graphs = [path for path in self.files if path.endswith(".onnx")]
        if len(graphs) != 1:
            raise invalid("`files` must hold model.onnx, or exactly one other .onnx file")
        return graphs[0]


def parse_manifest(data: bytes) -> Manifest:
    try:
        manifest = from_saved_json(data, Manifest)
        validate_rules(manifest.decision_rules)
    except ValueError as error:
        raise invalid(str(error)) from error
    except ModelError as error:
        raise invalid(error.message) from error
    _ = manifest.params
    return manifest


def invalid(cause: str) -> ModelError:
    return ModelError("MANIFEST_INVALID", f"manifest.json: {cause[:_MOST_CAUSE_CHARACTERS]}")
