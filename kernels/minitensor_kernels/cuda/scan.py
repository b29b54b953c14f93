"""Running totals. A *team*, which is a warp or a single thread, walks a chunk of a line.

If a line has several chunks, a first launch finds the state of each, and those are scanned in their turn.
"""

import math
from collections.abc import Sequence
from typing import Any

from minitensor_kernels import emit, expression, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda import maths
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, locate, nest
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import WARP, Thread
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Buffer, Strided
from minitensor_kernels.operands import start_of, steps_of
from minitensor_kernels.scanning import Combine, Formula, Scan, States, Steps, chosen

_FEWEST_STEPS, _MOST_STEPS = 16, 64  # of a team. The second keeps the digits of a float32 sum
_BUSY_THREADS = 1 << 17


def add_scan(plan: GridPlan, scan: Scan, combine: Combine, dim: int, reverse: bool) -> None:
    out, length = scan.outputs[0], scan.outputs[0].shape[dim]
    team = WARP if out.strides[dim] == 1 and length > WARP // 2 else 1
    chunk = team * min(max(out.numel // _BUSY_THREADS, _FEWEST_STEPS), _MOST_STEPS)
    shape, order = list(out.shape), layout.memory_order(out.strides)
    shape[dim] = layout.ceil_div(length, chunk)
    if (teams := math.prod(shape)) > INDEX_LIMIT - THREADS:
        raise RuntimeError(f"on CUDA, a running total cannot take {teams} lines; the limit is 2**31 - {THREADS}")

    def launch(outputs: Sequence[Buffer], states: Sequence[Buffer]) -> None:
        """It writes the states of the chunks if there are no outputs, and otherwise goes on from them."""
        walked: list[Strided] = [*outputs, *scan.leaves]
        along = [steps_of(x)[dim] * (-1 if reverse else 1) for x in walked]
        starts = [start_of(x) + (1 - length) * step * reverse for x, step in zip(walked, along, strict=True)]
        steps = [
            (*steps_of(x)[:dim], step * chunk, *steps_of(x)[dim + 1 :]) for x, step in zip(walked, along, strict=True)
        ]
        steps += [*map(steps_of, states), expression.position(shape, dim).strides]
        named = {"teams": teams, "length": length, "chunk": chunk, "numbers": scan.numbers, "along": along}
        named |= {"starts": [*starts, *map(start_of, states), 0], "back": [x.byte_strides[dim] for x in states]}
        named["loops"] = nest(layout.coalesce(shape, steps, order), len(steps))
        leaves = tuple(x.dtype if isinstance(x, Buffer) else "position" for x in scan.leaves)
        kernel = Kernel("cuda.scan", "build", (team, scan.dtypes, scan.formulas, leaves, bool(outputs)))
        plan.add_grid(kernel, layout.ceil_div(teams * team, THREADS), named)

    with plan.scope():
        states = [plan.temporary(dtype, shape, order) for dtype in scan.dtypes if shape[dim] > 1]
        if states:
            launch([], states)
            plan.scan(states, combine, lambda *totals: dict(zip(states, totals, strict=True)), dim)
        launch(scan.outputs, states)


def build(
    thread: Thread,
    a: Any,
    team: int,
    dtypes: tuple[str, ...],
    formulas: tuple[Formula, ...],
    leaves: tuple[str, ...],
    has_outputs: bool,
) -> None:
    number = thread.block * (THREADS // team) + thread.index // team
    steps, lane = Steps(maths.evaluate, formulas, a.numbers), (thread.index % team).to("int64")
    with thread.when(number < a.teams.to("int32")):
        *places, chunk = locate(a.starts, a.loops, number)
        walked, states = places[: len(a.along)], places[len(a.along) :]
        carry = States([thread.value(0, dtype) for dtype in dtypes])
        is_carrying = thread.variable((chunk > 0) & bool(has_outputs and states))
        if has_outputs and states:
            with thread.when(is_carrying.value):
                carry.value = [
                    thread.load(at - back, dtype) for at, back, dtype in zip(states, a.back, dtypes, strict=True)
                ]
        count = emit.least(a.chunk, a.length - chunk * a.chunk)

        def before_run(x: Value, size: int) -> Value:
            return thread.from_lane(x, thread.lane & -2 * size | size - 1)

        with thread.loop(0, count, team) as done:
            index = emit.least(done + lane, count - 1)  # lanes past the end repeat it, and nothing follows them
            here = [place + index * step for place, step in zip(walked, a.along, strict=True)]
            read = zip(here[len(here) - len(leaves) :], leaves, strict=True)
            own = steps.start([place if dtype == "position" else thread.load(place, dtype) for place, dtype in read])
            own = steps.among_lanes(own, lane, team, before_run)
            totals = chosen(is_carrying.value, steps.combine(carry.value, own), own)
            carry.value = [thread.from_lane(x, thread.value(team - 1, "int32")) for x in totals] if team > 1 else totals
            is_carrying.value = thread.value(True, "bool")
            if has_outputs:
                with thread.when(done + lane < count):
                    for place, value in zip(here, steps.finish(totals), strict=False):
                        thread.store(place, value)
        if not has_outputs:
            with thread.when(lane == 0):
                for place, value in zip(states, carry.value, strict=True):
                    thread.store(place, value)
