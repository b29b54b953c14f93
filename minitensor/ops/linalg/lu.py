"""The LU decomposition, with the exchanges of rows that LAPACK makes."""

from typing import NamedTuple

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.guards import require_zeros
from minitensor.ops.linalg.blocks import (
    PANEL,
    as_row,
    block,
    copied,
    depth_below,
    diagonal,
    first_of,
    half_of,
    subtract_product,
    transposed,
)
from minitensor.ops.linalg.matrices import dtype_for, refusal, require_matrices, require_same_dtype, widened
from minitensor.ops.linalg.triangular import infer_solution, solve_in_place, substituted
from minitensor.ops.tensor.joining import cat
from minitensor_kernels.expression import Buffer, position, where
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


def _factor_columns(plan: Plan, lu: Buffer, pivots: Buffer, start: int, stop: int) -> None:
    """Those before them are done, and these are up to date. Rows are exchanged in all columns."""
    count, below = min(stop, lu.shape[-2]) - start, slice(start, None)
    if count == stop - start <= PANEL:
        panel, swaps = block(lu, below, slice(start, stop)), block(pivots, columns=slice(start, stop))
        with plan.scope():
            columns = copied(plan, transposed(panel), transposed(panel))
            plan.for_each_matrix("eliminate", [columns, swaps])
            if panel.shape != lu.shape:
                plan.for_each_matrix("exchange", [block(lu, below), swaps])
            plan.map({panel: transposed(columns)})
        if start:
            plan.map({swaps: swaps + start})
        return
    middle = start + (half_of(count) if count == stop - start else count)
    early, late, lower = slice(start, middle), slice(middle, stop), slice(middle, None)
    _factor_columns(plan, lu, pivots, start, middle)
    solve_in_place(plan, block(lu, early, late), block(lu, early, early), upper=False, unit=True)
    if middle < lu.shape[-2]:
        subtract_product(plan, block(lu, lower, late), block(lu, lower, early), block(lu, early, late))
        _factor_columns(plan, lu, pivots, middle, stop)


def _follow(plan: Plan, order: Buffer, pivots: Buffer) -> None:
    """From the row that each row is swapped with in turn, a column of the rows that end up in each place."""
    plan.map({order: position(order.shape, len(order.shape) - 2)})
    plan.for_each_matrix("exchange", [order, pivots])


def _factor(
    plan: Plan, out: Buffer, order: Buffer, pivots: Buffer, info: Buffer, a: Buffer, refuses: bool, caller: str
) -> None:
    swaps = plan.temporary("int64", as_row(pivots).shape)
    plan.map({out: a})
    if a.numel:
        _factor_columns(plan, out, swaps, 0, a.shape[-1])
    _follow(plan, order, swaps)
    plan.map({as_row(pivots): swaps + 1})
    first_of(plan, info, diagonal(out), diagonal(out).eq(0), refuses)


def _infer_factors(a: Spec, *_: object) -> tuple[Spec, ...]:
    *stack, rows, columns = a.shape
    pivots, info = a.like((*stack, min(rows, columns)), dtypes.int32), a.like(tuple(stack), dtypes.int32)
    return a.like(dtype=dtypes.float64), a.like((*stack, rows, 1), dtypes.int64), pivots, info


def _follow_given(plan: Plan, out: Buffer, pivots: Buffer, rows: int) -> None:
    number = pivots.to("int64")
    require_zeros(plan, where((number < 1) | (number > rows), number + 2**32, 0), len(pivots.shape))
    # On a GPU, the launches after a fault still run.
    _follow(plan, out, as_row(plan.compute(where((number < 1) | (number > rows), 0, number - 1), pivots.shape)))


ROW_ORDER = Op(
    "row_order",
    "pivots",
    lambda pivots, rows: pivots.like((*pivots.shape[:-1], rows, 1), dtypes.int64),
    _follow_given,
    attrs="rows",
    fault=lambda value, pivots, rows: RuntimeError(f"a pivot must lie between 1 and {rows}, got {value - 2**32}"),
)


