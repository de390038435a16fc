"""Rules on where a site's directories lie, so that no route feeds on or harms another's files."""

import os
from collections import defaultdict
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


def check_paths(site: SiteConfig) -> None:
    routes = {f"routes[{index}]": route for index, route in enumerate(site.routes)}
    roots = [root for key, route in routes.items() if (root := _root(key, route))]
    targets = [target for key, route in routes.items() for target in _targets(key, route)]
    paths = site.paths
    swept = [_place("paths.modelCache", paths.cache), _place("paths.staging", paths.staged)]
    own = [_place("paths.state", paths.state), _place("paths.stateDb", paths.ledger), *swept]
    stagings = [
        _contained_staging(f"{key}.source", route.source, paths.staged)
        for key, route in routes.items()
        if isinstance(route.source, TriggerSource)
    ]
    fix = "one route would remove images that the other needs, so give each its own"
    _keep_out(stagings, stagings, "OVERLAPPING_MUTATING_ROOTS", fix)
    mutated = [root for root in roots if root.is_mutated]
    fix = "a route that moves or deletes files needs a root of its own"
    _keep_out(roots, mutated, "OVERLAPPING_MUTATING_ROOTS", fix)
    _keep_out(mutated, roots, "OVERLAPPING_MUTATING_ROOTS", fix)
    spools = [root for root in roots if root.is_spool]
    fix = "what is written there would be read as input, so move one of them"
    _keep_out(own + targets, spools, "OUTPUT_INSIDE_SOURCE_ROOT", fix)
    fix = "old files are deleted there, so move one of them"
    _keep_out(spools, swept, "OUTPUT_INSIDE_SOURCE_ROOT", fix)
    for target in targets:
        if target.node is None:
            _check_creatable(target)


def _place(key: str, path: Path, node: str | None = None) -> _Place:
    return _Place(key, node, path if node else Path(os.path.realpath(path)))


def _root(key: str, route: Route) -> _Place | None:
    source = route.source
    if isinstance(source, SpoolSource):
        is_mutated = route.completion.actions != {"retainInPlace"}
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
    by_path = defaultdict(list)
    for outer in outers:
        by_path[outer.node, outer.path].append(outer)
    for inner in inners:
        for path in inner.path, *inner.path.parents:
            for outer in by_path[inner.node, path]:
                if outer is not inner:
                    raise Mistake(code, inner.key, f"{inner.path} is within {outer.key}; {fix}")


def _contained_staging(key: str, trigger: TriggerSource, staging: Path) -> _Place:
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
    return inline


def _check_creatable(target: _Place) -> None:
    nearest = next(path for path in (target.path, *target.path.parents) if os.path.lexists(path))
    if not os.path.isdir(nearest):
        problem = f"{nearest} is not a directory; choose another place"
    elif not os.access(nearest, os.W_OK | os.X_OK):
        problem = f"this user cannot write in {nearest}; allow it, or choose another place"
    else:
        return
    raise Mistake("COMPLETION_DIR_NOT_CREATABLE", target.key, problem)
