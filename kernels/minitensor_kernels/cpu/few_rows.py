"""Products of few rows, which stream the other operand past their sums with no packing.

A thread takes a run of columns, a strip at a time, and keeps the strip's sums on its stack. A result with too few
columns to share has its depth split, at places that depend on shapes alone, and the parts are added afterwards.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import pair_product, target, vectors
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.emit import Value, least
from minitensor_kernels.epilogue import Epilogue
from minitensor_kernels.few_rows import Ending, FewRows, distinct, height_for
from minitensor_kernels.layout import ceil_div, round_up

LINE = 64
_AHEAD_BYTES, _WAITING_BYTES = 4096, 24 << 10  # how far the prefetches lead the reads, at least and at most
_PART_BYTES = 1 << 20  # a stream takes a while to reach its speed, so a thread's share is not cut finer than this
_UNIT = 16  # columns, at whose multiples the threads' shares meet
_STRIP_BYTES = 16 << 10
CHAINS = 4  # of sums that wait for none of the others, to keep the multipliers busy
_LONG_RUN_BYTES, _MOST_RUNS = 1024, 4  # see `_runs`
_DEEPEST = 4096  # of a split, whose sums are then short enough to keep float32's digits
_SHALLOWEST, _WANTED_STRIPS, _WIDE_BYTES = 256, 16, 4096  # see `_split_depth`


class _Job(NamedTuple):
    """Steps count bytes. A matrix is one split of one batch."""

    a: Any
    a_batch_step: Any
    a_step: Any
    b: Any
    b_batch_step: Any
    b_step: Any  # from one consecutive run to the next
    batches: Any
    matrices: Any
    rows: Any
    columns: Any
    depth: Any
    split_depth: Any


def parts_for_streaming(plan: StagedPlan, size: int, units: int) -> int:
    """The most parts for work that takes as long as reading so many bytes."""
    return min(max(size // _PART_BYTES // plan.threads, 1) * plan.threads, units)


def _split_depth(product: FewRows) -> int:
    """Threads that share short rows of b would each read scraps of them, so they share the depth instead."""
    batches, depth, columns = product.b.shape
    splits = ceil_div(depth, _DEEPEST)
    if not product.along_depth:
        strips = batches * ceil_div(columns * product.b.itemsize, _WIDE_BYTES)
        is_large = product.b.numel * product.b.itemsize >= _PART_BYTES // 4
        wanted = min(_WANTED_STRIPS // strips, depth // _SHALLOWEST) * is_large
        splits = max(splits, 1 << max(wanted.bit_length() - 1, 0))
    return round_up(ceil_div(depth, splits), LINE)


def _runs(product: FewRows, height: int) -> int:
    """How many of b's consecutive runs to read side by side.

    Memory serves a single stream about a sixth faster. Several share each load of a, and what it costs to end a run.
    """
    _, depth, columns = product.b.shape
    length = min(depth, _DEEPEST) if product.along_depth else columns
    return 1 if length * product.b.itemsize >= _LONG_RUN_BYTES and height <= 2 else _MOST_RUNS


def add_product(plan: StagedPlan, product: FewRows, epilogue: Epilogue) -> None:
    out, a, b, bias = product
    (batches, rows, columns), depth, split_depth = out.shape, a.shape[2], _split_depth(product)
    splits, along_depth = ceil_div(depth, split_depth), product.along_depth
    if not (along_depth and b.dtype == "bfloat16" and target.host().multiplies_bfloat16):
        a = plan.widened(distinct(a)).expand(a.shape)
    sums = out if splits == 1 else plan.temporary(widened(out.dtype), [splits, *out.shape])
    job = _Job(
        a.address, a.byte_strides[0], a.byte_strides[1], b.address, b.byte_strides[0], b.byte_strides[1 + along_depth],
        batches, splits * batches, rows, columns, depth, split_depth,
    )  # fmt: skip
    ending = Ending.of(out, bias, epilogue) if splits == 1 else Ending.of(sums)
    height = min(height_for(rows), target.host().vector_registers // 4)
    variant = a.dtype, b.dtype, sums.dtype, height, along_depth, _runs(product, height)
    size = b.numel * b.itemsize
    parts = parts_for_streaming(plan, size, job.matrices * ceil_div(columns, _UNIT))
    if not along_depth:  # each further part would cut b's rows shorter
        parts = min(parts, round_up(job.matrices, plan.threads))
    plan.add_stage(Kernel("cpu.few_rows", "build", variant), [*job, *ending], size // 2, parts)
    if splits > 1:
        (total,) = plan.reduce("add", [sums.to(plan.accumulator(sums.dtype))], [0])
        value = total.to(sums.dtype) + bias if bias else total
        plan.map({out.unsqueeze(0): epilogue.for_view(out).applied_to(value, out.dtype)})


def prefetch_distance(length: Value, step: Value, count: int) -> Value:
    """For runs of that many bytes, `count` of which are read side by side: from a place to the same one in later runs.

    Those would not wait in the cache if they were long, so then it leads to a later place in the same run.
    """
    turns = length.code.value(_AHEAD_BYTES) // (length * count) + 1
    return emit.select(length * count <= _WAITING_BYTES, turns * count * step, _AHEAD_BYTES // count)


def _lane_totals(sums: Sequence[Value]) -> Value:
    """A vector of each one's sum, added half against half. Two share each shuffle while there are two."""
    if len(sums) == 1:
        return sums[0].fold(add)
    width, merged = sums[0].lanes, list(sums)
    while width > 1:
        width //= 2
        pairs = list(zip(merged[::2], merged[1::2], strict=False)) or [(merged[0], merged[0])]
        low = [lane for lane in range(merged[0].lanes * min(len(merged), 2)) if not lane & width]
        merged = [x.shuffle(y, low) + x.shuffle(y, [lane + width for lane in low]) for x, y in pairs]
    return merged[0]


