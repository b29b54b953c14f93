"""What one block computes at a time, and how it shares out its warps, its registers and its shared memory."""

from typing import NamedTuple

from minitensor_kernels.cuda.hopper import LINE_BYTES, MOST_SHARED_BYTES, WARPGROUP, Ring
from minitensor_kernels.cuda.ptx import SWIZZLE_BYTES, WARP
from minitensor_kernels.cuda.tile_epilogue import Staging
from minitensor_kernels.layout import round_up

GROUP_ROWS = 64  # of one wgmma
CONSUMERS = 2  # warpgroups
_MOST_STAGES = 8


class Tile(NamedTuple):
    """The blocks of a cluster take tiles that lie one below the other, and share the loading of the right operand."""

    rows: int
    columns: int
    cluster: int = 1

    @property
    def share(self) -> tuple[int, int]:
        """The rows and the columns of one consumer."""
        if self.rows == GROUP_ROWS:
            return self.rows, self.columns // CONSUMERS
        return self.rows // CONSUMERS, self.columns

    @property
    def sums_per_thread(self) -> int:
        return self.rows * self.columns // (CONSUMERS * WARPGROUP)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * LINE_BYTES


class Registers(NamedTuple):
    """For each thread."""

    at_launch: int
    consumer: int
    epilogue: int
    producer: int


# By the warpgroups in a block.
_REGISTERS = {3: Registers(168, 168, 168, 168), 4: Registers(128, 168, 136, 40), 5: Registers(96, 96, 120, 40)}


class Block(NamedTuple):
    """Its warps are the consumers, those of the epilogue, and the producer.

    Its shared memory holds a rounded tile on its way to the epilogue, the stages, and the mbarriers. A stage is one
    turn of the main loop, and one strip deep. Without an epilogue, the consumers store their float32 sums.
    """

    tile: Tile
    has_epilogue: bool
    terms: int = 0

    @property
    def epilogue_warps(self) -> int:
        """As many as the consumers leave registers for. ptxas wants those of one wgmma in every thread at launch."""
        if not self.has_epilogue:
            return 0
        return 3 if self.tile.share[1] > 192 else 4 if self.tile.sums_per_thread > 64 else 8

    @property
    def threads(self) -> int:
        return CONSUMERS * WARPGROUP + round_up((self.epilogue_warps + 1) * WARP, WARPGROUP)

    @property
    def registers(self) -> Registers:
        return _REGISTERS[self.threads // WARPGROUP]

    @property
    def staging(self) -> Staging:
        tile, first_warp = self.tile, CONSUMERS * WARPGROUP // WARP
        return Staging(0, tile.rows * self.has_epilogue, tile.columns, first_warp, self.epilogue_warps, self.terms)

    @property
    def stages_start(self) -> int:
        return round_up(self.staging.end, SWIZZLE_BYTES)

    @property
    def stages(self) -> int:
        room = MOST_SHARED_BYTES - self.stages_start - Ring.size(_MOST_STAGES + 1)
        return min(room // self.tile.stage_bytes, _MOST_STAGES)

    @property
    def barriers_start(self) -> int:
        return self.stages_start + self.stages * self.tile.stage_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_start + Ring.size(self.stages + 1)
