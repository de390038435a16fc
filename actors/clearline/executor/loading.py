"""Making a model resident: thoroughly the first time, and from its receipt ever after."""

import functools
import logging
import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from clearline.bundles.facts import CPU, CUDA
from clearline.bundles.model import Model
from clearline.errors import ModelError
from clearline.executor.batching import Batcher, Runnable, Signature, signature_of
from clearline.executor.devices import MIB, Card, Host, Watch, mapped_bytes, trim_heap
from clearline.executor.pixels import PixelSession, can_take_pixels
from clearline.executor.providers import providers_for
from clearline.executor.receipts import Receipt, Shelf
from clearline.executor.sessions import RUNTIME_VERSION, Session
from clearline.executor.warmup import Probes, check_goldens, prove_pixels, warm_sizes
from clearline.work import CellSettings, Loaded

log = logging.getLogger(__name__)

_CPU_SPEED_UPS = ("savedGraph", "batches")
_TINY_RUN_SECONDS = 0.001  # on the CPU a batch saves only the fixed cost of each call


@dataclass
class Resident:
    model: Model
    batcher: Batcher
    loaded: Loaded
    takes_pixels: bool
    run_seconds: float  # processor time that one item's run takes from a worker
    mapped_bytes: int

    def __del__(self) -> None:
        """The last batch or the cell lets go, whichever is later, and the memory goes back."""
        del self.batcher
        trim_heap()


class _Opened(NamedTuple):
    session: Session
    receipt: Receipt
    first: bool


class Loader:
    def __init__(self, model: Model, settings: CellSettings, hardware: Host | Card) -> None:
        self._model = model
        self._hardware = hardware
        self._gpu = hardware.ordinal
        self._on_gpu = self._gpu is not None
        self._session = functools.partial(Session, model, settings, self._gpu)
        providers = providers_for(model.facts, settings, self._gpu)
        self._speed_ups = settings.gpu_speed_ups if self._on_gpu else _CPU_SPEED_UPS
        # TensorRT's engines are not a graph.
        self._can_save = "savedGraph" in self._speed_ups and set(providers) <= {CPU, CUDA}
        self._shelf = Shelf(model, providers, hardware.kind, sorted(self._speed_ups))

    def load(self, max_batch_size: int) -> Resident:
        started = time.perf_counter()
        with Watch(self._hardware) as watch:
            session, receipt, first = self._reopen() or self._open_first()
            batcher = self._warm_batcher(session, receipt, max_batch_size)
            if first:
                trim_heap()
        mapped = 0 if self._on_gpu else receipt.mapped_bytes
        # Other work frees memory meanwhile, so growth alone could miss even the weights.
        steady = max(watch.growth + mapped, self._model.graph.stat().st_size)
        loaded = Loaded(
            digest=self._model.facts.digest,
            providers=session.providers,
            runtime_version=RUNTIME_VERSION,
            load_ms=(time.perf_counter() - started) * 1000,
            first_load=first,
            steady_mib=math.ceil(steady / MIB),
            peak_mib=math.ceil(max(watch.peak + mapped, steady) / MIB),
        )
        run_seconds = 0 if self._on_gpu else receipt.run_seconds
        takes_pixels = receipt.pixel_signature is not None
        return Resident(self._model, batcher, loaded, takes_pixels, run_seconds, mapped)

    def _warm_batcher(self, plain: Session, receipt: Receipt, most: int) -> Batcher:
        session: Runnable = plain
        signatures = [receipt.signature]
        if self._gpu is not None and receipt.pixel_signature:
            session = PixelSession(self._model, plain, self._gpu)
            signatures.append(receipt.pixel_signature)
        batcher = Batcher(session, signatures if receipt.batches else [], most, pad=self._on_gpu)
        if self._on_gpu:
            warm_sizes(batcher, receipt.pixel_signature or receipt.signature)
        return batcher

    def _reopen(self) -> _Opened | None:
        if not (receipt := self._shelf.receipt()):
            return None
        session = self._saved_session() if receipt.optimised else self._session()
        if session and session.providers == receipt.providers:
            return _Opened(session, receipt, first=False)
        return None

    def _open_first(self) -> _Opened:
        trim_heap()
        try:
            with self._shelf.reserved():
                return self._reopen() or self._prove_and_keep()  # another cell may have done it
        except OSError as error:
            log.warning("%s will reload slowly: %s", self._model.facts.id, error)
        return self._prove(self._session(), saved=False)

    def _prove_and_keep(self) -> _Opened:
        self._shelf.clear()
        save_as = self._shelf.graph if self._can_save else None
        try:
            opened = self._prove(self._session(save_as=save_as), saved=self._can_save)
        except ModelError as error:
            self._shelf.clear()
            if error.code != "MODEL_LOAD_FAILED":
                raise
            # Perhaps only saving failed. A disk may not stay full, so that leaves no receipt.
            return self._prove(self._session(), saved=False)
        self._shelf.keep(opened.receipt)
        return opened

    def _prove(self, session: Session, *, saved: bool) -> _Opened:
        probes = Probes(self._model, session)
        optimised = False
        if saved:
            del session  # a device need not hold the model twice
            session, optimised = self._saved_or_plain(probes)
        check_goldens(self._model, session)
        receipt = Receipt(
            providers=session.providers,
            optimised=optimised,
            batches=self._batching_pays(session, probes) and probes.agree_together(session),
            signature=signature_of(probes.inputs[0]),
            pixel_signature=self._pixel_signature(session),
            run_seconds=probes.run_seconds,
            mapped_bytes=mapped_bytes(self._shelf.weights) if optimised else 0,
        )
        return _Opened(session, receipt, first=True)

    def _pixel_signature(self, session: Session) -> Signature | None:
        if self._gpu is None or "pixels" not in self._speed_ups or not can_take_pixels(self._model):
            return None
        signature = prove_pixels(self._model, session, self._gpu)
        if not signature:
            log.info("%s is normalised on the CPU, to keep its answers", self._model.facts.id)
        return signature

    def _saved_or_plain(self, probes: Probes) -> tuple[Session, bool]:
        if (session := self._saved_session()) and probes.agree_alone(session):
            return session, True
        del session
        return self._session(), False

    def _saved_session(self) -> Session | None:
        try:
            return self._session(saved=self._shelf.graph)
        except ModelError as error:
            if error.code in ("MODEL_LOAD_FAILED", "PORT_MISMATCH"):
                return None
            raise

    def _batching_pays(self, session: Session, probes: Probes) -> bool:
        if session.fixed_batch:
            return session.fixed_batch > 1
        pays = self._on_gpu or probes.run_seconds < _TINY_RUN_SECONDS
        return pays and self._model.dynamic_batch and "batches" in self._speed_ups
