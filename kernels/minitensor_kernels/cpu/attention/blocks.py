"""The routines that move small blocks to and from a thread's scratch, and multiply them there.

They alone know an operand's dtype and strides. In the scratch a block is rows of 32-bit words, padded to whole vectors.
A word is a float32, or else a pair of bfloat16 that are neighbours along the depth of the product that will read it.
"""

import contextlib
import math
from collections.abc import Iterator

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cpu import pair_product, target
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.vectors import VectorCode
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Code, Value

WORD = 4
_ROWS_AHEAD = 24
_HEIGHTS = 6, 4, 2  # of the tiles of a product that are held in registers


def lanes() -> int:
    return target.host().vector_bytes // WORD


@contextlib.contextmanager
def _move(module: ir.Module) -> Iterator[tuple[Code, list[Value]]]:
    with emit.function(module, ENTRY, 7) as (plain, parameters):
        code = VectorCode(plain.builder)
        yield code, [Value(code, x.ir, x.dtype) for x in parameters]


def _places(row: Value, column: Value, step: Value, dtype: str, is_consecutive: bool, count: int) -> Value:
    return row + column * ITEMSIZE[dtype] if is_consecutive else row + (column + row.code.lane_numbers(count)) * step


def build_fetch(dtype: str, is_consecutive: bool, pairing: str | None) -> ir.Module:
    """fetch(block, pitch, source, row_step, column_step, rows, columns)

    `pairing` is "along" a row or "down" a column. Without one, the block is float32, and a bool is 0 or -inf.
    """
    module, count = ir.Module(), lanes() * (2 if pairing == "along" else 1)
    with _move(module) as (code, (block, pitch, source, row_step, column_step, rows, columns)):

        def read(row: Value, column: Value, mask: Value | None) -> Value:
            places = _places(source + row * row_step, column, column_step, dtype, is_consecutive, count)
            return code.load(places, dtype, count, mask)

        def fetch_vector(column: Value, mask: Value | None) -> None:
            x = read(row, column, mask)
            if is_consecutive:  # a processor does not foresee rows that lie far apart
                code.prefetch(source + (row + _ROWS_AHEAD) * row_step + column * ITEMSIZE[dtype])
            if pairing == "along":
                code.store(block + row * pitch + column * ITEMSIZE[dtype], x)
            elif pairing == "down":
                below = read(emit.least(row + 1, rows - 1), column, mask).bits("uint16").to("uint32") << 16
                pairs = x.bits("uint16").to("uint32") | emit.select(row + 1 < rows, below, 0)
                code.store(block + (row >> 1) * pitch + column * WORD, pairs)
            else:
                wide = emit.select(x, code.value(0, "float32"), -math.inf) if dtype == "bool" else x.to("float32")
                code.store(block + row * pitch + column * WORD, wide)

        with code.loop(0, rows, 2 if pairing == "down" else 1) as row:
            code.sweep(code.value(0), columns, count, fetch_vector)
    return module


def build_store(dtype: str, is_consecutive: bool) -> ir.Module:
    """store(block, pitch, destination, row_step, column_step, rows, columns), from float32."""
    module = ir.Module()
    with _move(module) as (code, (block, pitch, destination, row_step, column_step, rows, columns)):

        def store_vector(column: Value, mask: Value | None) -> None:
            places = _places(destination + row * row_step, column, column_step, dtype, is_consecutive, lanes())
            code.store(places, code.load(block + row * pitch + column * WORD, "float32", lanes()).to(dtype), mask)

        with code.loop(0, rows) as row:
            code.sweep(code.value(0), columns, lanes(), store_vector)
    return module


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    in_pairs = a.dtype == pair_product.PAIR
    return pair_product.multiply_add(a, b, total) if in_pairs else a.code.intrinsic("fmuladd", a, b, total)


def _multiply_tile(
    code: Code, parameters: list[Value], top: Value, left: Value, size: tuple[int, int], in_pairs: bool
) -> None:
    c, c_pitch, a, a_row_step, a_depth_step, b, b_pitch, rows, _, depth, accumulates = parameters
    (height, vectors), dtype = size, pair_product.PAIR if in_pairs else "float32"
    offsets = [left + vector * lanes() * WORD for vector in range(vectors)]
    # Only the last row of a tile can be one too many. It repeats its neighbour, and is not stored.
    starts = [
        a + row * a_row_step
        for row in (*(top + r for r in range(height - 1)), emit.least(top + (height - 1), rows - 1))
    ]
    sums = [[code.variable(code.value(0, "float32").splat(lanes())) for _ in offsets] for _ in starts]
    with code.loop(0, depth) as k:
        line = [code.load(b + k * b_pitch + offset, dtype, lanes()) for offset in offsets]
        for start, totals in zip(starts, sums, strict=True):
            factor = code.load(start + k * a_depth_step, dtype).splat(lanes())
            for x, total in zip(line, totals, strict=True):
                total.value = multiply_add(factor, x, total.value)
    for r, totals in enumerate(sums):
        with code.when(top + r < rows) if r == height - 1 else contextlib.nullcontext():
            places = [c + (top + r) * c_pitch + offset for offset in offsets]
            with code.when(accumulates != 0):
                for place, total in zip(places, totals, strict=True):
                    total.value += code.load(place, "float32", lanes())
            for place, total in zip(places, totals, strict=True):
                code.store(place, total.value)


def build_multiply(in_pairs: bool) -> ir.Module:
    """multiply(c, c_pitch, a, a_row_step, a_depth_step, b, b_pitch, rows, columns, depth, accumulates)

    c = a @ b, or c += a @ b, with the columns rounded up to whole vectors. The words of `a` are read one by one, so it
    may lie either way, and nothing is packed.
    """
    module, widest = ir.Module(), target.host().vector_registers // 8
    with emit.function(module, ENTRY, 11) as (code, parameters):
        rows, columns = parameters[7:9]
        with code.loop(0, columns, widest * lanes()) as left:
            wanted = emit.least((columns - left + (lanes() - 1)) // lanes(), widest)
            for vectors in range(1, widest + 1):
                with code.when(wanted == vectors):
                    top = code.variable(0)
                    for height in _HEIGHTS:
                        with code.as_long_as(lambda: rows - top.value >= height - 1):  # noqa: B023
                            _multiply_tile(code, parameters, top.value, left * WORD, (height, vectors), in_pairs)
                            top.value += height
    return module
