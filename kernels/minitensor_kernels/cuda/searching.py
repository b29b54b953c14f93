"""Places in sorted rows, and the places at which a mask holds."""

from typing import Any

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import WARP, Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.expression import Buffer
from minitensor_kernels.ordering import bisect

_CHUNK = 1024  # of a mask, for one warp


def add_search(plan: GridPlan, out: Buffer, sequence: Buffer, values: Buffer, right: bool) -> None:
    named = {"count": out.numel, "width": out.shape[1], "length": sequence.shape[1]}
    kernel = Kernel("cuda.searching", "build_search", (out.dtype, sequence.dtype, right))
    plan.add_grid(
        kernel, layout.ceil_div(out.numel, THREADS), named | {"at": [x.address for x in (out, sequence, values)]}
    )


def build_search(thread: Thread, a: Any, out_dtype: str, dtype: str, right: bool) -> None:
    number, (out, sequence, values) = thread.block.to("int64") * THREADS + thread.index.to("int64"), a.at
    with thread.when(number < a.count):
        row = sequence + number // a.width * a.length * ITEMSIZE[dtype]
        found = bisect(row, a.length, dtype, thread.load(values + number * ITEMSIZE[dtype], dtype), right)
        thread.store(out + number * ITEMSIZE[out_dtype], found.to(out_dtype))


def add_true_places(plan: GridPlan, out: Buffer, mask: Buffer) -> None:
    """Each chunk but the last is counted first, so that all know where to start."""
    chunks, starts = layout.ceil_div(mask.numel, _CHUNK), out  # which nothing reads, if there is one chunk
    if chunks > 1:
        (counts,) = plan.reduce("add", [mask.restride([chunks - 1, _CHUNK], [_CHUNK, 1]).to("int32")], [1])
        plan.running_sums(starts := plan.temporary("int64", counts.shape), counts, 0)
    named = {"room": out.numel, "length": mask.numel, "at": [x.address for x in (out, mask, starts)]}
    plan.add_grid(Kernel("cuda.searching", "build_true_places"), layout.ceil_div(chunks * WARP, THREADS), named)


def build_true_places(thread: Thread, a: Any) -> None:
    chunk, (out, mask, starts) = (thread.block * (THREADS // WARP) + thread.warp).to("int64"), a.at
    lane, found, end = thread.lane.to("int64"), thread.variable(0), emit.least((chunk + 1) * _CHUNK, a.length)
    with thread.when(chunk * _CHUNK < a.length):
        with thread.when(chunk > 0):
            found.value = thread.load(starts + (chunk - 1) * 8)
        with thread.loop(chunk * _CHUNK, end, WARP) as done:
            holds = thread.load(mask + emit.least(done + lane, end - 1), "bool") & (done + lane < end)
            holders = thread.ballot(holds)
            place = found.value + thread.count_before(holders).to("int64")
            with thread.when(holds & (place < a.room)):
                thread.store(out + place * 8, done + lane)
            found.value += thread.count_ones(holders).to("int64")
        with thread.when(end == a.length), thread.loop(found.value + lane, a.room, WARP) as place:
            thread.store(out + place * 8, a.length)
