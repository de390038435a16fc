"""What a session must show before it serves, and before a faster path may stand in for it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clearline.bundles.model import Model, Tensors
from clearline.errors import InvalidInput, ModelError
from clearline.executor.batching import (
    Batcher,
    Signature,
    has_batch_axis,
    run_together,
    signature_of,
)
from clearline.executor.failures import blames_device, blaming_model, classify, raise_for
from clearline.executor.pixels import PIXELS, PixelSession, prepare_pixels
from clearline.executor.sessions import Session
from clearline.results import Failure

# A graph that scales by the range of its whole batch gives itself away on differing ranges.
_FLOAT_RANGES = ((0, 1), (-3, 3), (0, 255))
_INTEGER_RANGES = ((0, 2), (0, 16), (0, 128))
_PIXEL_RANGES = ((0, 256), (0, 64), (128, 256))
_PROBE_PICTURE = (256, 256, 3)
_RELATIVE_TOLERANCE = 1e-4
_TOLERANCE_OF_LARGEST = 1e-5


def check_goldens(model: Model, session: Session) -> None:
    for number, golden in enumerate(model.goldens(), 1):
        with blaming_model("WARMUP_MISMATCH", f"warmup sample {number} does not run"):
            [tensors] = run_together(session, [golden.feeds])
        golden.verify(tensors)


class Probes:
    """Seeded inputs with the plain session's answers to them, which is its shape-only pass too."""

    def __init__(self, model: Model, plain: Session) -> None:
        random = np.random.default_rng(0)
        blank = _blank_feeds(model)
        self.inputs = [
            {name: _noise(random, like, turn) for name, like in blank.items()}
            for turn in range(len(_FLOAT_RANGES))
        ]
        started = time.thread_time()
        self._expected = self._answers(plain, 1)
        self.run_seconds = (time.thread_time() - started) / len(self.inputs)

    def agree_alone(self, session: Session) -> bool:
        return self._reproduced(self._answers(session, 1))

    def agree_together(self, session: Session) -> bool:
        if not has_batch_axis(self.inputs[0]):
            return False
        return self._reproduced(self._answers(session, session.fixed_batch or len(self.inputs)))

    def _answers(self, session: Session, per_run: int) -> list[Tensors] | None:
        with _unless_the_graph_refuses():
            return [
                tensors
                for start in range(0, len(self.inputs), per_run)
                for tensors in run_together(session, self.inputs[start : start + per_run])
            ]
        return None

    def _reproduced(self, answers: Sequence[Tensors] | None) -> bool:
        if answers is None or self._expected is None:
            return False
        return all(map(_same_outputs, answers, self._expected))


def prove_pixels(model: Model, plain: Session, gpu: int) -> Signature | None:
    """That of 8-bit pixels, if seeded pictures then give the very same tensor, and its outputs."""
    random = np.random.default_rng(0)
    name = model.inputs[0].name
    with _unless_the_graph_refuses():
        fast = PixelSession(model, plain, gpu)
        for low, high in _PIXEL_RANGES:
            inputs = {name: random.integers(low, high, _PROBE_PICTURE, np.uint8)}
            usual, pixels = model.adapter.prepare(inputs).feeds, prepare_pixels(model, inputs).feeds
            # The tensor too, as a detector finds nothing in noise however it was normalised.
            if PIXELS not in pixels or (fast.normalised(pixels[PIXELS]) != usual[name]).any():
                return None
            [got], [want] = run_together(fast, [pixels]), run_together(plain, [usual])
            if not _same_outputs(got, want):
                return None
        return signature_of(pixels)
    return None


def warm_sizes(batcher: Batcher, signature: Signature) -> None:
    """Run each batch size, so that a GPU has its plans and memory before real work comes."""
    blank = {name: np.zeros(shape, dtype) for name, (dtype, shape) in signature.items()}
    for size in batcher.sizes:
        if size <= batcher.most:  # running out of memory lowers it as we go
            result = batcher.run([blank] * size)[0]
            if isinstance(result, Failure) and blames_device(result):
                raise_for(result)


@contextmanager
def _unless_the_graph_refuses() -> Iterator[None]:
    """A graph may refuse noise or a batch and still serve real images, one at a time."""
    try:
        yield
    except Exception as error:  # noqa: BLE001  (the runtime's errors share no narrower base)
        if blames_device(cause := classify(error)):
            raise_for(cause)


def _blank_feeds(model: Model) -> Tensors:
    """One item, shaped as real ones are. Only the adapter knows what a dynamic axis will hold."""
    if name := model.facts.image_input:
        with suppress(InvalidInput, ModelError):  # it does not resize, and takes another size
            return model.adapter.prepare({name: np.zeros(_PROBE_PICTURE, np.uint8)}).feeds
    return {
        port.name: np.zeros([n if isinstance(n, int) else 1 for n in port.shape], port.dtype)
        for port in model.inputs
    }


def _noise(random: np.random.Generator, like: NDArray[Any], turn: int) -> NDArray[Any]:
    low, high = (_FLOAT_RANGES if like.dtype.kind == "f" else _INTEGER_RANGES)[turn]
    values = low + (high - low) * random.random(like.shape, np.float32)
    return np.asarray(values if like.dtype.kind == "f" else np.floor(values), like.dtype)


def _same_outputs(got: Tensors, want: Tensors) -> bool:
    return all(_close(got[name], want[name]) for name in want)


def _close(got: NDArray[Any], want: NDArray[Any]) -> bool:
    if got.shape != want.shape:
        return False
    if np.array_equal(got, want):
        return True
    if want.dtype.kind != "f":
        return False
    largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
    slack = _TOLERANCE_OF_LARGEST * largest
    return np.allclose(got, want, _RELATIVE_TOLERANCE, slack, equal_nan=True)
