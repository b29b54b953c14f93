"""The CPU's maps and reductions: which of its three kernels each goes to."""

from abc import ABC
from collections.abc import Callable, Sequence
from typing import Any

from minitensor_kernels import expression, layout
from minitensor_kernels.cpu import pointwise, reduction, row_job
from minitensor_kernels.cpu.stage import StagedPlan
from minitensor_kernels.dtypes import is_float
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.operands import Assignments, Fold
from minitensor_kernels.row_job import RowJob, RowPlan
from minitensor_kernels.rows import Rows, totals_in


def _main_buffer(values: Sequence[Expr]) -> Buffer | None:
    """The one that varies the most, in the shape of all the leaves."""
    leaves = expression.leaves_of(values)
    shape = layout.broadcast_shapes(*(leaf.shape for leaf in leaves))
    buffers = [leaf.expand(shape) for leaf in leaves if isinstance(leaf, Buffer)]
    return max(buffers, key=lambda x: -x.strides.count(0), default=None)


class RowFolding(StagedPlan, RowPlan, ABC):
    def accumulator(self, dtype: str) -> str:
        return "float64" if is_float(dtype) else "int64"

    def map(self, assignments: Assignments) -> None:
        if not self._joins_rows(assignments):
            pointwise.add_map(self, self._with_totals_stored(assignments))

    def reduce(self, combine: str, values: Sequence[Expr], dims: Sequence[int]) -> list[Buffer]:
        if (x := _main_buffer(values)) and (first := reduction.outer_dims(x, dims)):
            values = super().reduce(combine, values, first)
        return super().reduce(combine, values, dims)

    def reduce_and_map(
        self, combine: str, values: Sequence[Expr], dims: Sequence[int], finish: Callable[..., Assignments]
    ) -> None:
        if not self._sums_join_rows(combine, values, dims, finish):
            x = _main_buffer(values)
            totals: Any = self.reduce_rows(combine, values, x, dims) if x else self.reduce(combine, values, dims)
            self.map(finish(*totals))

    def sum_pixels(self, terms: Callable[..., Sequence[Expr]], *images: Buffer) -> list[Buffer]:
        return reduction.pixel_sums(self, terms(*images), images[0])

    def _rows_of(self, x: Buffer, dims: Sequence[int]) -> Rows | None:
        return row_job.rows_of(x, dims)

    def _job_for(self, assignments: Assignments) -> RowJob | None:
        totals = totals_in(assignments.values())
        return row_job.RowJob(self, totals[0].fold.rows) if totals else None

    def _chunk_length(self, fold: Fold) -> int:
        return reduction.chunk_length(fold)

    def _add_fold(self, fold: Fold, chunk: int, partials: Sequence[Buffer]) -> None:
        reduction.add_fold(self, fold, chunk, partials)
