"""Maps that change the order of memory. A tile passes through shared memory, so that reads and writes both coalesce."""

import math
from collections.abc import Sequence
from typing import Any

from minitensor_kernels import emit, expression
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, Divisor, locate, nest
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Instruction
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.operands import Sweep, as_transposition, start_of

_TILE_BITS, _WARP_BITS = 10, 5  # a tile has 1,024 elements, in whatever shape wastes the fewest
_TILE = 1 << _TILE_BITS


def _cell_bytes(dtype: str) -> int:
    return max(ITEMSIZE[dtype], 4)


def _column_bits(rows: int, columns: int) -> int:
    """A square, unless there are few columns, as of an image's channels, or few rows, as of a filter's taps."""
    if columns < rows:
        return min((columns - 1).bit_length(), _WARP_BITS)
    return _TILE_BITS - min((rows - 1).bit_length(), _WARP_BITS)


def try_adding(plan: GridPlan, sweep: Sweep) -> bool:
    """Take over a copy or a cast if it is a transposition."""
    loops, (out, source) = as_transposition(sweep), (sweep.arrays[0], sweep.arrays[-1])
    if loops is None or any(name not in ("leaf", "cast") for name, *_ in sweep.tree.instructions):
        return False
    outer, (rows, (pitch, _)), (columns, (_, column_step)) = loops
    column_bits = _column_bits(rows, columns)
    tiles = ceil_div(rows, _TILE >> column_bits), ceil_div(columns, 1 << column_bits)
    blocks = math.prod(tiles) * math.prod(size for size, _ in outer)
    if max(blocks, rows, columns) >= INDEX_LIMIT - _TILE:
        return False
    named = {"starts": [*map(start_of, sweep.arrays)], "outer": nest(outer, 2), "tiles": [*map(Divisor, tiles)]}
    named |= {"sizes": [rows, columns], "steps": [pitch, column_step], "column_bits": column_bits}
    kernel = Kernel("cuda.transposition", "build", (sweep.tree.instructions, source.dtype, out.dtype))
    plan.add_grid(kernel, blocks, named, shared_bytes=_TILE * _cell_bytes(out.dtype))
    return True


def build(thread: Thread, a: Any, instructions: Sequence[Instruction], source_dtype: str, dtype: str) -> None:
    """Rows are consecutive in the source, and columns in the output."""
    rest, tile_column = a.tiles[1].split(thread.block)
    matrix, tile_row = a.tiles[0].split(rest)
    (out, source), (pitch, column_step) = locate(a.starts, a.outer, matrix), a.steps
    (rows, columns), column_bits = (size.to("int32") for size in a.sizes), a.column_bits.to("int32")
    row_bits, places = _TILE_BITS - column_bits, [thread.index + more for more in range(0, _TILE, THREADS)]
    top, left = tile_row << row_bits, tile_column << column_bits

    def split(place: Value, bits: Value) -> tuple[Value, Value]:
        return place >> bits, place - (place >> bits << bits)

    def cell(place: Value) -> Value:
        """Whatever the tile's shape, this swizzle has a warp use all banks, going down as well as across."""
        return thread.shared_memory() + (place ^ (place >> _WARP_BITS)) * _cell_bytes(dtype)

    # Past the edge, the last row or column stands in. So the loads need no branches, and overlap in time.
    loaded = []
    for across, down in (split(place, row_bits) for place in places):
        row, column = emit.least(top + down, rows - 1).to("int64"), emit.least(left + across, columns - 1).to("int64")
        element = thread.load(source + row * ITEMSIZE[source_dtype] + column * column_step, source_dtype)
        loaded.append((cell((down << column_bits) + across), element))
    for address, element in loaded:
        thread.store(address, expression.evaluate(instructions, [element], [])[-1])
    thread.barrier()
    for place in places:
        down, across = split(place, column_bits)
        with thread.when((top + down < rows) & (left + across < columns)):
            address = out + (top + down).to("int64") * pitch + (left + across).to("int64") * ITEMSIZE[dtype]
            thread.store(address, thread.load(cell(place), dtype))
