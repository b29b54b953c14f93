"""Launches with a thread for each step through some loops."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, locate, nest
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import Thread
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Late
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.operands import Loop


def launches(starts: Sequence[Late | int], loops: Sequence[Loop]) -> Iterator[tuple[list[Late | int], Sequence[Loop]]]:
    """The starts and the loops of each. Too many threads for one launch are halved along the longest loop."""
    count = math.prod(size for size, _ in loops)
    if count > INDEX_LIMIT - THREADS:
        cut = max(range(len(loops)), key=lambda level: loops[level][0])
        size, steps = loops[cut]
        for first, length in ((0, size // 2), (size // 2, size - size // 2)):
            moved = [start + first * step for start, step in zip(starts, steps, strict=True)]
            yield from launches(moved, [*loops[:cut], (length, steps), *loops[cut + 1 :]])
    elif count:
        yield list(starts), loops


def add_nest(
    plan: GridPlan, kernel: Kernel, starts: Sequence[Late | int], loops: Sequence[Loop], named: dict[str, Any]
) -> None:
    """The loops are listed outermost first."""
    for moved, part in launches(starts, loops):
        count = math.prod(size for size, _ in part)
        places = {"count": count, "starts": moved, "loops": nest(part, len(starts))}
        plan.add_grid(kernel, ceil_div(count, THREADS), places | named)


@contextmanager
def own_places(thread: Thread, a: Any) -> Iterator[list[Value]]:
    """Where each operand stands at this thread's step, if it has one."""
    number = thread.block * THREADS + thread.index
    with thread.when(number < a.count.to("int32")):
        yield locate(a.starts, a.loops, number)
