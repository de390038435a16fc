"""Names for Ray's nodes that people can read, and that are the same after a restart."""

from collections.abc import Iterable
from typing import Any

from clearline.scheduler.context import Node

RayNode = dict[str, Any]


class NodeNames:
    def __init__(self, home: str) -> None:
        self._home = home
        self._seniority: list[str] = []

    def describe(self, records: Iterable[RayNode]) -> list[Node]:
        """The living nodes. Of two that would share a name, the one known longer has it."""
        alive = {record["NodeID"]: record for record in records if record["Alive"]}
        newcomers = sorted(
            alive.keys() - self._seniority,
            key=lambda number: (number != self._home, alive[number]["NodeManagerAddress"], number),
        )
        self._seniority = [number for number in self._seniority if number in alive] + newcomers
        nodes: dict[str, Node] = {}
        for number in self._seniority:
            node = self._node(alive[number], taken=nodes)
            nodes[node.name] = node
        return list(nodes.values())

    def _node(self, record: RayNode, taken: dict[str, Node]) -> Node:
        number, given = record["NodeID"], record["NodeName"]
        host, address = record["NodeManagerHostname"], record["NodeManagerAddress"]
        wanted = host if given in ("", address) else given  # Ray's default is the address
        choices = (wanted, address, f"{wanted}-{number[:6]}", number)
        resources = record["Resources"]
        return Node(
            id=number,
            name=next(name for name in choices if name not in taken),
            aliases=frozenset({wanted, host, address, number}),
            cpus=int(resources.get("CPU", 0)),
            gpus=int(resources.get("GPU", 0)),
            is_home=number == self._home,
        )
