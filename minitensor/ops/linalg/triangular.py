"""Triangular systems of equations."""

from typing import NamedTuple

from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.pointwise import same_dtype
from minitensor.ops.linalg.blocks import block, half_of, subtract_product
from minitensor.ops.linalg.matrices import require_matrices
from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan

_BLOCK = 64  # rows that are substituted one by one
_STRIP = 128  # columns for one team


def _substitute(plan: Plan, x: Buffer, a: Buffer, upper: bool, unit: bool) -> None:
    if upper:  # read backwards, an upper triangle is a lower one
        backwards = slice(None, None, -1)
        x, a = block(x, backwards), block(a, backwards, backwards)
    stack, count = len(x.shape) - 2, x.shape[-1] // _STRIP
    strips = x.restride(
        [*x.shape[:stack], count, x.shape[-2], _STRIP], [*x.strides[:stack], _STRIP, *x.strides[stack:]]
    )
    plan.for_each_matrix("substitute", [strips, a.unsqueeze(len(a.shape) - 2)], unit)
    plan.for_each_matrix("substitute", [block(x, columns=slice(count * _STRIP, None)), a], unit)


def solve_in_place(plan: Plan, x: Buffer, a: Buffer, *, upper: bool, unit: bool = False) -> None:
    """Overwrite x, whose rows lie side by side, with the solution of a triangular system."""
    if a.shape[-1] <= _BLOCK:
        _substitute(plan, x, a, upper, unit)
        return
    halves = slice(half := half_of(a.shape[-1])), slice(half, None)
    early, late = reversed(halves) if upper else halves
    solve_in_place(plan, block(x, early), block(a, early, early), upper=upper, unit=unit)
    subtract_product(plan, block(x, late), block(a, late, early), block(x, early))
    solve_in_place(plan, block(x, late), block(a, late, late), upper=upper, unit=unit)


def _solve(plan: Plan, out: Buffer, a: Buffer, b: Buffer, upper: bool, unit: bool) -> None:
    with plan.narrowing(out) as x:
        plan.map({x: b})
        solve_in_place(plan, x, plan.widened(a), upper=upper, unit=unit)


def infer_solution(a: Spec, b: Spec) -> Spec:
    problem = f"a system of shape {list(a.shape)} does not fit a right-hand side of shape {list(b.shape)}"
    if a.shape[-1] != b.shape[-2]:
        raise RuntimeError(problem)
    try:
        return b.like((*layout.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), same_dtype(A=a, B=b))
    except ValueError as reason:
        raise RuntimeError(f"{problem}: the batch {reason}") from None


def _grads(g: Tensor, a: Tensor, out: Tensor, upper: bool, unit: bool, needs: list[bool]) -> list[Tensor | None]:
    db = substituted(a.mT, g, not upper, unit)
    if not needs[0]:
        return [None, db]
    da = -(db @ out.mT)
    return [da.triu(unit) if upper else da.tril(-unit), db if needs[1] else None]


SOLVE_TRIANGULAR: Op = Op(
    "solve_triangular",
    "a b",
    lambda a, b, *_: infer_solution(a, b),
    _solve,
    {"a b": _grads},
    attrs="upper unit",
    cost=lambda outputs, inputs, *_: outputs[0].numel * inputs[0].shape[-1],
    amp="float32",
)


def substituted(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """`solve_triangular` for matrices that have been checked."""
    return apply(SOLVE_TRIANGULAR, (a, b), (upper, unit))


@takes_out
def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """The X of `A @ X = B`, or without `left` of `X @ A = B`. Only one triangle of A is read.

    With `unitriangular`, its diagonal is taken to be ones.
    """
    require_matrices("solve_triangular", A, square=True)
    require_matrices("solve_triangular", B, "B")
    if left:
        return substituted(A, B, bool(upper), bool(unitriangular))
    return substituted(A.mT, B.mT, not upper, bool(unitriangular)).mT


class SolutionAndSystem(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


@takes_out
def triangular_solve(
    b: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> SolutionAndSystem:
    """`linalg.solve_triangular` for A or its transpose, with the right-hand side first, and a copy of A."""
    require_matrices("triangular_solve", A, square=True)
    x = solve_triangular(A.mT if transpose else A, b, upper=bool(upper) != bool(transpose), unitriangular=unitriangular)
    return SolutionAndSystem(x, A.expand(*x.shape[:-2], -1, -1).clone())
