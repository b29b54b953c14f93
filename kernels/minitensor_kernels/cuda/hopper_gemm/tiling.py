"""Chooses a product's tile, and into how many parts its depth is split.

A split changes bits. So the choice never looks at a clock or at the GPU at hand: it comes from a table that
`make gpu-tune` writes, or else from a model of an H100's time.
"""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from minitensor_kernels.cuda.hopper import STRIP
from minitensor_kernels.cuda.hopper_gemm.tiles import CONSUMERS, GROUP_ROWS, Block, Tile
from minitensor_kernels.layout import ceil_div

TABLE = Path(__file__).with_name("sm_90.json")
TILES = (
    Tile(128, 256, 2),
    Tile(128, 256),
    Tile(256, 128, 2),
    Tile(256, 128),
    Tile(128, 192, 2),
    Tile(128, 192),
    Tile(128, 128, 2),
    Tile(128, 128),
    Tile(256, 64),
    Tile(128, 64),
    Tile(64, 256),
    Tile(64, 128),
)
_MULTIPROCESSORS = 132
_LEAST_SPLIT_TURNS = 4

# The model's microseconds. They follow from an H100's published rates, or are guesses: none is measured.
_MULTIPLYING = 2.0e-5  # for each element of a tile, in a turn
_LOADING = 1.9e-3  # for each line of a stage, from the L2 cache
_SHARING = 6e-4  # for each line that is written to shared memory, or that a wgmma reads there
_STORING = {0: 8e-5, 3: 11e-5, 4: 10e-5, 8: 8e-5}  # for each element, by the warps of the epilogue
_ADDING = 2e-6  # for each element of a split product's parts
_EACH_TURN, _EACH_TILE, _A_LAUNCH = 0.05, 0.3, 3


class Problem(NamedTuple):
    """The two half-precision dtypes take the same time, so they share their choices."""

    role: str  # "matmul", "forward", "input_grad" or "weight_grad"
    batches: int
    rows: int
    columns: int
    turns: int

    @property
    def name(self) -> str:
        return f"{self.role} {self.batches}x{self.rows}x{self.columns}x{self.turns * STRIP}"

    def tile_count(self, tile: Tile) -> int:
        return self.batches * ceil_div(self.rows, tile.rows) * ceil_div(self.columns, tile.columns)


class Tiling(NamedTuple):
    tile: Tile
    splits: int


def candidates(problem: Problem) -> list[Tiling]:
    """No split fills the GPU more than twice, which bounds the memory that its parts take."""
    found = []
    for tile in TILES:
        if ceil_div(problem.rows, tile.rows) % tile.cluster == 0:
            filling = (waves * _MULTIPROCESSORS // problem.tile_count(tile) for waves in (0.5, 1, 2))
            counts = {1, *(max(min(int(count), problem.turns // _LEAST_SPLIT_TURNS), 1) for count in filling)}
            whole = {ceil_div(problem.turns, ceil_div(problem.turns, count)) for count in counts}  # none is left empty
            found += [Tiling(tile, splits) for splits in sorted(whole)]
    return found


def modelled_microseconds(problem: Problem, tiling: Tiling) -> float:
    """For the busiest multiprocessor. A tile is stored while the next is multiplied, so the longer counts."""
    tile, splits = tiling
    area, tasks = tile.rows * tile.columns, problem.tile_count(tile) * splits
    loaded, (height, width) = tile.rows + tile.columns / tile.cluster, tile.share
    shared = tile.rows + tile.columns + CONSUMERS * height // GROUP_ROWS * (GROUP_ROWS + width)
    turn = max(area * _MULTIPLYING, loaded * _LOADING, shared * _SHARING) + _EACH_TURN
    multiplying = ceil_div(problem.turns, splits) * turn
    storing = area * _STORING[Block(tile, has_epilogue=splits == 1).epilogue_warps]
    adding_parts = (splits > 1) * (_A_LAUNCH + tasks * area * _ADDING)
    waves = ceil_div(tasks, _MULTIPROCESSORS)
    return waves * (max(multiplying, storing) + _EACH_TILE) + min(multiplying, storing) + adding_parts


@functools.cache
def _table() -> dict[str, list[int]]:
    return json.loads(TABLE.read_bytes())


def choose(problem: Problem) -> Tiling:
    if row := _table().get(problem.name):
        return Tiling(Tile(*row[:-1]), row[-1])
    return min(candidates(problem), key=functools.partial(modelled_microseconds, problem))
