"""Saving a picture with a model's answer drawn on it."""

import itertools
from contextlib import suppress
from pathlib import Path

from clearline.bundles.bundle_json.adapter import as_pixels
from clearline.bundles.manifest.adapter import ManifestAdapter
from clearline.bundles.model import Input, Model
from clearline.client.model_bundle import Inference
from clearline.vision.annotate import annotate
from clearline.vision.caps import cap


def save_annotated(model: Model, picture: Input, inference: Inference, stem: Path) -> Path:
    """Writes `stem.png` or, if that is taken, the first free `stem-N.png`."""
    adapter = model.adapter
    if isinstance(adapter, ManifestAdapter):
        pixels = adapter.preprocessor.picture(picture).rgb8()
        overlay = adapter.overlay(inference.outputs, inference.transforms)
        image = annotate(pixels, inference.result, inference.decision, overlay)
    else:
        outputs, _ = adapter.interpret(inference.outputs, inference.transforms)
        image = annotate(as_pixels(picture), outputs and cap(outputs, model.max_result_items), None)
    stem.parent.mkdir(parents=True, exist_ok=True)
    for taken in itertools.count():
        path = Path(f"{stem}-{taken}.png" if taken else f"{stem}.png")
        with suppress(FileExistsError), path.open("xb") as file:
            image.save(file, "PNG", compress_level=1)
            break
    return path
