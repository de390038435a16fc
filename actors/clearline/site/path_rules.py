"""Rules on where a site's directories lie, so that no route feeds on or harms another's files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from clearline.site.config import Route, SiteConfig, SpoolSource, TriggerSource
from clearline.site.mistakes import Mistake


class _Place(NamedTuple):
    key: str
    node: str | None
    path: Path  # with links followed, where this machine can see them
    is_spool: bool = False
    is_mutated: bool = False


class _Places:
    def __init__(self, places: list[_Place]) -> None:
        self._at: dict[tuple[str | None, tuple[str, ...]], list[_Place]] = {}
        for place in places:
            self._at.setdefault((place.node, place.path.parts), []).append(place)

    def holding(self, inner: _Place) -> _Place | None:
        parts = inner.path.parts
        for depth in range(len(parts), 0, -1):
            for outer in self._at.get((inner.node, parts[:depth]), ()):
                if outer is not inner:
                    return outer
        return None


def check_paths(site: SiteConfig) -> None:
    routes = {f"routes[{index}]": route for index, route in enumerate(site.routes)}
    roots = [root for key, route in routes.items() if (root := _root(key, route))]
    targets = [target for key, route in routes.items() for target in _targets(key, route)]
    paths = site.paths
    swept = [_place("paths.modelCache", paths.cache), _place("paths.staging", paths.staged)]
    own = [_place("paths.state", paths.state), _place("paths.stateDb", paths.ledger), *swept]
    for key, route in routes.items():
        if isinstance(route.source, TriggerSource):
            _check_staging(f"{key}.source", route.source, paths.staged)

    mutated = [root for root in roots if root.is_mutated]
    fix = "a route that moves or deletes files needs a root of its own"
    _keep_out(roots, mutated, "OVERLAPPING_MUTATING_ROOTS", fix)
    _keep_out(mutated, roots, "OVERLAPPING_MUTATING_ROOTS", fix)
    spools = [root for root in roots if root.is_spool]
    fix = "what is written there would be read as input, so move one of them"
    _keep_out(targets + own[::-1], spools, "OUTPUT_INSIDE_SOURCE_ROOT", fix)
    fix = "old files are deleted there, so move one of them"
    _keep_out(spools, swept, "OUTPUT_INSIDE_SOURCE_ROOT", fix)
    for target in targets:
        if target.node is None:
            _check_creatable(target)


def _place(key: str, path: Path, node: str | None = None) -> _Place:
    return _Place(key, node, path if node else Path(os.path.realpath(path)))


def _root(key: str, route: Route) -> _Place | None:
    source, completion = route.source, route.completion
    if isinstance(source, SpoolSource):
        actions = completion.on_success, completion.on_invalid_input
        is_mutated = {*actions, completion.on_operational_failure} != {"retainInPlace"}
        place = _place(f"{key}.source.root", source.root, source.node)
        return place._replace(is_spool=True, is_mutated=is_mutated)
    if source.file_root:
        return _place(f"{key}.source.fileRoot", source.file_root, source.node)
    return None


def _targets(key: str, route: Route) -> Iterator[_Place]:
    completion = route.completion
    for name, path in ("archiveDir", completion.archive_dir), ("failedDir", completion.failed_dir):
        if path:
            yield _place(f"{key}.completion.{name}", path, route.source.node)


def _keep_out(inners: list[_Place], outers: list[_Place], code: str, fix: str) -> None:
    places = _Places(outers)
    for inner in reversed(inners):
        if outer := places.holding(inner):
            raise Mistake(code, inner.key, f"{inner.path} is within {outer.key}; {fix}")


def _check_staging(key: str, trigger: TriggerSource, staging: Path) -> None:
    code, node = "INLINE_STAGING_NOT_CONTAINED", trigger.node
    inline = _place(f"{key}.inlineStaging", trigger.inline_staging or staging, node)
    if not inline.path.is_relative_to(_place("", staging, node).path):
        raise Mistake(code, inline.key, f"put it within {staging}, or leave the key out")
    if trigger.file_root:
        root = _place(f"{key}.fileRoot", trigger.file_root, node)
        if root.path.is_relative_to(inline.path) or inline.path.is_relative_to(root.path):
            raise Mistake(
                code, root.key, f"it overlaps the route's staging, {inline.path}; move one"
            )


def _check_creatable(target: _Place) -> None:
    nearest = next(path for path in (target.path, *target.path.parents) if os.path.lexists(path))
    if not os.path.isdir(nearest):
        problem = f"{nearest} is not a directory; choose another place"
    elif not os.access(nearest, os.W_OK | os.X_OK):
        problem = f"this user cannot write in {nearest}; allow it, or choose another place"
    else:
        return
    raise Mistake("COMPLETION_DIR_NOT_CREATABLE", target.key, problem)
