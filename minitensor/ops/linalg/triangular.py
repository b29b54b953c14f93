"""Triangular systems of equations."""

from typing import NamedTuple

from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.pointwise import same_dtype
from minitensor.ops.linalg.matrices import block, require_matrices
from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer, position
from minitensor_kernels.plan import Plan

_BLOCK = 16


def _substitute(plan: Plan, x: Buffer, a: Buffer, unit: bool) -> None:
    """Overwrite x with the solution of a lower-triangular system, in a pass for each row."""
    for row in range(a.shape[-1] - 1):
        below = slice(row + 1, None)
        solved = block(x, row) if unit else block(x, row) / block(a, row, row)
        plan.map({(rest := block(x, below)): rest - block(a, below, row) * solved})
    if not unit:
        plan.map({x: x / a.restride([*a.shape[:-1], 1], [*a.strides[:-2], sum(a.strides[-2:]), 0])})


def _inverted_blocks(plan: Plan, a: Buffer, unit: bool) -> list[Buffer]:
    """The inverses of the blocks on the diagonal, all found at once. The identity pads the last."""
    starts = range(0, a.shape[-1], _BLOCK)
    shape = len(starts), *a.shape[:-2], _BLOCK, _BLOCK
    eye = position(shape[-2:], 0).eq(position(shape[-2:], 1)).to(a.dtype)
    blocks, inverses = plan.compute(eye, shape), plan.compute(eye, shape)

    def each(stack: Buffer) -> list[Buffer]:
        filled = [slice(a.shape[-1] - start) for start in starts]
        parts = [block(stack.slice(0, number, 1), span, span) for number, span in enumerate(filled)]
        return [part.restride(part.shape[1:], part.strides[1:]) for part in parts]

    spans = [slice(start, start + _BLOCK) for start in starts]
    plan.map_each([{copy: block(a, span, span)} for copy, span in zip(each(blocks), spans, strict=True)])
    _substitute(plan, inverses, blocks, unit)
    return each(inverses)


def _by_halves(plan: Plan, x: Buffer, a: Buffer, inverses: list[Buffer]) -> None:
    """`_substitute` in matrix products."""

    def product(left: Buffer, right: Buffer) -> Buffer:
        result = plan.temporary(x.dtype, [*x.shape[:-2], left.shape[-2], x.shape[-1]])
        plan.matmul(result, left, right)
        return result

    if not (half := len(inverses) // 2):
        with plan.scope():
            plan.map({x: product(inverses[0], x)})
        return
    early, late = slice(half * _BLOCK), slice(half * _BLOCK, None)
    _by_halves(plan, block(x, early), block(a, early, early), inverses[:half])
    with plan.scope():
        plan.map({(rest := block(x, late)): rest - product(block(a, late, early), block(x, early))})
    _by_halves(plan, block(x, late), block(a, late, late), inverses[half:])


def _solve(plan: Plan, out: Buffer, a: Buffer, b: Buffer, upper: bool, unit: bool) -> None:
    if not out.numel:
        return
    order = slice(None, None, -1 if upper else 1)  # read backwards, an upper triangle is a lower one
    a = plan.compute(block(a, order, order).widen(), a.shape) if upper else plan.widened(a)
    x = plan.compute(block(b, order).widen(), out.shape)
    if a.shape[-1] <= _BLOCK:
        _substitute(plan, x, a, unit)
    else:
        _by_halves(plan, x, a, _inverted_blocks(plan, a, unit))
    plan.map({out: block(x, order)})


def infer_solution(a: Spec, b: Spec) -> Spec:
    problem = f"a system of shape {list(a.shape)} does not fit a right-hand side of shape {list(b.shape)}"
    if a.shape[-1] != b.shape[-2]:
        raise RuntimeError(problem)
    try:
        return b.like((*layout.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), same_dtype(A=a, B=b))
    except ValueError as reason:
        raise RuntimeError(f"{problem}: the batch {reason}") from None


def _grads(g: Tensor, a: Tensor, out: Tensor, upper: bool, unit: bool, needs: list[bool]) -> list[Tensor | None]:
    db: Tensor = apply(SOLVE_TRIANGULAR, (a.mT, g), (not upper, unit))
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


@takes_out
def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """The X of `A @ X = B`, or without `left` of `X @ A = B`. Only one triangle of A is read.

    With `unitriangular`, its diagonal is taken to be ones.
    """
    require_matrices("solve_triangular", A, square=True)
    require_matrices("solve_triangular", B, "B")
    if left:
        return apply(SOLVE_TRIANGULAR, (A, B), (bool(upper), bool(unitriangular)))
    return solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT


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
