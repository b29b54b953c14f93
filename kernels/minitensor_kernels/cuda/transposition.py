"""Maps that change the order of memory. A tile passes through shared memory, so that reads and writes both coalesce."""

import math
from collections.abc import Sequence
from typing import Any

from minitensor_kernels import expression
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, Divisor, locate, nest
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import WARP, Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.expression import Instruction
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.operands import Sweep, as_transposition, start_of

_TILE = WARP
_PITCH = _TILE + 1  # so that a column of the tile lies in 32 different banks


def _cell_bytes(dtype: str) -> int:
    return max(ITEMSIZE[dtype], 4)


def try_adding(plan: GridPlan, sweep: Sweep) -> bool:
    """Take over a copy or a cast if it is a transposition."""
    loops, (out, source) = as_transposition(sweep), (sweep.arrays[0], sweep.arrays[-1])
    if loops is None or any(name not in ("leaf", "cast") for name, *_ in sweep.tree.instructions):
        return False
    outer, (rows, (pitch, _)), (columns, (_, column_step)) = loops
    tiles = ceil_div(rows, _TILE), ceil_div(columns, _TILE)
    blocks = math.prod(tiles) * math.prod(size for size, _ in outer)
    if max(blocks, rows, columns) >= INDEX_LIMIT - _TILE:
        return False
    named = {"starts": [*map(start_of, sweep.arrays)], "outer": nest(outer, 2), "tiles": [*map(Divisor, tiles)]}
    named |= {"sizes": [rows, columns], "steps": [pitch, column_step]}
    kernel = Kernel("cuda.transposition", "build", (sweep.tree.instructions, source.dtype, out.dtype))
    plan.add_grid(kernel, blocks, named, shared_bytes=_TILE * _PITCH * _cell_bytes(out.dtype))
    return True


def build(thread: Thread, a: Any, instructions: Sequence[Instruction], source_dtype: str, dtype: str) -> None:
    """Rows are consecutive in the source, and columns in the output."""
    rest, tile_column = a.tiles[1].split(thread.block)
    matrix, tile_row = a.tiles[0].split(rest)
    (out, source), (pitch, column_step) = locate(a.starts, a.outer, matrix), a.steps
    for writing in (False, True):
        for offset in range(0, _TILE, THREADS // WARP):
            down, across = (thread.warp + offset, thread.lane) if writing else (thread.lane, thread.warp + offset)
            row, column = tile_row * _TILE + down, tile_column * _TILE + across
            cell = thread.shared_memory() + (down * _PITCH + across) * _cell_bytes(dtype)
            with thread.when((row < a.sizes[0].to("int32")) & (column < a.sizes[1].to("int32"))):
                row, column = row.to("int64"), column.to("int64")
                if writing:
                    thread.store(out + row * pitch + column * ITEMSIZE[dtype], thread.load(cell, dtype))
                else:
                    element = thread.load(source + row * ITEMSIZE[source_dtype] + column * column_step, source_dtype)
                    thread.store(cell, expression.evaluate(instructions, [element], [])[-1])
        if not writing:
            thread.barrier()
