"""The LU decomposition, with the exchanges of rows that LAPACK makes."""

from typing import NamedTuple

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.linalg.matrices import (
    PANEL,
    block,
    diagonals,
    dtype_for,
    first_of,
    identity,
    linking,
    require_matrices,
    require_same_dtype,
    requiring,
    working,
)
from minitensor.ops.linalg.triangular import infer_solution, solve_triangular
from minitensor.ops.tensor.creation import arange
from minitensor.ops.tensor.joining import cat
from minitensor_kernels.expression import Buffer, call, position, where
from minitensor_kernels.plan import Plan


class Factored(NamedTuple):
    LU: Tensor
    pivots: Tensor


class FactoredWithInfo(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


class PLU(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


def _exchange(plan: Plan, x: Buffer, at: int, other: Buffer) -> None:
    """Swap row `at` of each matrix with the row that `other` names."""
    row, down = block(x, at), len(x.shape) - 2
    theirs, other = plan.temporary(x.dtype, row.shape), other.expand(row.shape)
    plan.gather(theirs, x, other, down)
    plan.scatter(x, plan.compute(row, row.shape), other, down, "set")
    plan.map({row: theirs})


def _eliminate(plan: Plan, out: Buffer, pivots: Buffer, x: Buffer) -> None:
    """Leaves U on and above the diagonal, and L below it."""
    plan.map({out: x})
    down = [len(x.shape) - 2]
    for at in range(x.shape[-1] if x.numel else 0):
        later, pivot = slice(at + 1, None), block(pivots, at)
        with plan.scope():
            size = call("abs", column := block(out, slice(at, None), at))
            wins = size.eq(plan.reduce("maximum", [size], down)[0]) | size.ne(size)
            (first,) = plan.reduce("minimum", [where(wins, position(column.shape, down[0]), x.shape[-2])], down)
            plan.map({pivot: first + at})
            _exchange(plan, out, at, pivot)
        head, tail = block(out, at, at), block(out, later, at)
        if tail.numel:
            plan.map({tail: where(head.eq(0), 0, tail / head)})
        if (rest := block(out, later, later)).numel:
            plan.map({rest: rest - tail * block(out, at, later)})


def _infer_eliminate(x: Spec) -> tuple[Spec, Spec]:
    return x.like(), x.like((*x.shape[:-2], x.shape[-1], 1), dtypes.int64)


def _follow(plan: Plan, out: Buffer, pivots: Buffer, rows: int) -> None:
    plan.map({out: position(out.shape, len(out.shape) - 2)})
    for at in range(pivots.shape[-2] if out.numel else 0):
        with plan.scope():
            _exchange(plan, out, at, block(pivots, at))


ELIMINATE = Op("lu_panel", "x", _infer_eliminate, _eliminate, outputs="out pivots")
# From a column of the rows that each row is swapped with in turn, the column of the rows that end up in each place.
ROW_ORDER = Op(
    "row_order",
    "pivots",
    lambda pivots, rows: pivots.like((*pivots.shape[:-2], rows, 1)),
    _follow,
    attrs="rows",
    fault=lambda value, pivots, rows: RuntimeError(f"a pivot must lie between 1 and {rows}, got {value + 1}"),
)


def _in_order(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(-2, order.expand(x.shape))


def _put_back(x: Tensor, order: Tensor) -> Tensor:
    return _in_order(x, order.argsort(-2))


class Factors(NamedTuple):
    """Of float64 matrices, with no history. Their rows, taken in `order`, are L @ U."""

    lu: Tensor
    order: Tensor
    pivots: Tensor

    @property
    def info(self) -> Tensor:
        return first_of(diagonals(self.lu) == 0)

    @property
    def parity(self) -> Tensor:
        """The determinant of the exchanges."""
        swaps = (self.pivots[..., 0] != arange(self.pivots.shape[-2], device=self.lu.device)).sum(-1)
        return 1 - 2 * (swaps & 1)


def factored(a: Tensor) -> Factors:
    lu, (rows, columns) = a.detach().contiguous().clone(), a.shape[-2:]
    pivots = a.new_empty(*a.shape[:-2], min(rows, columns), 1, dtype=dtypes.int64)
    for start in range(0, min(rows, columns), PANEL):
        stop = min(start + PANEL, rows, columns)
        panel, swaps = apply(ELIMINATE, (lu[..., start:, start:stop],))
        pivots[..., start:stop, :] = swaps + start
        lu[..., start:, :] = _in_order(lu[..., start:, :], apply(ROW_ORDER, (swaps,), (rows - start,)))
        lu[..., start:, start:stop] = panel
        if stop < columns:
            right, rest = lu[..., start:stop, stop:], lu[..., stop:, stop:]
            right.copy_(solve_triangular(panel[..., : stop - start, :], right, upper=False, unitriangular=True))
            rest -= panel[..., stop - start :, :] @ right
    return Factors(lu, apply(ROW_ORDER, (pivots,), (rows,)), pivots)


def substituted(lu: Tensor, order: Tensor, b: Tensor, transposed: bool) -> Tensor:
    """The X of `A @ X = b`, or of `A.mT @ X = b`."""
    if transposed:
        halfway = solve_triangular(lu.mT, b, upper=False)
        return _put_back(solve_triangular(lu.mT, halfway, upper=True, unitriangular=True), order)
    shape = infer_solution(lu._spec, b._spec).shape
    halfway = solve_triangular(lu, _in_order(b.expand(shape), order), upper=False, unitriangular=True)
    return solve_triangular(lu, halfway, upper=True)


def _triangles(lu: Tensor) -> tuple[Tensor, Tensor]:
    count = min(lu.shape[-2:])
    return lu[..., :count].tril(-1) + identity(lu, lu.shape[-2], count), lu[..., :count, :].triu()


def _gradient(g: Tensor, out: Tensor, order: Tensor) -> Tensor:
    """The leading square is a decomposition by itself. What lies below or beside it is a solution with one factor."""
    count = min(out.shape[-2:])
    square, beside, below = (
        (..., slice(count), slice(count)),
        (..., slice(count, None)),
        (..., slice(count, None), slice(None)),
    )
    lower, upper = _triangles(out[square])
    of_lower, of_upper = lower.mT @ g[square].tril(-1), g[square].triu() @ upper.mT
    if out.shape[-1] > count:
        of_lower = of_lower - g[beside] @ out[beside].mT
    elif out.shape[-2] > count:
        of_upper = of_upper - out[below].mT @ g[below]
    inner = solve_triangular(upper.mT, of_lower.tril(-1) + of_upper.triu(), upper=False, left=False)
    grad = solve_triangular(lower.mT, cat([inner, g[..., :count, count:]], -1), upper=True, unitriangular=True)
    if out.shape[-2] > count:
        grad = cat([grad, solve_triangular(upper.mT, g[below], upper=False, left=False)], -2)
    return _put_back(grad, order)


LU = linking("lu_factor", "a order", {"a": _gradient})
invertible = requiring("check_invertible", "the matrix is singular; for the first pivot that is zero")


def _factor(op: str, A: Tensor, pivot: bool, checks: bool) -> FactoredWithInfo:
    a = working(op, A)
    if not pivot:
        raise NotImplementedError(f"{op}: pivot=False is not supported")
    factors = factored(a)
    lu = invertible(op, factors.lu, factors.info) if checks else factors.lu
    return FactoredWithInfo(
        apply(LU, (lu, a, factors.order)).to(dtype_for(A)), (factors.pivots[..., 0] + 1).int(), factors.info
    )


@takes_out
def lu_factor(A: Tensor, *, pivot: bool = True) -> Factored:
    """L and U in one matrix, and the row, counted from 1, that each row was swapped with in turn."""
    return Factored(*_factor("lu_factor", A, pivot, True)[:2])


@takes_out
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> FactoredWithInfo:
    """`lu_factor`, and in place of an error the first pivot that is zero, counted from 1, or 0."""
    return _factor("lu_factor_ex", A, pivot, check_errors)


def _order_of(op: str, lu: Tensor, pivots: Tensor) -> Tensor:
    shape = *require_matrices(op, lu, "LU").shape[:-2], min(lu.shape[-2:])
    if (require_tensor(op, pivots, "pivots").shape, pivots.dtype) != (shape, dtypes.int32):
        raise RuntimeError(f"{op}: expected int32 pivots of shape {list(shape)}, not {pivots._spec}")
    return apply(ROW_ORDER, (pivots.long()[..., None] - 1,), (lu.shape[-2],))


@takes_out
def lu_unpack(LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> PLU:
    """The P, L and U that a result of `lu_factor` stands for. Those that are not asked for are empty."""
    require_matrices("lu_unpack", LU_data, "LU_data")
    p = lower = upper = LU_data.new_empty(0)
    if unpack_pivots:
        p = _in_order(identity(LU_data, LU_data.shape[-2]), _order_of("lu_unpack", LU_data, LU_pivots)).mT
    if unpack_data:
        lower, upper = _triangles(LU_data)
    return PLU(p, lower, upper)


@takes_out
def lu(A: Tensor, *, pivot: bool = True) -> PLU:
    """A permutation P, a lower triangle L with ones on its diagonal, and an upper triangle U, whose product is A."""
    return lu_unpack(*_factor("lu", A, pivot, False)[:2])


@takes_out
def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    """`solve`, given the result of `lu_factor` for A, or with `adjoint` for its transpose."""
    require_same_dtype("lu_solve", LU=LU, B=B)
    lu, b = working("lu_solve", LU, "LU", square=True), working("lu_solve", B, "B")
    x = substituted(lu, _order_of("lu_solve", LU, pivots), b if left else b.mT, bool(adjoint) == bool(left))
    return (x if left else x.mT).to(dtype_for(B))


@takes_out
def lu_solve_for(b: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """`linalg.lu_solve`, with the right-hand side first."""
    return lu_solve(LU_data, LU_pivots, b)
