"""Lists of the cache lines that a loop nest will read next, for the micro-kernel to prefetch as it multiplies."""

from typing import NamedTuple

from minitensor_kernels.cpu.blocking import MOST_PREFETCHES, Matrices
from minitensor_kernels.cpu.loops.support import helper, words
from minitensor_kernels.cpu.tile import CACHE_LINE, PREFETCH_BYTES, ROWS


class Region(NamedTuple):
    """Runs of consecutive bytes, evenly spaced."""

    start: int
    runs: int
    step: int
    length: int


NOTHING = Region(0, 0, 0, 0)


@helper
def run_region(start: int, length: int) -> Region:
    """Cut into short runs, so that it can be shared out."""
    return Region(start, length // PREFETCH_BYTES, PREFETCH_BYTES, 1)


@helper
def matrix_region(corner: int, rows: int, row_step: int, columns: int, column_step: int, item: int) -> Region:
    """The memory of a matrix, unless its elements are scattered. Pairs that are yet to be made take two runs a line."""
    if 2 * column_step == item:
        return Region(corner, 2 * rows, row_step // 2, columns * column_step)
    if 2 * row_step == item:
        return Region(corner, 2 * columns, column_step // 2, rows * row_step)
    if column_step == item:
        return Region(corner, rows, row_step, columns * item)
    return Region(corner, columns, column_step, rows * item) if row_step == item else NOTHING


@helper
def filters_region(
    corner: int, weight: Matrices, rows: int, columns: int, taps: int, tap_step: int, item: int
) -> Region:
    """The same for a matrix of filters, whose taps may lie between its rows or between its columns."""
    if taps == 1:
        return matrix_region(corner, rows, weight.row_step, columns, weight.column_step, item)
    if weight.row_step == taps * tap_step:
        return matrix_region(corner, rows * taps, tap_step, columns, weight.column_step, item)
    if weight.column_step == taps * tap_step:
        return matrix_region(corner, rows, weight.row_step, columns * taps, tap_step, item)
    return NOTHING


@helper
def share_of(region: Region, shares: int, number: int) -> Region:
    each = (region.runs + shares - 1) // shares
    first = number * each
    return Region(
        region.start + first * region.step, max(min(each, region.runs - first), 0), region.step, region.length
    )


@helper
def share_for_tile(region: Region, rows: int, top: int) -> Region:
    """The share of the tile that starts at row `top`. If there are too few runs for all, the last tiles have them."""
    return share_of(region, (rows + ROWS - 1) // ROWS, (rows - 1 - top) // ROWS)


@helper
def list_prefetches(prefetches: int, regions: tuple[Region, ...]) -> int:
    """Fill a list with as much of the regions as it can hold, and return its length."""
    count = 0
    for region in regions:
        for run in range(region.runs):
            start = region.start + run * region.step
            line = start & -CACHE_LINE
            while line < start + region.length and count < MOST_PREFETCHES:
                words(prefetches)[count] = line
                line, count = line + PREFETCH_BYTES, count + 1
    return count
