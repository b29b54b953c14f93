"""What the passes that make bundles share: a node from several, and moving nodes to where they can meet."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from minitensor.base.op import Order
from minitensor.base.spec import NUMBER_SPECS
from minitensor.graph.ir import Node, Program, Value, identity_of, uses_in
from minitensor.ops.fusion.bundle import BUNDLE, Part, View
from minitensor.vm.fusion import Read


def can_bundle(node: Node) -> bool:
    """A bundle hands its parts their inputs as they lie, and an empty tensor has no place in another."""
    is_reordered = node.op.order is Order.STANDARD and any(read.tag for read in node.reads)
    return node.op.host is None and not is_reordered and node.specs[0].numel > 0


def bundled(nodes: Sequence[Node], results: Sequence[Read] = (), homes: Mapping[Value, Read] | None = None) -> Node:
    """One node that runs these in order. Either they all write in place, and there are no `results`, or none does.

    `homes` put some of their outputs in views of the results. Any other output that is no result stays inside.
    """
    homes = homes or {}
    made = [read for node in nodes for read in node.results]
    targets = [x for node in nodes if node.targets for x in node.inputs[: len(node.specs)]]
    inside, kept = {read.memory for read in made}, {read.memory for read in results}
    given = (x for node in nodes for x in node.inputs if not (type(x) is Read and x.memory in inside))
    operands = {identity_of(x): x for x in (*targets, *given)}
    scratch = [read for read in made if read.memory not in kept and read.memory not in homes]
    slots = {name: slot for slot, name in enumerate((*operands, *(read.memory for read in (*results, *scratch))))}

    def view(x: Any) -> View:
        if type(x) is not Read:
            return View(slots[identity_of(x)], 0, NUMBER_SPECS[type(x)])
        if x in slots:
            return View(slots[x], 0, x.spec)
        home = homes.get(x.memory, x._replace(offset=0))
        return View(slots[home.memory], home.offset + x.offset, x.tag or x.spec)

    def part(node: Node) -> Part:
        written = node.inputs[: len(node.specs)] if node.targets else node.results
        outputs = (view(homes.get(read.memory, read)) for read in written)
        return Part(node.op, node.attrs, tuple(map(view, node.inputs)), tuple(outputs))

    layouts = tuple((read.spec, read.tag) for read in results)
    attrs = tuple(map(part, nodes)), layouts, tuple(read.spec for read in scratch), len(targets)
    outputs = [read.memory for read in results] or [value for node in nodes for value in node.outputs]
    specs = tuple(read.spec for read in results or targets)
    first = replace(nodes[0], origin=next((node.origin for node in nodes if node.op.fault and node.origin), ""))
    return replace(first, op=BUNDLE, attrs=attrs, inputs=(*operands.values(),), outputs=(*outputs,), specs=specs)


class Schedule:
    """Gathers a program's nodes, which it knows by their first places, into bundles. Each goes where a member was."""

    def __init__(self, program: Program) -> None:
        self.nodes, self.uses = program.nodes, uses_in(program)
        self._places = list(range(len(self.nodes) + 1))
        self._bundles: dict[int, Node | None] = {}  # by member
        self._neighbours: dict[int, tuple[set[int], set[int]]] = {}

    def is_free(self, place: int) -> bool:
        return place < len(self.nodes) and place not in self._bundles

    def neighbours(self, place: int) -> tuple[set[int], set[int]]:
        """The nodes that have to come before this one, and those that have to come after."""
        if place not in self._neighbours:
            node, uses = self.nodes[place], self.uses
            before = {uses.maker[x] for x in node.sources if x in uses.maker}
            after = {uses.overwriter[x] for x in node.sources if x in uses.overwriter}
            before.update(reader for x in node.targets for reader in uses.readers[x])
            after.update(reader for x in node.outputs for reader in uses.readers[x])
            self._neighbours[place] = before - {place}, after - {place}
        return self._neighbours[place]

    def meeting_place(self, members: Collection[int]) -> int | None:
        """The first of their places at which they can all run."""
        before, after = (set().union(*sides) for sides in zip(*map(self.neighbours, members), strict=True))
        start = max((self._places[x] for x in before.difference(members)), default=-1)
        stop = min((self._places[x] for x in after.difference(members)), default=len(self.nodes))
        return min((place for place in members if start < place < stop), default=None)

    def gather(self, members: Collection[int], bundle: Node) -> None:
        meeting = self.meeting_place(members)
        assert meeting is not None
        for place in members:
            self._places[place], self._bundles[place] = meeting, bundle if place == meeting else None

    def results_of(self, members: Sequence[int]) -> list[Read]:
        """The new values of theirs that other nodes read."""
        made = (read for place in members for read in self.nodes[place].results)
        return [read for read in made if not set(self.uses.readers[read.memory]).issubset(members)]

    def finished(self) -> list[Node]:
        return list(filter(None, (self._bundles.get(place, node) for place, node in enumerate(self.nodes))))
