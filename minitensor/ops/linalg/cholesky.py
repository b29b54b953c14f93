"""The Cholesky decomposition, and what its factor solves."""

from typing import NamedTuple

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.linalg.blocks import (
    PANEL,
    block,
    copied,
    depth_below,
    diagonal,
    first_of,
    subtract_product,
    transposed,
)
from minitensor.ops.linalg.matrices import (
    dtype_for,
    identity,
    is_recorded,
    linking,
    mirrored,
    refusal,
    require_same_dtype,
    widened,
)
from minitensor.ops.linalg.triangular import substituted
from minitensor_kernels.expression import Buffer, where
from minitensor_kernels.plan import Plan


class Cholesky(NamedTuple):
    L: Tensor
    info: Tensor


def _factor(plan: Plan, out: Buffer, info: Buffer, a: Buffer, upper: bool, refuses: bool, caller: str) -> None:
    """It finds the upper factor, a panel of rows at a time."""
    u = copied(plan, a, a if upper else transposed(a))
    for start in range(0, a.shape[-1], PANEL):
        done, panel, rest = slice(start), slice(start, start + PANEL), slice(start, None)
        subtract_product(plan, block(u, panel, rest), transposed(block(u, done, panel)), block(u, done, rest))
        plan.for_each_matrix("cholesky", [block(u, panel, rest)])
    heads = diagonal(u)
    first_of(plan, info, heads, (heads > 0).eq(False), refuses)
    plan.map({out if upper else transposed(out): where(depth_below(u) > 0, 0, u)})


def _infer(a: Spec, *_: object) -> tuple[Spec, Spec]:
    return a.like(), a.like(a.shape[:-2], dtypes.int32)


def _gradient(g: Tensor, out: Tensor, upper: bool) -> Tensor:
    g, lower = (g.mT, out.mT) if upper else (g, out)
    inner = substituted(lower.mT, mirrored(lower.mT @ g.tril()) / 2, upper=True)
    return substituted(lower.mT, inner.mT, upper=True).mT


CHOLESKY = Op(
    "cholesky",
    "a",
    _infer,
    _factor,
    {"a": _gradient},
    attrs="upper refuses caller",
    outputs="out info",
    fault=refusal("the matrix is not positive-definite; its leading minor of order {} is the first that is not"),
    cost=lambda outputs, inputs, *_: outputs[0].numel * outputs[0].shape[-1] // 3,
)


def _decomposed(op: str, A: Tensor, upper: bool, checks: bool) -> Cholesky:
    factor, info = apply(CHOLESKY, (widened(op, A, square=True),), (bool(upper), bool(checks), op))
    return Cholesky(factor.to(dtype_for(A)), info)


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
    return substituted(lower.mT, substituted(lower, b, upper=False), upper=True)


@takes_out
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """The X of `A @ X = input`, where `input2` is the Cholesky factor of A."""
    op = "cholesky_solve"
    require_same_dtype(op, input=input, input2=input2)
    return _solved(widened(op, input2, "input2", square=True), widened(op, input, "input"), upper).to(dtype_for(input))


LINK_INVERSE = linking(
    "link_cholesky_inverse", "lower", {"lower": lambda g, out, lower: (out @ -(g + g.mT) @ (out @ lower.tril())).tril()}
)


@takes_out
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of the matrix that has this Cholesky factor."""
    factor = widened("cholesky_inverse", input, "input", square=True)
    inverse = _solved(factor.detach(), identity(factor, factor.shape[-1]), upper)
    if is_recorded(factor):
        inverse = apply(LINK_INVERSE, (inverse, factor.mT if upper else factor))
    return inverse.to(dtype_for(input))