class _Strip(NamedTuple):
    """Some columns of one matrix, in a kernel. `a` and `sums` have an address for each row."""

    a: Sequence[Value]
    a_dtype: str
    b: Value
    b_step: Value
    b_dtype: str
    sums: Sequence[Value]
    columns: Value
    depth: Value

    def sum_along_depth(self, count: int) -> None:
        """So many columns at a time, each a dot product with every row."""
        code, dtype, item, host = self.b.code, widened(self.b_dtype), ITEMSIZE[self.b_dtype], target.host()
        lanes, in_pairs = host.vector_bytes // ITEMSIZE[dtype], self.a_dtype == "bfloat16"
        count, step = min(count, lanes, host.vector_registers // 2 // len(self.a)), lanes * (1 + in_pairs)
        chains, zeros = ceil_div(CHAINS, count * len(self.a)), code.value(0, dtype).splat(lanes)
        ahead = prefetch_distance(self.depth * item, self.b_step, count)

        def read(start: Value, kind: str, k: Value, mask: Value | None) -> Value:
            x = code.load(start + k * ITEMSIZE[kind], kind, step, mask)
            if in_pairs:
                return Value(code, code.builder.bitcast(x.ir, emit.ir_type("uint32", lanes)), "uint32", lanes)
            return x.to(dtype)

        multiply_add = pair_product.multiply_add if in_pairs else vectors.fma
        with code.loop(0, self.columns, count) as left:
            starts = [self.b + least(left + c, self.columns - 1) * self.b_step for c in range(count)]
            sums = [[[code.variable(zeros) for _ in range(chains)] for _ in starts] for _ in self.a]

            def add_terms(k: Value, mask: Value | None, chain: int = 0) -> None:
                weights = [read(start, self.b_dtype, k, mask) for start in starts]
                if chain * step * item % LINE == 0:
                    for start in starts:
                        code.prefetch(start + k * item + ahead)
                for row, totals in zip(self.a, sums, strict=True):
                    x = read(row, self.a_dtype, k, mask)
                    for weight, total in zip(weights, totals, strict=True):
                        total[chain].value = multiply_add(x, weight, total[chain].value)

            unrolled = self.depth & -(step * chains) if chains > 1 else code.value(0)
            with code.loop(0, unrolled, step * chains) as k:
                for chain in range(chains):
                    add_terms(k + chain * step, None, chain)
            code.sweep(unrolled, self.depth, step, add_terms)
            for address, totals in zip(self.sums, sums, strict=True):
                columns = [reduce(add, (chain.value for chain in total)) for total in totals]
                code.store(address + left * ITEMSIZE[dtype], _lane_totals(columns))

    def sum_along_columns(self, count: int) -> None:
        """So many rows of b at a time, each added to the sums in proportion to an element of a."""
        code, dtype, item = self.b.code, self.a_dtype, ITEMSIZE[self.b_dtype]
        lanes = target.host().vector_bytes // ITEMSIZE[dtype]
        ahead = prefetch_distance(self.columns * item, self.b_step, count)

        def add_rows(k: Value, count: int) -> None:
            factors = [[code.load(row + (k + i) * ITEMSIZE[dtype], dtype) for i in range(count)] for row in self.a]

            def add_terms(column: Value, mask: Value | None) -> None:
                places = [self.b + (k + i) * self.b_step + column * item for i in range(count)]
                weights = [code.load(place, self.b_dtype, lanes, mask).to(dtype) for place in places]
                for place in places:
                    code.prefetch(place + ahead)
                for address, row in zip(self.sums, factors, strict=True):
                    cell, total = address + column * ITEMSIZE[dtype], weights[0] * row[0]
                    for factor, weight in zip(row[1:], weights[1:], strict=True):
                        total = vectors.fma(weight, factor, total)
                    code.store(cell, code.load(cell, dtype, lanes) + total)

            code.sweep(code.value(0), self.columns, lanes, add_terms)

        with code.loop(0, self.columns, lanes) as column:
            for address in self.sums:
                code.store(address + column * ITEMSIZE[dtype], code.value(0, dtype).splat(lanes))
        with code.loop(0, self.depth & -count, count) as k:
            add_rows(k, count)
        with code.loop(self.depth & -count, self.depth) as k:
            add_rows(k, 1)


def build(a_dtype: str, b_dtype: str, result: str, height: int, along_depth: bool, runs: int) -> ir.Module:
    module, dtype, item = ir.Module(), widened(b_dtype), ITEMSIZE[b_dtype]
    lanes, pitch = target.host().vector_bytes // ITEMSIZE[dtype], _STRIP_BYTES // height
    with vectors.kernel(module) as (code, (args, part, parts)):
        *words, out, bias, residual, relu = code.words(args, len(_Job._fields) + len(Ending._fields))
        job, ending = _Job(*words), Ending(out, bias, residual, relu)
        room = (code.stack((_STRIP_BYTES + (height + 1) * LINE) // 8) + LINE) & -LINE
        sums = [room + r * (pitch + LINE) for r in range(height)]
        units = (job.columns + (_UNIT - 1)) // _UNIT
        unit, end = code.variable(job.matrices * units * part // parts), job.matrices * units * (part + 1) // parts
        with code.as_long_as(lambda: unit.value < end):
            matrix, left = unit.value // units, unit.value % units * _UNIT
            columns = least(least(job.columns - left, (end - unit.value) * _UNIT), pitch // ITEMSIZE[dtype])
            batch, start = matrix % job.batches, matrix // job.batches * job.split_depth
            a = job.a + batch * job.a_batch_step + start * ITEMSIZE[a_dtype]
            run, within = (left, start) if along_depth else (start, left)
            b = job.b + batch * job.b_batch_step + run * job.b_step + within * item
            with code.loop(0, job.rows, height) as top:
                rows = [a + least(top + r, job.rows - 1) * job.a_step for r in range(height)]
                depth = least(job.depth - start, job.split_depth)
                strip = _Strip(rows, a_dtype, b, job.b_step, b_dtype, sums, columns, depth)
                (strip.sum_along_depth if along_depth else strip.sum_along_columns)(runs)
                with code.loop(0, least(job.rows - top, height)) as r:
                    first = (matrix * job.rows + top + r) * job.columns + left

                    def store(column: Value, mask: Value | None) -> None:
                        total = code.load(room + r * (pitch + LINE) + column * ITEMSIZE[dtype], dtype, lanes, mask)
                        ending.store(total, first + column, left + column, result, mask)

                    code.sweep(code.value(0), columns, lanes, store)
            unit.value += (columns + (_UNIT - 1)) // _UNIT
    return module
