"""What a cell is given and what it answers. Importing this loads no array library."""

from collections.abc import Mapping
from typing import Any

from clearline.bundles.facts import CPU, GpuSpeedUp, Provider
from clearline.records import Record
from clearline.results import Failure, Gpu
from clearline.vision.outputs import Decision, Outputs
from clearline.vision.rule_types import DecisionRules


class CellSettings(Record, frozen=True, kw_only=True):
    providers: tuple[Provider, ...] = (CPU,)
    required_provider: Provider | None = None
    allow_cpu_only: bool = True
    threads: int  # cores that this cell may keep busy
    threads_per_run: int = 1  # above 1, a lone run is faster and many runs are slower
    max_batch_size: int = 32
    load_concurrency: int = 1
    gpu_speed_ups: tuple[GpuSpeedUp, ...] = ()


class Device(Record, frozen=True):
    gpu: Gpu | None  # None for a CPU cell; `device_id` is the card's UUID
    total_mib: int


class Memory(Record, frozen=True):
    free_mib: int  # on the whole device, so other processes count
    used_mib: int  # by this cell, its CUDA context included


class Loaded(Record, frozen=True, kw_only=True):
    """A session that has passed the provider policy and its warmup."""

    digest: str
    providers: tuple[str, ...]
    runtime_version: str
    load_ms: float
    first_load: bool  # it optimised and warmed the graph, so a reload will cost far less
    steady_mib: int
    peak_mib: int


class Work(Record, frozen=True):
    """One item for a model."""

    inputs: Mapping[str, Any]  # by port name: a `bundles.model.Input`
    sha256: str | None = None  # if set, the only input's bytes must have it, or INPUT_CHANGED
    rules: DecisionRules | None = None  # in place of the bundle's
    prepared: bool = False  # the inputs are the graph's tensors already; nothing is interpreted
    detailed: bool = False  # answer with `Detail` too


class Detail(Record, frozen=True):
    tensors: Mapping[str, Any]
    transforms: Mapping[str, Any]
    payload: Any


class Answer(Record, frozen=True):
    outputs: Outputs | None  # within the size caps; None if the model has no family
    decision: Decision
    preprocess_ms: float
    inference_ms: float
    postprocess_ms: float
    detail: Detail | None = None


Outcome = Answer | Failure
