"""From a rounded tile in shared memory, through any expression, to the outputs and to sums of the columns.

The warps take one strip of columns at a time. A thread keeps its columns and goes down the rows, so it loads what all
rows share only once. Each tile's sums go to a row of a table, in an order that no other block has a part in.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from minitensor_kernels import emit, expression, layout
from minitensor_kernels.cuda import hopper, maths
from minitensor_kernels.cuda.arguments import locate, nest
from minitensor_kernels.cuda.hopper import LINE_BYTES, STRIP
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, WARP, Thread
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value, Variable
from minitensor_kernels.expression import Buffer, Expr, Instruction, Strided
from minitensor_kernels.operands import Access, Line, accesses, start_of, steps_of

MOST_TERMS = 4
_LANES = ACCESS_BYTES // 2
_REGISTERS_FOR_LOADS, _MOST_ROWS_AT_ONCE = 48, 8
_BARRIER = 1


class Recipe(NamedTuple):
    """An epilogue, as part of a kernel's key. Its arrays are the outputs, and then the leaves."""

    instructions: Sequence[Instruction]
    results: Sequence[int]  # one for each output, and then the terms
    kinds: Sequence[Access]
    sources: Sequence[str]  # of each array: "output", "product", "each row", or "once" if all rows share it
    widths: Sequence[int]  # how many columns a thread takes at once: in whole strips, and in what is left
    measures: bool  # the product's `Moments`, in place of terms

    @property
    def table_rows(self) -> int:
        return 3 if self.measures else len(self.results) - self.sources.count("output")


def describe(
    product: Buffer, shape: Sequence[int], stores: Mapping[Buffer, Expr], terms: Sequence[Expr], measures: bool
) -> tuple[Recipe, dict[str, Any]]:
    """The recipe and its arguments, for arrays of the shape [..., columns]. The leaf `product` stands for the tile."""
    outputs, tree = list(stores), expression.lower([*stores.values(), *terms], narrow=True)
    arrays: list[Strided] = [*outputs, *(leaf.expand(shape) for leaf in tree.leaves)]
    steps = [*map(steps_of, arrays)]
    loops, across = layout.coalesce(shape, steps, range(len(shape) - 1)), tuple(step[-1] for step in steps)
    sources = ["output"] * len(outputs)
    for leaf, step in zip(tree.leaves, steps[len(outputs) :], strict=True):
        sources.append("product" if leaf is product else "each row" if any(step[:-1]) else "once")
    kinds = accesses(arrays, across)
    is_aligned = all(
        x.address.is_multiple_of(ACCESS_BYTES) and not any(step[place] % ACCESS_BYTES for _, step in loops)
        for place, x in enumerate(arrays)
        if isinstance(x, Buffer) and kinds[place][0] == "consecutive"
    )
    widths = (1,) if not is_aligned else (_LANES, 1) if shape[-1] % _LANES else (_LANES,)
    named = {"numbers": tree.numbers, "starts": [*map(start_of, arrays)], "steps": across}
    named |= {"loops": nest(loops, len(arrays)), "columns": shape[-1]}
    return Recipe(tree.instructions, tree.results, kinds, tuple(sources), widths, measures), named


class Staging(NamedTuple):
    """Where in shared memory a tile waits, in swizzled strips, and which warps finish it. Their sums lie after it."""

    start: int
    rows: int
    columns: int
    first_warp: int
    warps: int
    terms: int

    @property
    def sums_start(self) -> int:
        return self.start + self.rows * self.columns * 2

    @property
    def end(self) -> int:
        return self.sums_start + self.warps * self.terms * self.columns * 4

    def chunk(self, thread: Thread, row: Value, column: Value) -> Value:
        """The address of the 16 bytes that hold an element."""
        strip = (column >> (STRIP.bit_length() - 1)) * (self.rows * LINE_BYTES) + self.start
        return hopper.swizzled(thread.shared_memory() + strip, row, (column >> 3) & 7)


class _Tile(NamedTuple):
    first_row: Value  # among those of all batches
    rows: Value
    left: Value
    columns: Value


