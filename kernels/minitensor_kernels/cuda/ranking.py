"""Rankings."""

from typing import Any

from minitensor_kernels import emit, expression, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, Divisor
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import Thread
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Buffer


def add_rank(plan: GridPlan, indices: Buffer, x: Buffer, dim: int, largest: bool) -> None:
    """A merge sort of the indices. In each pass, an element finds its place by bisecting the run beside its own."""
    if indices.numel == 0:
        return
    order, length = [*(other for other in range(len(x.shape)) if other != dim), dim], x.shape[dim]
    x = plan.dense(x, order)
    ranked = plan.compute(expression.position(x.shape, dim).to("int32"), x.shape, order)
    spare = plan.temporary("int32", x.shape, order)
    rows, rows_per_launch = x.numel // length, max((INDEX_LIMIT - THREADS) // length, 1)
    for run in (1 << level for level in range((length - 1).bit_length())):
        for row in range(0, rows, rows_per_launch):
            count = min(rows_per_launch, rows - row) * length
            buffers = [buffer.address + row * length * buffer.itemsize for buffer in (spare, ranked, x)]
            named = {"count": count, "length": Divisor(length), "run": run, "largest": int(largest), "buffers": buffers}
            plan.add_grid(Kernel("cuda.ranking", "build_merge", (x.dtype,)), layout.ceil_div(count, THREADS), named)
        ranked, spare = spare, ranked
    plan.map({indices: ranked.slice(dim, 0, indices.shape[dim])})


def build_merge(thread: Thread, a: Any, dtype: str) -> None:
    number, (merged, ranked, x) = thread.block * THREADS + thread.index, a.buffers
    with thread.when(number < a.count.to("int32")):
        place, length = a.length.split(number)[1].to("int64"), a.length.size.to("int64")
        row = number.to("int64") - place

        def entry(at: Value) -> tuple[Value, Value]:
            index = thread.load(ranked + (row + at) * 4, "int32")
            return index, thread.load(x + (row + index.to("int64")) * ITEMSIZE[dtype], dtype).to(widened(dtype))

        index, mine = entry(place)
        start = place & -a.run
        beside = emit.least(start ^ a.run, length)
        low, high = thread.variable(beside), thread.variable(emit.least(beside + a.run, length))
        with thread.as_long_as(lambda: low.value < high.value):
            middle = (low.value + high.value) >> 1
            other_index, other = entry(middle)
            tied = (mine == other) | ((mine != mine) & (other != other))
            leads = emit.select(tied, other_index < index, ((other > mine) | (other != other)) == (a.largest != 0))
            low.value, high.value = emit.select(leads, middle + 1, low.value), emit.select(leads, high.value, middle)
        thread.store(merged + (row + (start & ~a.run) + (place - start) + (low.value - beside)) * 4, index)
