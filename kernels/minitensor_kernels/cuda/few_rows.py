"""Products of few rows, in one launch. A block owns some columns, and its threads share the depth.

Each thread reads 16 bytes at a time, and keeps float32 sums for every row. An operand that is not aligned is read an
element at a time by the same threads in the same order, so alignment changes no bit.
"""

from collections.abc import Sequence
from typing import Any

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, Divisor
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, WARP, Thread
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.emit import Value, Variable, least, select
from minitensor_kernels.epilogue import Epilogue
from minitensor_kernels.expression import Buffer
from minitensor_kernels.few_rows import MOST_ROWS, Ending, FewRows, height_for
from minitensor_kernels.layout import ceil_div

# A shallower product leaves most threads idle, and a deeper one wants its depth split among blocks.
_DEPTHS = range(32, (1 << 15) + 1)
_WIDTHS = {True: 4, False: 16}  # a block's columns, by whether b lies along the depth
_IN_FLIGHT = 4  # loads of each thread


def takes(plan: GridPlan, out: Buffer, depth: int) -> bool:
    is_few = out.shape[-2] <= MOST_ROWS or out.shape[-1] == 1
    fits = widened(out.dtype) == "float32" and depth in _DEPTHS and out.numel < INDEX_LIMIT
    return is_few and fits and plan.queue.allows("few_rows")


def lies_in_vectors(x: Buffer, dim: int) -> bool:
    """Whether each run along this dimension is whole, aligned accesses."""
    steps = [step for at, step in enumerate(x.byte_strides) if at != dim and x.shape[at] > 1]
    sizes = [*steps, x.shape[dim] * x.itemsize]
    return x.address.is_multiple_of(ACCESS_BYTES) and not any(size % ACCESS_BYTES for size in sizes)


def add_sums(plan: GridPlan, kernel: Kernel, named: dict[str, Any], out: Buffer, width: int, shares: int) -> None:
    """Launch a kernel that ends in `store_sums`, with enough threads for so many shares of a block's work."""
    *_, rows, columns = out.shape
    threads, height = 2 * WARP if shares <= 2 * WARP else THREADS, height_for(rows)
    across = ceil_div(columns, width)
    named |= {"rows": rows, "columns": columns, "across": Divisor(across)}
    kernel = kernel._replace(variant=(out.dtype, height, threads, *kernel.variant))
    plan.add_grid(kernel, out.numel // (rows * columns) * across, named, threads, threads // WARP * height * width * 4)


def add_product(plan: GridPlan, product: FewRows, epilogue: Epilogue) -> None:
    (out, a, b, bias), along_depth = product, product.along_depth
    width, lanes = _WIDTHS[along_depth], ACCESS_BYTES // b.itemsize
    in_vectors = lies_in_vectors(b, 1) and lies_in_vectors(a, 2) if along_depth else lies_in_vectors(b, 2)
    named: dict[str, Any] = {
        "a": (a.address, *a.byte_strides[:2]),
        "b": (b.address, b.byte_strides[0], b.byte_strides[1 + along_depth]),
    }
    named |= {"depth": a.shape[2], "ending": Ending.of(out, bias, epilogue)}
    shares = ceil_div(a.shape[2] * (1 if along_depth else width), lanes)
    add_sums(plan, Kernel("cuda.few_rows", "build", (along_depth, in_vectors)), named, out, width, shares)


def read(thread: Thread, start: Value, at: Value, size: Value, dtype: str, lanes: int, in_vectors: bool) -> list[Value]:
    """Some elements of a run, as float32. Those past its size are zeros, which vectors must not reach."""
    if in_vectors:
        return thread.lanes_of(thread.load(start + at * ITEMSIZE[dtype], dtype, lanes).to("float32"))
    elements = [thread.load(start + least(at + i, size - 1) * ITEMSIZE[dtype], dtype) for i in range(lanes)]
    return [select(at + i < size, x.to("float32"), 0) for i, x in enumerate(elements)]


def new_sums(thread: Thread, height: int, count: int) -> list[list[Variable]]:
    return [[thread.variable(0, "float32") for _ in range(count)] for _ in range(height)]


def store_sums(
    thread: Thread, args: Any, sums: Sequence[Sequence[Variable]], width: int, threads: int, dtype: str
) -> None:
    """Add up the threads' sums in a fixed order. Neighbours have neighbouring shares of the block's columns."""
    count, shared, size = len(sums[0]), thread.shared_memory(), len(sums) * width
    team = width // count
    totals = [thread.vector([total.value for total in row]) for row in sums]
    for distance in (1 << bit for bit in range(team.bit_length() - 1, WARP.bit_length() - 1)):
        totals = [total + thread.from_partner(total, distance) for total in totals]
    with thread.when(thread.lane < team):
        for r, total in enumerate(totals):
            thread.store(shared + (thread.warp * size + r * width + thread.lane * count) * 4, total)
    thread.barrier()
    batch, tile = (x.to("int64") for x in args.across.split(thread.block))
    with thread.loop(thread.index, args.rows.to("int32") * width, threads) as at:
        parts = [thread.load(shared + (at + warp * size) * 4, "float32") for warp in range(threads // WARP)]
        row, column = (at // width).to("int64"), tile * width + (at % width).to("int64")
        with thread.when(column < args.columns):
            place = (batch * args.rows + row) * args.columns + column
            Ending(*args.ending).store(sum(parts[1:], parts[0]), place, column, dtype)


def build(
    thread: Thread, args: Any, dtype: str, height: int, threads: int, along_depth: bool, in_vectors: bool
) -> None:
    (a, a_batch_step, a_step), (b, b_batch_step, b_step) = args.a, args.b
    batch, tile = (x.to("int64") for x in args.across.split(thread.block))
    rows = [a + batch * a_batch_step + least(args.rows - 1, r) * a_step for r in range(height)]
    b, index = b + batch * b_batch_step, thread.index.to("int64")
    width, lanes = _WIDTHS[along_depth], ACCESS_BYTES // ITEMSIZE[dtype]
    sums = new_sums(thread, height, width if along_depth else lanes)
    if along_depth:
        columns = [b + least(tile * width + c, args.columns - 1) * b_step for c in range(width)]
        with thread.loop(index * lanes, args.depth, threads * lanes) as k:
            weights = [read(thread, start, k, args.depth, dtype, lanes, in_vectors) for start in columns]
            for start, totals in zip(rows, sums, strict=True):
                inputs = read(thread, start, k, args.depth, dtype, lanes, in_vectors)
                for column, total in zip(weights, totals, strict=True):
                    for x, weight in zip(inputs, column, strict=True):
                        total.value = thread.intrinsic("fma", x, weight, total.value)
    else:
        team = width // lanes
        left, step = tile * width + index % team * lanes, threads // team
        with thread.when(left < args.columns), thread.loop(index // team, args.depth, _IN_FLIGHT * step) as first:
            depths = [first + turn * step for turn in range(_IN_FLIGHT)]
            starts = [b + least(k, args.depth - 1) * b_step for k in depths]
            weights = [read(thread, start, left, args.columns, dtype, lanes, in_vectors) for start in starts]
            for k, run in zip(depths, weights, strict=True):
                for start, totals in zip(rows, sums, strict=True):
                    (x,) = read(thread, start, k, args.depth, dtype, 1, False)
                    for weight, total in zip(run, totals, strict=True):
                        total.value = thread.intrinsic("fma", x, select(k < args.depth, weight, 0), total.value)
    store_sums(thread, args, sums, width, threads, dtype)
