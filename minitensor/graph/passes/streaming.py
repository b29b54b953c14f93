"""Plans ahead which values leave the device, and when each transfer starts and is awaited. No bit changes.

It walks through the step with a cap on live bytes, and evicts the value with the lowest `cost / (bytes x distance)`.
That gives each value its *stays* in the arena. They are then stretched into the room that the walk has left, so that
reads start early and writes end late, and kernels hide both.
"""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import NamedTuple

from minitensor.base.devices import device
from minitensor.graph.ir import Node, Uses, Value
from minitensor.graph.passes.recomputation import Price
from minitensor.vm.fusion import Read

_OVERHEAD = 64 << 10  # bytes that take as long to move as a transfer takes to set up
_RESERVE = 0.2  # of the cap, at most, is left to transfers that are under way
_CAUTION = 2  # times its estimate is allowed for a transfer, as reads and writes take turns


@dataclass(eq=False, slots=True)
class Copy:
    """A transfer between the arena and a backing. It is started before node `start`, and awaited before node `end`."""

    original: Value  # whose backing it is
    value: Value  # which has the block. For a read it is a twin, and stands for the original from `end` on
    start: int
    end: int

    @property
    def is_read(self) -> bool:
        return self.value is not self.original


class Boundary(NamedTuple):
    """The values that outlive the nodes. Any other that no node makes is off the device at the start."""

    given: Collection[Value]  # in the arena at the start
    results: Sequence[Read]  # in the arena at the end
    leaving: Collection[Value]  # off the device at the end


@dataclass(eq=False, slots=True)
class _Stay:
    value: Value
    made: int | None  # the place, unless it was read in, and so is clean
    first: int
    last: int
    next_use: int | None = None


class _Candidates:
    """Stays that cost about the same for each byte are in one heap, so only the furthest of each heap competes."""

    def __init__(self, clock: Sequence[float]) -> None:
        self._clock, self._turns = clock, count()
        self._heaps: defaultdict[float, list[tuple[int, int, _Stay]]] = defaultdict(list)

    def put(self, stay: _Stay, transfers: int) -> None:
        assert stay.next_use is not None
        cost = transfers * (1 + (_OVERHEAD >> stay.value.size.bit_length()))
        heapq.heappush(self._heaps[cost], (-stay.next_use, next(self._turns), stay))

    def best(self, now: int) -> _Stay | None:
        """Of those that the node at `now` does not read."""
        best, highest = None, 0.0
        for cost, heap in self._heaps.items():
            while heap and heap[0][2].next_use != -heap[0][0]:
                heapq.heappop(heap)
            if heap and (worth := (self._clock[-heap[0][0]] - self._clock[now]) / cost) > highest:
                best, highest = heap[0][2], worth
        return best


