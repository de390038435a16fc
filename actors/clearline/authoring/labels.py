"""Class names, from the files that training tools and people write."""

import csv
import json
import re
import unicodedata
from io import StringIO
from pathlib import Path
from typing import Any

import msgspec
import yaml

from clearline.bundles.contents import read_small
from clearline.errors import UsageError
from clearline.records import saved_text, without_repeats
from clearline.vision.family_params import MAX_CLASSES

_BUILT_IN = {path.stem: path for path in Path(__file__).with_name("label_sets").iterdir()}
_MAX_BYTES = 1 << 20
_NUMBERED = re.compile(r"\s*(?P<index>\d+)[\s:;,]+(?P<name>\S.*)")
_HEADINGS = ("name", "names", "label", "labels", "class", "classes", "category")

_Names = list[str] | dict[int, str]


class _YamlLoader(yaml.BaseLoader):
    """Every value stays text, `no` and `010` too."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        pairs = [(str(key.value), self.construct_object(value)) for key, value in node.value]
        return without_repeats(pairs)


def read_labels(source: str | Path) -> tuple[str, ...]:
    """A text, CSV, YAML or JSON file, or the name of a built-in set."""
    path = Path(source)
    try:
        if not path.is_file():
            path = _BUILT_IN.get(str(source), path)
        text = saved_text(read_small(path, _MAX_BYTES, "LABELS_INVALID"))
        return parse_labels(text, path.suffix.lower())
    except OSError as error:
        raise UsageError("LABELS_INVALID", f"{source}: {error.strerror}") from None
    except (ValueError, RecursionError, csv.Error) as error:
        raise UsageError("LABELS_INVALID", f"{source}: {error}") from None


def parse_labels(text: str, suffix: str) -> tuple[str, ...]:
    """Raises `ValueError`."""
    if suffix == ".json":
        names = _from_document(json.loads(text, object_pairs_hook=without_repeats))
    elif suffix in (".yaml", ".yml"):
        names = _from_document(_load_yaml(text))
    elif suffix == ".csv":
        names = _from_csv(text)
    else:
        names = _from_lines(text.strip().splitlines())
    if not 0 < len(names) <= MAX_CLASSES:
        raise ValueError(f"it has {len(names):,} names, and a model has 1 to {MAX_CLASSES:,}")
    labels = tuple(unicodedata.normalize("NFC", " ".join(name.split())) for name in names)
    for index, label in enumerate(labels):
        if not label:
            raise ValueError(f"class {index} has no name; give one name a line, and no gaps")
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in label):
            raise ValueError(f"the name of class {index}, {label!r}, has an invisible character")
    return labels


def _from_lines(lines: list[str]) -> list[str]:
    """One name a line. A file in which each line starts with its index loses the indexes."""
    names = []
    for index, line in enumerate(lines):
        match = _NUMBERED.fullmatch(line)
        if not match or match["index"] != str(index):
            return lines
        names.append(match["name"])
    return names


def _from_csv(text: str) -> list[str]:
    names = []
    for index, row in enumerate(csv.reader(StringIO(text.strip().rstrip(",;\r\n"), None))):
        *before, name = [cell.strip() for cell in row if cell.strip()] or [""]
        if before not in ([], [str(index)]):
            wanted = "a name, or its index from 0 and a name; give no heading"
            raise ValueError(f"row {index + 1} is not {wanted}")
        names.append(name)
    if names and re.split("[;\t]", names[0])[-1].lower() in _HEADINGS:
        raise ValueError(f"row 1, {names[0]!r}, may be a heading; remove it, or use a .txt file")
    return _from_lines(names)


def _load_yaml(text: str) -> object:
    try:
        return yaml.load(text, _YamlLoader)
    except (yaml.YAMLError, OverflowError) as error:  # the latter from an escape past Unicode
        raise ValueError(" ".join(str(error).split())) from None


def _from_document(document: object) -> list[str]:
    """A list, or names by index; alone, or under the key that Ultralytics or Transformers uses."""
    if isinstance(document, dict):
        document = document.get("names", document.get("id2label", document))
    try:
        names: _Names = msgspec.convert(document, _Names, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"expected a list of names, or names by index ({error})") from None
    if isinstance(names, list):
        return names
    return [names.get(index, "") for index in range(len(names))]
