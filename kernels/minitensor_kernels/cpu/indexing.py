"""Gathers and scatters. Every index is checked before it is used.

`listed` has the shape of the indices, and `indexed` is the buffer that they point into. A task is a tile of the two
innermost loops. A scatter never cuts the loop along the indexed dimension, so the terms of a place meet in order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit, layout, scalar
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import operands, target, vectors
from minitensor_kernels.cpu.copying import copy_bytes
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import ITEMSIZE, is_half, widened
from minitensor_kernels.emit import Code, Value
from minitensor_kernels.expression import Buffer, Late
from minitensor_kernels.operands import Loop
from minitensor_kernels.plan import FAULT

_LINE = 64  # bytes
_TILE = 1 << 12  # elements in a task that may be cut anywhere
_TINY_TILE = 128  # elements, for which finding a task's corner would cost more than its work
_STRIP = 256  # columns of a task whose elements each have an index, so that what they point into stays in the cache
_NARROW_STRIP = 32  # where each column points into lines of its own
_WIDE_BYTES = 1 << 11  # of a thread's share of a row, below which threads share out the places instead
_BATCH, _AHEAD, _AHEAD_BYTES = 512, 16, 1024  # rows that are listed at once; rows ahead, and bytes of each, to prefetch
_VECTORS_AT_ONCE, _RUN = 4, 8  # of a row; elements for each line that is prefetched
_ONCE: Loop = 1, (0, 0, 0)


class _Job(NamedTuple):
    """The first words of each kernel here. The loops follow, innermost first."""

    fault: Any
    limit: Any
    wrap: Any  # what is added to a negative index
    jump: Any  # in `indexed`, from one place to the next
    listed: Any
    indexed: Any
    indices: Any
    outer_count: Any
    tasks: Any
    tile_rows: Any
    tile_columns: Any
    turns: Any  # the size of the innermost outer loop if neighbouring tasks step through it, or else 1
    extra: Any  # how many threads share out the places; or the address of the chains


def _operand_steps(listed: Buffer, indexed: Buffer, index: Buffer, dim: int) -> list[layout.Shape]:
    steps = indexed.byte_strides
    return [listed.byte_strides, (*steps[:dim], 0, *steps[dim + 1 :]), index.byte_strides]


def _are_runs(columns: Loop, item: int) -> bool:
    """Whether one index serves a whole row, which is consecutive on both sides."""
    return columns[1] == (item, item, 0)


def _arguments(
    buffers: Sequence[Buffer],
    dim: int,
    wraps: bool,
    loops: Sequence[Loop],
    tile: tuple[int, int],
    extra: int | Late,
    turns: int = 1,
) -> tuple[int, list[Any]]:
    """The number of tasks, and the kernel's arguments."""
    *outer, (rows, _), (columns, _) = loops
    tasks = math.prod(size for size, _ in outer) * layout.ceil_div(rows, tile[0]) * layout.ceil_div(columns, tile[1])
    limit, jump, starts = buffers[1].shape[dim], buffers[1].byte_strides[dim], (x.address for x in buffers)
    job = Late((FAULT,)), limit, limit * wraps, jump, *starts, len(outer), tasks, *tile, turns, extra
    return tasks, [*job, *operands.table(loops)]


def _add_stage(
    plan: StagedPlan, how: str, buffers: Sequence[Buffer], columns: Loop, arguments: list[Any], most_parts: int
) -> None:
    listed, indexed, index = buffers
    dtypes = (f"uint{8 * listed.itemsize}",) * 2 if how in ("gather", "set") else (listed.dtype, indexed.dtype)
    by_rows = columns[0] > 1 and columns[1] == (listed.itemsize, indexed.itemsize, 0)
    kernel = Kernel("cpu.indexing", "build_rows" if by_rows else "build_elements", (how, *dtypes, index.dtype))
    plan.add_stage(kernel, arguments, index.numel * (2 if by_rows else 4), most_parts)


