"""Chooses how much to recompute, and which folded results to give up, so that a program fits its budget."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, chain, count, takewhile

from minitensor.base.devices import device
from minitensor.base.errors import OutOfMemoryError
from minitensor.graph.executable import Layout
from minitensor.graph.ir import Program
from minitensor.graph.passes.batching import batch_small_ops
from minitensor.graph.passes.constant_folding import unfold
from minitensor.graph.passes.dead_code import drop_dead_code
from minitensor.graph.passes.recomputation import Price, Recomputation
from minitensor.graph.verify import Verifier
from minitensor.memory.allocator import ALIGNMENT
from minitensor.memory.sizes import format_bytes
from minitensor.vm import runtime
from minitensor_kernels.layout import round_up

_RATIO = 0.975  # of each cap to the one before
_NEGLIGIBLE = 0.003  # of the bytes, a gain that is not worth more planning
_STRIDE = 16  # caps, in the search for the lowest that can be met
_PATIENCE = 8  # caps in a row that gain nothing, after which there is nothing left to gain


def within_budget(program: Program, budget: int | None, beside: int = 0) -> Layout:
    """`beside` are the bytes of it that the variables of other plans take."""
    if budget is None:
        return Layout(_batched(program))
    room = budget - beside
    layout = _recomputing(program, room)
    if layout.need > room and sum(value.nbytes for value in program.folded) > _NEGLIGIBLE * layout.need:
        layout = min(layout, _unfolding(program, room), key=lambda each: each.need)
    if (least := layout.need + beside) > budget:
        where = max(layout.devices, key=layout.total)
        raise OutOfMemoryError(
            f"this Graph does not fit in {format_bytes(budget)} on {where}. The least budget that works is {least} "
            f"bytes ({format_bytes(least)}), of which parameters, state, inputs and outputs take "
            f"{format_bytes(layout.fixed_bytes[where] + beside)}."
        )
    if layout.program is not program:
        Verifier()(layout.program, "planning for a budget")
    if (batched := _batched(layout.program)) is not layout.program and (faster := Layout(batched)).need <= room:
        return faster
    return layout


def _batched(program: Program) -> Program:
    batched = batch_small_ops(program)
    return program if len(batched.nodes) == len(program.nodes) else Verifier()(batched, "batching")


def _recomputing(program: Program, budget: int) -> Layout:
    """One that fits, or else the smallest."""
    whole = Layout(program)
    if (least := (layout := _nearest(whole, budget)).need) > budget:
        # What is recomputed for one device can take room on another, so the answer has to be tried.
        while len(whole.devices) > 1 and (layout := _nearest(whole, least)).need > least:
            least = layout.need
    return layout


def _unfolding(program: Program, budget: int) -> Layout:
    """Keeps as many folded results as there is room for, and makes the rest at each call."""
    bare = _recomputing(unfold(program, ()), budget)
    totals = accumulate(round_up(value.nbytes, ALIGNMENT) for value in program.folded)
    kept = sum(bare.need + total <= budget for total in totals)
    while kept:
        if (partly := _recomputing(unfold(program, program.folded[:kept]), budget)).need <= budget:
            return partly
        kept //= 2
    return bare


def _nearest(layout: Layout, budget: int) -> Layout:
    for where in layout.devices:
        layout = layout if layout.total(where) <= budget else _fit(layout, where, budget)
    return layout


class _Caps:
    """Programs under ever lower caps, each made when it is first asked for."""

    def __init__(self, whole: Layout, where: device) -> None:
        self._where, rates = where, runtime.plain_executor(where).rates()
        calls = zip(whole.program.nodes, whole.main.calls, strict=True)
        prices = {node: Price(rates.seconds(call), call.workspace_size) for node, call in calls}
        self._recomputation = Recomputation(whole.program, prices, where)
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
