"""Chooses the GEMM kernel's tile, and into how many parts its depth is split.

Nothing is timed at run time: the split affects rounding, and a card must give the same bits in every run.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from minitensor_kernels.cuda.ptx import ACCESS_BYTES, AMPERE, HOPPER
from minitensor_kernels.cuda.tiles import Tile
from minitensor_kernels.dtypes import ITEMSIZE, is_half
from minitensor_kernels.layout import ceil_div

TILES = {
    "wgmma": (
        Tile("wgmma", 128, 256, 8, 1, 8, 4, 1),
        Tile("wgmma", 128, 128, 8, 1, 8, 3, 2),
        Tile("wgmma", 128, 64, 8, 1, 8, 3, 3),
        Tile("wgmma", 64, 128, 4, 1, 8, 3, 3),
        Tile("wgmma", 64, 64, 4, 1, 8, 3, 4),
    ),
    "mma": (
        Tile("mma", 128, 256, 2, 4, 4, 3, 1),
        Tile("mma", 128, 128, 2, 2, 4, 3, 2),
        Tile("mma", 128, 64, 2, 2, 4, 3, 3),
        Tile("mma", 64, 64, 2, 2, 4, 3, 4),
    ),
    "fma": (Tile("fma", 128, 128, 2, 4, 4, 3, 1), Tile("fma", 64, 64, 2, 2, 4, 3, 2)),
}


class _Costs(NamedTuple):
    """Of a block, in nanoseconds. Those of the main loop are for 16 bytes of depth."""

    multiplying: float  # for each 1,024 elements of the tile
    loading: float  # for each row and column
    storing: float  # for each 1,024 elements, once
    latency: float  # which other blocks on the multiprocessor can hide
    first_latency: float  # likewise, of filling the pipeline and of storing


# Fitted to the times of every option, for the products of ResNet-50 and of a GPT.
_COSTS = {
    "wgmma": _Costs(2.0, 0.1, 60, 25, 2000),
    "mma": _Costs(4.0, 0.1, 100, 40, 2000),
    "fma": _Costs(24.0, 0.1, 100, 40, 2000),
}
_ADDING_PARTS, _ADDING_AN_ELEMENT = 2000, 0.002


class Problem(NamedTuple):
    dtype: str
    batches: int
    rows: int
    columns: int
    depth: int

    def turns(self, tile: Tile) -> int:
        return ceil_div(self.depth * ITEMSIZE[self.dtype], tile.turn_chunks * ACCESS_BYTES)

    def blocks(self, tile: Tile) -> int:
        return self.batches * ceil_div(self.rows, tile.rows) * ceil_div(self.columns, tile.columns)


def choose(problem: Problem, architecture: int, multiprocessors: int, tf32: bool) -> tuple[Tile, int]:
    tiles = _tiles_for(problem.dtype, architecture, tf32)
    options = [(tile, splits) for tile in tiles for splits in _splits(problem, tile, multiprocessors)]
    return min(options, key=lambda option: _nanoseconds(problem, multiprocessors, *option))


def _tiles_for(dtype: str, architecture: int, tf32: bool) -> tuple[Tile, ...]:
    if architecture >= AMPERE and (is_half(dtype) or (tf32 and dtype == "float32")):
        return TILES["wgmma" if is_half(dtype) and architecture == HOPPER else "mma"]
    return TILES["fma"] if dtype == "float32" else TILES["fma"][-1:]


def _splits(problem: Problem, tile: Tile, multiprocessors: int) -> Iterator[int]:
    """Never more than fill the card twice, which bounds the memory that the parts take."""
    blocks, room = problem.blocks(tile), multiprocessors * tile.resident
    filling = [count // blocks for count in (multiprocessors // 2, multiprocessors, room, 2 * room)]
    most = min(filling[-1], problem.turns(tile) // 2)
    yield 1
    yield from (splits for splits in sorted({2, 3, 4, 8, 16, *filling}) if 1 < splits <= most)


def _nanoseconds(problem: Problem, multiprocessors: int, tile: Tile, splits: int) -> float:
    """For the busiest multiprocessor. Its working and its waiting overlap, though never entirely."""
    costs, area = _COSTS[tile.engine], tile.rows * tile.columns / 1024
    blocks = ceil_div(problem.blocks(tile) * splits, multiprocessors)
    chunks = ceil_div(problem.turns(tile), splits) * tile.turn_chunks
    each_chunk = area * costs.multiplying + (tile.rows + tile.columns) * costs.loading
    working = blocks * (chunks * each_chunk + area * costs.storing)
    waiting = ceil_div(blocks, tile.resident) * (chunks * costs.latency + costs.first_latency)
    parts = splits * problem.batches * problem.rows * problem.columns
    return math.hypot(working, waiting) + (splits > 1) * (_ADDING_PARTS + parts * _ADDING_AN_ELEMENT)
