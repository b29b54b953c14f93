"""Chooses how much to recompute, what to stream, and which folded results to give up, so that a program fits."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate, chain, count, takewhile
from typing import NamedTuple

from minitensor.base.devices import device
from minitensor.base.errors import OutOfMemoryError
from minitensor.graph.executable import Layout, prices_of
from minitensor.graph.ir import Program, Value, name_of, sizes_of
from minitensor.graph.passes.batching import batch_small_ops
from minitensor.graph.passes.constant_folding import unfold
from minitensor.graph.passes.dead_code import drop_dead_code
from minitensor.graph.passes.recomputation import Recomputation
from minitensor.graph.spilling import Spilling, StreamedLayout
from minitensor.graph.verify import Verifier
from minitensor.memory.sizes import format_bytes

_RATIO = 0.975  # of each cap to the one before
_NEGLIGIBLE = 0.003  # of the bytes, a gain that is not worth more planning
_STRIDE = 16  # caps, in the search for the lowest that can be met
_PATIENCE = 8  # caps in a row that gain nothing, after which there is nothing left to gain


Sizes = Mapping[device, int]  # a device that has no limit is left out


class Room(NamedTuple):
    """What a plan has of a budget on one device."""

    nbytes: int
    taken: int  # the rest of that budget
    fixed: Collection[Value] = ()  # the variables and inputs that cannot be streamed


class Cost(NamedTuple):
    """Of a call, on a device that is under a budget."""

    floor: int  # the least budget that would have done
    replays: int
    useful_seconds: float
    extra_seconds: float


class _Need(NamedTuple):
    total: Sizes
    fixed: Sizes  # the part of it that is not in the arena

    @classmethod
    def of(cls, layout: Layout) -> _Need:
        return cls({where: layout.total(where) for where in layout.devices}, layout.fixed_bytes)

    def shortfall(self, rooms: Sizes) -> float:
        return max((self.total.get(where, 0) - room for where, room in rooms.items()), default=-math.inf)


def within_budget(
    program: Program, output_count: int, own: Room | None, devices: Mapping[device, Room]
) -> tuple[Layout, dict[device, Cost]]:
    """`own` is of the Graph's budget, and `devices` are those that are under one themselves."""
    if own is None and not devices:
        return Layout(_batched(program)), {}
    whole, limits = Layout(program), dict(devices)
    if own:
        alone = Room(own.nbytes + own.taken, 0)  # what other plans use can be written out
        limits = dict.fromkeys(whole.devices, own)
        limits |= {where: min(room, alone, key=lambda x: x.nbytes) for where, room in devices.items()}
    rooms, spilling = {where: room.nbytes for where, room in limits.items()}, None
    if devices:
        bare = _nearest(Layout(unfold(program, ())), {where: rooms[where] for where in rooms if where not in devices})
        fixed = {value for room in devices.values() for value in room.fixed}
        spilling = Spilling(bare.program, list(devices), fixed, output_count)
    layout = whole if _fits(whole, rooms) else _quickest(whole, spilling, limits)
    if layout.program is not program:
        Verifier()(layout.program, "planning for a budget")
    floors = spilling.floors if spilling else {}
    if not isinstance(layout, StreamedLayout):
        floors = {where: min(floor, layout.total(where)) for where, floor in floors.items()}
        if (batched := _batched(layout.program)) is not layout.program and _fits(faster := Layout(batched), rooms):
            layout = faster
    return layout, {where: _cost(layout, whole, where, floors[where] + room.taken) for where, room in devices.items()}


def _cost(layout: Layout, whole: Layout, where: device, floor: int) -> Cost:
    useful = min(whole.seconds(where), elapsed := layout.elapsed(where))
    return Cost(floor, max(layout.repeats(where) - whole.repeats(where), 0), useful, elapsed - useful)


def _shortfall(layout: Layout, rooms: Sizes) -> float:
    return _Need.of(layout).shortfall(rooms)


def _fits(layout: Layout, rooms: Sizes) -> bool:
    return _shortfall(layout, rooms) <= 0


def _batched(program: Program) -> Program:
    batched = batch_small_ops(program)
    return program if len(batched.nodes) == len(program.nodes) else Verifier()(batched, "batching")


def _quickest(whole: Layout, spilling: Spilling | None, limits: Mapping[device, Room]) -> Layout:
    """Of the layout that streams and the one that holds every variable."""
    rooms, floors = {where: room.nbytes for where, room in limits.items()}, spilling.floors if spilling else {}
    layouts, needs = list[Layout](), list[_Need]()
    if spilling and (least := _Need(floors, spilling.residency.held_bytes)).shortfall(rooms) > 0:
        needs.append(least)
    elif spilling:
        layouts.append(spilling.within(rooms))
    held = whole.fixed_bytes - sizes_of(whole.program.folded)
    if all(held[where] <= max(rooms[where], floor) for where, floor in floors.items()):
        layouts.insert(0, _holding(whole, rooms))
    if fitting := [layout for layout in layouts if _fits(layout, rooms)]:
        return min(fitting, key=lambda layout: sum(map(layout.seconds, layout.devices)))
    raise _refusal(min([*needs, *map(_Need.of, layouts)], key=lambda need: need.shortfall(rooms)), limits, spilling)


