"""One score for each class."""

from collections.abc import Mapping, Sequence

from clearline.vision.family_params import ClassificationParams
from clearline.vision.head import Array, Head, Shape, activate
from clearline.vision.outputs import ClassScore, Outputs
from clearline.vision.picture import Size
from clearline.vision.placement import Placement
from clearline.vision.rule_kinds import Vocabulary


class ClassificationHead(Head):
    def __init__(self, params: ClassificationParams) -> None:
        self._params = params
        self._labels = params.names
        raw = params.activation == "none"
        keeps_all = params.score_threshold == 0
        every_label = keeps_all and params.top_k >= len(self._labels)
        self.vocabulary = Vocabulary(
            "classification",
            self._labels,
            every_label,
            params.top_k,
            raw,
            never_empty=keeps_all and not raw,
        )

    def expects(self, canvas: Size | None) -> Mapping[str | None, Shape]:
        return {self._params.output_name: (len(self._labels),)}

    def read(self, arrays: Sequence[Array], placement: Placement) -> Outputs:
        params = self._params
        scores = activate(arrays[0], params.activation)
        best = (-scores).argsort(kind="stable")[: params.top_k]
        classes = [
            ClassScore(self._labels[index], index, score)
            for index, score in zip(best.tolist(), scores[best].tolist(), strict=True)
            if score >= params.score_threshold
        ]
        return Outputs("classification", False, classes=classes)
