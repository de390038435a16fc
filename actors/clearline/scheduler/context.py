"""What every part of the scheduler works with. Ray, the clock and chance all come in here."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, Protocol

from clearline.bus.port import BusPort
from clearline.ledger.database import Database
from clearline.ledger.generations import Generations
from clearline.records import Record
from clearline.scheduler.commits import Commits
from clearline.scheduler.events import Events
from clearline.site.config import Discovery, SiteConfig
from clearline.work import CellSettings


class Launch(Record, frozen=True):
    """One run of a site, which outlives any of its schedulers."""

    id: str
    site_file: str
    config: SiteConfig  # as last reloaded: Ray restarts an actor with its first arguments
    address: str | None  # of the cluster, unless Ray is embedded
    after_result: int = 0  # the newest cursor when the run began


class PeerLost(Exception):
    """A call went unanswered. The actor may or may not have acted on it."""

    def __init__(self, why: str, *, for_good: bool) -> None:
        super().__init__(why)
        self.for_good = for_good


class Peer(Protocol):
    """Another actor."""

    name: str

    async def call(self, method: str, *arguments: object) -> Any:
        """Raises the actor's own `ClearlineError`, or `PeerLost`."""

    def restart(self) -> None: ...

    def stop(self) -> None: ...


class Node(NamedTuple):
    id: str
    name: str  # its host name, or its address where that would not tell it from another
    aliases: frozenset[str]  # whatever a site file may call it
    cpus: int
    gpus: int
    is_home: bool  # it has the scheduler and the state directory


class Cluster(Protocol):
    async def nodes(self) -> list[Node]: ...

    async def start_executor(
        self, cell: str, node: Node, settings: CellSettings, config: SiteConfig, *, gpu: bool
    ) -> Peer: ...

    async def start_source(self, source: str, node: Node, discovery: Discovery) -> Peer: ...

    async def start_streams(self, node: Node, cache: Path) -> Peer: ...


@dataclass
class Context:
    launch: Launch
    epoch: int  # counts the schedulers that this ledger has had
    db: Database
    generations: Generations
    commits: Commits
    events: Events
    cluster: Cluster
    clock: Callable[[], float]  # seconds since the Unix epoch
    stopwatch: Callable[[], float]  # for timeouts, since it never jumps
    random: Random
    bus: BusPort | None = None
    stopping: bool = False

    @property
    def config(self) -> SiteConfig:
        return self.launch.config

    def now_ms(self) -> int:
        return int(self.clock() * 1000)

    def backoff_secs(self, failures: int) -> float:
        """Doubling, with jitter so that jobs which failed together do not return together."""
        settings = self.config.scheduler
        full = settings.retry_backoff_secs * 2.0 ** min(failures - 1, 60)
        return min(full, settings.max_retry_backoff_secs) * self.random.uniform(0.5, 1)