def _refusal(need: _Need, limits: Mapping[device, Room], spilling: Spilling | None) -> OutOfMemoryError:
    where = max(limits, key=lambda where: need.total.get(where, 0) - limits[where].nbytes)
    room, taken, _ = limits[where]
    least, largest = need.total[where] + taken, ""
    if spilling and (node := spilling.residency.largest_nodes.get(where)):
        size, place = format_bytes(spilling.residency.most_at_once[where]), node.scope or f"the {node.phase} phase"
        largest = f" Its largest op is {name_of(node)} in {place}, which needs {size} at once."
    return OutOfMemoryError(
        f"this Graph does not fit in {format_bytes(room + taken)} on {where}. The least budget that works is {least} "
        f"bytes ({format_bytes(least)}), of which the parameters, state, inputs and outputs that have to stay there "
        f"take {format_bytes(need.fixed[where] + taken)}.{largest}"
    )


def _holding(whole: Layout, rooms: Sizes) -> Layout:
    """One that holds every variable and fits, or else the smallest."""
    layout, folded = _recomputing(whole, rooms), sum(value.nbytes for value in whole.program.folded)
    if not _fits(layout, rooms) and folded > _NEGLIGIBLE * max(map(layout.total, layout.devices)):
        return min(layout, _unfolding(whole.program, rooms), key=lambda each: _shortfall(each, rooms))
    return layout


def _recomputing(whole: Layout, rooms: Sizes) -> Layout:
    """One that fits, or else the smallest."""
    layout = _nearest(whole, rooms)
    # What is recomputed for one device can take room on another, so the answer has to be tried.
    while len(whole.devices) > 1 and not _fits(layout, rooms):
        rooms = {where: room + int(_shortfall(layout, rooms)) for where, room in rooms.items()}
        layout = _nearest(whole, rooms)
    return layout


def _unfolding(program: Program, rooms: Sizes) -> Layout:
    """Keeps as many folded results as there is room for, and makes the rest at each call."""
    bare = _recomputing(Layout(unfold(program, ())), rooms)
    spare = -_shortfall(bare, rooms)
    kept = sum(total <= spare for total in accumulate(value.size for value in program.folded))
    while kept:
        if _fits(partly := _recomputing(Layout(unfold(program, program.folded[:kept])), rooms), rooms):
            return partly
        kept //= 2
    return bare


def _nearest(layout: Layout, rooms: Sizes) -> Layout:
    for where, room in rooms.items():
        layout = layout if layout.total(where) <= room else _fit(layout, where, room)
    return layout


class _Caps:
    """Programs under ever lower caps, each made when it is first asked for."""

    def __init__(self, whole: Layout, where: device) -> None:
        self._where, self._recomputation = where, Recomputation(whole.program, prices_of(whole.program.nodes), where)
        self._fixed = whole.fixed_bytes[where]
        self._top = whole.main.memory.live_peaks().get(where, 0)
        self._layouts = {0: (self._fixed + self._top, whole)}

    def _cap(self, step: int) -> int:
        return int(self._top * _RATIO**step)

    def at(self, step: int) -> tuple[int, Layout]:
        """With a bound on its bytes that takes no packing to find."""
        if step not in self._layouts:
            layout = Layout(drop_dead_code(self._recomputation.under(self._cap(step))))
            self._layouts[step] = self._fixed + layout.main.memory.live_peaks().get(self._where, 0), layout
        return self._layouts[step]

    def _fits(self, step: int, budget: int) -> bool:
        bound, layout = self.at(step)
        return bound <= budget and layout.total(self._where) <= budget

    def _is_out_of_reach(self, step: int) -> bool:
        return not (self._cap(step) and self._recomputation.can_meet(self._cap(step)))

    def _last_met(self) -> int:
        beyond = next(step for step in count(_STRIDE, _STRIDE) if self._is_out_of_reach(step))
        return bisect_left(range(beyond), True, beyond - _STRIDE + 1, key=self._is_out_of_reach) - 1

    def lowest_steps(self) -> Iterator[int]:
        """They do not depend on the budget. So what fits in one budget is found for any larger one."""
        step = best = self._last_met()
        while step <= best + _PATIENCE:
            yield step
            best, step = step if self.at(step)[0] < (1 - _NEGLIGIBLE) * self.at(best)[0] else best, step + 1

    def fitting(self, budget: int) -> Layout | None:
        """About the highest cap that fits: one near what the budget leaves, or else one of the lowest."""
        if budget <= self._fixed:
            return None
        aim = next(step for step in count(1) if self._fixed + self._cap(step + 1) <= budget)
        steps = chain(takewhile(lambda step: not self._is_out_of_reach(step), count(aim)), self.lowest_steps())
        return next((self.at(step)[1] for step in steps if self._fits(step, budget)), None)


def _fit(layout: Layout, where: device, budget: int) -> Layout:
    """A layout that fits, or else the smallest."""
    caps = _Caps(layout, where)
    if fitting := caps.fitting(budget):
        return fitting
    for bound, capped in sorted(map(caps.at, caps.lowest_steps()), key=lambda pair: pair[0]):
        if bound < layout.total(where) and capped.total(where) < layout.total(where):
            layout = capped
    return layout
