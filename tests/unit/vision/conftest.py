import itertools

import onnxruntime
import pytest

from clearline.bundles.manifest.model import describe
from tests.support.graphs import constant_graph, write_bundle
from tests.support.pictures import picture


@pytest.fixture
def model_of(tmp_path):
    """Describes a bundle written from a graph and manifest keys."""
    numbers = itertools.count()
    return lambda graph, **keys: describe(
        write_bundle(tmp_path / str(next(numbers)), graph, **keys), "sha256:test"
    )


@pytest.fixture
def run():
    """Takes an image through a model on a real session. Gives the tensors and the transforms."""

    def run(model, image):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model.graph, options, ["CPUExecutionProvider"])
        feeds, transforms = model.adapter.prepare({model.facts.image_input: image})
        names = [port.name for port in model.outputs]
        return dict(zip(names, session.run(names, feeds), strict=True)), transforms

    return run


@pytest.fixture
def read(model_of, run):
    """What a head makes of constant outputs. A 64x32 source is letterboxed on a 32x32 canvas."""

    def read(family, params, **outputs):
        model = model_of(
            constant_graph(outputs),
            family=family,
            familyParams=params,
            preprocess={"resize": {"width": 32, "height": 32}},
        )
        return model.adapter.interpret(*run(model, picture(size=(64, 32)))).outputs

    return read
