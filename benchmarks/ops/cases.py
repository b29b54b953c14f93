"""What is timed: every row of the op table as it is, and stretched."""

import inspect
import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from benchmarks.ops.usual import NOT_STRETCHED, USUAL
from tests.ops.table import ROWS, fused_products, pixels, quantized_weights, recurrences, updates
from tests.ops.table.row import N, Row

SIZES = "small", "large", "tall"  # a tall input has the row's own short dimensions, and a long first one
DTYPES = "float32", "bfloat16"
LAYOUTS = "contiguous", "strided"
PASSES = "forward", "backward"  # the second includes the first

_LARGE_ELEMENTS = 1 << 21
_SMALL_BATCH = 2
# PyTorch has no such functions. Graphs, optimizers, image transforms and quantised weights have benchmarks of their
# own, and recurrent layers are among the usual calls.
_FAMILIES_APART = fused_products, updates, pixels, quantized_weights, recurrences
INTERNAL = {row.name for family in _FAMILIES_APART for row in family.ROWS} | {
    row.name for row in ROWS if row.name[0] == "_"
}


class Variant(NamedTuple):
    dtype: str
    layout: str
    direction: str


def op_of(row):
    return row.name.split()[0]


def _reshaped(row, batch, factor):
    def size_of(size):
        return batch if size is N else size * factor if size > 1 else size

    return replace(row, inputs=tuple(x._replace(shape=tuple(map(size_of, x.shape))) for x in row.inputs))


def _largest(row, make):
    """The last of `make(1)`, `make(2)` and so on whose inputs are within the limit, by bisection."""
    low, high = 1, _LARGE_ELEMENTS
    while low < high:
        middle = (low + high + 1) // 2
        shapes = [x.shape for x in make(middle).inputs]
        low, high = (middle, high) if max(map(math.prod, shapes)) <= _LARGE_ELEMENTS else (low, middle - 1)
    return make(low)


def _stretched(row):
    """A line that meets another, as in an outer product, stays short enough for the result to fit."""
    sizes = [size for x in row.inputs for size in x.shape if size is N or size > 1]
    most = math.isqrt(_LARGE_ELEMENTS) // 3 if len(set(sizes)) == len(sizes) > 1 else _LARGE_ELEMENTS
    return _largest(row, lambda factor: _reshaped(row, _SMALL_BATCH * min(factor, most), min(factor, most)))


def cases(size) -> list[Row]:
    # Seeding is no part of an op, and PyTorch's is slow.
    rows = [replace(row, call=inspect.unwrap(row.call)) for row in ROWS if row.name not in INTERNAL]
    if size == "small":
        return [_reshaped(row, _SMALL_BATCH, 1) for row in rows if row.name != "grouped_mm"]  # PyTorch's needs 16 bytes
    # A view's work does not grow with its input.
    rows = [row for row in rows if not row.view and any(x.shape for x in row.inputs)]
    rows = [row for row in rows if NOT_STRETCHED.isdisjoint((row.name, op_of(row)))]
    if size == "large":
        return [*map(_stretched, rows), *USUAL]
    rows = [row for row in rows if any(N in x.shape for x in row.inputs)]
    return [_largest(row, lambda batch, row=row: _reshaped(row, batch, 1)) for row in rows]


def variants(row, size, dtypes=DTYPES, layouts=LAYOUTS, passes=PASSES):
    """A small call costs the same in any dtype and layout, so it has only the first. Integer ops take int64."""
    if size == "small":
        dtypes, layouts = dtypes[:1], layouts[:1]
    if "float32" not in row.dtypes or all(x.dtype for x in row.inputs):
        dtypes = ["int64"]
    if row.name.startswith("grid_sample"):  # on a large grid in bfloat16, PyTorch's process dies
        dtypes = [dtype for dtype in dtypes if dtype != "bfloat16"]
    passes = [direction for direction in passes if direction == "forward" or row.variables]
    return [Variant(*choice) for choice in itertools.product(dtypes, layouts, passes)]
