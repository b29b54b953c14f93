"""The Cholesky decomposition, and what its factor solves."""

from typing import NamedTuple

from minitensor.base.op import Op
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.linalg.matrices import (
    PANEL,
    block,
    diagonals,
    dtype_for,
    first_of,
    identity,
    linking,
    mirrored,
    require_same_dtype,
    requiring,
    working,
)
from minitensor.ops.linalg.triangular import solve_triangular
from minitensor_kernels.expression import Buffer, call
from minitensor_kernels.plan import Plan


class Cholesky(NamedTuple):
    L: Tensor
    info: Tensor


def _factor_panel(plan: Plan, out: Buffer, x: Buffer) -> None:
    """The leading rows of the upper factor. Rows are what lies side by side in memory."""
    plan.map({out: x})
    for at in range(x.shape[-2]):
        later = slice(at + 1, None)
        head, row = block(out, at, at), block(out, at, later)
        plan.map({head: call("sqrt", head)})
        if row.numel:
            plan.map({row: row / head})
        if (rest := block(out, later, later)).numel:
            column = row.restride([*rest.shape[:-1], 1], [*row.strides[:-2], row.strides[-1], 0])
            plan.map({rest: rest - column * row})


def _gradient(g: Tensor, out: Tensor) -> Tensor:
    inner = solve_triangular(out.mT, mirrored(out.mT @ g.tril()) / 2, upper=True)
    return solve_triangular(out, inner, upper=False, left=False)


FACTOR_PANEL = Op("cholesky_panel", "x", lambda x: x.like(), _factor_panel)
CHOLESKY = linking("cholesky", "a", {"a": _gradient})
_definite = requiring("check_definite", "the matrix is not positive-definite; for the first minor that is not")


def _decomposed(op: str, A: Tensor, upper: bool, checks: bool) -> Cholesky:
    a = working(op, A, square=True)
    u = (a if upper else a.mT).detach().triu()
    for start in range(0, a.shape[-1], PANEL):
        stop = start + PANEL
        rows = u[..., start:stop, start:]
        if start:
            rows -= u[..., :start, start:stop].mT @ u[..., :start, start:]
        rows.copy_(apply(FACTOR_PANEL, (rows,)))
    info, lower = first_of(~(diagonals(u) > 0)), u.mT.tril()
    lower = apply(CHOLESKY, (_definite(op, lower, info) if checks else lower, a)).to(dtype_for(A))
    return Cholesky(lower.mT if upper else lower, info)


@takes_out
def cholesky(A: Tensor, upper: bool = False) -> Tensor:
    """The lower-triangular L of `A = L @ L.mT`, or its transpose. Only that triangle of A is read."""
    return _decomposed("cholesky", A, upper, True).L


@takes_out
def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> Cholesky:
    """`cholesky`, and in place of an error the order of the first leading minor that is not positive, or 0."""
    return _decomposed("cholesky_ex", A, upper, check_errors)


def _solved(factor: Tensor, b: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@takes_out
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """The X of `A @ X = input`, where `input2` is the Cholesky factor of A."""
    op = "cholesky_solve"
    require_same_dtype(op, input=input, input2=input2)
    return _solved(working(op, input2, "input2", square=True), working(op, input, "input"), upper).to(dtype_for(input))


@takes_out
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of the matrix that has this Cholesky factor."""
    factor = working("cholesky_inverse", input, "input", square=True)
    return _solved(factor, identity(factor, factor.shape[-1]), upper).to(dtype_for(input))
