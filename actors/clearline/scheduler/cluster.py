"""The scheduler's hands on Ray: finding nodes, and starting actors on them."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clearline.executor.actor import Executor
from clearline.executor.delivery import cache_away_from_head
from clearline.scheduler.context import Node, PeerLost
from clearline.scheduler.nodes import NodeNames
from clearline.site.config import Discovery, SiteConfig
from clearline.site.processes import actor_options
from clearline.sources.actor import Source
from clearline.sources.stream_actor import Streams
from clearline.transport import Handle, call
from clearline.work import CellSettings

_NAME_FREED_SECS = 0.05


class RayPeer:
    def __init__(self, name: str, actor: Handle) -> None:
        self.name = name
        self._actor = actor

    async def call(self, method: str, *arguments: object) -> Any:
        try:
            return await call(self._actor, method, *arguments)
        except RayTaskError as error:
            self.restart()
            raise PeerLost(f"it failed: {error}", for_good=False) from None
        except RayError as error:
            for_good = isinstance(error, ActorDiedError | ActorUnschedulableError)
            why = str(error).strip().splitlines()[-1] if for_good else "it stopped answering"
            raise PeerLost(why, for_good=for_good) from None

    def restart(self) -> None:
        ray.kill(self._actor, no_restart=False)

    def stop(self) -> None:
        ray.kill(self._actor)


class RayCluster:
    def __init__(self, site: str, epoch: int) -> None:
        context = ray.get_runtime_context()
        self._site = site
        self._epoch = epoch
        self._scheduler: Handle = context.current_actor
        self._names = NodeNames(home=context.get_node_id())

    async def nodes(self) -> list[Node]:
        return self._names.describe(await asyncio.to_thread(ray.nodes))

    async def start_executor(
        self, cell: str, node: Node, settings: CellSettings, config: SiteConfig, *, gpu: bool
    ) -> RayPeer:
        name = f"{self._site}/executor/{cell}"
        timeout = config.discovery.root_timeout_secs
        cache = config.paths.cache if node.is_home else cache_away_from_head(self._site)
        arguments = (name, cell, self._scheduler, settings, cache, timeout)
        return await self.start(Executor, name, node, arguments, num_gpus=int(gpu))

    async def start_source(self, source: str, node: Node, discovery: Discovery) -> RayPeer:
        name = f"{self._site}/source/{source}"
        return await self.start(
            Source, name, node, (name, source, self._epoch, self._scheduler, discovery)
        )

    async def start_streams(self, node: Node, cache: Path) -> RayPeer:
        name = f"{self._site}/source/streams"
        return await self.start(Streams, name, node, (name, self._scheduler, cache))

    async def start(
        self, kind: type, name: str, node: Node, arguments: tuple[object, ...], **resources: int
    ) -> RayPeer:
        """An actor that dies with this scheduler, and that Ray restarts for as long as it lives."""
        here = NodeAffinitySchedulingStrategy(node.id, soft=False)
        options = actor_options() | resources | {"name": name, "scheduling_strategy": here}
        template: Any = ray.remote(kind)
        while True:
            with suppress(ValueError):  # an earlier scheduler's child still has the name
                return RayPeer(name, template.options(**options).remote(*arguments))
            with suppress(ValueError):
                ray.kill(ray.get_actor(name))
            await asyncio.sleep(_NAME_FREED_SECS)
