"""A backward pass over the history that one call has recorded, which goes no further."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

from minitensor.autograd.engine import grad
from minitensor.core.node import Edge, Node
from minitensor.core.tensor import Tensor, wrap
from minitensor.core.views import edge_of


def mark() -> int:
    """Nodes that are recorded from now on have greater numbers."""
    return Node((), ()).sequence


class History:
    """Of some outputs, since a mark. A set of those outputs is a mask, with a bit for each."""

    def __init__(self, outputs: Sequence[Tensor], since: int) -> None:
        self._outputs, self._since = outputs, since
        self.nodes: dict[Node, int] = {}  # each with the outputs that it lies behind
        self.exits: dict[Edge, int] = {}  # the same, for the edges to older nodes
        pending: list[tuple[int, Node]] = []

        def reach(edge: Edge | None, mask: int) -> None:
            if edge and edge[0].sequence < since:
                self.exits[edge] = self.exits.get(edge, 0) | mask
            elif edge:
                if (node := edge[0]) not in self.nodes:
                    heapq.heappush(pending, (-node.sequence, node))
                self.nodes[node] = self.nodes.get(node, 0) | mask

        for place, output in enumerate(outputs):
            reach(edge_of(output), 1 << place)
        while pending:
            node = heapq.heappop(pending)[1]
            for edge in node.edges:
                reach(edge, self.nodes[node])

    def gradients(self, seeds: Sequence[Tensor], create_graph: bool = False) -> dict[Edge, Tensor]:
        """At the exits. For the pass those lead to stand-ins, so that no older node runs, and none of its hooks."""
        ends: dict[Edge | None, Tensor] = {}
        for node, index in self.exits:
            spec: Any = node.specs[index]
            ends[node, index] = end = wrap(spec, seeds[0]._storage)
            end._edge = Node((), (spec,)), 0
            end._edge[0].sequence = self._since
        before = {node: node.edges for node in self.nodes}
        try:
            for node, edges in before.items():
                node.edges = [ends[edge]._edge if edge in ends else edge for edge in edges]
            wanted = list(ends.values())
            found = grad(self._outputs, wanted, seeds, create_graph=create_graph, allow_unused=True) if ends else ()
        finally:
            for node, edges in before.items():
                node.edges = edges
        return {edge: x for edge, x in zip(self.exits, found, strict=True) if x is not None}
