"""The shape of the GEMM kernel's work: what one block computes, and how its warps and its pipeline go about it."""

from typing import NamedTuple

from minitensor_kernels.cuda.ptx import ACCESS_BYTES, WARP


class Tile(NamedTuple):
    engine: str  # "fma", "mma" or "wgmma": the instruction that multiplies
    rows: int
    columns: int
    warps_down: int
    warps_across: int
    turn_chunks: int  # the depth that one turn of the main loop takes, in 16 bytes
    stages: int  # turns that shared memory holds
    resident: int  # blocks that a multiprocessor must have the registers for

    @property
    def threads(self) -> int:
        return self.warps_down * self.warps_across * WARP

    @property
    def warp_rows(self) -> int:
        return self.rows // self.warps_down

    @property
    def warp_columns(self) -> int:
        return self.columns // self.warps_across

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * self.turn_chunks * ACCESS_BYTES
