"""The source actors: which roots each has, whether they take input, and how they are."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from clearline.errors import ClearlineError
from clearline.ledger import edges, jobs
from clearline.messages import Assignment, RootHealth
from clearline.scheduler.cells.models import Models
from clearline.scheduler.context import Context, Node, Peer, PeerLost
from clearline.scheduler.routing.routes import Routes, RouteState
from clearline.site.config import Discovery, Route, SpoolSource
from clearline.states import UNFINISHED, State
from clearline.supervised import spawn

_STARTING = "its source is starting"


@dataclass
class SourceLink:
    id: str
    node: Node
    heard_at: float
    peer: Peer | None = None
    assignments: list[Assignment] = field(default_factory=list)
    sent: tuple[list[Assignment], Discovery] | None = None  # what its present process has been told
    health: dict[tuple[str, Path], RootHealth] = field(default_factory=dict)
    syncing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Sources:
    def __init__(self, context: Context, routes: Routes, models: Models) -> None:
        self.links: dict[str, SourceLink] = {}
        self.held: str | None = None  # why no route takes input
        self._context = context
        self._routes = routes
        self._models = models
        self._nodes: Sequence[Node] = ()
        self._hosts: dict[tuple[str, Path], SourceLink] = {}
        self._soon: asyncio.Handle | None = None

    def tend(self, nodes: Sequence[Node] | None = None) -> None:
        """Bring every source in line with the routes as they are now."""
        self._nodes = self._nodes if nodes is None else nodes
        for link in list(self.links.values()):
            link.assignments = []
            if link.node not in self._nodes:
                self._dismiss(link)
        for route in self._routes_to_expect():
            self._link_for(route)
        self._hosts = {}
        for assignment in self._assignments():
            route = assignment.route
            if (route.id, route.root) not in self._hosts and (host := self._link_for(route)):
                self._hosts[route.id, route.root] = host
                host.assignments.append(assignment)
        patience = self._context.config.scheduler.batch_timeout_secs
        for link in self.links.values():
            if not link.syncing.locked():
                spawn(self._sync(link))
            elif link.peer and self._context.stopwatch() - link.heard_at > patience:
                link.heard_at = self._context.stopwatch()
                link.peer.restart()

    def tend_soon(self) -> None:
        """Once, however many routes have changed."""
        if self._soon:
            self._soon.cancel()
        self._soon = asyncio.get_running_loop().call_soon(self.tend)

    async def refresh(self) -> None:
        """Have every source told, and heard from, after this moment."""
        self.tend()
        if syncs := [spawn(self._sync(link)) for link in self.links.values()]:
            await asyncio.wait(syncs, timeout=self._context.config.discovery.root_timeout_secs)

    def started(self, source: str) -> None:
        if link := self.links.get(source):
            link.sent, link.health = None, {}
            spawn(self._sync(link))

    def host(self, route: Route) -> SourceLink | None:
        return self._hosts.get((route.id, route.root))

    def reader_for(self, route: Route, node: Node) -> str | None:
        """The actor that a cell on this node must ask for the route's files, if they are remote."""
        host = self.host(route)
        return host.peer.name if host and host.peer and host.node != node else None

    def health(self, route: Route) -> RootHealth | None:
        link = self.host(route)
        return link.health.get((route.id, route.root)) if link else None

    def why_unreachable(self, route: Route) -> str | None:
        if health := self.health(route):
            return health.unreachable
        if self._nodes and not self._node_for(route):
            return f"node {route.source.node} is not in the cluster"
        return _STARTING

    def is_lost(self, route: Route) -> bool:
        """Unreachable, and not merely because its source is starting."""
        return self.why_unreachable(route) not in (None, _STARTING)

    def all_heard_from(self) -> bool:
        return all(self.health(a.route) for link in self.links.values() for a in link.assignments)

    def searching(self) -> bool:
        """Whether some source may yet admit a file that is already there."""
        roots = (root for link in self.links.values() for root in link.health.values())
        return not self.all_heard_from() or any(root.searching for root in roots)

    def why_troubled(self, state: RouteState) -> str | None:
        """Why the route's source cannot read or complete its files."""
        route = state.active.route if state.active else state.config
        health = self.health(route)
        return self.why_unreachable(route) or (health.unwritable if health else None)

    def why_closed(self, state: RouteState) -> str | None:
        """Why the scheduler lets the route admit nothing now."""
        if self._context.stopping:
            return "the site is stopping"
        if not state.enabled:
            return "it is disabled"
        staging = None if state.active else "its model is being staged"
        return self.why_blocked(state) or staging or self.held

    def why_blocked(self, state: RouteState) -> str | None:
        if not state.active:
            return state.error
        blocked = self._models.of(state.active.facts).blocked
        return f"model {state.active.model.id}: {blocked}" if blocked else None

    async def call(self, route: Route, method: str, *arguments: object) -> Any:
        """Raises `ClearlineError`, with SOURCE_UNAVAILABLE if asking again may help."""
        link = self.host(route)
        try:
            if link and link.peer:
                return await link.peer.call(method, *arguments)
        except PeerLost:
            pass
        raise ClearlineError("SOURCE_UNAVAILABLE", f"the source of route {route.id} is not up")

    def _routes_to_expect(self) -> Iterator[Route]:
        """So that a source starts while the models are still being staged."""
        return (state.config for state in self._routes.values() if not state.active)

    def _assignments(self) -> Iterator[Assignment]:
        for state in self._routes.values():
            if state.active:
                intake = self.why_closed(state) is None
                yield Assignment(state.active.route, intake, state.memory.root_inode)
        for _, number, _ in jobs.tallies(self._context.db, UNFINISHED):
            route = self._context.generations[number].route
            if (route.id, route.root) not in self._hosts:
                # If the route serves from a new root, the inode that it remembers is that one's.
                moved = route.id in self._routes and self._routes[route.id].active
                inode = None if moved else self._routes.memory_of(route.id).root_inode
                yield Assignment(route, False, inode)

    def _node_for(self, route: Route) -> Node | None:
        wanted = route.source.node
        return next(
            (n for n in self._nodes if (wanted in n.aliases if wanted else n.is_home)), None
        )

    def _link_for(self, route: Route) -> SourceLink | None:
        if not (node := self._node_for(route)):
            return None
        name = f"{node.name}/{'spool' if isinstance(route.source, SpoolSource) else 'trigger'}"
        if name not in self.links:
            self.links[name] = SourceLink(name, node, self._context.stopwatch())
        return self.links[name]

    def _dismiss(self, link: SourceLink) -> None:
        if self.links.pop(link.id, None) and link.peer:
            link.peer.stop()

    async def _sync(self, link: SourceLink) -> None:
        context = self._context
        async with link.syncing:
            if self.links.get(link.id) is not link:
                return
            link.heard_at = context.stopwatch()
            try:
                if not link.peer:
                    discovery = context.config.discovery
                    link.peer = await context.cluster.start_source(link.id, link.node, discovery)
                while True:
                    wanted = (link.assignments, context.config.discovery)
                    news, link.sent = (None if link.sent == wanted else wanted), wanted
                    self._hear(link, await link.peer.call("sync", news))
                    if link.sent == (link.assignments, context.config.discovery):
                        break
            except PeerLost as error:
                link.sent, link.health = None, {}
                if error.for_good:
                    link.peer = None

    def _hear(self, link: SourceLink, reports: list[RootHealth]) -> None:
        before, link.health = link.health, {(each.route, each.root): each for each in reports}
        for key, health in link.health.items():
            state, earlier = self._routes.get(health.route), before.get(key)
            is_active = state and state.active and state.active.route.root == health.root
            if state and is_active and health.inode != state.memory.root_inode:
                self._routes.remember(state, root_inode=health.inode)
            if earlier and earlier.unwritable and not health.unwritable:
                self._context.commits.submit(partial(self._retry_cleanup, health.route))
            if not earlier or earlier.unreachable != health.unreachable:
                self._context.commits.wake()

    def _retry_cleanup(self, route: str) -> None:
        db, generations = self._context.db, self._context.generations.numbers(route)
        edges.hasten(
            db, jobs.in_state(db, State.CLEANUP_FAILED, generations), self._context.now_ms()
        )
