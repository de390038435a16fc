"""What happens to one item before the graph runs, and after."""

import hashlib
import time
from typing import NamedTuple

import numpy as np

from clearline.bundles.model import Model, Prepared, Reading
from clearline.errors import InvalidInput
from clearline.executor.batching import Ran
from clearline.executor.failures import classify
from clearline.executor.pixels import prepare_pixels
from clearline.results import Failure
from clearline.vision.caps import cap
from clearline.vision.rules import judge
from clearline.work import Answer, Detail, Outcome, Work


class Ready(NamedTuple):
    prepared: Prepared
    ms: float


def prepare(model: Model, work: Work, *, as_pixels: bool) -> Ready | Failure:
    started = time.perf_counter()
    try:
        if work.sha256:
            _check_digest(work)
        if work.prepared:
            feeds = {name: np.asarray(array) for name, array in work.inputs.items()}
            prepared = Prepared(feeds, {})
        elif as_pixels:
            prepared = prepare_pixels(model, work.inputs)
        else:
            prepared = model.adapter.prepare(work.inputs)
    except Exception as error:  # noqa: BLE001  (no item may harm its neighbours)
        return classify(error)
    return Ready(prepared, (time.perf_counter() - started) * 1000)


def conclude(model: Model, work: Work, ready: Ready, ran: Ran | Failure) -> Outcome:
    if isinstance(ran, Failure):
        return ran
    started = time.perf_counter()
    tensors, transforms = ran.tensors, ready.prepared.transforms
    try:
        reading = Reading(None) if work.prepared else model.adapter.interpret(tensors, transforms)
        shapes = {name: array.shape for name, array in tensors.items()}
        decision = judge(reading.outputs, work.rules or model.facts.rules, shapes)
        outputs = reading.outputs and cap(reading.outputs, model.max_result_items)
    except Exception as error:  # noqa: BLE001  (no item may harm its neighbours)
        return classify(error)
    detail = Detail(tensors, transforms, reading.payload) if work.detailed else None
    ms = (time.perf_counter() - started) * 1000
    return Answer(outputs, decision, ready.ms, ran.ms, ms, detail)


def _check_digest(work: Work) -> None:
    [data] = work.inputs.values()
    found = hashlib.sha256(data).hexdigest()
    if found != work.sha256:
        raise InvalidInput(
            "INPUT_CHANGED", f"the input was admitted with SHA-256 {work.sha256}; it is now {found}"
        )
