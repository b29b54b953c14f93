"""Chooses the GEMM kernel's tile, and into how many parts its depth is split."""

from typing import NamedTuple

from minitensor_kernels.cuda.ptx import ACCESS_BYTES, AMPERE, HOPPER
from minitensor_kernels.cuda.tiles import Tile
from minitensor_kernels.dtypes import ITEMSIZE, is_half
from minitensor_kernels.layout import ceil_div, round_up

_MULTIPROCESSORS = 132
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


def candidates(dtype: str, architecture: int, tf32: bool) -> tuple[Tile, ...]:
    if architecture >= AMPERE and (is_half(dtype) or (tf32 and dtype == "float32")):
        return TILES["wgmma" if is_half(dtype) and architecture == HOPPER else "mma"]
    return TILES["fma"] if dtype == "float32" else TILES["fma"][-1:]


def choose(problem: Problem, architecture: int, tf32: bool) -> tuple[Tile, int]:
    """The largest tile that wastes little at the edges and, with the depth split, keeps the card busy."""
    tiles = candidates(problem.dtype, architecture, tf32)
    areas = [round_up(problem.rows, tile.rows) * round_up(problem.columns, tile.columns) for tile in tiles]
    for tile, area in zip(tiles, areas, strict=True):
        blocks, most = problem.blocks(tile), max(problem.turns(tile) * tile.turn_chunks // 64, 1)
        if area <= 1.15 * areas[-1] and blocks * most >= _MULTIPROCESSORS:
            break
    return tile, min(max(_MULTIPROCESSORS * tile.resident // blocks, 1), most)