def _in_order(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(-2, order.expand(x.shape))


def _put_back(x: Tensor, order: Tensor) -> Tensor:
    return _in_order(x, order.argsort(-2))


def _unit_lower(plan: Plan, out: Buffer, x: Buffer) -> None:
    plan.map({out: where(depth_below(x) > 0, x.widen(), depth_below(x).eq(0).to(x.widen().dtype))})


def _permutation(plan: Plan, out: Buffer, order: Buffer, dtype: dtypes.dtype) -> None:
    plan.map({out: transposed(order).eq(position(out.shape[-2:], 0))})


UNIT_LOWER = Op("unit_lower", "x", lambda x: x.like(), _unit_lower, {"x": lambda g: g.tril(-1)})
# The matrices that put rows back from this order.
PERMUTATION = Op(
    "permutation_matrix",
    "order",
    lambda order, dtype: order.like((*order.shape[:-1], order.shape[-2]), dtype),
    _permutation,
    attrs="dtype",
)


def _triangles(lu: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = lu.shape[-2:]
    lower, upper = lu[..., :rows] if rows < columns else lu, lu[..., :columns, :] if columns < rows else lu
    return apply(UNIT_LOWER, (lower,)), upper.triu()


def _gradient(g: Tensor, out: Tensor, order: Tensor, specs: list[Spec]) -> Tensor:
    """The leading square is a decomposition by itself. What lies below or beside it is a solution with one factor."""
    count, g, out = min(out.shape[-2:]), g.to(specs[0].dtype), out.to(specs[0].dtype)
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
    inner = substituted(upper, (of_lower.tril(-1) + of_upper.triu()).mT, upper=True).mT
    inner = cat([inner, g[beside]], -1) if out.shape[-1] > count else inner
    grad = substituted(lower.mT, inner, upper=True, unit=True)
    if out.shape[-2] > count:
        grad = cat([grad, substituted(upper, g[below].mT, upper=True).mT], -2)
    return _put_back(grad, order)


# L and U in float64, whose product is the matrix's rows in `order`, and LAPACK's `pivots` and `info`.
LU = Op(
    "lu_factor",
    "a",
    _infer_factors,
    _factor,
    {"a": _gradient},
    attrs="refuses caller",
    outputs="out order pivots info",
    fault=refusal("the matrix is singular; pivot {} is the first that is zero"),
    cost=lambda outputs, inputs, *_: outputs[0].numel * min(outputs[0].shape[-2:]),
)


def _factored(op: str, A: Tensor, pivot: bool, checks: bool) -> tuple[Tensor, ...]:
    """The results of `LU`, with the first in A's dtype."""
    a = widened(op, A)
    if not pivot:
        raise NotImplementedError(f"{op}: pivot=False is not supported")
    lu, *rest = apply(LU, (a,), (bool(checks), op))
    return lu.to(dtype_for(A)), *rest


@takes_out
def lu_factor(A: Tensor, *, pivot: bool = True) -> Factored:
    """L and U in one matrix, and the row, counted from 1, that each row was swapped with in turn."""
    both, _, pivots, _ = _factored("lu_factor", A, pivot, True)
    return Factored(both, pivots)


@takes_out
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> FactoredWithInfo:
    """`lu_factor`, and in place of an error the first pivot that is zero, counted from 1, or 0."""
    both, _, pivots, info = _factored("lu_factor_ex", A, pivot, check_errors)
    return FactoredWithInfo(both, pivots, info)


def _order_of(op: str, lu: Tensor, pivots: Tensor) -> Tensor:
    shape = *require_matrices(op, lu, "LU").shape[:-2], min(lu.shape[-2:])
    if (require_tensor(op, pivots, "pivots").shape, pivots.dtype) != (shape, dtypes.int32):
        raise RuntimeError(f"{op}: expected int32 pivots of shape {list(shape)}, not {pivots._spec}")
    return apply(ROW_ORDER, (pivots,), (lu.shape[-2],))


@takes_out
def lu_unpack(LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> PLU:
    """The P, L and U that a result of `lu_factor` stands for. Those that are not asked for are empty."""
    require_matrices("lu_unpack", LU_data, "LU_data")
    p = lower = upper = LU_data.new_empty(0)
    if unpack_pivots:
        p = apply(PERMUTATION, (_order_of("lu_unpack", LU_data, LU_pivots),), (LU_data.dtype,))
    if unpack_data:
        lower, upper = _triangles(LU_data)
    return PLU(p, lower, upper)


@takes_out
def lu(A: Tensor, *, pivot: bool = True) -> PLU:
    """A permutation P, a lower triangle L with ones on its diagonal, and an upper triangle U, whose product is A."""
    both, order, _, _ = _factored("lu", A, pivot, False)
    return PLU(apply(PERMUTATION, (order,), (both.dtype,)), *_triangles(both))


@takes_out
def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    """`solve`, given the result of `lu_factor` for A, or with `adjoint` for its transpose."""
    require_same_dtype("lu_solve", LU=LU, B=B)
    lu, b = widened("lu_solve", LU, "LU", square=True), widened("lu_solve", B, "B")
    order, b = _order_of("lu_solve", LU, pivots), b if left else b.mT
    if bool(adjoint) == bool(left):
        x = _put_back(substituted(lu.mT, substituted(lu.mT, b, upper=False), upper=True, unit=True), order)
    else:
        b = _in_order(b.expand(infer_solution(lu._spec, b._spec).shape), order)
        x = substituted(lu, substituted(lu, b, upper=False, unit=True), upper=True)
    return (x if left else x.mT).to(dtype_for(B))


@takes_out
def lu_solve_for(b: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """`linalg.lu_solve`, with the right-hand side first."""
    return lu_solve(LU_data, LU_pivots, b)
