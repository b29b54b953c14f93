"""Chooses how much to recompute so that a program fits its budget."""

from __future__ import annotations

from collections.abc import Iterator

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


def _ladder(layout: Layout, where: device) -> Iterator[tuple[int, Layout]]:
    """Programs under ever lower caps, each with a bound on its bytes that takes no packing to find.

    The caps do not depend on the budget. So what fits in one budget is found for any larger one.
    """
    program, rates = layout.program, runtime.plain_executor(where).rates()
    calls = zip(program.nodes, layout.main.calls, strict=True)
    prices = {node: Price(rates.seconds(call), call.workspace_size) for node, call in calls}
    cap = lowest = layout.main.memory.live_peaks().get(where, 0)
    idle = 0
    while (cap := int(cap * _RUNG)) and idle < _PATIENCE:
        rung = Layout(drop_dead_code(recompute(program, prices, where, cap)))
        peak = rung.main.memory.live_peaks()[where]
        lowest, idle = min(lowest, peak), 0 if peak < lowest or peak <= cap else idle + 1
        yield peak + layout.fixed_bytes[where], rung


def _fit(layout: Layout, where: device, budget: int) -> Layout:
    """The first rung that fits, or else the smallest."""
    rungs = []
    for bound, rung in _ladder(layout, where):
        if bound <= budget and rung.total(where) <= budget:
            return rung
        rungs.append((bound, rung))
    for bound, rung in sorted(rungs, key=lambda pair: pair[0]):
        if bound < layout.total(where) and rung.total(where) < layout.total(where):
            layout = rung
    return layout
