"""Chooses how much to recompute so that a program fits its budget."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from minitensor.base.devices import device
from minitensor.base.errors import OutOfMemoryError
from minitensor.graph.executable import Layout
from minitensor.graph.ir import Program
from minitensor.graph.passes.batching import batch_small_ops
from minitensor.graph.passes.dead_code import drop_dead_code
from minitensor.graph.passes.recomputation import Price, recompute
from minitensor.graph.verify import Verifier
from minitensor.memory.sizes import format_bytes
from minitensor.vm import runtime

_RUNG = 0.975
_LEAP = 16  # rungs
_PATIENCE = 8  # rungs in a row that gain nothing, after which there is nothing left to gain


def within_budget(program: Program, budget: int | None) -> Layout:
    if budget is None:
        return Layout(_batched(program))
    layout = _recomputing(program, budget)
    if (batched := _batched(layout.program)) is not layout.program and _need(faster := Layout(batched)) <= budget:
        return faster
    return layout


def _batched(program: Program) -> Program:
    batched = batch_small_ops(program)
    return program if len(batched.nodes) == len(program.nodes) else Verifier()(batched, "batching")


def _recomputing(program: Program, budget: int) -> Layout:
    whole = Layout(program)
    if _need(whole) <= budget:
        return whole
    if (least := _need(layout := _nearest(whole, budget))) <= budget:
        Verifier()(layout.program, "recomputation")
        return layout
    # What is recomputed for one device can take room on another, so the answer has to be tried.
    while len(_devices(whole)) > 1 and _need(layout := _nearest(whole, least)) > least:
        least = _need(layout)
    where = max(_devices(layout), key=layout.total)
    raise OutOfMemoryError(
        f"this Graph does not fit in {format_bytes(budget)} on {where}. The least budget that works is {least} bytes "
        f"({format_bytes(least)}), of which parameters, state, inputs and outputs take "
        f"{format_bytes(layout.fixed_bytes[where])}."
    )


def _devices(layout: Layout) -> list[device]:
    return list(dict.fromkeys([*layout.fixed_bytes, *layout.arenas]))


def _need(layout: Layout) -> int:
    return max(map(layout.total, _devices(layout)), default=0)


def _nearest(layout: Layout, budget: int) -> Layout:
    for where in _devices(layout):
        layout = layout if layout.total(where) <= budget else _fit(layout, where, budget)
    return layout


class _Rung(NamedTuple):
    layout: Layout
    peak: int  # a bound on its arena that takes no packing to find
    meets_cap: bool


class _Ladder:
    """Programs under ever lower caps, each made when it is first asked for."""

    def __init__(self, whole: Layout, where: device) -> None:
        self._program, self._where, rates = whole.program, where, runtime.plain_executor(where).rates()
        calls = zip(whole.program.nodes, whole.main.calls, strict=True)
        self._prices = {node: Price(rates.seconds(call), call.workspace_size) for node, call in calls}
        self.rungs = {0: _Rung(whole, whole.main.memory.live_peaks().get(where, 0), True)}

    def at(self, step: int) -> _Rung:
        if step not in self.rungs:
            cap = int(self.rungs[0].peak * _RUNG**step)
            program, meets_cap = recompute(self._program, self._prices, self._where, cap)
            layout = Layout(drop_dead_code(program))
            self.rungs[step] = _Rung(layout, layout.main.memory.live_peaks().get(self._where, 0), meets_cap and cap > 0)
        return self.rungs[step]

    def fits(self, step: int, budget: int) -> bool:
        layout, peak, _ = self.at(step)
        return peak + layout.fixed_bytes[self._where] <= budget and layout.total(self._where) <= budget

    def descent(self) -> Iterator[int]:
        """A few steps that lead to the smallest programs.

        They do not depend on the budget. So what fits in one budget is found for any larger one.
        """
        met, missed = 0, _LEAP
        yield missed
        while self.at(missed).meets_cap:
            met, missed = missed, missed + _LEAP
            yield missed
        while missed - met > 1:
            yield (middle := (met + missed) // 2)
            met, missed = (middle, missed) if self.at(middle).meets_cap else (met, middle)
        step, best = met, met
        while (step := step + 1) <= best + _PATIENCE:
            yield step
            best = step if self.at(step).peak < self.at(best).peak else best


def _fit(layout: Layout, where: device, budget: int) -> Layout:
    """About the highest rung that fits, or else the smallest."""
    ladder = _Ladder(layout, where)
    if low := next((step for step in ladder.descent() if ladder.fits(step, budget)), None):
        high = max(step for step in ladder.rungs if step < low)
        while low - high > 1:
            middle = (high + low) // 2
            high, low = (high, middle) if ladder.fits(middle, budget) else (middle, low)
        return ladder.at(low).layout
    for rung, peak, _ in sorted(ladder.rungs.values(), key=lambda rung: rung.peak):
        if peak + rung.fixed_bytes[where] < layout.total(where) and rung.total(where) < layout.total(where):
            layout = rung
    return layout
