"""YAML that refuses repeated keys, and aliases that would expand without bound."""

import re
from dataclasses import dataclass, field

import yaml

from clearline.site.mistakes import Mistake

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class _Collection:
    start: yaml.CollectionStartEvent
    values_before: int
    children: int = 0
    keys: set[str] = field(default_factory=set)

    def add(self, child: yaml.NodeEvent) -> None:
        is_key = isinstance(self.start, yaml.MappingStartEvent) and self.children % 2 == 0
        self.children += 1
        if is_key and isinstance(child, yaml.ScalarEvent):
            if child.value in self.keys:
                line = child.start_mark.line + 1 if child.start_mark else "?"
                raise ValueError(f"line {line}: the key {child.value!r} is given twice; keep one")
            self.keys.add(child.value)


def parse(text: str, max_depth: int, max_values: int) -> object:
    try:
        _survey(text, max_depth, max_values)
        return _construct(text)
    except yaml.MarkedYAMLError as error:
        # The parser quotes what it stumbled on, which may be a password.
        problem = re.sub(r" (['\"]).{2,}\1", "", str(error.problem))
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise ValueError(f"line {line}: {problem}") from None
    except yaml.YAMLError:
        raise ValueError("it holds a control character") from None


def _construct(text: str) -> object:
    try:
        return yaml.load(text, _Loader)
    except (ValueError, LookupError, AttributeError):
        raise ValueError("a date or a tagged value is malformed; put it in quotes") from None


def _survey(text: str, max_depth: int, max_values: int) -> None:
    """Measure the document from its events, before anything is built or expanded."""
    values = 0
    anchored: dict[str | None, int] = {}
    enclosing: list[_Collection] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            closed = enclosing.pop()
            anchored[closed.start.anchor] = values - closed.values_before
        elif isinstance(event, yaml.NodeEvent):
            if enclosing:
                enclosing[-1].add(event)
            if isinstance(event, yaml.CollectionStartEvent):
                enclosing.append(_Collection(event, values))
                anchored[event.anchor] = max_values  # an alias to it from within is endless
            elif isinstance(event, yaml.ScalarEvent):
                anchored[event.anchor] = 1 + len(event.value) // 100
            is_start = isinstance(event, yaml.CollectionStartEvent)
            values += 1 if is_start else anchored.get(event.anchor, 1)
        if len(enclosing) > max_depth:
            raise RecursionError
        if values > max_values:
            problem = f"more than {max_values:,} values, with its aliases expanded"
            raise Mistake("SITE_FILE_TOO_LARGE", "", problem)
