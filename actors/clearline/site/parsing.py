"""A site file's text as plain values, within limits on size and nesting."""

import json
import re
import tomllib
from pathlib import Path

from clearline.files import read_within
from clearline.records import flaws, saved_text, without_repeats
from clearline.site.mistakes import Mistake

MAX_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 200_000  # with YAML's aliases expanded

# tomllib takes quadratic time and memory over one dotted key.
_LONG_DOTTED_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}"""
)


def read_document(path: Path) -> object:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise _unreadable(f"a site file's name must end in one of {', '.join(_PARSERS)}")
    try:
        document = parse(_read_text(path))
        for key, problem in flaws(document, MAX_DEPTH, finite=False):
            raise _unreadable(problem, key)
    except RecursionError:
        problem = f"nested more than {MAX_DEPTH} levels deep"
        raise Mistake("SITE_FILE_TOO_LARGE", "", problem) from None
    except ValueError as error:
        raise _unreadable(f"not valid {path.suffix[1:].upper()}: {error}") from None
    return document


def _unreadable(problem: str, key: str = "") -> Mistake:
    return Mistake("SITE_FILE_UNREADABLE", key, problem)


def _read_text(path: Path) -> str:
    try:
        if (data := read_within(path, MAX_BYTES)) is None:
            raise Mistake("SITE_FILE_TOO_LARGE", "", f"larger than {MAX_BYTES >> 20} MiB")
        text = saved_text(data)
    except FileNotFoundError:
        raise Mistake("SITE_FILE_MISSING", "", "no such site file") from None
    except OSError as error:
        raise _unreadable(str(error.strerror)) from None
    except ValueError as error:
        raise _unreadable(str(error)) from None
    if not text.strip():
        raise _unreadable("the file is empty")
    return text


def _parse_toml(text: str) -> object:
    if _LONG_DOTTED_KEY.search(text):
        raise RecursionError
    return tomllib.loads(text)


def _parse_json(text: str) -> object:
    return json.loads(text, object_pairs_hook=without_repeats)


def _parse_yaml(text: str) -> object:
    from clearline.site.strict_yaml import parse

    return parse(text, MAX_DEPTH, MAX_VALUES)


_PARSERS = {".toml": _parse_toml, ".yaml": _parse_yaml, ".yml": _parse_yaml, ".json": _parse_json}
