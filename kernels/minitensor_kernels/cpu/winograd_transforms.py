"""The transforms of Winograd's F(m x m, 3 x 3), between the tiles of a channels-last image and (m + 2)^2 planes.

Along one axis, m outputs of a filter g over inputs d are `output^T @ ((filter @ g) * (input @ d))`: polynomials are
multiplied by their values at m + 1 points and at infinity. A tile takes its matrix along both axes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.cpu.tile import tile_shape
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Code, Value
from minitensor_kernels.finishing import finished

Matrix = tuple[tuple[float, ...], ...]

TAPS = 3
LANES = 16  # a cache line, so that no plane's is fetched twice
_AHEAD = 256  # bytes to prefetch in each plane, as the processor cannot follow so many streams


class Scheme(NamedTuple):
    """The three matrices for one size of tile."""

    input: Matrix
    filter: Matrix
    output: Matrix

    @classmethod
    def at(cls, *points: float) -> "Scheme":
        others = [[other for other in points if other != point] for point in points]

        def with_roots(roots: Sequence[float]) -> tuple[float, ...]:
            terms = [1.0] + [0.0] * len(points)  # from the constant up
            for root in roots:
                terms = [lower - root * same for lower, same in zip([0.0, *terms], terms, strict=False)]
            return tuple(terms)

        def evaluation(terms: int, scales: Sequence[float]) -> Matrix:
            finite = (tuple(x**k / scale for k in range(terms)) for x, scale in zip(points, scales, strict=True))
            return *finite, (0.0,) * (terms - 1) + (1.0,)

        gaps = [math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)]
        outputs = len(points) + 2 - TAPS
        return cls((*map(with_roots, [*others, points]),), evaluation(TAPS, gaps), evaluation(outputs, [1] * len(gaps)))

    @property
    def outputs(self) -> int:
        """Along one side of a tile."""
        return len(self.output[0])

    @property
    def planes(self) -> int:
        return len(self.input) ** 2


# Of the short binary fractions, these leave the least error: about half that of the usual 1 and 2.
FOUR, FIVE = Scheme.at(0.0, 0.625, -0.625, 1.5, -1.5), Scheme.at(0.25, -0.25, 0.875, -0.875, 1.75, -1.75)


class Tiles(NamedTuple):
    """The arguments of either transform. Tile (i, j) of an image starts at pixel (m i + top, m j + left)."""

    first: Any  # counted through all the images
    last: Any
    down: Any
    across: Any
    top: Any
    left: Any
    channels: Any
    height: Any
    width: Any
    image: Any
    image_step: Any
    row_step: Any
    pixel_step: Any
    outside: Any  # a pixel of zeros to read as padding, or else the bias to add
    residual: Any
    planes: Any = 0  # [plane][tile][channel]
    plane_step: Any = 0


def _sum_of(terms: Sequence[tuple[float, Value]]) -> Value:
    (weight, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in others:
        total = total.code.intrinsic("fmuladd", total.code.value(weight, "float32"), value, total)
    return total


def _product(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """The rows, or the columns, of two opposite points differ only in signs. So they share their even and odd parts."""
    rows, values = [list(row) for row in matrix], list(values)
    for first in range(len(values) - 1):
        if all(abs(row[first]) == abs(row[first + 1]) for row in matrix) and len(matrix) < len(values):
            values[first : first + 2] = values[first] + values[first + 1], values[first] - values[first + 1]
            for row in rows:
                row[first : first + 2] = (row[first], 0) if row[first] == row[first + 1] else (0, row[first])
    results: list[Value] = []
    while rows:
        row = rows.pop(0)
        terms = [(weight, at) for at, weight in enumerate(row) if weight]
        if rows and [*map(abs, row)] == [*map(abs, rows[0])]:
            twin = rows.pop(0)
            same, opposite = (_sum_of([(w, values[at]) for w, at in terms if twin[at] == sign * w]) for sign in (1, -1))
            results += same + opposite, same - opposite
        else:
            results.append(_sum_of([(weight, values[at]) for weight, at in terms]))
    return results


def _transform(matrix: Matrix, read: Any, write: Any) -> None:
    """`matrix @ tile @ matrix^T`, through `read(row, column)` and `write(row, column, value)`."""
    side = range(len(matrix[0]))
    halfway = [_product(matrix, [read(row, column) for column in side]) for row in side]
    for column, partial in enumerate(zip(*halfway, strict=True)):
        for row, value in enumerate(_product(matrix, partial)):
            write(row, column, value)


def _pixels(code: Code, job: Tiles, tile: Value, matrix: Matrix, outside: Value | int) -> Value:
    """A table of the addresses of a tile's pixels."""
    side, outputs = len(matrix[0]), len(matrix) + 1 - TAPS
    with code.builder.goto_entry_block():
        table = code.stack(side * side)
    line = tile // job.across
    image = job.image + line // job.down * job.image_step
    top, left = line % job.down * outputs + job.top, tile % job.across * outputs + job.left
    with code.loop(0, side) as i, code.loop(0, side) as j:
        row, column = top + i, left + j
        is_inside = (row >= 0) & (row < job.height) & (column >= 0) & (column < job.width)
        pixel = image + row * job.row_step + column * job.pixel_step
        code.store(table + (i * side + j) * 8, emit.select(is_inside, pixel, outside))
    return table


