"""Running one model from Python, with or without a site."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, Self

from msgspec.structs import replace

from clearline.bundles.bundle_json.adapter import BundleJsonAdapter
from clearline.bundles.model import Tensors
from clearline.client.adapters import OwnAdapter, RegisteredAdapters, Value, as_input
from clearline.client.hosts import Host, local_host
from clearline.errors import ClearlineError, UsageError
from clearline.executor.failures import raise_for
from clearline.records import Record
from clearline.results import Failure
from clearline.vision.caps import cap
from clearline.vision.outputs import Decision
from clearline.vision.rules import judge
from clearline.work import Answer, Detail, Work


class HasHost(Protocol):
    def host(self) -> Host: ...


class RunTimings(Record, frozen=True, rename=None):
    input_us: int  # reading the caller's values
    inference_us: int
    output_us: int  # the rest of the round trip to the cell
    elapsed_us: int  # those three
    preprocess_us: int  # includes decoding an input that is still encoded
    postprocess_us: int
    postprocess_ms: float
    call_ms: float  # everything


class Inference(Record, frozen=True):
    result: Any  # a `bundle.json` model's payload, as JSON values; else its `Outputs`
    outputs: Tensors
    transforms: Mapping[str, Any]  # by image input
    timings: RunTimings
    decision: Decision


class ModelBundle:
    """A resident model, opened by path or by handle. Both timeouts are in milliseconds.

    With `native=False` the adapters run in this process, where a program may register its own.
    Without a site, `host` may be a `LocalHost` to use in place of the process's shared one.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str] | int,
        *,
        site: HasHost | None = None,
        native: bool = True,
        load_timeout: float = 60_000,
        timeout: float = 10_000,
        host: Host | None = None,
    ) -> None:
        self.timeout = timeout
        self._host = site.host() if site else host or local_host()
        self._attached = False
        give_up = time.monotonic() + load_timeout / 1000
        with _within(load_timeout, "load"):
            wanted = bundle if isinstance(bundle, int) else os.fspath(bundle)
            self.model = self._host.describe(wanted, load_timeout / 1000)
            self._adapter_here = self._choose_adapter(native)
            self.handle = self._host.load(self.model, max(0, give_up - time.monotonic()))
        self._attached = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def run(self, inputs: Mapping[str, Value]) -> Inference:
        """Every input by name, as a path, bytes, a Pillow image or an array."""
        start = time.perf_counter()
        self._check_attached()
        names = [port.name for port in self.model.inputs]
        if not isinstance(inputs, Mapping) or inputs.keys() != set(names):
            raise UsageError("INPUT_MISMATCH", f"give a mapping with exactly the keys {names}")
        if self._adapter_here:
            input_ms = 0.0
            answer, detail = self._adapt_here(self._adapter_here, inputs)
        else:
            values = {name: as_input(value) for name, value in inputs.items()}
            input_ms = _ms_since(start)
            answer, detail = self._ask(Work(values, detailed=True))
        result = answer.outputs if detail.payload is None else detail.payload
        timings = _timings(answer, input_ms, _ms_since(start))
        return Inference(result, detail.tensors, detail.transforms, timings, answer.decision)

    def reset(self) -> None:
        """Clear whatever the shared model keeps between runs."""
        self._check_attached()
        self._host.reset(self.handle)

    def close(self) -> None:
        """Unload the model, for every client."""
        if self._attached:
            self._host.unload(self.handle)
            self.detach()

    def detach(self) -> None:
        """Let go, and leave the model resident."""
        if self._attached:
            self._attached = False
            self._host.detach(self.handle)

    def _check_attached(self) -> None:
        if not self._attached:
            raise UsageError("BUNDLE_CLOSED", "this ModelBundle is closed or detached")

    def _choose_adapter(self, native: bool) -> OwnAdapter | RegisteredAdapters | None:
        """The adapter to run in this process, if the cell's is not to be used."""
        adapter = self.model.adapter
        if not isinstance(adapter, BundleJsonAdapter):
            return None if native else OwnAdapter(self)
        if native:
            adapter.check_types()
        return None if native else RegisteredAdapters(self)

    def _ask(self, work: Work) -> tuple[Answer, Detail]:
        with _within(self.timeout, "answer"):
            outcome = self._host.run(self.handle, work, self.timeout / 1000)
        if isinstance(outcome, Failure):
            raise_for(outcome)
        assert outcome.detail, "the work asked for it"
        return outcome, outcome.detail

    def _adapt_here(
        self, adapter: OwnAdapter | RegisteredAdapters, values: Mapping[str, Value]
    ) -> tuple[Answer, Detail]:
        (feeds, transforms), preprocess_us = adapter.prepare(values)
        bare, detail = self._ask(Work(feeds, prepared=True, detailed=True))
        start = time.perf_counter()
        outputs, payload = adapter.interpret(detail.tensors, transforms)
        shapes = {name: tensor.shape for name, tensor in detail.tensors.items()}
        answer = replace(
            bare,
            decision=judge(outputs, self.model.facts.rules, shapes),
            outputs=outputs and cap(outputs, self.model.max_result_items),
            preprocess_ms=preprocess_us / 1000,
            postprocess_ms=_ms_since(start),
        )
        return answer, Detail(detail.tensors, transforms, payload)


@contextmanager
def _within(milliseconds: float, verb: str) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise ClearlineError(
            "TIMEOUT", f"the model did not {verb} in {milliseconds:g} ms"
        ) from None


def _ms_since(start: float) -> float:
    return (time.perf_counter() - start) * 1000


def _timings(answer: Answer, input_ms: float, call_ms: float) -> RunTimings:
    stages = input_ms, answer.preprocess_ms, answer.inference_ms, answer.postprocess_ms
    input_us, preprocess_us, inference_us, postprocess_us = (round(ms * 1000) for ms in stages)
    output_us = max(0, round((call_ms - sum(stages)) * 1000))
    return RunTimings(
        input_us=input_us,
        inference_us=inference_us,
        output_us=output_us,
        elapsed_us=input_us + inference_us + output_us,
        preprocess_us=preprocess_us,
        postprocess_us=postprocess_us,
        postprocess_ms=postprocess_us / 1000,
        call_ms=round(call_ms, 3),
    )
