"""The transforms of Winograd's F(4 x 4, 3 x 3), between the tiles of a channels-last image and 36 planes.

Along one axis, four outputs of a filter g over inputs d are `OUTPUT^T @ ((FILTER @ g) * (INPUT @ d))`: polynomials are
multiplied by their values at five points and at infinity. A tile takes its matrix along both axes.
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

OUTPUTS, TAPS, SIDE = 4, 3, 6
PLANES = SIDE * SIDE
LANES = 16  # a cache line, so that none of the 36 is fetched twice
# The usual 1 and 2 leave nearly twice the error. These are short binary fractions too, so only FILTER is rounded.
_POINTS = 0.0, 0.625, -0.625, 1.5, -1.5
_AHEAD = 256  # bytes to prefetch in each plane, as the processor cannot follow so many streams


def _with_roots(roots: Sequence[float]) -> tuple[float, ...]:
    """The coefficients of a polynomial, from the constant up."""
    terms = [1.0] + [0.0] * (SIDE - 1)
    for root in roots:
        terms = [lower - root * same for lower, same in zip([0.0, *terms], terms, strict=False)]
    return tuple(terms)


def _evaluation(terms: int, scales: Sequence[float]) -> Matrix:
    finite = (tuple(point**k / scale for k in range(terms)) for point, scale in zip(_POINTS, scales, strict=True))
    return *finite, (0.0,) * (terms - 1) + (1.0,)


_OTHERS = {point: [other for other in _POINTS if other != point] for point in _POINTS}
INPUT = *map(_with_roots, _OTHERS.values()), _with_roots(_POINTS)
FILTER = _evaluation(TAPS, [math.prod(point - other for other in others) for point, others in _OTHERS.items()])
OUTPUT = _evaluation(OUTPUTS, [1.0] * len(_POINTS))


class Tiles(NamedTuple):
    """The arguments of either transform. Tile (i, j) of an image starts at pixel (4i + top, 4j + left)."""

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
    planes: Any = 0  # [36][tile][channel]
    plane_step: Any = 0


def _combination(weights: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted(((w, x) for w, x in zip(weights, values, strict=True) if w), key=lambda term: term[0] != 1)
    (weight, total), code = terms[0], values[0].code
    total = total if weight == 1 else total * weight
    for weight, value in terms[1:]:
        total = code.intrinsic("fmuladd", code.value(weight, "float32"), value, total)
    return total


def _transform(matrix: Sequence[Sequence[float]], read: Any, write: Any) -> None:
    """`matrix @ tile @ matrix^T`, through `read(row, column)` and `write(row, column, value)`."""
    side = range(len(matrix[0]))
    halfway = []
    for row in side:
        values = [read(row, column) for column in side]
        halfway.append([_combination(weights, values) for weights in matrix])
    for column, partial in enumerate(zip(*halfway, strict=True)):
        for row, weights in enumerate(matrix):
            write(row, column, _combination(weights, partial))


def _pixels(code: Code, job: Tiles, tile: Value, side: int, outside: Value | int) -> Value:
    """A table of the addresses of a tile's pixels."""
    with code.builder.goto_entry_block():
        table = code.stack(side * side)
    line = tile // job.across
    image = job.image + line // job.down * job.image_step
    top, left = line % job.down * OUTPUTS + job.top, tile % job.across * OUTPUTS + job.left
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
            pixels = _pixels(code, job, tile, side, job.outside)
            with code.loop(0, job.channels, LANES) as channel:
                cell, offset = job.planes + ((tile - job.first) * job.channels + channel) * 4, channel * ITEMSIZE[dtype]

                def read(row: int, column: int) -> Value:
                    pixel = code.load(pixels + (row * side + column) * 8)
                    return code.load(pixel + offset, dtype, LANES).to("float32")

                def write(row: int, column: int, value: Value) -> None:
                    address = cell + job.plane_step * (row * SIDE + column)
                    code.prefetch(address + _AHEAD, write=True)
                    code.store(address, value)

                _transform(matrix, read, write)
    return module


def build_spread_filters(matrix: Matrix) -> ir.Module:
    """spread(panels, plane_step, taps, columns) turns [LANES][9][panel_width] taps into LANES lines of 36 panels."""
    module, (lanes, vectors) = ir.Module(), tile_shape("float32")
    with emit.function(module, ENTRY, 4) as (code, (panels, plane_step, taps, columns)):
        pitch = 4 * lanes * vectors
        with code.loop(0, LANES) as channel, code.loop(0, columns * 4, lanes * 4) as offset:
            source, cell = taps + channel * (TAPS * TAPS * pitch) + offset, panels + channel * pitch + offset

            def read(row: int, column: int) -> Value:
                return code.load(source + (row * TAPS + column) * pitch, "float32", lanes)

            def write(row: int, column: int, value: Value) -> None:
                code.store(cell + plane_step * (row * SIDE + column), value)

            _transform(matrix, read, write)
    return module


def build_collect(matrix: Matrix, dtype: str, adds_bias: bool, adds_residual: bool, relu: bool) -> ir.Module:
    """From planes to tiles, by the transpose of `matrix`."""
    module, side = ir.Module(), len(matrix[0])
    with emit.function(module, ENTRY, 3) as (code, (args, part, parts)):
        job = Tiles(*code.words(args, len(Tiles._fields)))
        with code.loop(*_share(job, part, parts)) as tile:
            pixels = _pixels(code, job, tile, side, 0)
            with code.loop(0, job.channels, LANES) as channel:
                cell, offset = job.planes + ((tile - job.first) * job.channels + channel) * 4, channel * ITEMSIZE[dtype]

                def read(row: int, column: int) -> Value:
                    address = cell + job.plane_step * (row * SIDE + column)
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

                _transform(list(zip(*matrix, strict=True)), read, write)
    return module
