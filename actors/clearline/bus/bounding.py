"""A result as the bus carries it: small enough for any consumer."""

from bisect import bisect_right

import msgspec
from msgspec.structs import replace

from clearline.bus.formats import Message
from clearline.records import to_json
from clearline.results import Result
from clearline.vision.caps import cap
from clearline.vision.outputs import Outputs

MAX_ITEMS = 100
MAX_JSON_BYTES = 32_768


def bounded(result: Result) -> Result:
    """The result with as many of its strongest items as fit."""
    if result.outputs is None:
        return result
    outputs: Outputs = result.outputs

    def keeping(most: int) -> Result:
        kept = cap(outputs, most)
        return result if kept is outputs else replace(result, outputs=kept)

    fullest = keeping(MAX_ITEMS)
    if len(to_json(fullest)) <= MAX_JSON_BYTES:
        return fullest
    return keeping(
        bisect_right(range(1, MAX_ITEMS), MAX_JSON_BYTES, key=lambda n: len(to_json(keeping(n))))
    )


def result_message(result: Result, correlation_id: str | None = None) -> Message:
    body = msgspec.to_builtins(bounded(result))
    return Message("ImageInferenceResult", body, "structured", result.route_id, correlation_id)
