"""Maps that change the order of memory. Rows are consecutive in the source, and columns in the output.

Where both sides have whole vectors, each thread transposes a patch of them in its registers. Otherwise a tile passes
through shared memory, so that reads and writes both coalesce. That takes many times the instructions.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from minitensor_kernels import emit, expression
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, Divisor, locate, nest
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Instruction
from minitensor_kernels.layout import ceil_div
from minitensor_kernels.operands import Loop, Sweep, as_transposition, start_of

_MOST_LANES, _FEW_COLUMNS = 8, 4
_PATCHES_ACROSS = 8  # in a block, so that a warp writes whole lines of the cache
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
    loops = as_transposition(sweep)
    if loops is None or any(name not in ("leaf", "cast") for name, *_ in sweep.tree.instructions):
        return False
    return _add_patches(plan, sweep, *loops) or _add_tiles(plan, sweep, *loops)


def _lanes(x: Any, length: int, other_steps: Iterable[int]) -> int:
    lanes = min(ACCESS_BYTES // x.itemsize, _MOST_LANES)
    size = lanes * x.itemsize
    is_whole = length % lanes == 0 and x.address.is_multiple_of(size) and not any(step % size for step in other_steps)
    return lanes if is_whole else 1


def _in_groups(loop: Loop, unit: int, most: int) -> tuple[Loop, Loop]:
    """A loop over units, as one over groups of them and one within a group."""
    count, steps = loop[0] // unit, [step * unit for step in loop[1]]
    size = math.gcd(count, most)
    return (count // size, tuple(step * size for step in steps)), (size, tuple(steps))


def _add_patches(plan: GridPlan, sweep: Sweep, outer: Sequence[Loop], rows: Loop, columns: Loop) -> bool:
    """With very few columns, as of an image's channels, a patch is one row, and moves element by element."""
    out, source = sweep.arrays
    height = _lanes(source, rows[0], (steps[1] for _, steps in [*outer, columns]))
    width = _lanes(out, columns[0], (steps[0] for _, steps in [*outer, rows]))
    if 1 in (height, width):
        height, width = 1, columns[0]
    count = out.numel // (height * width)
    if (height == 1 and width > _FEW_COLUMNS) or count > INDEX_LIMIT - THREADS:
        return False
    down, across = _in_groups(rows, height, THREADS // _PATCHES_ACROSS), _in_groups(columns, width, _PATCHES_ACROSS)
    named = {"count": count, "starts": [*map(start_of, sweep.arrays)], "steps": [rows[1][0], columns[1][1]]}
    named["loops"] = nest([*outer, down[0], across[0], down[1], across[1]], 2)
    variant = sweep.tree.instructions, source.dtype, out.dtype, height, width
    plan.add_grid(Kernel("cuda.transposition", "build_patches", variant), ceil_div(count, THREADS), named)
    return True


def build_patches(
    thread: Thread, a: Any, instructions: Sequence[Instruction], source_dtype: str, dtype: str, height: int, width: int
) -> None:
    index, (pitch, column_step) = thread.block * THREADS + thread.index, a.steps
    with thread.when(index < a.count.to("int32")):
        out, source = locate(a.starts, a.loops, index)
        columns = [thread.load(source + column_step * at, source_dtype, height) for at in range(width)]
        each = thread.lane_numbers(width) * ITEMSIZE[dtype] if height == 1 else 0
        for at, row in enumerate(zip(*map(thread.lanes_of, columns), strict=True)):
            thread.store(out + pitch * at + each, expression.evaluate(instructions, [thread.vector(row)], [])[-1])


def _add_tiles(plan: GridPlan, sweep: Sweep, outer: Sequence[Loop], down: Loop, across: Loop) -> bool:
    (out, source), (rows, (pitch, _)), (columns, (_, column_step)) = sweep.arrays, down, across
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
