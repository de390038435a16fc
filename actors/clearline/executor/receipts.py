"""The record of a model's first warmup, kept with its optimised graph."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from clearline.bundles.layout import derived_directory
from clearline.bundles.model import Model
from clearline.executor.batching import Signature
from clearline.executor.sessions import RUNTIME_VERSION, WEIGHTS
from clearline.files import locked, write_atomically
from clearline.records import Record, from_json, to_json

_REVISION = 1  # raise it when warmup or the session options change, to void older receipts

Stamps = dict[str, tuple[int, int]]  # size and modification time, by file name


class Receipt(Record, frozen=True, kw_only=True):
    providers: tuple[str, ...]
    optimised: bool  # the saved graph reproduced the plain one
    batches: bool  # so did a batch, and batching pays
    signature: Signature  # of the items that showed it
    pixel_signature: Signature | None  # of 8-bit pixels, if they too reproduced the plain path
    run_seconds: float  # processor time for one item
    mapped_bytes: int  # of weights that a session maps from their file


class _Stamped(Record, frozen=True):
    receipt: Receipt
    stamps: Stamps


class Shelf:
    """Where one model's graph and receipt are kept for one runtime and kind of device.

    The receipt is written last and vouches for the other files. Without it they are rubbish.
    """

    def __init__(self, model: Model, *circumstances: object) -> None:
        key = hashlib.sha256(to_json([_REVISION, circumstances])).hexdigest()[:16]
        self._directory = derived_directory(model.directory) / f"ort-{RUNTIME_VERSION}-{key}"
        self._receipt = self._directory / "receipt.json"
        self.graph = self._directory / "graph.onnx"
        self.weights = self._directory / WEIGHTS

    def receipt(self) -> Receipt | None:
        try:
            stored = from_json(self._receipt.read_bytes(), _Stamped)
            return stored.receipt if stored.stamps == self._stamps() else None
        except (OSError, msgspec.DecodeError):
            return None

    @contextmanager
    def reserved(self) -> Iterator[None]:
        self._directory.parent.mkdir(parents=True, exist_ok=True)
        with locked(self._directory.with_name(f"{self._directory.name}.lock")):
            yield

    def clear(self) -> None:
        """Files are unlinked and never rewritten, as another process may have them mapped."""
        shutil.rmtree(self._directory, ignore_errors=True)
        self._directory.mkdir()

    def keep(self, receipt: Receipt) -> None:
        if not receipt.optimised:
            self.clear()
        for path in self._files():
            with path.open("rb") as file:
                os.fsync(file)
        write_atomically(self._receipt, to_json(_Stamped(receipt, self._stamps())))

    def _files(self) -> list[Path]:
        return [path for path in (self.graph, self.weights) if path.exists()]

    def _stamps(self) -> Stamps:
        stats = {path.name: path.stat() for path in self._files()}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}
