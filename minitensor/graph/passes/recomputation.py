"""Plans ahead which results to drop and make again, so that a step fits in less memory. No bit changes.

It walks through the step with a cap on live bytes. When the cap would be passed, it drops the value with the lowest
`cost / (bytes x distance)`, as the remat device does, but it knows when each is next read. On a device that can spill,
a value may cost less to write out and read back. Such a one is left in the program, for `streaming.py` to move.
"""

from __future__ import annotations

import heapq
import itertools
import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from minitensor.base.devices import device
from minitensor.graph.ir import Node, Program, Value, substituted, uses_in
from minitensor.graph.passes.memory_plan import overwritable
from minitensor.memory.allocator import ALIGNMENT
from minitensor_kernels.layout import round_up

_SMALL = 32 << 10  # bytes. Smaller values are never dropped, and are taken to be at hand at any time
_MOST_REPLAYS = 48  # to make one value again
_OFFERS_PER_STEP = 16


class Price(NamedTuple):
    seconds: float
    workspace: int

    @property
    def room(self) -> int:
        """What its workspace takes of an arena."""
        return round_up(self.workspace, ALIGNMENT)


def small_among(values: Iterable[Value]) -> int:
    """The most bytes that are not worth freeing."""
    return min(_SMALL, max((value.nbytes for value in values), default=0) // 64)


class _Remake(NamedTuple):
    seconds: float
    kept: list[Value]  # ancestors that cannot be made again, and so have to live for longer


class _Recipe(NamedTuple):
    node: Node | None
    until: float  # the place at which one of its inputs is overwritten
    large_sources: list[Value]


_NO_RECIPE = _Recipe(None, 0, [])


class _Candidates:
    """Values by their latest scores."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Value]] = []
        self._latest: dict[Value, int] = {}
        self._turns = itertools.count()

    def put(self, value: Value, score: float) -> None:
        self._latest[value] = turn = next(self._turns)
        heapq.heappush(self._heap, (score, turn, value))

    def lowest(self) -> float:
        while self._heap and self._latest[self._heap[0][2]] != self._heap[0][1]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def take(self) -> Value | None:
        return None if self.lowest() == math.inf else heapq.heappop(self._heap)[2]


class Recomputation:
    """What is known of a program whatever the cap."""

    def __init__(self, program: Program, prices: Mapping[Node, Price], where: device) -> None:
        self.program, self.prices = program, prices
        self.uses = uses = uses_in(program)
        self.sources = {node: node.sources for node in program.nodes}
        self.spent = {node: node.targets or overwritable(node)[:1] for node in program.nodes}
        outside = {*program.variables, *program.folded}
        made = [read.memory for read in program.inputs] + list(uses.maker)
        small = small_among(made)
        # The large temporaries on this device, and when each is last needed.
        self.last = {
            x: uses.last(x) for x in made if x.device is where and x.nbytes > small and uses.root.get(x) not in outside
        }
        self.recipes = {
            value: _Recipe(node, uses.last_until(sources), [x for x in sources if x in self.last])
            for node, sources in self.sources.items()
            for value in node.outputs
            if value not in uses.root and value not in uses.overwriter
        }

    def can_meet(self, cap: int) -> bool:
        walk = _Walk(self, cap)
        return all(walk.meets_cap for _ in walk.steps())

    def under(self, cap: int, stored_bytes: float | None = None) -> Program:
        """A program whose large temporaries take `cap` bytes at once, or as few as it finds a way to.

        `stored_bytes` is the rate at which they could be written out instead, and read back.
        """
        walk = _Walk(self, cap) if stored_bytes is None else _SpillingWalk(self, cap, stored_bytes)
        nodes, current = [], dict[Value, Value]()  # the latest copy of each value that has been made again
        for original, reader, fresh in walk.steps():
            if reader is None:
                nodes.append(original.reading(current))
            else:
                nodes.append(again := replace(original.repeated(current), phase=reader.phase))
                current.update((x, copy) for x, copy in zip(original.outputs, again.outputs, strict=True) if x in fresh)
        return replace(self.program, nodes=tuple(nodes), results=substituted(self.program.results, current))


class _Step(NamedTuple):
    node: Node
    reader: Node | None  # for which it runs again
    fresh: list[Value]  # its results that were absent


class _Walk:
    def __init__(self, known: Recomputation, cap: int) -> None:
        self._program, self._prices, self._uses, self._cap = known.program, known.prices, known.uses, cap
        self._sources, self._spent, self._recipes = known.sources, known.spent, known.recipes
        self._last = dict(known.last)  # a drop may make an ancestor live for longer
        self._resident = {read.memory: None for read in self._program.inputs if read.memory in self._last}
        self._bytes = sum(value.nbytes for value in self._resident)
        self._expiring: dict[int, list[Value]] = {}
        self._candidates = _Candidates()
        self._touched: list[Value] = []  # at the latest place, so that their next uses have changed
        self._now = self._steps_since_offers = 0
        self.meets_cap = True

    def steps(self) -> Iterator[_Step]:
        for place, node in enumerate(self._program.nodes):
            self._now = place
            while self._touched:
                self._offer(self._touched.pop())
            yield from self._make_resident(self._sources[node], node)
            yield _Step(node, None, self._run(node, self._sources[node]))
            for value in (*self._sources[node], *node.outputs, *self._expiring.pop(self._now, ())):
                if self._last.get(value, self._now) <= self._now:
                    self._free(value)

    def _is_absent(self, value: Value) -> bool:
        return value in self._last and value not in self._resident

    def _free(self, value: Value) -> None:
        if value in self._resident:
            del self._resident[value]
            self._bytes -= value.nbytes

    def _run(self, node: Node, needed: Collection[Value]) -> list[Value]:
        """Make room if there is any to make, and take in the node's absent results."""
        fresh = [value for value in node.outputs if self._is_absent(value)]
        spent = [x for x in self._spent[node] if x in self._resident]
        reused = sum(x.nbytes for x in spent if node.targets or self._last[x] <= self._now)
        extra = sum(value.nbytes for value in fresh) + self._prices[node].workspace - reused
        while self._bytes + extra > self._cap and self._drop_one(needed):
            pass
        self._steps_since_offers += 1
        self._touched += (*self._sources[node], *node.outputs)
        for value in fresh:
            self._resident[value] = None
            self._bytes += value.nbytes
        return fresh

    def _make_resident(self, wanted: list[Value], reader: Node) -> Iterator[_Step]:
        """Run the makers of absent values and of their absent ancestors, in their first order."""
        places: set[int] = set()
        pending = [value for value in wanted if self._is_absent(value)]
        while pending:
            if (place := self._uses.maker[pending.pop()]) not in places:
                places.add(place)
                pending += filter(self._is_absent, self._sources[self._program.nodes[place]])
        makers = [self._program.nodes[place] for place in sorted(places)]
        for done, maker in enumerate(makers):
            later = {*wanted, *(value for node in makers[done + 1 :] for value in self._sources[node])}
            yield _Step(maker, reader, self._run(maker, later.union(self._sources[maker])))
            for value in (*self._sources[maker], *maker.outputs):
                if value not in later and self._last.get(value, self._now) < self._now:
                    self._free(value)

    def _next_use(self, value: Value) -> int:
        readers = self._uses.readers[value]
        place = bisect_left(readers, self._now)
        return readers[place] if place < len(readers) else self._last[value]

    def _remake(self, value: Value, when: int) -> _Remake | None:
        """What it would take to make a value at a later place, or None if that cannot be done."""
        seen, kept, pending = set[Node](), [], [value]
        resident, last = self._resident, self._last
        while pending:
            target = pending.pop()
            node, until, large_sources = self._recipes.get(target, _NO_RECIPE)
            if node is None or until <= when:
                if target is value or target not in resident:
                    return None
                kept.append(target)
            elif node not in seen:
                if len(seen) == _MOST_REPLAYS:
                    return None
                seen.add(node)
                pending += [x for x in large_sources if x not in resident or last[x] < when]
        return _Remake(sum(self._prices[node].seconds for node in sorted(seen, key=self._place_of)), kept)

    def _place_of(self, node: Node) -> int:
        return self._uses.maker[node.outputs[0]]

    def _weight(self, value: Value) -> int:
        return value.nbytes * (self._next_use(value) - self._now + 1)

    def _least_seconds(self, value: Value) -> float:
        if value not in self._recipes or self._last[value] == len(self._program.nodes):
            return math.inf
        return self._prices[self._program.nodes[self._uses.maker[value]]].seconds

    def _offer(self, value: Value) -> None:
        """By the least that its score can be, as the true one takes a search."""
        is_live = value in self._resident and self._now <= self._last[value]
        if is_live and (seconds := self._least_seconds(value)) < math.inf:
            self._candidates.put(value, seconds / self._weight(value))

    def _scored(self, value: Value) -> tuple[float, _Remake] | None:
        # It may be needed at any time up to its last use, as an ancestor.
        if (remake := self._remake(value, self._last[value])) is None:
            return None
        when = self._next_use(value)
        gain = value.nbytes - sum(x.nbytes for x in set(remake.kept) if self._last[x] < when)
        return (remake.seconds / (self._weight(value) * gain / value.nbytes), remake) if gain > 0 else None

    def _best(self, needed: Collection[Value]) -> tuple[Value, _Remake] | None:
        """Scores seldom fall between a value's uses, so only those that were lowest are worked out again."""
        while (value := self._candidates.take()) is not None:
            if value in self._resident and value not in needed and (scored := self._scored(value)):
                if scored[0] <= self._candidates.lowest():
                    return value, scored[1]
                self._candidates.put(value, scored[0])
        return None

    def _drop_one(self, needed: Collection[Value]) -> bool:
        # Some do fall, as ancestors come back. Offering all anew takes a constant time for each step, on average.
        if self._steps_since_offers * _OFFERS_PER_STEP >= len(self._resident):
            self._steps_since_offers = 0
            for value in self._resident:
                self._offer(value)
        if (best := self._best(needed)) is None:
            self.meets_cap = False
            return False
        self._drop(*best)
        return True

    def _drop(self, value: Value, remake: _Remake) -> None:
        for ancestor in remake.kept:
            self._last[ancestor] = max(self._last[ancestor], self._last[value])
            self._expiring.setdefault(self._last[value], []).append(ancestor)
        self._free(value)


_WRITE_OUT = _Remake(math.inf, [])


class _SpillingWalk(_Walk):
    """A value that is written out takes no room, and yet counts as resident, since no replay has to make it."""

    def __init__(self, known: Recomputation, cap: int, stored_bytes: float) -> None:
        super().__init__(known, cap)
        self._stored_bytes, self._away = stored_bytes, set[Value]()

    def _bring_back(self, values: Iterable[Value]) -> None:
        for value in self._away.intersection(values):
            self._away.remove(value)
            self._bytes += value.nbytes

    def _free(self, value: Value) -> None:
        self._bring_back([value])
        super()._free(value)

    def _run(self, node: Node, needed: Collection[Value]) -> list[Value]:
        self._bring_back(self._sources[node])
        return super()._run(node, needed)

    def _round_trip(self, value: Value) -> float:
        return 2 * value.nbytes / self._stored_bytes

    def _least_seconds(self, value: Value) -> float:
        return math.inf if value in self._away else min(super()._least_seconds(value), self._round_trip(value))

    def _scored(self, value: Value) -> tuple[float, _Remake] | None:
        if value in self._away:
            return None
        written_out = self._round_trip(value) / self._weight(value), _WRITE_OUT
        remade = super()._least_seconds(value) < self._round_trip(value) and super()._scored(value)
        return remade if remade and remade[0] < written_out[0] else written_out

    def _drop(self, value: Value, remake: _Remake) -> None:
        if remake is _WRITE_OUT:
            self._away.add(value)
            self._bytes -= value.nbytes
        else:
            super()._drop(value, remake)
