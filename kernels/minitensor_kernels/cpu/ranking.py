"""Plans rankings."""

from typing import Any, NamedTuple

from minitensor_kernels.cache import Kernel
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.expression import Buffer


class Ranking(NamedTuple):
    indices: Any
    x: Any
    rows: int
    length: int
    kept: int
    largest: int


def add_rank(plan: StagedPlan, indices: Buffer, x: Buffer, dim: int, largest: bool) -> None:
    if indices.numel == 0:
        return
    order = [*(other for other in range(len(x.shape)) if other != dim), dim]
    x, ranked = plan.dense(x, order), plan.temporary("int64", indices.shape, order)
    rows = x.numel // x.shape[dim]
    record = Ranking(ranked.address, x.address, rows, x.shape[dim], indices.shape[dim], int(largest))
    kernel = Kernel("cpu.loops.ranking", "build", ("uint8" if x.dtype == "bool" else x.dtype,))
    plan.add_stage(kernel, record, 4 * x.numel + 64 * indices.numel, rows)
    plan.map({indices: ranked})
