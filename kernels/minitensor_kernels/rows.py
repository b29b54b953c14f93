"""Folds along rows, put off until a map reads them. A device's `RowJob` then does both in one launch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from minitensor_kernels import expression, layout
from minitensor_kernels.expression import Expr, Strided
from minitensor_kernels.layout import Shape
from minitensor_kernels.plan import Plan
from minitensor_kernels.rewriting import substituted


class Rows(NamedTuple):
    """The rows of a tensor. They are its last dimensions, in any shape, unless `dims` names those of one `shape`."""

    number: int
    length: int
    itemsize: int  # of that tensor, which on a GPU decides how they are cut into vectors
    shape: Shape = ()
    dims: Shape = ()  # the outermost first
    across: bool = False  # whether each lane of a vector takes a row of its own


@dataclass(eq=False)
class RowFold:
    combine: str
    term: Expr
    shape: Shape
    result_shape: Shape
    rows: Rows


@dataclass(eq=False)
class RowTotal(Strided):
    """A fold's result, with the strides that it would have in memory."""

    fold: RowFold


def totals_of(combine: str, values: Sequence[Expr], shape: Shape, dims: Sequence[int], rows: Rows) -> list[Expr]:
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
    folds = [RowFold(combine, value.widen(), shape, kept, rows) for value in values]
    return [RowTotal(fold.term.dtype, kept, layout.dense_strides(kept), fold) for fold in folds]


def totals_in(values: Iterable[Expr | float]) -> list[RowTotal]:
    return [leaf for leaf in expression.leaves_of(values) if type(leaf) is RowTotal]


def with_totals_stored(plan: Plan, values: Iterable[Any], unless: Rows | None = None) -> list[Any]:
    """The same values, with what was put off read from memory, `unless` it is of these rows."""
    if not (totals := totals_in(values := list(values))):
        return values
    stored: dict[RowFold, Strided] = {}
    for fold in dict.fromkeys(total.fold for total in totals if total.fold.rows != unless):
        shape = fold.result_shape
        stored[fold] = plan.compute(RowTotal(fold.term.dtype, shape, layout.dense_strides(shape), fold), shape)

    def leaf_for(x: Strided) -> Strided:
        return stored[x.fold].restride(x.shape, x.strides) if isinstance(x, RowTotal) and x.fold in stored else x

    return substituted(values, leaf_for) if stored else values


def by_itself(plan: Plan, total: RowTotal) -> RowTotal:
    """The same total, with the others that its terms read taken from memory."""
    (term,) = with_totals_stored(plan, [total.fold.term])
    return replace(total, fold=replace(total.fold, term=term))
