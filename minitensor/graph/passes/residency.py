"""Chooses which variables, inputs and outputs stay on the device for the whole of a call that streams the rest.

A variable that is streamed keeps its old backing until the call has ended, so a failed transfer loses nothing. To get
the same for one that is held, its update is *deferred* until after the last transfer.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from minitensor.base.devices import device
from minitensor.graph.ir import Node, Program, Value, size_of_copy, sizes_of, uses_in
from minitensor.graph.passes.recomputation import Price, small_among
from minitensor.memory.allocator import ALIGNMENT

_SHARE_OF_ENDS = 0.25  # of the spare room, which inputs and outputs may take
_GAPS = 1.15  # times its live bytes, the size of an arena that they surely fit in


class _Option(NamedTuple):
    """Something that may be held, for `cost` more bytes."""

    cost: int
    values: Sequence[Value] = ()  # variables or inputs
    result: int | None = None
    update: Node | None = None


class Choice(NamedTuple):
    body: Program  # its results go on with what `deferred` read
    result_count: int  # of the program's own
    deferred: list[Node]
    streamed: set[Value]  # variables and inputs
    streamed_results: set[int]
    held_bytes: Counter[device]


class Residency:
    """The variables and inputs in `fixed` must be held, like all results after the first `output_count`."""

    def __init__(
        self,
        program: Program,
        prices: Mapping[Node, Price],
        devices: Collection[device],
        fixed: Collection[Value],
        output_count: int,
    ) -> None:
        self._program, self._prices, self._devices = program, prices, devices
        self._uses = uses = uses_in(program)
        inputs, outputs = [x.memory for x in program.inputs], [x.memory for x in program.results[:output_count]]
        self._small = small = max(small_among([*program.variables, *inputs, *uses.maker]), ALIGNMENT)

        def can_stream(value: Value) -> bool:
            return value.device in devices and value.nbytes > small

        self._streamable = {x for x in (*program.variables, *inputs) if can_stream(x) and x not in fixed}
        self._streamable_results = {place for place, value in enumerate(outputs) if can_stream(value)}
        self._always_held = set(program.variables) - self._streamable
        self._always_deferred: list[Node] = []
        self._variables: defaultdict[device, list[_Option]] = defaultdict(list)  # in the order of their first uses
        self._list_variables()
        self._ends: defaultdict[device, list[_Option]] = defaultdict(list)  # which lie in the arena too
        for value in filter(self._streamable.__contains__, inputs):
            self._ends[value.device].append(_Option(2 * value.size, [value]))
        for place in sorted(self._streamable_results):
            self._ends[outputs[place].device].append(_Option(2 * outputs[place].size, result=place))

        barest = self._choice(())
        self.held_bytes, self.most_at_once = barest.held_bytes, Counter[device]()
        self.largest_nodes: dict[device, Node] = {}
        for node in barest.body.nodes:
            for where, size in self._footprint(node).items():
                if size > self.most_at_once[where]:
                    self.most_at_once[where], self.largest_nodes[where] = size, node
        start = sizes_of([*program.numbers, *(x for x in inputs if x not in self._streamable)])
        end = self._in_arena(x.memory for at, x in enumerate(barest.body.results) if at not in barest.streamed_results)
        for node in barest.deferred:
            end[node.specs[0].device] += prices[node].room
        self.floors = self.held_bytes + (self.most_at_once | start | end)

    def _in_arena(self, values: Iterable[Value]) -> Counter[device]:
        return sizes_of(x for x in values if self._uses.root.get(x, x) not in self._always_held)

    def _footprint(self, node: Node) -> Counter[device]:
        sizes = self._in_arena([*node.sources, *(() if node.targets else node.outputs)])
        sizes[node.specs[0].device] += self._prices[node].room
        return sizes

    def _list_variables(self) -> None:
        uses, variables = self._uses, set(self._program.variables)
        for place, node in enumerate(self._program.nodes):
            for value in node.sources:
                is_only_read = value in variables and value not in uses.overwriter
                if is_only_read and value in self._streamable and uses.readers[value][0] == place:
                    self._variables[value.device].append(_Option(value.size, [value]))
            if not self._can_defer(node, variables):
                continue
            if all(value.nbytes <= self._small for value in node.sources):
                self._always_deferred.append(node)
            elif (where := node.specs[0].device) in self._devices:
                self._variables[where].append(_Option(self._footprint(node)[where], node.targets, update=node))

    def _can_defer(self, node: Node, variables: set[Value]) -> bool:
        if not (targets := node.targets) or node.op.host or not variables.issuperset(targets):
            return False
        is_read_later = any(self._uses.readers.get(value) for value in node.outputs)
        return not is_read_later and self._uses.last_until(x for x in node.sources if x not in targets) == math.inf

    def within(self, rooms: Mapping[device, int], live_peaks: Mapping[device, int]) -> Choice:
        """Temporaries come first, as they give their room to others for much of the step. Variables get the rest."""
        options: list[_Option] = []
        for where in self._devices:
            spare = rooms[where] - self.floors[where]
            ends = [*_cheapest(self._ends[where], _SHARE_OF_ENDS * spare)]
            arena = _GAPS * (live_peaks.get(where, 0) + 2 * self.most_at_once[where])
            left = min(spare, rooms[where] - self.held_bytes[where] - arena) - sum(x.cost for x in ends)
            options += (*ends, *_spread(self._variables[where], left))
        return self._choice(options)

    def _choice(self, options: Sequence[_Option]) -> Choice:
        program = self._program
        streamed = self._streamable.difference(value for option in options for value in option.values)
        streamed_results = self._streamable_results.difference(option.result for option in options)
        late = {*self._always_deferred, *(option.update for option in options)}
        deferred = [node for node in program.nodes if node in late]
        results = (*program.results, *(read for node in deferred for read in node.reads))
        body = replace(program, nodes=tuple(node for node in program.nodes if node not in late), results=results)
        held = sizes_of(x for x in program.variables if x not in streamed)
        ends = [x for x in program.inputs if x.memory not in streamed]
        for read in (*ends, *(x for place, x in enumerate(program.results) if place not in streamed_results)):
            held[read.spec.device] += size_of_copy(read)
        return Choice(body, len(program.results), deferred, streamed, streamed_results, held)


def _cheapest(options: Iterable[_Option], room: float) -> Iterator[_Option]:
    for option in sorted(options, key=lambda x: x.cost):
        if (room := room - option.cost) >= 0:
            yield option


def _spread(options: Sequence[_Option], room: float) -> Iterator[_Option]:
    """Evenly over the step, so that all of its kernels have transfers to hide."""
    total, credit = sum(option.cost for option in options), 0.0
    for option in options if room > 0 else ():
        credit += option.cost * (1 if room >= total else room / total)
        if credit >= option.cost:
            credit -= option.cost
            yield option
