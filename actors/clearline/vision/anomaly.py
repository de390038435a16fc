"""One score against a threshold, given by the model or reduced from its map."""

from collections.abc import Mapping, Sequence

import numpy as np

from clearline.vision.family_params import AnomalyParams
from clearline.vision.head import Array, Head, Overlay, Shape, activate
from clearline.vision.outputs import Anomaly, AnomalySummary, Outputs
from clearline.vision.picture import Size
from clearline.vision.placement import Placement
from clearline.vision.rule_kinds import Vocabulary


class AnomalyHead(Head):
    def __init__(self, params: AnomalyParams) -> None:
        self._params = params
        self._higher = params.direction == "higherIsAnomalous"
        self._beyond = np.greater_equal if self._higher else np.less_equal
        self.vocabulary = Vocabulary(
            "anomaly", raw_scores=not params.is_bounded, summary=params.source != "scalar"
        )

    def expects(self, canvas: Size | None) -> Mapping[str | None, Shape]:
        params = self._params
        return {params.output_name: () if params.source == "scalar" else ("height", "width")}

    def read(self, arrays: Sequence[Array], placement: Placement) -> Outputs:
        params, values = self._params, self._values(arrays[0])
        if params.source == "scalar":
            score, summary = float(values), None
        else:
            summary = self._summarise(values, placement)
            score = summary.max if params.source == "mapMax" else summary.mean
        anomalous = bool(self._beyond(score, params.threshold))
        anomaly = Anomaly(score, params.threshold, anomalous, params.direction, summary)
        return Outputs("anomaly", False, anomaly=anomaly)

    def overlay(self, arrays: Sequence[Array], placement: Placement) -> Overlay | None:
        """Heat is 0 at the most normal cell and 0.5 at the threshold."""
        if self._params.source == "scalar":
            return None
        excess = (self._values(arrays[0]) - self._params.threshold) * (1 if self._higher else -1)
        span = float(-excess.min() if excess.min() < 0 else excess.max()) or 1.0
        return Overlay((0.5 + excess / span / 2).clip(0, 1), placement)

    def _values(self, raw: Array) -> Array:
        values = activate(raw, self._params.activation)
        if bounds := self._params.normalization:
            return np.clip((values - bounds.min) / (bounds.max - bounds.min), 0, 1)
        return values

    def _summarise(self, values: Array, placement: Placement) -> AnomalySummary:
        marked = self._beyond(values, self._params.threshold)
        pixels = int(np.count_nonzero(marked))
        return AnomalySummary(
            min=float(values.min()),
            max=float(values.max()),
            mean=float(values.mean()),
            above_threshold_pixels=pixels,
            fraction=pixels / values.size,
            bbox=placement.box_around(marked.max(axis=1), marked.max(axis=0)),
        )
