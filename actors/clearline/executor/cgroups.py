"""Memory limits that a container or a service manager has put on this process."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Limit(NamedTuple):
    limit: int
    free: int


class _Layout(NamedTuple):
    mount: str
    limit: str
    usage: str
    prefix: str  # of the statistics that include child groups


_LAYOUTS = {  # by the controller that names the group; version 2 names none
    "": _Layout("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": _Layout(
        "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
    ),
}


def memory_limits(root: Path = Path("/")) -> Iterator[Limit]:
    """The limit of this process's control group and of each one above it, in bytes."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if layout := _LAYOUTS.get(controller):
            path = Path(group.lstrip("/"))
            for level in (path, *path.parents):
                if limit := _read(root / layout.mount / level, layout):
                    yield limit


def _read(directory: Path, layout: _Layout) -> Limit | None:
    try:
        limit = int((directory / layout.limit).read_text())
        usage = int((directory / layout.usage).read_text())
        stats = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):  # a level that is hidden from us, or whose limit is "max"
        return None
    page_cache = sum(int(stats[f"{layout.prefix}{age}_file"]) for age in ("active", "inactive"))
    return Limit(limit, limit - usage + page_cache)
