"""The two routines under every matrix product and convolution: the register-tiled micro-kernel, and the packer.

They alone know the dtype and the instruction set. The loop nests call them by address and count in bytes.
"""

import contextlib
from collections.abc import Callable, Sequence

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cpu import pair_product, target
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.squares import transposed
from minitensor_kernels.dtypes import ITEMSIZE, widened
from minitensor_kernels.emit import Code, Value, Variable
from minitensor_kernels.layout import ceil_div

ROWS = 6
CACHE_LINE = 64
PREFETCH_BYTES = 4 * CACHE_LINE  # for each entry of a prefetch list
_SHORT_ROWS = 4  # of a last tile that needs no more. Fewer would leave the multipliers waiting on their own sums
_PRODUCTS_PER_TURN = 96  # of vectors, between prefetches. Lines that are asked for any faster queue up, and stall them
_FRACTION_BITS = 16  # of a place in the prefetch list


def tile_shape(dtype: str) -> tuple[int, int]:
    """Lanes in a vector, and vectors across a tile: the sums take three quarters of the registers."""
    return target.host().vector_bytes // ITEMSIZE[dtype], target.host().vector_registers // 8


def panel_width(dtype: str) -> int:
    lanes, vectors = tile_shape(dtype)
    return lanes * vectors


def _measure(column: Sequence[Variable], rows: Value, cells: Sequence[Value], fresh: Value, mask: Value | None) -> None:
    """Add one vector's width of a tile to its three cells of a `Moments` table."""
    code, top = rows.code, column[0].value
    zero = code.value(0, top.dtype).splat(top.lanes)
    first, total, squares = moments = [code.variable(initial) for initial in (top, zero, zero)]
    with code.when(fresh == 0):
        for moment, cell in zip(moments, cells, strict=True):
            moment.value = code.load(cell, top.dtype, top.lanes, mask)
    # The tile is summed on its own first, so that the long sums round once for each tile.
    tile_total, tile_squares = code.variable(zero), code.variable(zero)
    for r, result in enumerate(column):
        with code.when(rows > r):
            deviation = result.value - first.value
            tile_total.value += deviation
            tile_squares.value = code.intrinsic("fmuladd", deviation, deviation, tile_squares.value)
    updated = first.value, total.value + tile_total.value, squares.value + tile_squares.value
    for cell, value in zip(cells, updated, strict=True):
        code.store(cell, value, mask)


