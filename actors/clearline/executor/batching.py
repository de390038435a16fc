"""Running items together, so that each still gets the answer that it would get alone."""

import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from clearline.bundles.model import Tensors
from clearline.errors import ModelError
from clearline.executor.failures import OUT_OF_MEMORY, classify
from clearline.results import Failure

Signature = dict[str, tuple[str, tuple[int, ...]]]  # the type and shape of each input

# cuDNN plans anew for each shape, so a GPU sees only these batch sizes and its largest.
_GPU_SIZES = (1, 4, 16, 64, 256)


class Runnable(Protocol):
    fixed_batch: int | None

    def run(self, feeds: Tensors) -> Tensors: ...


class Ran(NamedTuple):
    tensors: Tensors
    ms: float  # of the whole run that the item was in


def signature_of(feeds: Tensors) -> Signature:
    return {name: (array.dtype.str, array.shape) for name, array in feeds.items()}


def has_batch_axis(feeds: Tensors) -> bool:
    return all(array.shape[:1] == (1,) for array in feeds.values())


def run_together(session: Runnable, items: Sequence[Tensors], size: int = 1) -> list[Tensors]:
    """One run, filled with copies of the last item up to `size` or the graph's fixed batch."""
    size = session.fixed_batch or max(size, len(items))
    if len(items) == 1 and (size == 1 or not has_batch_axis(items[0])):
        return [session.run(items[0])]
    padding = [items[-1]] * (size - len(items))
    rows = [*items, *padding]
    outputs = session.run({name: np.concatenate([row[name] for row in rows]) for name in rows[0]})
    for name, array in outputs.items():
        if array.shape[:1] != (size,):
            raise ModelError(
                "OUTPUT_NOT_BATCHED", f"a batch of {size} gave {name} the shape {array.shape}"
            )
    return [
        {name: array[row : row + 1] for name, array in outputs.items()} for row in range(len(items))
    ]


class Batcher:
    """Forms the runs of one session. Only items like those that warmup tried share a run."""

    def __init__(self, session: Runnable, proven: list[Signature], most: int, *, pad: bool) -> None:
        self.session = session
        self.most = (session.fixed_batch or most) if proven else 1  # items in one run
        self._proven = proven
        self._pad = pad

    @property
    def sizes(self) -> list[int]:
        """What a GPU's runs are padded to."""
        return [*(size for size in _GPU_SIZES if size < self.most), self.most]

    def run(self, items: Sequence[Tensors]) -> list[Ran | Failure]:
        shared: dict[int, Ran | Failure] = {}
        for signature in self._proven:
            alike = [at for at, feeds in enumerate(items) if signature_of(feeds) == signature]
            shared.update(zip(alike, self._run_all([items[at] for at in alike]), strict=True))
        return [shared.get(at) or self._run_once([feeds])[0] for at, feeds in enumerate(items)]

    def _run_all(self, items: list[Tensors]) -> list[Ran | Failure]:
        results: list[Ran | Failure] = []
        while len(results) < len(items):
            results += self._run_once(items[len(results) : len(results) + self.most])
        return results

    def _run_once(self, items: list[Tensors]) -> list[Ran | Failure]:
        size = len(items)
        if self._pad:
            size = next(padded for padded in self.sizes if padded >= size)
        started = time.perf_counter()
        try:
            outputs = run_together(self.session, items, size)
        except Exception as error:  # noqa: BLE001  (every error becomes an item's failure)
            cause = classify(error)
        else:
            ms = (time.perf_counter() - started) * 1000
            return [Ran(tensors, ms) for tensors in outputs]

        if len(items) == 1 or cause.class_ == "contaminating":
            return [cause] * len(items)
        if cause.code == OUT_OF_MEMORY and not self.session.fixed_batch:
            self.most = min(self.most, size // 2)
            return self._run_all(items)
        return [self._run_once([feeds])[0] for feeds in items]  # to find whose fault it is
