"""Which value to take out: the one with the lowest `cost / (bytes x distance)`.

The cost is the estimated time to have the value again. For a clean one that is a read. For a dirty one it is a write
and a read, or a replay if that is less, with the absent values that it needs and that will need it.

The distance is how far off its next use is. Backward visits the forward ops in reverse, so for an activation that goes
by the time on the tape from its last forward use to where the tape now stands. For a root the schedule tells, and
where that cannot, the time since its last use stands in.

No choice looks at every value. Values are queued by cost for each byte, in order of time within each class, and only
the ends of each class compete. A cost rises as neighbours go, so it is worked out afresh for each would-be winner.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from minitensor.base.mode import Mode
from minitensor.vm.device import Rates
from minitensor.vm.remat.schedule import Schedule
from minitensor.vm.remat.values import Recipe, Value

# A value is written out, and not dropped, if that would join more absent ones than this. So no replay is much longer.
MOST_NEIGHBOURS = 160
_CLASSES_PER_DOUBLING = 3
_BACKWARD_PER_FORWARD = 2  # in time
_TRANSFER_SECONDS = 1e-4  # to start one and to wait for it, whatever its size
_SOON = 1e-5  # seconds


class Choice(NamedTuple):
    value: Value
    cost: float
    distance: float
    is_replayed: bool  # or else it is read back, and written first unless it is clean

    @property
    def is_at_once(self) -> bool:
        return self.is_replayed or self.value.is_clean


class Policy:
    def __init__(self, rates: Rates) -> None:
        self.schedule, self._rates = Schedule(), rates
        self.clock = 0.0  # the estimated seconds of all forward ops so far
        self.position = 0.0  # the clock during forward, and during backward how far back it has come
        # By whether they are roots, and by their class of cost.
        self._queues: defaultdict[tuple[bool, int], list[tuple[float, int, Value]]] = defaultdict(list)
        # Those to be filed before the next choice, each with its time. Most are gone before there is one.
        self._unfiled: dict[Value, float] = {}

    def note(self, what: object, inputs: Sequence[Value], outputs: Sequence[Value], seconds: float, mode: Mode) -> None:
        """The program makes a call."""
        is_forward, is_backward = mode.makes_activations, mode.inside == "backward"
        self.schedule.note((what, is_backward), inputs, outputs, seconds)
        if is_forward:
            self.position = self.clock = self.clock + seconds
        elif is_backward:
            self.position = max([value.stamp for value in inputs if not value.is_root], default=self.position)
        for value in inputs:
            if is_forward:
                value.stamp = self.clock
            if is_forward or value.is_root:
                self.enqueue(value)

    # The queues

    def enqueue(self, value: Value) -> None:
        """Make a resident value a candidate, or enqueue it again after a change."""
        if value.piece is not None and value.size and not value.loans:
            self._unfiled[value] = self._time_of(value)
        else:
            self.dequeue(value)

    def dequeue(self, value: Value) -> None:
        self._unfiled.pop(value, None)
        if value.entry is not None:
            self._take_from_queue(value)

    def _time_of(self, value: Value) -> float:
        return (self.schedule.next_read(value) or self.schedule.now) if value.is_root else value.stamp

    def _file_newcomers(self) -> None:
        for value, time in self._unfiled.items():
            cost = self._storing_cost(value)
            cost = min(cost, value.recipe.seconds) if value.recipe and not value.is_clean else cost
            self._file(value, cost, time)
        self._unfiled.clear()

    def _file(self, value: Value, cost: float, time: float) -> None:
        self._take_from_queue(value)
        value.entry = queue, _ = (value.is_root, _class_of(cost, value)), time
        insort(self._queues[queue], (time, value.serial, value))

    def _take_from_queue(self, value: Value) -> None:
        if value.entry is not None:
            queue, time = value.entry
            entries = self._queues[queue]
            del entries[bisect_left(entries, (time, value.serial))]
            if not entries:
                del self._queues[queue]
            value.entry = None

    # Costs

    def _storing_cost(self, value: Value) -> float:
        return (_TRANSFER_SECONDS + value.size / self._rates.stored_bytes) * (1 if value.is_clean else 2)

    def replay_cost(self, value: Value) -> float:
        if value.recipe is None:
            return math.inf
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

    # Choosing

    def _ends(self, needed: Container[Value]) -> Iterator[tuple[float, int, float, Value]]:
        """Of each queue, the values that are the farthest behind and ahead, with their scores and distances."""
        for (are_roots, number), entries in self._queues.items():
            now, scale = (self.schedule.now, 1) if are_roots else (self.position, _BACKWARD_PER_FORWARD)
            for end in (entries, reversed(entries)) if entries[-1][0] > now else (entries,):
                for time, serial, value in end:
                    if value not in needed:
                        distance = scale * abs(time - now) + _SOON
                        yield 2 ** (number / _CLASSES_PER_DOUBLING) / distance, serial, distance, value
                        break

    def choose(self, needed: Container[Value]) -> Choice | None:
        self._file_newcomers()
        while best := min(self._ends(needed), default=None):
            _, _, distance, value = best
            storing, replaying = self._storing_cost(value), math.inf if value.is_clean else self.replay_cost(value)
            cost, (_, number) = min(storing, replaying), value.entry[0]
            if _class_of(cost, value) <= number:
                return Choice(value, cost, distance, replaying < storing)
            self._file(value, cost, self._time_of(value))
        return None


def _still_to_replay(absent_outputs: dict[Recipe, list[Value]]) -> Iterator[Recipe]:
    """Those that lead to a held value. A temporary whose results are all resident is never asked for."""
    read: set[Value] = set()
    for recipe in sorted(absent_outputs, key=lambda recipe: -recipe.serial):
        if any(x.is_held or x in read for x in absent_outputs[recipe]):
            read.update(recipe.inputs)
            yield recipe


def _class_of(cost: float, value: Value) -> int:
    return round(_CLASSES_PER_DOUBLING * math.log2(cost / value.size))
