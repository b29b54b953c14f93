"""Plans gathers and scatters."""

import math
from typing import Any, NamedTuple

from minitensor_kernels import layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import operands
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.expression import Buffer, Late
from minitensor_kernels.plan import FAULT

STRIP = 64  # elements of the inner loop in one task


class Loop(NamedTuple):
    size: int
    listed_step: int
    indexed_step: int
    index_step: int


class Lookup(NamedTuple):
    """`listed` has the shape of `index`, and `indexed` is the buffer that the indices point into.

    A task runs the loop along the indexed dimension and a strip of the inner one, so no two tasks meet in `indexed`.
    The outer loops follow the record.
    """

    fault: Any
    tasks: int
    outer_count: int
    limit: int
    listed: Any
    indexed: Any
    indices: Any


def add_lookup(plan: StagedPlan, builder: str, listed: Buffer, indexed: Buffer, index: Buffer, dim: int) -> None:
    if index.numel == 0:
        return
    steps = [x.byte_strides for x in (listed, indexed, index)]
    order = layout.memory_order(listed.strides)
    outer = layout.coalesce(index.shape, steps, [other for other in order if other != dim])
    along = index.shape[dim], tuple(step[dim] for step in steps)
    inner = outer.pop() if outer and (outer[-1][1][0] < along[1][0] or along[0] == 1) else (1, (0, 0, 0))
    tasks = math.prod(size for size, _ in outer) * layout.ceil_div(inner[0], STRIP)
    record = Lookup(
        Late((FAULT,)), tasks, len(outer), indexed.shape[dim], listed.address, indexed.address, index.address
    )
    kernel = Kernel("cpu.loops.indexing", builder, (listed.dtype, index.dtype))
    plan.add_stage(kernel, [*record, *operands.table([*outer, along, inner])], 4 * index.numel, tasks)
