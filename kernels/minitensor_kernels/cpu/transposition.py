"""Copies that change the order of memory, by transposing tiles in registers.

The source is read along the rows' loop, and the result is written along the columns'. A tile is a square, or all of a
few streams that are woven into one or parted from it. The last tile overlaps the one before it, so none needs a mask.
"""

import math

from llvmlite import ir

from minitensor_kernels import emit, layout
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu import operands, target, vectors
from minitensor_kernels.cpu.squares import transposed
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.emit import Code, Value
from minitensor_kernels.expression import Buffer
from minitensor_kernels.operands import Sweep, start_of

_BLOCK_ROWS, _BLOCK_COLUMNS = 256, 64
_LEAST_ELEMENTS = 1024  # below this, the pointwise loop does as well, and needs no more kernels compiled
_MOST_STREAMS, _LEAST_LANES = 4, 4


def _lanes_within(size: int, item: int) -> int:
    return min(1 << (size.bit_length() - 1), target.host().vector_bytes // item)


def _run_within(size: int, item: int) -> int:
    """Of each stream in a tile. It is no shorter than they are many, as that is how a tile tells which way they lie."""
    return max(_lanes_within(size, item), _MOST_STREAMS)


def try_adding(plan: StagedPlan, sweep: Sweep) -> bool:
    """Take over a plain copy if it is a transposition of some size."""
    out, source = sweep.arrays[0], sweep.arrays[-1]
    is_copy = len(sweep.tree.results) == len(sweep.tree.leaves) == 1
    if not (is_copy and isinstance(source, Buffer)) or out.numel < _LEAST_ELEMENTS:
        return False
    item, (*outer, (columns, (out_step, column_step))) = source.itemsize, sweep.loops
    read = next((loop for loop in reversed(outer) if loop[1][1] == item), None)
    if read is None or out_step != item or column_step == item:
        return False
    outer.remove(read)
    rows, (pitch, _) = read
    if columns <= _MOST_STREAMS and pitch == columns * item and rows >= 2 * _LEAST_LANES:
        tile, block = (_run_within(rows, item), columns), (_BLOCK_ROWS * _BLOCK_COLUMNS, columns)
    elif rows <= _MOST_STREAMS and column_step == rows * item and columns >= 2 * _LEAST_LANES:
        tile, block = (rows, _run_within(columns, item)), (rows, _BLOCK_ROWS * _BLOCK_COLUMNS)
    elif column_step and (side := _lanes_within(min(rows, columns), max(item, 4))) >= min(_LEAST_LANES, 16 // item):
        tile, block = (side, side), (_BLOCK_ROWS, _BLOCK_COLUMNS)
    else:
        return False
    tasks = layout.ceil_div(rows, block[0]) * layout.ceil_div(columns, block[1]) * math.prod(size for size, _ in outer)
    arguments = [*map(start_of, sweep.arrays), pitch, column_step, rows, columns, *block, tasks, len(outer)]
    kernel = Kernel("cpu.transposition", "build", (item, *tile))
    plan.add_stage(kernel, arguments + operands.table(outer), out.numel, tasks)
    return True


def _move_tile(
    code: Code, item: int, rows: int, columns: int, out: Value, pitch: Value, source: Value, step: Value
) -> None:
    dtype = f"uint{8 * item}"
    if rows < columns:
        woven = code.load(source, dtype, rows * columns)
        for row in range(rows):
            code.store(out + row * pitch, woven.shuffle(woven, range(row, rows * columns, rows)))
        return
    streams = [code.load(source + column * step, dtype, rows) for column in range(columns)]
    if rows > columns:
        whole = vectors.joined(streams + streams[: columns % 2])
        code.store(out, whole.shuffle(whole, [column * rows + row for row in range(rows) for column in range(columns)]))
        return
    for row, value in enumerate(transposed([x.to(f"uint{8 * max(item, 4)}") for x in streams])):
        code.store(out + row * pitch, value.to(dtype))


def build(item: int, tile_rows: int, tile_columns: int) -> ir.Module:
    module = ir.Module()
    with vectors.kernel(module) as (code, (args, part, parts)):
        out, source, pitch, step, rows, columns, block_rows, block_columns, tasks, outer_count = code.words(args, 10)
        down, across = (rows + block_rows - 1) // block_rows, (columns + block_columns - 1) // block_columns
        blocks = down * across
        with code.loop(tasks * part // parts, tasks * (part + 1) // parts) as task:
            written, read = operands.locate(code, [out, source], args + 8 * 10, outer_count, task // blocks)
            top, left = task % blocks // across * block_rows, task % blocks % across * block_columns
            bottom, right = emit.least(top + block_rows, rows), emit.least(left + block_columns, columns)
            with code.loop(top, bottom, tile_rows) as row, code.loop(left, right, tile_columns) as column:
                row, column = emit.least(row, rows - tile_rows), emit.least(column, columns - tile_columns)
                corners = written + row * pitch + column * item, read + row * item + column * step
                _move_tile(code, item, tile_rows, tile_columns, corners[0], pitch, corners[1], step)
    return module