class _Prefetcher:
    """A table of addresses to prefetch, spread evenly over some turns. Those beyond one for each turn are dropped."""

    def __init__(self, table: Value, count: Value, turns: Value) -> None:
        self._table, self._place = table, table.code.variable(0)
        self._pace = emit.least((count << _FRACTION_BITS) // emit.greatest(turns, 1), 1 << _FRACTION_BITS)

    def take_turn(self) -> None:
        """Asking for the same lines again is cheaper than a branch."""
        code = self._table.code
        address = code.load(self._table + (self._place.value >> _FRACTION_BITS) * 8)
        self._place.value += self._pace
        for offset in range(0, PREFETCH_BYTES, CACHE_LINE):
            code.prefetch(address + offset, level=2)


class _TileBelow:
    """Prefetches the outputs and residuals of the next tile, two lines in each turn."""

    def __init__(self, outputs: Value, left: Value, row_bytes: int, to_residual: Value | None) -> None:
        code = outputs.code
        self._outputs, self._to_residual, self._row_lines = outputs, to_residual, ceil_div(row_bytes, CACHE_LINE)
        self._distance, self._asked = (code.load(outputs + 8) - code.load(outputs)) * ROWS + left, code.variable(0)

    def take_turn(self) -> None:
        code, asked, row_lines = self._outputs.code, self._asked, self._row_lines
        with code.when(asked.value < ROWS * row_lines):
            for line in (asked.value, asked.value + 1):
                row = code.load(self._outputs + line // row_lines * 8)
                output = row + self._distance + line % row_lines * CACHE_LINE
                code.prefetch(output, write=True)
                if self._to_residual is not None:
                    code.prefetch(output + self._to_residual, level=2)
            asked.value += 2


def _for_each_step(code: Code, turn: int, item: int, step: Callable[[Value | int], None]) -> None:
    """Unrolled on x86 alone. For NEON, LLVM would hoist the loads of later steps until the sums spill."""
    if target.host().is_x86:
        for offset in range(0, turn, item):
            step(offset)
    else:
        with code.loop(0, turn, item) as counter:
            step(counter)


def build_multiply(
    factors: str, result: str, adds_residual: bool = False, relu: bool = False, measures: bool = False
) -> ir.Module:
    """multiply(sources, taps, depth, panels, outputs, rows, columns, addends, prefetches, prefetch_count, *epilogue)

    For r < rows and c < columns,

        outputs[r][c] = addends[r][c] + sum over t < taps, k < depth of sources[t][r][k] * B[t][k][c]

    `sources`, `outputs` and `addends` are tables of row addresses, so padding, strides, a bias and accumulation cost
    nothing here. `addends` may be null. All ROWS sources must be readable. B is packed as panels, each laid out as
    [taps][depth][panel_width]. A `result` in half precision is summed in float32, which is also the addends' dtype.

    `prefetches` is a table of addresses, valid or not, to prefetch at an even pace. So what the caller reads next
    arrives from memory while the multipliers are busy. The table's first word must be readable.

    The flags are those of an `Epilogue`, which reads four more arguments: the distance from an output to its residual,
    the address of a run's moments, the distance between its three rows, and whether this tile starts the run.
    """
    module, dtype, item, result_item = ir.Module(), widened(result), ITEMSIZE[factors], ITEMSIZE[result]
    lanes, widest = tile_shape(dtype)
    width, turn = lanes * widest, _PRODUCTS_PER_TURN // (ROWS * widest) * item
    with emit.function(module, ENTRY, 14) as (code, parameters):
        sources, taps, depth, panels, outputs, rows, columns, addends, prefetches, prefetch_count = parameters[:10]
        to_residual, moments, moments_pitch, fresh = parameters[10:]
        turns = (columns + (width - 1)) // width * taps * (depth * item // turn)
        prefetcher = _Prefetcher(prefetches, prefetch_count, turns)

        def accumulate(sums: Sequence[Sequence[Variable]], offsets: Sequence[int], panel: Value, left: Value) -> None:
            line, row_bytes = code.variable(panel), len(offsets) * lanes * result_item
            below = _TileBelow(outputs, left * result_item, row_bytes, to_residual if adds_residual else None)

            def step(starts: Sequence[Value], k: Value) -> None:
                weights = [code.load(line.value + offset, factors, lanes) for offset in offsets]
                for start, totals in zip(starts, sums, strict=True):
                    factor = code.load(start + k, factors).splat(lanes)
                    for weight, total in zip(weights, totals, strict=True):
                        total.value = pair_product.add_product(factor, weight, total.value)
                line.value += width * item

            with code.loop(0, taps) as tap:
                starts, in_turns = code.words(sources + tap * (8 * ROWS), len(sums)), depth * item & -turn
                with code.loop(0, in_turns, turn) as k:
                    prefetcher.take_turn()
                    below.take_turn()  # before the steps, or LLVM would sink them below its branch, and spill
                    _for_each_step(code, turn, item, lambda offset: step(starts, k + offset))
                with code.loop(in_turns, depth * item, item) as k:
                    step(starts, k)

        def run_tile(left: Value, height: int, vectors: int, mask: Value | None) -> None:
            offsets = [vector * lanes * item for vector in range(vectors)]
            sums = [[code.variable(code.value(0, dtype).splat(lanes)) for _ in offsets] for _ in range(height)]
            accumulate(sums, offsets, panels + left * item * taps * depth, left)
            masks = [None] * (vectors - 1) + [mask]
            for r, totals in enumerate(sums):
                with code.when(rows > r):
                    with code.when(addends != 0):
                        addend = code.load(addends + 8 * r) + left * item
                        for offset, total, part in zip(offsets, totals, masks, strict=True):
                            total.value += code.load(addend + offset, dtype, lanes, part)
                    start = code.load(outputs + 8 * r) + left * result_item
                    for vector, (total, part) in enumerate(zip(totals, masks, strict=True)):
                        output = start + vector * lanes * result_item
                        residual = code.load(output + to_residual, result, lanes, part) if adds_residual else None
                        code.store(output, value := pair_product.stored(total.value, residual, relu, result), part)
                        total.value = value.to(dtype)
            if measures:
                for offset, column, part in zip(offsets, zip(*sums, strict=True), masks, strict=True):
                    cells = [moments + moments_pitch * row + left * item + offset for row in range(3)]
                    _measure(column, rows, cells, fresh, part)

        ragged = columns % width
        whole = columns - ragged
        with code.either(rows > _SHORT_ROWS) as branches:
            for branch, height in zip(branches, (ROWS, _SHORT_ROWS), strict=True):
                with branch, code.loop(0, whole, width) as left:
                    run_tile(left, height, widest, None)
        for vectors in range(1, widest + 1):
            with code.when((ragged + (lanes - 1)) // lanes == vectors):
                run_tile(whole, ROWS, vectors, code.first_lanes(ragged - (vectors - 1) * lanes, lanes))
    return module


def _read(dtype: str, address: Value, mask: Value | None, step: Value | None) -> Value:
    """A vector of a line. Given the `step` between lines, it is woven from this line's halves and those midway."""
    code, (lanes, _) = address.code, tile_shape(dtype)
    if step is None:
        return code.load(address, dtype, lanes, mask)
    return pair_product.pair_of(*(code.load(at, "uint16", lanes, mask) for at in (address, address + (step >> 1))))


def _pack_rows(code: Code, dtype: str, parameters: list[Value], weaves: bool) -> None:
    destination, pitch, source, row_step, _, rows, columns = parameters
    item, (lanes, _) = ITEMSIZE[dtype], tile_shape(dtype)
    with code.loop(0, rows) as row:

        def copy(column: Value, mask: Value | None) -> None:
            vector = _read(
                dtype, source + row * row_step + column * (item >> weaves), mask, row_step if weaves else None
            )
            code.store(destination + row * pitch + column * item, vector, mask)

        code.sweep(code.value(0), columns, lanes, copy)


def _pack_transposing(code: Code, dtype: str, parameters: list[Value], weaves: bool) -> None:
    destination, pitch, source, _, column_step, rows, columns = parameters
    item, (lanes, _) = ITEMSIZE[dtype], tile_shape(dtype)

    def transpose_columns(left: Value, column_mask: Value | None) -> None:
        # Past the last column, read that one again: the stores leave those lanes out.
        last = emit.least(columns - left - 1, lanes - 1)
        steps = [column_step * (lane if column_mask is None else emit.least(last, lane)) for lane in range(lanes)]

        def transpose_square(top: Value, row_mask: Value | None) -> None:
            corner = source + left * column_step + top * (item >> weaves)
            square = [_read(dtype, corner + x, row_mask, column_step if weaves else None) for x in steps]
            for r, vector in enumerate(transposed(square)):
                with contextlib.nullcontext() if row_mask is None else code.when(rows - top > r):
                    code.store(destination + (top + r) * pitch + left * item, vector, column_mask)

        code.sweep(code.value(0), rows, lanes, transpose_square)

    code.sweep(code.value(0), columns, lanes, transpose_columns)  # AMD's masked stores of AVX2 are very slow


def build_pack(dtype: str) -> ir.Module:
    """pack(destination, pitch, source, row_step, column_step, rows, columns) copies a matrix into consecutive rows.

    A step of half a pair says that the pairs are yet to be made: each second half lies half of the other step away.
    """
    module, item = ir.Module(), ITEMSIZE[dtype]
    with emit.function(module, ENTRY, 7) as (code, parameters), contextlib.ExitStack() as failing_that:
        destination, pitch, source, row_step, column_step, rows, columns = parameters
        for weaves in (False, True) if dtype == pair_product.PAIR else (False,):
            for step, pack in (column_step, _pack_rows), (row_step, _pack_transposing):
                then, otherwise = failing_that.enter_context(code.either(step == item >> weaves))
                with then:
                    pack(code, dtype, parameters, weaves)
                failing_that.enter_context(otherwise)
        with code.loop(0, rows) as row, code.loop(0, columns) as column:
            element = code.load(source + row * row_step + column * column_step, dtype)
            code.store(destination + row * pitch + column * item, element)
    return module
