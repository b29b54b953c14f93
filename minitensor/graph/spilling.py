"""Lays out a program whose values do not all stay on their devices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from minitensor.base.devices import device
from minitensor.graph.executable import Layout, Routine, prices_of
from minitensor.graph.ir import Node, Program, Uses, Value, substituted
from minitensor.graph.passes.dead_code import drop_dead_code
from minitensor.graph.passes.locality import bring_uses_together, separate_outputs
from minitensor.graph.passes.recomputation import Recomputation
from minitensor.graph.passes.residency import Choice, Residency
from minitensor.graph.passes.streaming import Boundary, Copy, Streaming
from minitensor.vm import runtime

# Of an arena's room, the caps on live bytes that are tried in turn, as packing leaves gaps. The last always fits.
_CAPS = 0.93, 0.87, 0.8, 0.7, 0.55, 0.4, 0.2, 0.0
_FOR_TEMPORARIES = 0.7  # of that room. The rest is for variables and for transfers that are under way


def _stored_bytes(where: device) -> float:
    return runtime.plain_executor(where).rates().stored_bytes


def _last_versions(nodes: Sequence[Node], variables: Collection[Value]) -> dict[Value, Value]:
    """Of those of the variables that the nodes write."""
    return {root: value for value, root in Uses.of(nodes).root.items() if root in variables}


class StreamedLayout(Layout):
    """Its `program` is as it was before the transfers were planned. In `main`, each read brings in a new value."""

    def __init__(self, choice: Choice, copies: Sequence[Copy]) -> None:
        body, count = choice.body, choice.result_count
        self.program = program = replace(body, nodes=(*body.nodes, *choice.deferred), results=body.results[:count])
        self.copies, self.streamed, self.fixed_bytes = copies, choice.streamed, choice.held_bytes
        self.outside = tuple(x for x in program.variables if x not in choice.streamed)
        self.updates = _last_versions(body.nodes, choice.streamed)
        self.written_early = list(_last_versions(body.nodes, set(self.outside)))  # before the last transfer, that is

        arrivals = defaultdict[int, dict[Value, Value]](dict)
        for copy in copies:
            arrivals[copy.end].update({copy.original: copy.value} if copy.is_read else {})
        nodes, current = [], dict(arrivals[0])
        for place, node in enumerate(program.nodes):
            nodes.append(node.reading(current))
            current.update(arrivals[place + 1])
        results = enumerate(substituted(program.results, current))
        self.results = {place: read for place, read in results if place not in choice.streamed_results}
        self.inputs = {place: x for place, x in enumerate(program.inputs) if x.memory not in choice.streamed}

        given = dict.fromkeys(self._given(), -1) | {x.value: x.start for x in copies if x.is_read}
        lent = {x.value: x.end - 1 for x in copies if not x.is_read}
        self.main = Routine(nodes, given, set(self.outside), [*self.results.values()], lent)
        self.prologue = Routine((), {}, (), (), {})

    def seconds(self, where: device) -> float:
        return super().seconds(where) + sum(self.traffic(where)) / _stored_bytes(where)

    def elapsed(self, where: device) -> float:
        starting, ending = defaultdict[int, list[Copy]](list), defaultdict[int, list[Copy]](list)
        for copy in (x for x in self.copies if x.value.device is where):
            starting[copy.start].append(copy)
            ending[copy.end].append(copy)
        rates, now, idle_from, done = runtime.plain_executor(where).rates(), 0.0, 0.0, dict[Copy, float]()
        for place, call in enumerate([*self.main.calls, None]):
            for copy in starting[place]:
                done[copy] = idle_from = max(idle_from, now) + copy.value.nbytes / rates.stored_bytes
            now = max([now, *(done[copy] for copy in ending[place])])
            now += rates.seconds(call) if call and call.outputs[0].device is where else 0
        return now

    def traffic(self, where: device) -> tuple[int, int]:
        """The bytes that a call reads, and those that it writes."""
        ours = [x for x in self.copies if x.value.device is where]
        return sum(x.value.nbytes for x in ours if x.is_read), sum(x.value.nbytes for x in ours if not x.is_read)


class Spilling:
    """What is known of a program, with nothing folded, whatever the rooms. See `Residency` for the arguments."""

    def __init__(
        self, program: Program, devices: Collection[device], fixed: Collection[Value], output_count: int
    ) -> None:
        self._devices, self._whole = devices, Layout(separate_outputs(bring_uses_together(program), output_count))
        program = self._whole.program
        self.residency = Residency(program, prices_of(program.nodes), devices, fixed, output_count)
        self.floors = {where: self.residency.floors[where] for where in devices}

    def within(self, rooms: Mapping[device, int]) -> StreamedLayout:
        """No room may be below its floor."""
        choice = self.residency.within(rooms, self._whole.main.memory.live_peaks())
        arenas = {where: rooms[where] - choice.held_bytes[where] for where in self._devices}
        for where, arena in arenas.items():
            choice = choice._replace(body=_recomputing(choice, where, int(_FOR_TEMPORARIES * arena)))
        streams, copies = _streams(choice, self._devices), dict[device, list[Copy]]()
        too_large = list(arenas)
        for share in _CAPS:
            copies |= {where: streams[where].under(int(share * arenas[where])) for where in too_large}
            layout = StreamedLayout(choice, [copy for each in copies.values() for copy in each])
            if not (too_large := [where for where in arenas if layout.total(where) > rooms[where]]):
                return layout
        raise AssertionError("a step does not fit in its floor")


def _recomputing(choice: Choice, where: device, cap: int) -> Program:
    """Whatever costs less to make again than to write out and read back. A replay has to fetch its weights again."""
    prices, rate = prices_of(choice.body.nodes), _stored_bytes(where)
    for node, price in prices.items():
        fetched = sum(value.nbytes for value in node.sources if value in choice.streamed)
        prices[node] = price._replace(seconds=price.seconds + fetched / rate)
    return drop_dead_code(Recomputation(choice.body, prices, where).under(cap, rate))


def _streams(choice: Choice, devices: Collection[device]) -> dict[device, Streaming]:
    body, streamed = choice.body, choice.streamed
    outputs = (body.results[place].memory for place in choice.streamed_results)
    boundary = Boundary(
        given=[x for x in (*(read.memory for read in body.inputs), *body.numbers) if x not in streamed],
        results=[read for place, read in enumerate(body.results) if place not in choice.streamed_results],
        leaving={*outputs, *_last_versions(body.nodes, streamed).values()},
    )
    prices, held = prices_of(body.nodes), set(body.variables) - streamed
    return {where: Streaming(body.nodes, prices, boundary, held, where, _stored_bytes(where)) for where in devices}
