"""Square systems of equations, inverses and determinants, all by way of the LU decomposition."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from minitensor.base.op import Op
from minitensor.base.spec import Spec, dimensions, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.linalg.blocks import as_matrix, as_row, copied, diagonal, transposed
from minitensor.ops.linalg.lu import LU
from minitensor.ops.linalg.matrices import diagonals, dtype_for, identity, require_same_dtype, widened
from minitensor.ops.linalg.triangular import infer_solution, solve_in_place
from minitensor.ops.math.comparison import where
from minitensor_kernels import expression
from minitensor_kernels.expression import Buffer, Expr, call, position
from minitensor_kernels.plan import Plan


class Solution(NamedTuple):
    result: Tensor
    info: Tensor


class Inverse(NamedTuple):
    inverse: Tensor
    info: Tensor


class SignAndLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _substitute(plan: Plan, out: Buffer, a: Buffer, b: Buffer, lu: Buffer, order: Buffer, adjoint: bool) -> None:
    """The X of `A @ X = b`, or of `A.mT @ X = b`, from the factors of A."""
    rows, down = order.expand(out.shape), len(out.shape) - 2
    if adjoint:
        x = copied(plan, out, b)
        solve_in_place(plan, x, transposed(lu), upper=False)
        solve_in_place(plan, x, transposed(lu), upper=True, unit=True)
        plan.scatter(out, plan.compute(x.to(out.dtype), out.shape), rows, down, "set")
    else:
        plan.gather(out, b.expand(out.shape), rows, down)
        x = copied(plan, out, out)
        solve_in_place(plan, x, lu, upper=False, unit=True)
        solve_in_place(plan, x, lu, upper=True)
        plan.map({out: x})


def _solved(a: Tensor, b: Tensor, lu: Tensor, order: Tensor, adjoint: bool) -> Tensor:
    """Every derivative is a solution with the same factors."""
    return apply(SOLVE, (a, b, lu, order), (adjoint,))


def _solve_grads(
    g: Tensor, a: Tensor, out: Tensor, lu: Tensor, order: Tensor, adjoint: bool, needs: list[bool]
) -> list[Tensor | None]:
    db = _solved(a, g, lu, order, not adjoint)
    return [-(out @ db.mT if adjoint else db @ out.mT) if needs[0] else None, db if needs[1] else None]


SOLVE = Op(
    "solve",
    "a b lu order",
    lambda a, b, *_: infer_solution(a, b),
    _substitute,
    {"a b": _solve_grads},
    attrs="adjoint",
    cost=lambda outputs, inputs, *_: 2 * outputs[0].numel * inputs[0].shape[-1],
)


def _solve(op: str, A: Tensor, B: Tensor, left: bool, checks: bool) -> Solution:
    require_same_dtype(op, A=A, B=B)
    a = widened(op, A, square=True)
    is_vector = left and (B.ndim == 1 or B.shape == A.shape[:-1])
    b = widened(op, B[..., None] if is_vector else B, "B")
    b = b if left else b.mT
    try:
        infer_solution(a._spec, b._spec)
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None
    lu, order, _, info = apply(LU, (a.detach(),), (bool(checks), op))
    x = _solved(a, b, lu, order, not left).to(dtype_for(A))
    return Solution(x[..., 0] if is_vector else x if left else x.mT, info)


@takes_out
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X of `A @ X = B`, or without `left` of `X @ A = B`. B may be a vector, or one for each matrix."""
    return _solve("solve", A, B, left, True).result


@takes_out
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Solution:
    """`solve`, and in place of an error the first pivot that is zero, counted from 1, or 0."""
    return _solve("solve_ex", A, B, left, check_errors)


def _invert(op: str, A: Tensor, checks: bool) -> Inverse:
    lu, order, _, info = apply(LU, ((a := widened(op, A, square=True)).detach(),), (bool(checks), op))
    return Inverse(_solved(a, identity(a, a.shape[-1]), lu, order, False).to(dtype_for(A)), info)


@takes_out
def inv(A: Tensor) -> Tensor:
    """The inverse of each matrix."""
    return _invert("inv", A, True).inverse


@takes_out
def inv_ex(A: Tensor, *, check_errors: bool = False) -> Inverse:
    """`inv`, and in place of an error the first pivot that is zero, counted from 1, or 0."""
    return _invert("inv_ex", A, check_errors)


def _log_det_grad(g: Tensor, a: Tensor, lu: Tensor, order: Tensor) -> Tensor:
    return g[..., None, None] * _solved(a, identity(a, a.shape[-1]), lu, order, True)


