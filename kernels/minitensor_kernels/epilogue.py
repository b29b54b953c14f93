"""What a product may do with each tile of its result while that is still in registers."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from minitensor_kernels.expression import Buffer, Expr, call, position, where


class Epilogue(NamedTuple):
    """Add `residual`, apply ReLU, and take the `Moments` of each column. Each step rounds as an op of its own would.

    The residual has the result's dtype and lies as the result does, so a kernel finds it at a fixed distance.
    """

    residual: Buffer | None = None
    relu: bool = False
    measures: bool = False

    def for_view(self, view: Buffer, of: Buffer | None = None) -> Epilogue:
        """The same for a view of the result. `of` is the result, if the view may start elsewhere."""
        if not self.residual:
            return self
        address = self.residual.address + (view.address.constant - (of or view).address.constant)
        return self._replace(residual=replace(view, address=address))

    def applied_to(self, product: Expr, dtype: str) -> Expr:
        """For a pass that finishes the result outside the product's kernel. It takes no moments."""
        value = product.to(dtype)
        if self.residual:
            value = (value + self.residual).to(dtype)
        return where(value < 0, 0, value).to(dtype) if self.relu else value


PLAIN = Epilogue()


class Moments(NamedTuple):
    """A summary of each column of a result, for every run of `run` rows. The last run may be shorter.

    `table` is [runs, 3, columns]: the run's first value, the sum of the deviations from it, and that of their squares.
    Measuring from one of the values keeps a large mean from swamping the variance.
    """

    table: Buffer
    run: int
    rows: int

    def about(self, pivot: Expr) -> tuple[Expr, Expr]:
        """The two sums of each run, as [runs, columns, 1, 1], measured from `pivot` instead and in its dtype."""
        runs = self.table.shape[0]
        parts = (self.table.slice(1, part, 1).permute(0, 2, 1).unsqueeze(3) for part in range(3))
        first, total, squares = (part.to(pivot.dtype) for part in parts)
        count = call("minimum", self.rows - position([runs, 1, 1, 1], 0) * self.run, self.run).to(pivot.dtype)
        gap = first - pivot
        moved = total + count * gap
        return moved, squares + gap * (total + moved)
