"""Folds along rows, put off until a map reads them. `row_job` then does both in one launch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minitensor_kernels import expression, layout
from minitensor_kernels.cuda.arguments import INDEX_LIMIT
from minitensor_kernels.cuda.launcher import THREADS
from minitensor_kernels.cuda.pointwise import MOST_LANES
from minitensor_kernels.cuda.ptx import ACCESS_BYTES, WARP
from minitensor_kernels.cuda.row_kernel import Teams
from minitensor_kernels.expression import Buffer, Expr, Strided
from minitensor_kernels.layout import Shape, ceil_div
from minitensor_kernels.plan import Plan
from minitensor_kernels.rewriting import substituted

_SMALL = 512  # with fewer elements, the general kernels do, and there are fewer to compile
_LINE_BYTES = 128  # of the cache, which is the least that a team takes at a turn
_HELD_BYTES, _HELD_TURNS = 128, 8  # the most of a row that a thread keeps in registers, as it computes with them
_LARGEST_TEAM = 512  # so that a multiprocessor loads one long row while it computes on another
_MOST_TURNS = 64  # few enough to keep a sum's digits
_FEW_ROWS, _MOST_TURNS_OF_FEW = 32, 16  # beyond which they are better shared among many blocks


class Rows(NamedTuple):
    number: int
    length: int
    itemsize: int  # of the tensor that decides how they are cut into vectors

    @property
    def teams(self) -> Teams:
        """Whatever the number of rows and the other operands, as this fixes the order of the sums."""
        lanes = min(ACCESS_BYTES // self.itemsize, MOST_LANES)
        if self.length % lanes and self.length <= THREADS * _HELD_TURNS:
            lanes = 1
        vectors = ceil_div(self.length, lanes)
        most_turns = min(_HELD_BYTES // (lanes * max(self.itemsize, 4)), _HELD_TURNS)
        wanted = max(ceil_div(vectors, most_turns), min(vectors, _LINE_BYTES // (lanes * self.itemsize), WARP))
        size = min(1 << (wanted - 1).bit_length(), _LARGEST_TEAM)
        held = size <= THREADS and self.length % lanes == 0
        return Teams(lanes, size, max(THREADS // size, 1), ceil_div(vectors, size), held)


@dataclass(frozen=True, eq=False)
class RowFold:
    combine: str
    term: Expr
    shape: Shape
    result_shape: Shape
    rows: Rows


@dataclass(frozen=True, eq=False)
class RowTotal(Strided):
    """A fold's result, with the strides that it would have in memory."""

    fold: RowFold


def put_off(combine: str, values: Sequence[Expr], x: Buffer, dims: Sequence[int]) -> list[Expr] | None:
    """The results of folds, if x's rows are consecutive in memory and a team can take each."""
    first = len(x.shape) - len(dims)
    loops = layout.coalesce(x.shape, [x.strides], dims)
    if x.numel < _SMALL or [*dims] != [*range(first, len(x.shape))] or [steps for _, steps in loops] != [(1,)]:
        return None
    rows, kept = Rows(x.numel // loops[0][0], loops[0][0], x.itemsize), (*x.shape[:first], *[1] * len(dims))
    most_turns = _MOST_TURNS if rows.number >= _FEW_ROWS else _MOST_TURNS_OF_FEW
    if rows.teams.turns > most_turns or rows.number >= INDEX_LIMIT // 2:
        return None
    folds = [RowFold(combine, value.widen(), x.shape, kept, rows) for value in values]
    return [RowTotal(fold.term.dtype, kept, layout.dense_strides(kept), fold) for fold in folds]


def totals_in(values: Iterable[Expr | float]) -> list[RowTotal]:
    leaves = expression.lower([value for value in values if isinstance(value, Expr)]).leaves
    return [leaf for leaf in leaves if isinstance(leaf, RowTotal)]


def with_totals_stored(plan: Plan, values: Iterable[Any]) -> list[Any]:
    """For a kernel that cannot fold rows itself: the same values, with what was put off read from memory."""
    values, stored = list(values), dict[RowFold, Buffer]()
    for total in totals_in(values):
        if total.fold not in stored:
            shape = total.fold.result_shape
            stored[total.fold] = plan.compute(total.restride(shape, layout.dense_strides(shape)), shape)
    if not stored:
        return values
    return substituted(values, lambda x: stored[x.fold].restride(x.shape, x.strides) if isinstance(x, RowTotal) else x)
