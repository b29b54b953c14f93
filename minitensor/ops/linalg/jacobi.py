"""Jacobi's method, which turns pairs of rows until all are orthogonal. It finds the last digits of an SVD.

Rows go in blocks, so that most of the work is matrix products. For each pair of blocks, plane rotations of their small
Gram matrix are gathered into one turn. A pair that is orthogonal already is left exactly as it is, so sweeps after the
last one that was needed change no bit.
"""

import math

from minitensor.base.op import Op
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.guards import guard
from minitensor.ops.linalg.blocks import PANEL, block
from minitensor.ops.linalg.matrices import LinAlgError, can_read, identity
from minitensor.ops.tensor.creation import tensor
from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer, Expr, call, position, where
from minitensor_kernels.plan import Plan

_MOST_SWEEPS = 40
_NOTHING = 1e-60  # a squared length at which a row is zero, beside elements of about 1


def _rotate_and_swap(plan: Plan, first: Buffer, second: Buffer, cos: Buffer, sin: Buffer) -> None:
    plan.map({first: sin * first + cos * second, second: cos * first - sin * second})


def _sweep(plan: Plan, out: Buffer, gram: Buffer, tolerance: Expr) -> None:
    """Neighbours rotate and change places, the even pairs and the odd in turn, so that each row meets every other."""
    *batch, _, size = gram.shape
    both = plan.temporary(gram.dtype, [*batch, size, 2 * size])
    g, turn = block(both, columns=slice(size)), block(both, columns=slice(size, None))
    plan.map({g: gram, turn: position([size, size], 0).eq(position([size, size], 1))})
    across = *range(len(batch)), len(batch) + 1, len(batch)

    def diagonal(rows: slice, columns: slice) -> Buffer:
        part = block(g, rows, columns)
        return part.restride([*part.shape[:-1], 1], [*part.strides[:-2], sum(part.strides[-2:]), 0])

    for step in range(size):
        left, right = slice(step % 2, size - 1, 2), slice(step % 2 + 1, size, 2)
        p, q, overlap = diagonal(left, left), diagonal(right, right), diagonal(left, right)
        if not overlap.numel:
            continue
        ratio = (q - p) / (2 * overlap)
        tangent = call("copysign", 1 / (call("abs", ratio) + call("sqrt", 1 + ratio * ratio)), ratio)
        matters = (call("abs", overlap) > tolerance * call("sqrt", p * q)) & (call("minimum", p, q) > _NOTHING)
        tangent = where(matters, tangent, 0)
        with plan.scope():
            cos, sin = (plan.temporary(gram.dtype, overlap.shape) for _ in range(2))
            secant = call("sqrt", 1 + tangent * tangent)
            plan.map({cos: 1 / secant, sin: tangent / secant})
            _rotate_and_swap(plan, block(both, left), block(both, right), cos, sin)
            columns = block(g, columns=left), block(g, columns=right)
            _rotate_and_swap(plan, *columns, cos.permute(*across), sin.permute(*across))
    plan.map({out: block(turn, slice(None, None, -1))})  # the swaps have reversed the rows


SWEEP = Op("jacobi_sweep", "gram tolerance", lambda gram, tolerance: gram.like(), _sweep, numbers="tolerance")
CHECK_CONVERGED = guard(
    "check_converged",
    lambda moved: moved.eq(0),
    LinAlgError,
    "the iteration did not converge; for the elements that still moved",
)


def _next_partners(pairs: int) -> list[int]:
    """A round robin. Blocks 2k and 2k + 1 are a pair, and all but block 0 move one place round the table."""
    ring = [*range(2, 2 * pairs, 2), *range(2 * pairs - 1, 0, -2)]
    source = dict(zip(ring[1:] + ring[:1], ring, strict=True))
    return [source.get(place, 0) for place in range(2 * pairs)]


def orthogonal_rows(op: str, x: Tensor, width: int) -> Tensor:
    """Turn the rows of float64 matrices until their first `width` columns are orthogonal. Those are to be near 1."""
    *batch, count, length = x.shape
    if count < 2 or not x.numel():
        return x
    pairs = layout.ceil_div(count, 2 * PANEL)
    size = 2 * layout.ceil_div(count, 2 * pairs)
    rows = x.new_zeros(math.prod(batch), pairs * size, length)
    rows[:, :count] = x.reshape(-1, count, length)
    rows = rows.view(-1, pairs, size, length)
    partners, still = tensor(_next_partners(pairs), device=x.device), identity(rows, size)
    tolerance = 2.0**-52 * (2 + math.sqrt(width))
    for _ in range(_MOST_SWEEPS):
        moved = x.new_zeros(len(rows))
        for _ in range(2 * pairs - 1):
            turn = apply(SWEEP, (rows[..., :width] @ rows[..., :width].mT, tolerance))
            rows, moved = turn @ rows, moved + (turn != still).sum((1, 2, 3))
            if pairs > 1:
                rows = rows.view(len(rows), 2 * pairs, -1).index_select(1, partners).view(rows.shape)
        if can_read(x) and not moved.any():
            break
    # A Graph would drop a check that nothing depends on.
    return (rows.flatten(1, 2)[:, :count] - apply(CHECK_CONVERGED, (moved,), (op,))[:, None, None]).reshape(x.shape)
