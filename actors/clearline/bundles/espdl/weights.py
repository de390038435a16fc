"""Undoing the order in which weights are stored for the chip."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clearline.bundles.espdl.reader import Tensor, unsupported

_LANES = 16
_BLOCKED = re.compile(r"(\(N/16\)|N16)H?WC16(_UNALIGNED)?")


def onnx_order(weights: Tensor, *, depthwise: bool) -> NDArray[Any]:
    """The weights as [output channel, input channel, *kernel]."""
    *kernel, channels, filters = weights.values.shape
    if depthwise:
        channels, filters = filters, channels
    if weights.layout == "UNK":
        return np.moveaxis(weights.values.reshape(*kernel, channels, filters), (-1, -2), (0, 1))
    if not _BLOCKED.fullmatch(weights.layout):
        raise unsupported(f"the weight layout {weights.layout!r}")
    blocks, spare = divmod(filters, _LANES)
    each = weights.values.size // filters
    blocked, rest = np.split(weights.values.ravel(), [blocks * _LANES * each])
    blocked = blocked.reshape(blocks, each, _LANES).transpose(0, 2, 1).reshape(-1, each)
    rest = rest.reshape(each, spare).T if depthwise else rest.reshape(spare, each)
    return np.moveaxis(np.concatenate([blocked, rest]).reshape(filters, *kernel, channels), -1, 1)
