"""Real models, built once from the recipes and kept under build/ until a recipe changes."""

import hashlib
import subprocess
import sys
from pathlib import Path

from clearline.bundles.cache import temporary_cache
from clearline.executor.cell import local_cell
from clearline.files import locked
from clearline.site.config import ModelEntry
from clearline.work import Answer, Work

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "bundles"
BUILD = [sys.executable, RECIPES / "build.py"]

_GRAPHS = {"yolox-nano": "models/yolox_nano.onnx", "deeplabv3": "models/deeplabv3_257.onnx"}


def recipe_bundle(name, data):
    """The directory of resnet18, resnet50, yolox-nano or deeplabv3. It is shared: leave it be."""
    sources = [*RECIPES.glob("*.py"), *(RECIPES / name).iterdir()]
    sources.append(ROOT / "actors/clearline/authoring/writing.py")
    stamp = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
    directory = ROOT / "build/recipes" / f"{name}-{stamp[:12]}"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with locked(directory.with_name(f"{name}.lock")):
        if not directory.exists():
            graph = ["--graph", data / _GRAPHS[name]] if name in _GRAPHS else []
            subprocess.run(
                [*BUILD, name, "-o", directory, *graph], check=True, stdout=subprocess.PIPE
            )
    return directory


def answers(bundle, images):
    """A cell's answer to each encoded image, from a bundle staged as a site would stage it."""
    with temporary_cache() as cache, local_cell() as cell:
        model = cache.stage(ModelEntry(id="model", uri=str(bundle)))
        cell.load(model).result()
        work = [Work({model.facts.image_input: image}) for image in images]
        outcomes = cell.submit(model.facts.digest, work).result()
    assert all(isinstance(outcome, Answer) for outcome in outcomes), outcomes
    return outcomes