def _product_of(plan: Plan, lu: Buffer, pivots: Buffer, factor: Callable[[Buffer], Expr]) -> Expr:
    """Over U's diagonal, with the sign of the exchanges."""
    is_swapped = as_row(pivots).to("int64").ne(position(pivots.shape[-1:]) + 1)
    factors = factor(diagonal(lu))
    return plan.reduce("mul", [expression.where(is_swapped, -factors, factors)], [len(lu.shape) - 1])[0]


def _determinant(plan: Plan, out: Buffer, a: Buffer, lu: Buffer, order: Buffer, pivots: Buffer) -> None:
    plan.map({as_matrix(out): _product_of(plan, lu, pivots, lambda heads: heads)})


def _log_determinant(
    plan: Plan, out: Buffer, sign: Buffer, a: Buffer, lu: Buffer, order: Buffer, pivots: Buffer
) -> None:
    (total,) = plan.reduce("add", [call("log", call("abs", diagonal(lu)))], [len(lu.shape) - 1])
    plan.map(
        {as_matrix(out): total, as_matrix(sign): _product_of(plan, lu, pivots, lambda heads: call("sign", heads)) + 0.0}
    )


def _det_grad(g: Tensor, a: Tensor, lu: Tensor, order: Tensor, pivots: Tensor) -> Tensor:
    """A singular matrix has cofactors too. They are found for one whose zero pivots are off by a rounding error.

    Its determinant and its inverse are far from 1, so those are in float64.
    """
    size, a = lu.abs().sum((-2, -1))[..., None], a.double()
    lu = lu + ((diagonals(lu) == 0) * where(size == 0, 1, size) * 2.0**-60).diag_embed()
    return _log_det_grad(g * apply(DET, (a, lu, order, pivots)), a, lu, order)


def _for_each(a: Spec, *_: Spec) -> Spec:
    return a.like(a.shape[:-2])


DET = Op("det", "a lu order pivots", _for_each, _determinant, {"a": _det_grad})
LOG_DET = Op(
    "slogdet",
    "a lu order pivots",
    lambda *specs: (_for_each(*specs),) * 2,
    _log_determinant,
    {"a": _log_det_grad},
    outputs="out sign",
)


def _with_factors(op: str, A: Tensor) -> tuple[Tensor, ...]:
    a = widened(op, A, square=True)
    return a, *apply(LU, (a.detach(),), (False, op))[:3]


@takes_out
def det(A: Tensor) -> Tensor:
    """The determinant of each matrix."""
    return apply(DET, _with_factors("det", A)).to(dtype_for(A))


@takes_out
def slogdet(A: Tensor) -> SignAndLog:
    """The sign of each determinant, and the logarithm of its magnitude."""
    logarithm, sign = apply(LOG_DET, _with_factors("slogdet", A))
    return SignAndLog(sign.to(dtype_for(A)), logarithm.to(dtype_for(A)))


def logdet(input: Tensor) -> Tensor:
    """The logarithm of each determinant, which is NaN for a negative one."""
    sign, logarithm = slogdet(widened("logdet", input, "input", square=True))
    return (logarithm + sign.log()).to(dtype_for(input))


def _as_square(op: str, A: Tensor, leading: int) -> Tensor:
    if (size := math.prod(A.shape[:leading])) != math.prod(A.shape[leading:]):
        raise RuntimeError(
            f"{op}: the first {leading} sizes of {list(A.shape)} and the others differ in their products"
        )
    return A.reshape(size, size)


@takes_out
def tensorinv(A: Tensor, ind: int = 2) -> Tensor:
    """The inverse under `tensordot`, with the first `ind` dimensions as the rows."""
    shape = require_tensor("tensorinv", A, "A").shape
    if integer("tensorinv", "ind", ind) < 1:
        raise RuntimeError(f"tensorinv: ind must be at least 1, not {ind}")
    return _invert("tensorinv", _as_square("tensorinv", A, ind), True).inverse.reshape((*shape[ind:], *shape[:ind]))


@takes_out
def tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """The X of `tensordot(A, X, X.ndim) = B`, after A's `dims` have been moved to its end."""
    require_same_dtype("tensorsolve", A=A, B=B)
    moved = dimensions("tensorsolve", dims or (), A.ndim)
    A = A.movedim(moved, tuple(range(A.ndim - len(moved), A.ndim)))
    return _solve("tensorsolve", _as_square("tensorsolve", A, B.ndim), B.flatten(), True, True).result.reshape(
        A.shape[B.ndim :]
    )
