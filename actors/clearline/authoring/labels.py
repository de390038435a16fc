"""Class names, from the files that training tools and people write."""

import csv
import json
import re
import unicodedata
from io import StringIO
from pathlib import Path

import msgspec
import yaml

from clearline.errors import UsageError

_BUILT_IN = Path(__file__).with_name("label_sets")
_MAX_BYTES = 4 << 20

_Names = list[str] | dict[int, str]


def read_labels(source: str | Path) -> tuple[str, ...]:
    """A text, CSV, YAML or JSON file, or the name of a built-in set."""
    path = Path(source)
    built_in = _BUILT_IN / f"{path.name}.txt"
    if str(source) == path.name and built_in.exists() and not path.is_file():
        path = built_in
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        return parse_labels(path.read_text("utf-8-sig"), path.suffix.lower())
    except UnicodeDecodeError:
        raise UsageError("LABELS_INVALID", f"{source} is not UTF-8; save it as UTF-8") from None
    except OSError as error:
        raise UsageError("LABELS_INVALID", f"{source}: {error.strerror}") from None
    except (ValueError, RecursionError, csv.Error) as error:
        raise UsageError("LABELS_INVALID", f"{source}: {error}") from None


def parse_labels(text: str, suffix: str) -> tuple[str, ...]:
    """Raises `ValueError`."""
    if suffix == ".json":
        names = _from_document(json.loads(text))
    elif suffix in (".yaml", ".yml"):
        names = _from_document(_load_yaml(text))
    elif suffix == ".csv":
        names = _from_lines(
            [_from_row(*row) for row in enumerate(csv.reader(StringIO(text.strip())))]
        )
    else:
        names = _from_lines(text.strip().split("\n"))
    if not names:
        raise ValueError("it has no names")
    labels = tuple(unicodedata.normalize("NFC", " ".join(name.split())) for name in names)
    for index, label in enumerate(labels):
        if not label:
            raise ValueError(f"class {index} has no name; give one name a line, and no gaps")
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in label):
            raise ValueError(f"the name of class {index}, {label!r}, has an invisible character")
    return labels


def _from_lines(lines: list[str]) -> list[str]:
    """One name a line. A file in which each line starts with its index loses the indexes."""
    numbered = [re.match(rf"\s*{index}[\s:,]+(?=\S)", line) for index, line in enumerate(lines)]
    if all(numbered):
        return [match.string[match.end() :] for match in numbered if match]
    return lines


def _from_row(index: int, row: list[str]) -> str:
    cells = [cell for cell in row if cell.strip()]
    if len(cells) > 1 and [cell.strip() for cell in cells[:-1]] != [str(index)]:
        raise ValueError(f"row {index + 1} is {row}; give a name, or its index from 0 and a name")
    return cells[-1] if cells else ""


def _load_yaml(text: str) -> object:
    try:
        return yaml.load(text, yaml.BaseLoader)  # every value stays text, `no` and `010` too
    except yaml.YAMLError as error:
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