def _share(job: Tiles, part: Value, parts: Value) -> list[Value]:
    return [job.first + (job.last - job.first) * end // parts for end in (part, part + 1)]


def build_spread(matrix: Matrix, dtype: str) -> ir.Module:
    """From tiles to planes."""
    module, side = ir.Module(), len(matrix[0])
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        job = Tiles(*code.words(args, len(Tiles._fields)))
        with code.loop(*_share(job, part, parts)) as tile:
            pixels = _pixels(code, job, tile, matrix, job.outside)
            with code.loop(0, job.channels, LANES) as channel:
                cell, offset = job.planes + ((tile - job.first) * job.channels + channel) * 4, channel * ITEMSIZE[dtype]

                def read(row: int, column: int) -> Value:
                    pixel = code.load(pixels + (row * side + column) * 8)
                    return code.load(pixel + offset, dtype, LANES).to("float32")

                def write(row: int, column: int, value: Value) -> None:
                    address = cell + job.plane_step * (row * len(matrix) + column)
                    code.prefetch(address + _AHEAD, write=True)
                    code.store(address, value)

                _transform(matrix, read, write)
    return module


def build_spread_filters(matrix: Matrix) -> ir.Module:
    """spread(panels, plane_step, taps, columns) turns [LANES][9][panel_width] taps into LANES lines of each plane."""
    module, (lanes, vectors) = ir.Module(), tile_shape("float32")
    with emit.function(module, ENTRY, 4) as (code, (panels, plane_step, taps, columns)):
        pitch = 4 * lanes * vectors
        with code.loop(0, LANES) as channel, code.loop(0, columns * 4, lanes * 4) as offset:
            source, cell = taps + channel * (TAPS * TAPS * pitch) + offset, panels + channel * pitch + offset

            def read(row: int, column: int) -> Value:
                return code.load(source + (row * TAPS + column) * pitch, "float32", lanes)

            def write(row: int, column: int, value: Value) -> None:
                code.store(cell + plane_step * (row * len(matrix) + column), value)

            _transform(matrix, read, write)
    return module


def build_collect(matrix: Matrix, dtype: str, adds_bias: bool, adds_residual: bool, relu: bool) -> ir.Module:
    """From planes to tiles, by the transpose of `matrix`."""
    module, side = ir.Module(), len(matrix[0])
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        job = Tiles(*code.words(args, len(Tiles._fields)))
        with code.loop(*_share(job, part, parts)) as tile:
            pixels = _pixels(code, job, tile, matrix, 0)
            with code.loop(0, job.channels, LANES) as channel:
                cell, offset = job.planes + ((tile - job.first) * job.channels + channel) * 4, channel * ITEMSIZE[dtype]

                def read(row: int, column: int) -> Value:
                    address = cell + job.plane_step * (row * len(matrix) + column)
                    code.prefetch(address + _AHEAD)
                    return code.load(address, "float32", LANES)

                def write(row: int, column: int, value: Value) -> None:
                    pixel = code.load(pixels + (row * side + column) * 8)
                    with code.when(pixel != 0):
                        if adds_bias:
                            value += code.load(job.outside + channel * 4, "float32", LANES)
                        beside = pixel + offset + (job.residual - job.image)
                        residual = code.load(beside, dtype, LANES) if adds_residual else None
                        code.store(pixel + offset, finished(value, residual, relu, dtype))

                _transform(tuple(zip(*matrix, strict=True)), read, write)
    return module