class TileEpilogue:
    def __init__(self, thread: Thread, a: Any, staging: Staging, dtype: str, recipe: Recipe) -> None:
        self._thread, self._a, self._staging, self._dtype, self._recipe = thread, a, staging, dtype, recipe
        self._index, self._threads = thread.index - staging.first_warp * WARP, staging.warps * WARP

    def _columns_from(self, left: Value) -> Value:
        return emit.least(self._a.columns.to("int32") - left, self._staging.columns)

    def sweep(self, batch: Value, top: Value, left: Value) -> None:
        rows, widths = self._a.rows.to("int32"), self._recipe.widths
        tile = _Tile(batch * rows + top, emit.least(rows - top, self._staging.rows), left, self._columns_from(left))
        bounds = [left * 0, *[tile.columns & -STRIP] * (len(widths) - 1), tile.columns]
        for lanes, start, stop in zip(widths, bounds, bounds[1:], strict=False):
            with self._thread.loop(start, stop, min(lanes * WARP, STRIP)) as first:
                self._sweep_strip(tile, first, lanes)

    def _rows_at_once(self, lanes: int) -> int:
        """No load can pass a store, so a thread loads for as many rows as its registers hold before it stores any."""
        recipe = self._recipe
        held = zip(recipe.kinds, recipe.sources, strict=True)
        words = sum(math.ceil(ITEMSIZE[dtype] * lanes / 4) for (_, dtype), x in held if x in ("product", "each row"))
        return min(max(_REGISTERS_FOR_LOADS // max(words, 1), 1), _MOST_ROWS_AT_ONCE)

    def _sweep_strip(self, tile: _Tile, first: Value, lanes: int) -> None:
        thread, a, recipe = self._thread, self._a, self._recipe
        across = min(STRIP // lanes, WARP)  # threads in a row
        own_row, leap = self._index >> (across.bit_length() - 1), self._threads // across
        column, at_once = first + (self._index & (across - 1)) * lanes, self._rows_at_once(lanes)
        passes = layout.ceil_div(self._staging.rows, leap)
        at_once = layout.ceil_div(passes, layout.ceil_div(passes, at_once))
        # Past the edge, the last row or columns stand in. So the loads need no branches, and overlap in time.
        index = (tile.left + emit.least(column, tile.columns - lanes)).to("int64")

        def lines(row: Value) -> list[Line]:
            places = locate(a.starts, a.loops, tile.first_row + emit.least(row, tile.rows - 1))
            return [Line(*operand, lanes) for operand in zip(recipe.kinds, places, a.steps, strict=True)]

        def read(row: Value, source: str) -> dict[int, Value]:
            found = enumerate(zip(lines(row), recipe.sources, strict=True))
            return {place: line.read(index, None) for place, (line, its) in found if its == source}

        shared = read(own_row * 0, "once")
        pivot = self._product(own_row * 0, column, lanes).to("float32") if recipe.measures else None
        zero = thread.value(0, "float32").splat(lanes)
        totals = [thread.variable(zero) for _ in range(recipe.table_rows - recipe.measures)]
        with thread.loop(0, tile.rows, leap * at_once) as top:
            rows = [top + own_row + leap * more for more in range(at_once)]
            loaded = [(row, self._product(row, column, lanes), read(row, "each row") | shared) for row in rows]
            for row, product, leaves in loaded:
                with thread.when((row < tile.rows) & (column < tile.columns)):
                    terms = self._write(lines(row), index, product, leaves)
                    if pivot is not None:
                        deviation = product.to("float32") - pivot
                        totals[0].value += deviation
                        totals[1].value = thread.intrinsic("fma", deviation, deviation, totals[1].value)
                    for total, term in zip(totals, terms, strict=False):
                        total.value += term
        self._leave_sums(totals, pivot, column, across)

    def _product(self, row: Value, column: Value, lanes: int) -> Value:
        chunk = self._staging.chunk(self._thread, row & (self._staging.rows - 1), column)
        return self._thread.load(chunk + (column & 7) * 2 if lanes == 1 else chunk, self._dtype, lanes)

    def _write(self, lines: Sequence[Line], index: Value, product: Value, leaves: dict[int, Value]) -> list[Value]:
        """Returns the terms."""
        recipe, count = self._recipe, self._recipe.sources.count("output")
        given = [leaves.get(place, product) for place in range(count, len(lines))]
        values = maths.evaluate(recipe.instructions, given, self._a.numbers)
        assert not self._thread.faults, "an op that can meet a bad operand is never fused"
        for line, result in zip(lines[:count], recipe.results, strict=False):
            line.write(index, values[result], None)
        return [values[result] for result in recipe.results[count:]]

    def _cell(self, warp: Value | int, term: int, column: Value) -> Value:
        column ^= (column >> 4) & 2  # which spreads a half warp's pairs over all banks
        staging, line = self._staging, warp * self._staging.terms + term
        return self._thread.shared_memory() + staging.sums_start + (column + line * staging.columns) * 4

    def _leave_sums(self, totals: Sequence[Variable], pivot: Value | None, column: Value, across: int) -> None:
        """Add up a warp's rows. In each exchange a lane hands over half of its columns, and keeps the others."""
        thread, warp = self._thread, self._index >> 5
        for term, total in enumerate([*([] if pivot is None else [pivot]), *(total.value for total in totals)]):
            values, place, distance = thread.lanes_of(total), column, across
            while distance < WARP:
                half, is_upper = len(values) // 2, (thread.lane & distance) != 0
                pairs = [*zip(values[:half], values[half:], strict=True)]
                values = [emit.select(is_upper, upper, lower) for lower, upper in pairs]
                if total is not pivot:
                    given = [thread.from_partner(emit.select(is_upper, *pair), distance) for pair in pairs]
                    values = [mine + theirs for mine, theirs in zip(values, given, strict=True)]
                place, distance = place + is_upper.to("int32") * half, 2 * distance
            thread.store(self._cell(warp, term, place), thread.vector(values))

    def store_sums(self, tile_row: Value, left: Value) -> None:
        thread, staging, (address, row_step, term_step) = self._thread, self._staging, self._a.table
        hopper.named_barrier(thread, _BARRIER, self._threads)
        with thread.loop(self._index, self._columns_from(left), self._threads) as column:
            cells = address + tile_row.to("int64") * row_step + (left + column).to("int64") * 4
            for term in range(staging.terms):
                warps = 1 if self._recipe.measures and term == 0 else staging.warps
                first, *others = (thread.load(self._cell(warp, term, column), "float32") for warp in range(warps))
                thread.store(cells + term_step * term, sum(others, first))
        hopper.named_barrier(thread, _BARRIER, self._threads)
