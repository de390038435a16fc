"""Everything that decides what a result says, and so gives the result its name."""

from typing import Any, NamedTuple

from msgspec.structs import fields

from clearline.bundles.bundle_json import checks
from clearline.bundles.layout import BUNDLE_JSON, MANIFEST
from clearline.bundles.manifest.schema import parse_manifest
from clearline.bundles.model import Model
from clearline.errors import UsageError
from clearline.records import Positive, Sha256
from clearline.video.contract import Contract, Job, canonical_sha256
from clearline.video.pipelines import Pipeline, PipelineIdentity, pipeline_named


class ModelIdentity(Contract, frozen=True):
    """`digest` is the bundle's, and covers its thresholds, transform, labels and rules too."""

    id: str
    version: str
    digest: str
    weights_sha256: Sha256


class TransformIdentity(Contract, frozen=True):
    """How a frame becomes the model's input, in the bundle's own words."""

    version: str
    input_shape: tuple[int | str, ...]
    preprocess: dict[str, Any]


class Identity(Contract, frozen=True, kw_only=True):
    """Everything that decides what a result says."""

    job: Job
    pipeline: PipelineIdentity
    model: ModelIdentity
    thresholds: dict[str, Any]
    transform: TransformIdentity
    every: Positive

    @property
    def result_id(self) -> str:
        return f"result-{canonical_sha256(self)}"

    @property
    def frames(self) -> int:
        return len(range(0, self.job.input.media.frames, self.every))


class _Head(NamedTuple):
    family: str
    thresholds: dict[str, Any]
    weights_sha256: str


def pipeline_for(model: Model, name: str | None) -> Pipeline:
    """The pipeline of that name, or of the model's family, if it can use this model."""
    family = _head(model).family
    pipeline = pipeline_named(name or ("segmentation" if family == "segmentation" else "detection"))
    if family != pipeline.family or model.facts.image_input is None:
        needs = f"the {pipeline.identity.id} pipeline needs a {pipeline.family} model of one image"
        raise UsageError("PIPELINE_MISMATCH", f"{needs}, and {model.facts.id} is for {family}")
    return pipeline


def identify(job: Job, pipeline: Pipeline, model: Model, every: int) -> Identity:
    facts, head = model.facts, _head(model)
    return Identity(
        job=job,
        pipeline=pipeline.identity,
        model=ModelIdentity(facts.id, facts.version, facts.digest, head.weights_sha256),
        thresholds=head.thresholds,
        transform=TransformIdentity(
            facts.transform_version, model.inputs[0].shape, facts.transform
        ),
        every=every,
    )


def _head(model: Model) -> _Head:
    if (model.directory / MANIFEST).exists():
        manifest = parse_manifest((model.directory / MANIFEST).read_bytes())
        params = manifest.params
        settings = {key.encode_name: getattr(params, key.name) for key in fields(params)}
        settings.pop("labels", None)
        return _Head(manifest.family, settings, manifest.files[manifest.graph])
    described = checks.parse((model.directory / BUNDLE_JSON).read_bytes())
    family = described.result.type.removeprefix("pico-")
    return _Head(family, described.result.options, described.model.sha256)
