"""One background pipeline: frames in, and only the newest result kept."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from clearline.bundles.bundle_json.adapter import BundleJsonAdapter
from clearline.bundles.cache import BundleCache
from clearline.bundles.model import Input, Model, Tensors
from clearline.errors import ClearlineError, ModelError
from clearline.executor.failures import classify, raise_for
from clearline.executor.leases import LeasedModel
from clearline.records import to_json
from clearline.results import Failure
from clearline.sources.frames import LiveFrames
from clearline.sources.named_files import read_input
from clearline.sources.stream_address import is_live
from clearline.sources.stream_messages import PipelineOrder, PipelineState
from clearline.supervised import log
from clearline.views import PipelineResult
from clearline.work import Answer, Work

MAX_RESULT_BYTES = 65_536
MAX_TENSOR_BYTES = 24_000

_NICENESS = 5  # so that decoding gives way to inspection
_BUSY_SECS = 0.25
_BUSY = ("MODEL_NOT_RESIDENT", "OUT_OF_MEMORY", "DEVICE_UNAVAILABLE")


class _Picture(NamedTuple):
    image: Input
    timestamp_us: int = 0
    decode_us: int = 0  # a file is decoded by the cell, within `preprocess_us`


class StreamWorker:
    def __init__(self, order: PipelineOrder, cache: BundleCache, model: LeasedModel) -> None:
        self._source = order.source
        self._state = order.state  # only ever replaced, so other threads may read it
        self._cache = cache
        self._model = model
        self._frames: LiveFrames | None = None
        self._stopped = threading.Event()

    def state(self) -> PipelineState:
        state, frames = self._state, self._frames
        if not frames:
            return state
        view = replace(
            state.view,
            stale_frames_dropped=state.view.stale_frames_dropped + frames.dropped,
            decode_errors=state.view.decode_errors + frames.decode_errors,
            reconnects=state.view.reconnects + frames.reconnects,
            last_error=state.view.last_error if state.view.done else frames.last_error,
        )
        return replace(state, view=view)

    def stop(self) -> None:
        self._stopped.set()
        if self._frames:
            self._frames.close()

    def run(self) -> None:
        os.nice(_NICENESS)  # of this thread, and of those that it starts
        try:
            self._process()
            self._update(done=True, last_error=None)
        except Exception as error:  # noqa: BLE001  (no pipeline may stop the others)
            cause = classify(error)
            log.warning("pipeline %d has ended: %s", self._state.view.id, cause)
            self._update(done=True, last_error=str(cause))

    def _process(self) -> None:
        model = self._cache.open(self._state.digest)
        with ExitStack() as source:
            for picture in self._pictures(source):
                rest = self._state.view.interval_ms / 1000
                if not self._infer(model, picture):
                    self._update(busy_frames=self._state.view.busy_frames + 1)
                    rest = max(rest, _BUSY_SECS)
                if self._state.is_complete or self._stopped.wait(rest):
                    return

    def _pictures(self, source: ExitStack) -> Iterator[_Picture]:
        while not is_live(self._source):
            yield _Picture(read_input(self._source))
        self._frames = source.enter_context(LiveFrames(self._source, reconnect=True, bad_jpegs=1))
        if not self._stopped.is_set():
            for pixels, info, _, decode_ms in self._frames:
                yield _Picture(pixels, info.timestamp_us, _us(decode_ms))

    def _infer(self, model: Model, picture: _Picture) -> bool:
        """False if the cell could not take it just now."""
        assert model.facts.image_input
        start = time.perf_counter()
        try:
            outcome = self._model.run(Work({model.facts.image_input: picture.image}, detailed=True))
            if isinstance(outcome, Failure):
                raise_for(outcome)
        except ModelError as error:
            if error.code in _BUSY:
                return False
            raise
        self._keep(model, picture, outcome, _us((time.perf_counter() - start) * 1000))
        return True

    def _keep(self, model: Model, picture: _Picture, answer: Answer, process_us: int) -> None:
        view = replace(self._state.view, sequence=self._state.view.sequence + 1)
        body = to_json(_describe(model, view.model, answer, process_us))
        _require_size(len(body), MAX_RESULT_BYTES)
        latest = PipelineResult(
            pipeline=view.id,
            sequence=view.sequence,
            source_timestamp_us=picture.timestamp_us,
            decode_us=picture.decode_us,
            process_us=process_us,
            frame_us=picture.decode_us + process_us,
            result=msgspec.json.decode(body),
        )
        self._state = replace(self._state, view=view, latest=latest)

    def _update(self, **changes: Any) -> None:
        self._state = replace(self._state, view=replace(self._state.view, **changes))


def _describe(model: Model, handle: int, answer: Answer, process_us: int) -> dict[str, object]:
    assert answer.detail
    stages = {
        "preprocess_us": _us(answer.preprocess_ms),
        "inference_us": _us(answer.inference_ms),
        "postprocess_us": _us(answer.postprocess_ms),
    }
    output_us = max(0, process_us - sum(stages.values()))
    described: dict[str, object] = {
        "kind": "model",
        "model": handle,
        **stages,
        "input_us": 0,  # the frame is at hand
        "output_us": output_us,
        "elapsed_us": stages["inference_us"] + output_us,
        "transforms": answer.detail.transforms,
    }
    if not isinstance(model.adapter, BundleJsonAdapter):
        return described | {"result": answer.outputs, "decision": answer.decision}
    if model.adapter.manifest.result.type == "raw":
        described["outputs"] = _spelled_out(model.adapter, answer.detail.tensors)
    return described | {"result": answer.detail.payload}


def _spelled_out(adapter: BundleJsonAdapter, tensors: Tensors) -> dict[str, object]:
    ports = adapter.manifest.outputs
    _require_size(sum(port.size for port in ports.values()), MAX_TENSOR_BYTES)
    return {
        name: asdict(port) | {"bytes": port.size, "data_hex": tensors[name].tobytes().hex()}
        for name, port in ports.items()
    }


def _require_size(size: int, most: int) -> None:
    if size > most:
        raise ClearlineError(
            "RESULT_TOO_LARGE", f"the model gave {size:,} bytes, and a pipeline keeps {most:,}"
        )


def _us(milliseconds: float) -> int:
    return round(milliseconds * 1000)