def add_unordered(
    plan: StagedPlan, how: str, listed: Buffer, indexed: Buffer, index: Buffer, dim: int, wraps: bool
) -> None:
    """A gather, or a scatter in which no two writes to one place need an order."""
    if index.numel == 0:
        return
    steps, order = _operand_steps(listed, indexed, index, dim), layout.memory_order(listed.strides)
    loops = layout.coalesce(index.shape, steps, order)
    loops = [_ONCE] * (2 - len(loops)) + loops
    width, (_, indexed_step, _) = loops[-1]
    columns = min(width, 4 * _TILE)
    if indexed_step and not _are_runs(loops[-1], listed.itemsize):
        columns = min(width, _STRIP if indexed_step < _LINE else _NARROW_STRIP)
    buffers, turns = (listed, indexed, index), 1
    if len(loops) > 2 and loops[-2][0] * width < _TINY_TILE and loops[-3][0] > loops[-2][0]:
        loops[-3:-1], turns = (loops[-2], loops[-3]), loops[-2][0]  # the tasks of a block share its lines in the cache
    tile = max(4 * _TILE // (columns * turns), 1), columns
    tasks, arguments = _arguments(buffers, dim, wraps, loops, tile, 1, turns)
    _add_stage(plan, how, buffers, loops[-1], arguments, tasks)


def add_check(plan: StagedPlan, index: Buffer, size: int, wraps: bool) -> None:
    """A gather that moves nothing. A single index needs none, as no write comes before its own check."""
    distinct = [count if step else min(count, 1) for count, step in zip(index.shape, index.strides, strict=True)]
    if math.prod(distinct) > 1:
        index = index.restride(distinct, index.strides)
        nowhere = index.restride([size, *distinct[1:]], [0] * len(distinct))
        add_unordered(plan, "check", index, nowhere, index, 0, wraps)


def _spread_over_a_row(plan: StagedPlan, listed: Buffer, indexed: Buffer, index: Buffer, dim: int) -> Buffer:
    """One value for whole rows is laid out as a row, so that it moves by vectors."""
    last, width = len(index.shape) - 1, index.shape[-1]
    are_rows = dim != last and indexed.strides[-1] == 1 and not index.strides[-1] and _RUN <= width <= 16 * _TILE
    if not are_rows or any(listed.strides) or index.numel < _TILE:
        return listed
    return plan.compute(listed.restride((), ()), [width]).expand(listed.shape)


def add_scatter(
    plan: StagedPlan, how: str, listed: Buffer, indexed: Buffer, index: Buffer, dim: int, wraps: bool
) -> None:
    listed = _spread_over_a_row(plan, listed, indexed, index, dim)
    if how == "set_unordered" or index.numel == 0 or index.shape[dim] == 1:
        add_unordered(plan, how.removesuffix("_unordered"), listed, indexed, index, dim, wraps)
        return
    steps, order = _operand_steps(listed, indexed, index, dim), layout.memory_order(indexed.strides)
    outer = layout.coalesce(index.shape, steps, [other for other in order if other != dim])
    along = index.shape[dim], tuple(step[dim] for step in steps)
    beside, buffers = outer.pop() if outer else _ONCE, (listed, indexed, index)
    has_runs = _are_runs(beside, listed.itemsize) and listed.dtype == indexed.dtype
    if is_half(indexed.dtype) and how in ("add", "mul"):
        if has_runs and beside[0] * listed.itemsize >= _LINE and not any(step[2] for _, step in outer):
            _add_chains(plan, how, buffers, dim, wraps, [*outer, along, beside])
            return
        with plan.narrowing(indexed) as wide:
            plan.map({wide: indexed})
            add_scatter(plan, how, listed, wide, index, dim, wraps)
        return
    owners = 1
    if beside is _ONCE or beside[1][1] > indexed.byte_strides[dim] > 0:
        loops, tile = [*outer, beside, along], (max(_TILE // along[0], 1), along[0])
    else:
        loops, width, line = [*outer, along, beside], beside[0], _LINE // indexed.itemsize
        shares = layout.ceil_div(plan.threads, math.prod(size for size, _ in outer))
        columns = layout.round_up(layout.ceil_div(width, shares), line)
        if beside[1] != (listed.itemsize, indexed.itemsize, 0):
            columns = min(columns, _STRIP)
        elif line <= width and columns * indexed.itemsize < _WIDE_BYTES:
            columns, owners = width, plan.parts_for(2 * index.numel, shares)
        tile = along[0], columns
    tasks, arguments = _arguments(buffers, dim, wraps, loops, tile, owners)
    _add_stage(plan, how, buffers, loops[-1], arguments, tasks * owners)


def _add_chains(
    plan: StagedPlan, how: str, buffers: Sequence[Buffer], dim: int, wraps: bool, loops: Sequence[Loop]
) -> None:
    """Half precision must round only once. So the rows of each place are first linked, and then met in registers."""
    listed, indexed, index = buffers
    links = plan.temporary("int64", [index.shape[dim] + indexed.shape[dim]])
    width = loops[-1][0]
    tasks, arguments = _arguments(buffers, dim, wraps, loops, (max(_TILE // width, 1), width), links.address)
    plan.add_stage(Kernel("cpu.indexing", "build_links", (index.dtype,)), arguments, index.shape[dim], 1)
    kernel = Kernel("cpu.indexing", "build_chains", (how, listed.dtype, index.dtype))
    plan.add_stage(kernel, arguments, 2 * index.numel, tasks)


class _Lookup:
    """Emits what the kernels share."""

    def __init__(self, code: Code, args: Value, index_dtype: str) -> None:
        self._code, self._index_dtype, self.job = code, index_dtype, _Job(*code.words(args, len(_Job._fields)))
        self._loops = args + 8 * len(_Job._fields)
        self.width, *self.column_steps = code.words(self._loops, 4)
        self.height, *self.row_steps = code.words(self._loops + 8 * 4, 4)

    def place(self, address: Value) -> Value:
        """The index at an address, counted from the front. The kernel ends at a bad one."""
        code, job, index = self._code, self.job, self._code.load(address, self._index_dtype).to("int64")
        place = code.variable(index)
        with code.builder.if_then((index.bits("uint64") >= job.limit.bits("uint64")).ir, likely=False):
            place.value = index + job.wrap
            with code.when((index >= 0) | (place.value < 0)):
                code.store(job.fault + 8, index)
                code.store(job.fault, 1)
                code.builder.ret_void()
        return place.value

    def tile(self, task: Value) -> tuple[list[Value], Value, Value, Value]:
        """Where the operands stand in the tile's first column at row 0; its first row, its last, and its width."""
        job = self.job
        down = (self.height + job.tile_rows - 1) // job.tile_rows
        across = (self.width + job.tile_columns - 1) // job.tile_columns
        starts = job.listed, job.indexed, job.indices
        task, turn = task // job.turns, task % job.turns
        plane = task // down // across * job.turns + turn
        corners = operands.locate(self._code, starts, self._loops + 8 * 8, job.outer_count, plane)
        top, left = task % down * job.tile_rows, task // down % across * job.tile_columns
        corners = [corner + left * step for corner, step in zip(corners, self.column_steps, strict=True)]
        bottom, columns = emit.least(top + job.tile_rows, self.height), emit.least(self.width - left, job.tile_columns)
        return corners, top, bottom, columns

    def in_row(self, corners: Sequence[Value], row: Value) -> list[Value]:
        return [corner + row * step for corner, step in zip(corners, self.row_steps, strict=True)]


@contextmanager
def _kernel(module: ir.Module, index_dtype: str) -> Iterator[tuple[Code, _Lookup, Value, Value]]:
    with vectors.kernel(module) as (code, (args, part, parts)):
        yield code, _Lookup(code, args, index_dtype), part, parts


def _visit(code: Code, how: str, dtypes: Sequence[str], listed: Value, indexed: Value, lanes: int = 1) -> None:
    if how == "check":
        return
    if how == "gather":
        code.store(listed, code.load(indexed, dtypes[1], lanes))
        return
    value = code.load(listed, dtypes[0], lanes)
    if how != "set":
        old, wide = code.load(indexed, dtypes[1], lanes), widened(dtypes[1])
        result = scalar.FUNCTIONS[how](old.to(wide), value.to(wide))
        if is_half(dtypes[1]) and how in ("maximum", "minimum"):  # which is one of the two, and needs no rounding
            value = emit.select(result.bits("uint32") == old.to(wide).bits("uint32"), old, value)
        else:
            value = result.to(dtypes[1])
    code.store(indexed, value)


def build_elements(how: str, listed_dtype: str, indexed_dtype: str, index_dtype: str) -> ir.Module:
    """With scalar loads, which the processor's own gathers do not beat.

    Scattered reads of a row give the processor nothing to foresee, so the next row is fetched meanwhile.
    """
    module, dtypes, items = ir.Module(), (listed_dtype, indexed_dtype), (ITEMSIZE[listed_dtype], ITEMSIZE[index_dtype])
    with _kernel(module, index_dtype) as (code, lookup, part, parts):
        job, (listed_step, indexed_step, index_step) = lookup.job, lookup.column_steps
        is_dense = (listed_step == items[0]) & (index_step == items[1]) & (indexed_step == 0)
        row_bytes = emit.select(job.limit * job.jump < 2 * _LINE // _RUN * lookup.width, job.limit * job.jump, 0)
        with code.loop(job.tasks * part // parts, job.tasks * (part + 1) // parts) as task:
            corners, top, bottom, columns = lookup.tile(task)
            in_runs = emit.select(is_dense, columns & -_RUN, 0)
            with code.loop(top, bottom) as row:
                listed, indexed, index = lookup.in_row(corners, row)
                with code.loop(0, in_runs, _RUN) as first:
                    code.prefetch(indexed + lookup.row_steps[1] + emit.least(first * (_LINE // _RUN), row_bytes))
                    for column in (first + lane for lane in range(_RUN)):
                        target = indexed + lookup.place(index + column * items[1]) * job.jump
                        _visit(code, how, dtypes, listed + column * items[0], target)
                with code.either(index_step == 0) as (by_one_index, by_their_own):
                    with by_one_index:
                        line = indexed + lookup.place(index) * job.jump
                        with code.loop(0, columns) as column:
                            _visit(code, how, dtypes, listed + column * listed_step, line + column * indexed_step)
                    with by_their_own, code.loop(in_runs, columns) as column:
                        target = indexed + column * indexed_step + lookup.place(index + column * index_step) * job.jump
                        _visit(code, how, dtypes, listed + column * listed_step, target)
    return module


def _visit_row(code: Code, how: str, dtypes: Sequence[str], listed: Value, indexed: Value, columns: Value) -> None:
    items = [ITEMSIZE[dtype] for dtype in dtypes]
    if how in ("gather", "set"):
        copy_bytes(code, *((listed, indexed) if how == "gather" else (indexed, listed)), columns * items[0])
        return
    done = code.value(0)
    for lanes in sorted({target.host().vector_bytes // max(items[1], 4), 4, 1}, reverse=True):
        with code.loop(done, columns & -lanes, lanes) as column:
            _visit(code, how, dtypes, listed + column * items[0], indexed + column * items[1], lanes)
        done = columns & -lanes


def _prefetch_row(code: Code, address: Value, size: Value) -> None:
    """Its first lines. The processor finds the rest by itself."""
    with code.loop(0, emit.least(size, _AHEAD_BYTES), _LINE) as offset:
        code.prefetch(address + offset, level=2)


def build_rows(how: str, listed_dtype: str, indexed_dtype: str, index_dtype: str) -> ir.Module:
    """Each owner reads all the indices, and lists the rows whose places are its own, with no branch to mispredict."""
    module, dtypes = ir.Module(), (listed_dtype, indexed_dtype)
    with _kernel(module, index_dtype) as (code, lookup, part, parts):
        job, pairs = lookup.job, code.stack(2 * (_BATCH + 1))
        owners, shares = job.extra, job.tasks * job.extra
        with code.loop(shares * part // parts, shares * (part + 1) // parts) as share:
            (corners, top, bottom, columns), owner = lookup.tile(share // owners), share % owners
            is_light = (owners == 1) & (columns * ITEMSIZE[indexed_dtype] < _LINE)  # so that a list would not pay
            with code.when(is_light), code.loop(top, bottom) as row:
                listed, indexed, index = lookup.in_row(corners, row)
                _visit_row(code, how, dtypes, listed, indexed + lookup.place(index) * job.jump, columns)
            with code.when(~is_light), code.loop(top, bottom, _BATCH) as first:
                count = code.variable(0)
                with code.loop(first, emit.least(first + _BATCH, bottom)) as row:
                    listed, indexed, index = lookup.in_row(corners, row)
                    place = lookup.place(index)
                    code.store(pairs + count.value * 16, listed)
                    code.store(pairs + count.value * 16 + 8, indexed + place * job.jump)
                    # A hash, since the common places of a vocabulary lie together.
                    scrambled = ((place >> 2) * 0x9E3779B1) & 0xFFFFFFFF
                    count.value += ((scrambled * owners) >> 32 == owner).to("int64")
                with code.loop(0, count.value) as number:
                    later = code.load(pairs + emit.least(number + _AHEAD, count.value - 1) * 16 + 8)
                    _prefetch_row(code, later, columns * ITEMSIZE[indexed_dtype])
                    listed, indexed = code.words(pairs + number * 16, 2)
                    _visit_row(code, how, dtypes, listed, indexed, columns)
    return module


def build_links(index_dtype: str) -> ir.Module:
    """For each row, the next that goes to its place, or -1. After those, the first row of each place."""
    module = ir.Module()
    with _kernel(module, index_dtype) as (code, lookup, _, _):
        job, rows = lookup.job, lookup.height

        def head_of(row: Value) -> Value:
            return job.extra + (rows + lookup.place(job.indices + row * lookup.row_steps[2])) * 8

        with code.loop(0, rows) as row:
            code.store(head_of(row), -1)
        with code.loop(0, rows) as count:
            row = rows - 1 - count
            head = head_of(row)
            code.store(job.extra + row * 8, code.load(head))
            code.store(head, row)
    return module


def in_blocks(code: Code, width: Value, lanes: int, body: Callable[[list[Value], Value | None], None]) -> None:
    """Emit `body(columns, mask)` for a few vectors of a row at a time, and then for each that is left."""
    block = _VECTORS_AT_ONCE * lanes
    with code.loop(0, width & -block, block) as column:
        body([column + offset for offset in range(0, block, lanes)], None)
    code.sweep(width & -block, width, lanes, lambda column, mask: body([column], mask))


def build_chains(how: str, dtype: str, index_dtype: str) -> ir.Module:
    module, item, lanes = ir.Module(), ITEMSIZE[dtype], target.host().vector_bytes // 4
    with _kernel(module, index_dtype) as (code, lookup, part, parts):
        job = lookup.job
        with code.loop(part, job.tasks, parts) as task:  # in turns, since most chains start early
            corners, top, bottom, width = lookup.tile(task)
            with code.loop(top, bottom) as first:
                place = lookup.place(corners[2] + first * lookup.row_steps[2])
                indexed = corners[1] + place * job.jump

                def combine(columns: list[Value], mask: Value | None) -> None:
                    def read(row: Value) -> list[Value]:
                        return [code.load(row + at * item, dtype, lanes, mask).to("float32") for at in columns]

                    totals, row = [*map(code.variable, read(indexed))], code.variable(first)
                    with code.as_long_as(lambda: row.value >= 0):
                        for total, term in zip(totals, read(corners[0] + row.value * lookup.row_steps[0]), strict=True):
                            total.value = scalar.FUNCTIONS[how](total.value, term)
                        row.value = code.load(job.extra + row.value * 8)
                    for total, at in zip(totals, columns, strict=True):
                        code.store(indexed + at * item, total.value.to(dtype), mask)

                with code.when(code.load(job.extra + (lookup.height + place) * 8) == first):
                    in_blocks(code, width, lanes, combine)
    return module