class Streaming:
    """What is known of the nodes, on one device, whatever the cap. The variables in `held` are not in the arena."""

    def __init__(
        self,
        nodes: Sequence[Node],
        prices: Mapping[Node, Price],
        boundary: Boundary,
        held: Collection[Value],
        where: device,
        stored_bytes: float,
    ) -> None:
        self.uses = uses = Uses.of(nodes, boundary.results)
        self.end, self.stored_bytes = len(nodes), stored_bytes
        self.leaving = boundary.leaving
        self.clock = [0.0, *accumulate(prices[node].seconds for node in nodes)]

        def ours(values: Iterable[Value]) -> list[Value]:
            return [x for x in values if x.device is where and x.nbytes and uses.root.get(x, x) not in held]

        # By place. The given values are made at -1, and the results are read at `end`.
        self.sources = [*(ours(node.sources) for node in nodes), ours({x.memory: None for x in boundary.results}), []]
        self.outputs = [*(ours(node.outputs) for node in nodes), [], ours(boundary.given)]
        self.workspaces = [*(prices[node].room * (node.specs[0].device is where) for node in nodes), 0, 0]
        self.footprints = [
            workspace + sum(x.size for x in sources) + sum(x.size for x in outputs if x not in uses.root)
            for sources, outputs, workspace in zip(self.sources, self.outputs, self.workspaces, strict=True)
        ]
        self.in_use_elsewhere = {value for node in nodes if node.op.poll for value in node.outputs}

    def under(self, cap: int) -> list[Copy]:
        """The transfers with which the arena holds `cap` bytes at once.

        A node that needs more has the arena to itself, so its blocks leave no gaps. At a cap of 0, then, the arena is
        exactly as large as the largest node.
        """
        reserve = min(int(_RESERVE * cap), max(self.footprints))
        walk = _Walk(self, cap, cap - reserve)
        self._write_behind(walk, cap, cap - reserve // 2)
        self._read_ahead(walk, cap)
        return [*walk.writes.values(), *walk.reads]

    def _seconds(self, copy: Copy) -> float:
        return _CAUTION * (copy.value.size + _OVERHEAD) / self.stored_bytes

    def _write_behind(self, walk: _Walk, cap: int, limit: int) -> None:
        """Each is awaited once it should be done, or sooner if its block is wanted."""
        needed = {read.original: read.end for read in reversed(walk.reads)}
        done, used = 0.0, walk.used
        for write in sorted(walk.writes.values(), key=lambda x: x.start):
            done, size = max(done, self.clock[write.start]) + self._seconds(write), write.value.size
            latest = write.end if self.footprints[write.end - 1] > cap else needed.get(write.original, self.end)
            while write.end < latest and self.clock[write.end] < done and used[write.end] + size <= limit:
                used[write.end] += size
                write.end += 1

    def _read_ahead(self, walk: _Walk, cap: int) -> None:
        """Each is started in time to be done, with all those after it, or as early as there is room."""
        begun, starts, used = self.clock[-1], [], walk.used
        for read in reversed(walk.reads):
            starts.append(begun := min(begun, self.clock[read.end]) - self._seconds(read))
        for read, begun in zip(walk.reads, reversed(starts), strict=True):
            write, size = walk.writes.get(read.original), read.value.size
            earliest = read.start if self.footprints[read.end] > cap else write.end if write else 0
            while read.start > earliest and self.clock[read.start] > begun and used[read.start - 1] + size <= cap:
                read.start -= 1
                used[read.start] += size


class _Walk:
    """Finds the transfers, each with the least time in the arena."""

    def __init__(self, known: Streaming, cap: int, limit: int) -> None:
        self._known, self._candidates = known, _Candidates(known.clock)
        self._resident: dict[Value, _Stay] = {}
        self._bytes, self._changes = 0, [0] * (known.end + 3)  # in the bytes that are in use, from place -1 on
        self.reads: list[Copy] = []  # in the order of need
        self.writes: dict[Value, Copy] = {}
        for place in range(-1, known.end + 1):
            if is_alone := known.footprints[place] > cap:
                self._evict_all()
            self._visit(place, limit)
            if is_alone or place == known.end:
                self._evict_all()
        at_start, *used = accumulate(self._changes[:-1])
        self.used = [sum(pair) for pair in zip([*used, at_start], known.workspaces, strict=True)]

    def _visit(self, place: int, limit: int) -> None:
        known, resident = self._known, self._resident
        sources, outputs = known.sources[place], known.outputs[place]
        arriving = known.footprints[place] - sum(x.size for x in sources if x in resident)
        while self._bytes + arriving > limit and (victim := self._candidates.best(place)):
            self._evict(victim)
        for value in sources:
            if value not in resident:
                self.reads.append(Copy(value, value.twin(), place, place))
                self._admit(_Stay(value, None, place, place))
        for value in outputs:  # a write in place takes over its target's bytes
            self._admit(_Stay(value, place, place + (value in known.uses.root), place))
        for value in (*sources, *outputs):
            stay, readers = resident[value], known.uses.readers.get(value, ())
            stay.last = place
            if (later := bisect_right(readers, place)) < len(readers):
                stay.next_use = readers[later]
                self._candidates.put(stay, 1 if stay.made is None or value in known.leaving else 2)
            else:
                stay.next_use = None
                self._evict(stay)

    def _admit(self, stay: _Stay) -> None:
        self._resident[stay.value] = stay
        self._bytes += stay.value.size

    def _evict(self, stay: _Stay) -> None:
        value = stay.value
        if stay.made is not None and (stay.next_use is not None or value in self._known.leaving):
            self.writes[value] = Copy(value, value, stay.made + 1, min(stay.last + 1, self._known.end))
        del self._resident[value]
        stay.next_use = None
        self._bytes -= value.size
        self._changes[stay.first + 1] += value.size
        self._changes[stay.last + 2] -= value.size

    def _evict_all(self) -> None:
        for stay in [x for x in self._resident.values() if x.value not in self._known.in_use_elsewhere]:
            self._evict(stay)
