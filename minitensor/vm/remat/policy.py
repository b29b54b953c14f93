"""Which value to evict: the one with the lowest `cost / (bytes x distance)`.

The cost is the estimated time to make the value again, with the absent values that it needs and that will need it. The
distance is how far off its next use is. Backward visits the forward ops in reverse, so that is the time on the tape
from the value's last forward use to where the tape now stands.

No choice looks at every value. Values are queued by cost for each byte, the oldest first in each class, and only the
first of each class competes. A cost rises as neighbours go, so it is worked out afresh for each would-be winner.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Container, Iterator

from minitensor.vm.remat.values import Recipe, Value

# A value is spilled, and not evicted, if that would join more absent ones than this. So no replay is much longer.
MOST_NEIGHBOURS = 160
_CLASSES_PER_DOUBLING = 3
_SPILL_ONLY = math.inf


class Policy:
    def __init__(self) -> None:
        self.clock = 0.0  # the estimated seconds of all forward ops so far
        self.position = 0.0  # the clock during forward, and during backward how far back it has come
        self._classes: defaultdict[float, list[tuple[float, int, Value]]] = defaultdict(list)

    def advance(self, inputs: list[Value], seconds: float) -> None:
        """A forward op reads these."""
        self.position = self.clock = self.clock + seconds
        for value in inputs:
            if not value.is_root:
                self.dequeue(value)
                value.stamp = self.clock
                self.enqueue(value)

    def retreat(self, inputs: list[Value]) -> None:
        """An op of backward reads these."""
        self.position = max((value.stamp for value in inputs if value.recipe), default=self.position)

    def enqueue(self, value: Value, cost: float | None = None) -> None:
        """Make a resident value a candidate, or enqueue it again after a change."""
        self.dequeue(value)
        if value.piece is not None and not value.is_root and value.size:
            if cost is None:
                cost = value.recipe.seconds if value.recipe else math.inf
            value.entry = number = _class_of(cost, value)
            insort(self._classes[number], (value.stamp, value.serial, value))

    def dequeue(self, value: Value) -> None:
        if value.entry is not None:
            entries = self._classes[value.entry]
            del entries[bisect_left(entries, (value.stamp, value.serial))]
            if not entries:
                del self._classes[value.entry]
            value.entry = None

    def cost(self, value: Value) -> float:
        if value.recipe is None:
            return math.inf
        if value.backing is not None:
            return value.recipe.seconds
        seen, ancestors, descendants, steps = {value.recipe}, [value.recipe], [value], MOST_NEIGHBOURS
        while ancestors:
            for source in ancestors.pop().inputs:
                if source.is_absent and source.recipe and source.recipe not in seen:
                    seen.add(source.recipe)
                    ancestors.append(source.recipe)
                    if not (steps := steps - 1):
                        return math.inf
        later: dict[Recipe, list[Value]] = {}
        while descendants:
            for recipe in descendants.pop().users:
                if not (steps := steps - 1):
                    return math.inf
                # What backward has passed will not be asked for again.
                absent = [x for x in recipe.outputs if x and x.is_absent and x.born <= self.position]
                if absent and recipe not in later:
                    later[recipe] = absent
                    descendants += absent
        return math.fsum(recipe.seconds for recipe in seen.union(_still_to_replay(later)))

    def _first(self, number: float, excluded: Container[Value]) -> Value | None:
        return next((value for _, _, value in self._classes.get(number, ()) if value not in excluded), None)

    def _score(self, value: Value) -> tuple[float, int]:
        distance = max(self.position - value.stamp, 0.0) + 1e-5
        return 2 ** (value.entry / _CLASSES_PER_DOUBLING) / distance, value.serial

    def victim(self, needed: Container[Value]) -> tuple[Value, float] | None:
        """The best value to evict and its cost, if any can be."""
        while True:
            firsts = [self._first(number, needed) for number in self._classes if number != _SPILL_ONLY]
            if (best := min(filter(None, firsts), key=self._score, default=None)) is None:
                return None
            cost = self.cost(best)
            if _class_of(cost, best) <= best.entry:
                return best, cost
            self.enqueue(best, cost)

    def oldest_spill_only(self, needed: Container[Value]) -> Value | None:
        """Of the values that could not be evicted when they were last looked at."""
        return self._first(_SPILL_ONLY, needed)


def _still_to_replay(absent_outputs: dict[Recipe, list[Value]]) -> Iterator[Recipe]:
    """Those that lead to a held value. A temporary whose results are all resident is never asked for."""
    read: set[Value] = set()
    for recipe in sorted(absent_outputs, key=lambda recipe: -recipe.serial):
        if any(x.is_held or x in read for x in absent_outputs[recipe]):
            read.update(recipe.inputs)
            yield recipe


def _class_of(cost: float, value: Value) -> float:
    return _SPILL_ONLY if cost == math.inf else round(_CLASSES_PER_DOUBLING * math.log2(cost / value.size))
