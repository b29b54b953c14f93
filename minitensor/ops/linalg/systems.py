"""Square systems of equations, inverses and determinants, all by way of the LU decomposition."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from minitensor.base.spec import dimensions, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.linalg.lu import factored, invertible, substituted
from minitensor.ops.linalg.matrices import diagonals, dtype_for, identity, linking, require_same_dtype, working
from minitensor.ops.linalg.triangular import infer_solution
from minitensor.ops.math.comparison import where


class Solution(NamedTuple):
    result: Tensor
    info: Tensor


class Inverse(NamedTuple):
    inverse: Tensor
    info: Tensor


class SignAndLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _solved(a: Tensor, b: Tensor, lu: Tensor, order: Tensor, transposed: bool) -> Tensor:
    """Every derivative is a solution with the same factors."""
    return apply(SOLVE, (substituted(lu, order, b.detach(), transposed), a, b, lu, order), (transposed,))


def _solve_grads(
    g: Tensor, a: Tensor, out: Tensor, lu: Tensor, order: Tensor, transposed: bool, needs: list[bool]
) -> list[Tensor | None]:
    db = _solved(a, g, lu, order, not transposed)
    return [-(out @ db.mT if transposed else db @ out.mT) if needs[0] else None, db if needs[1] else None]


SOLVE = linking("solve", "a b lu order", {"a b": _solve_grads}, "transposed")


def _solve(op: str, A: Tensor, B: Tensor, left: bool, checks: bool) -> Solution:
    require_same_dtype(op, A=A, B=B)
    a = working(op, A, square=True)
    is_vector = left and (B.ndim == 1 or B.shape == A.shape[:-1])
    b = working(op, B[..., None] if is_vector else B, "B")
    b = b if left else b.mT
    try:
        infer_solution(a._spec, b._spec)
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None
    lu, order, _ = factors = factored(a)
    x = _solved(a, b, invertible(op, lu, factors.info) if checks else lu, order, not left).to(dtype_for(A))
    return Solution(x[..., 0] if is_vector else x if left else x.mT, factors.info)


@takes_out
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X of `A @ X = B`, or without `left` of `X @ A = B`. B may be a vector, or one for each matrix."""
    return _solve("solve", A, B, left, True).result


@takes_out
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Solution:
    """`solve`, and in place of an error the first pivot that is zero, counted from 1, or 0."""
    return _solve("solve_ex", A, B, left, check_errors)


def _invert(op: str, A: Tensor, checks: bool) -> Inverse:
    a = working(op, A, square=True)
    x, info = _solve(op, a, identity(a, a.shape[-1]), True, checks)
    return Inverse(x.to(dtype_for(A)), info)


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


def _determinant(a: Tensor, lu: Tensor, order: Tensor, parity: Tensor) -> Tensor:
    return apply(DET, (diagonals(lu).prod(-1) * parity, a, lu, order, parity))


def _det_grad(g: Tensor, a: Tensor, lu: Tensor, order: Tensor, parity: Tensor) -> Tensor:
    """A singular matrix has cofactors too. They are found for one whose zero pivots are off by a rounding error."""
    size = lu.abs().sum((-2, -1))[..., None]
    lu = lu + ((diagonals(lu) == 0) * where(size == 0, 1, size) * 2.0**-60).diag_embed()
    return _log_det_grad(g * _determinant(a, lu, order, parity), a, lu, order)


DET = linking("det", "a lu order parity", {"a": _det_grad})
LOG_DET = linking("slogdet", "a lu order", {"a": _log_det_grad})


@takes_out
def det(A: Tensor) -> Tensor:
    """The determinant of each matrix."""
    factors = factored(a := working("det", A, square=True))
    return _determinant(a, factors.lu, factors.order, factors.parity).to(dtype_for(A))


@takes_out
def slogdet(A: Tensor) -> SignAndLog:
    """The sign of each determinant, and the logarithm of its magnitude."""
    factors = factored(a := working("slogdet", A, square=True))
    pivots = diagonals(factors.lu)
    logarithm = apply(LOG_DET, (pivots.abs().log().sum(-1), a, factors.lu, factors.order))
    return SignAndLog((pivots.sign().prod(-1) * factors.parity + 0.0).to(dtype_for(A)), logarithm.to(dtype_for(A)))


def logdet(input: Tensor) -> Tensor:
    """The logarithm of each determinant, which is NaN for a negative one."""
    sign, logarithm = slogdet(working("logdet", input, "input", square=True))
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
