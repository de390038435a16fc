"""Build a bundle directory from one of the recipes beside this file."""

import argparse
import os
import shutil
import sys
from pathlib import Path

import msgspec

from clearline.authoring.graphs import GRAPH, save_graph
from clearline.authoring.labels import read_labels
from clearline.authoring.writing import new_directory, with_golden
from clearline.bundles.manifest.schema import parse_manifest
from clearline.errors import ClearlineError, ModelError, UsageError
from clearline.files import sha256_of
from clearline.records import Document, to_json

RECIPES = Path(__file__).parent


class Pinned(Document, frozen=True):
    """A file on the Hugging Face Hub, or one that the user fetches from `origin`."""

    sha256: str
    repository: str = ""
    file: str = ""
    origin: str = ""


class Source(Document, frozen=True):
    graph: Pinned  # an ONNX graph, or ResNet weights to convert
    labels: Pinned | str


def build(name: str, output: Path, given: Path | None) -> None:
    source = msgspec.toml.decode((RECIPES / name / "source.toml").read_bytes(), type=Source)
    document = msgspec.json.decode((RECIPES / name / "manifest.json").read_bytes())
    with new_directory(output) as directory:
        graph = obtain(source.graph, given)
        if source.graph.repository:
            from resnet import convert

            save_graph(convert(graph), directory)
        else:
            shutil.copyfile(graph, directory / GRAPH)
        labels = source.labels if isinstance(source.labels, str) else obtain(source.labels)
        # ImageNet lists synonyms after each name.
        document["familyParams"]["labels"] = [n.partition(",")[0] for n in read_labels(labels)]
        document["files"] = {GRAPH: sha256_of(directory / GRAPH)}
        with_golden(directory, parse_manifest(to_json(document)))


def obtain(pinned: Pinned, given: Path | None = None) -> Path:
    if not given and not pinned.repository:
        raise UsageError("GRAPH_NEEDED", f"give --graph with {pinned.origin}")
    path = given or download(pinned)
    if (found := sha256_of(path)) != pinned.sha256:
        raise ModelError("DIGEST_MISMATCH", f"{path} has the SHA-256 {found}, not {pinned.sha256}")
    return path


def download(pinned: Pinned) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read when the client is first imported
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(pinned.repository, pinned.file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "name", choices=sorted(p.parent.name for p in RECIPES.glob("*/source.toml"))
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="the new directory")
    parser.add_argument("--graph", type=Path, help="the file that the recipe's source.toml pins")
    arguments = parser.parse_args()
    try:
        build(arguments.name, arguments.output, arguments.graph)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; install Clearline's `recipes` extra")
    except (ClearlineError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    print(arguments.output)


if __name__ == "__main__":
    main()
