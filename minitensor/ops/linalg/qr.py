"""The QR decomposition, by Householder's reflections. The signs are those that LAPACK gives."""

from typing import NamedTuple

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.linalg.blocks import (
    PANEL,
    as_row,
    block,
    copied,
    depth_below,
    half_of,
    product,
    room,
    subtract_product,
    transposed,
    units,
)
from minitensor.ops.linalg.matrices import (
    dtype_for,
    identity,
    is_recorded,
    linking_factors,
    require_matrices,
    require_same_dtype,
    widened,
    working,
)
from minitensor.ops.linalg.triangular import solve_in_place, substituted
from minitensor.ops.tensor.joining import cat
from minitensor_kernels.expression import Buffer, where
from minitensor_kernels.plan import Plan

_AT_ONCE = 64  # reflections that are applied as one
_UNBLOCKED = 16  # the side of a Q up to which they are applied one by one


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


def _apply_reflections(plan: Plan, rows: Buffer, vectors: Buffer, scales: Buffer, backwards: bool) -> None:
    """Reflect each of `rows` by `I - scale * v @ v.T`, for each v in `vectors` as `factor_columns` left it.

    Each reflection's share depends on those before it, so the shares solve a triangular system.
    """
    with plan.scope():
        below = depth_below(vectors)
        v = copied(plan, vectors, where(below < 0, vectors, below.eq(0).to(vectors.dtype)))
        scaled = copied(plan, v, v * transposed(scales).to(v.dtype))
        overlaps, shares = product(plan, scaled, transposed(v)), product(plan, scaled, transposed(rows))
        solve_in_place(plan, shares, overlaps, upper=backwards, unit=True)
        subtract_product(plan, rows, transposed(shares), v)


def factor_columns(plan: Plan, columns: Buffer, scales: Buffer) -> None:
    """For transposed matrices with elements near 1. See `factoring.reflect` for what is left in them."""
    count = min(columns.shape[-2:])
    early = count if count <= PANEL else min(half_of(count), _AT_ONCE)
    done, later = block(columns, slice(early)), block(columns, slice(early, None))
    if count <= PANEL:
        plan.for_each_matrix("reflect", [done, scales])
    else:
        factor_columns(plan, done, block(scales, columns=slice(early)))
    if done.numel and later.numel:
        _apply_reflections(plan, later, done, block(scales, columns=slice(early)), backwards=False)
    if early < count:
        rest = slice(early, None)
        factor_columns(plan, block(later, columns=rest), block(scales, columns=rest))


def fill_with_q(plan: Plan, columns: Buffer, vectors: Buffer, scales: Buffer) -> None:
    """The leading columns of the product of the reflections, as rows."""
    if 0 < max(columns.shape[-2:]) <= _UNBLOCKED:
        plan.for_each_matrix("unreflect", [columns, vectors, scales])
        return
    plan.map({columns: depth_below(columns).eq(0)})
    for start in reversed(range(0, scales.shape[-1] if columns.numel else 0, _AT_ONCE)):
        these, rest = slice(start, min(start + _AT_ONCE, scales.shape[-1])), slice(start, None)
        _apply_reflections(
            plan, block(columns, rest, rest), block(vectors, these, rest), block(scales, columns=these), True
        )


def _reflect(plan: Plan, out: Buffer, scales: Buffer, a: Buffer) -> None:
    unit = transposed(units(plan, a, (-2,)))  # each column has its own, as Q does not depend on their sizes
    columns = copied(plan, out, transposed(a).to("float64") / unit)
    factor_columns(plan, columns, scales)
    plan.map({out: where(depth_below(out) < 0, columns, columns * unit)})


def _infer_reflect(a: Spec) -> tuple[Spec, Spec]:
    *stack, rows, columns = a.shape
    return a.like((*stack, columns, rows), dtypes.float64), a.like((*stack, 1, min(rows, columns)), dtypes.float64)


def _unpack(plan: Plan, q: Buffer, r: Buffer, vectors: Buffer, scales: Buffer, *_: object) -> None:
    fill_with_q(plan, columns := room(plan, q, q.shape[-1], q.shape[-2]), vectors, scales)
    plan.map({q: transposed(columns)})
    plan.map({r: where(depth_below(r) > 0, 0, block(transposed(vectors), slice(r.shape[-2])))})


def _infer_unpack(vectors: Spec, scales: Spec, q_columns: int, r_rows: int, dtype: dtypes.dtype) -> tuple[Spec, Spec]:
    *stack, columns, rows = vectors.shape
    return vectors.like((*stack, rows, q_columns), dtype), vectors.like((*stack, r_rows, columns), dtype)


def _cost(outputs: tuple[Spec, ...], *_: object) -> int:
    return 2 * outputs[0].numel * min(outputs[0].shape[-2:])


# The transpose of what LAPACK's `geqrf` leaves, and then Q and R from that.
REFLECT = Op("reflect", "a", _infer_reflect, _reflect, outputs="out scales", cost=_cost)
UNPACK = Op(
    "unpack_qr", "vectors scales", _infer_unpack, _unpack, attrs="q_columns r_rows dtype", outputs="out r", cost=_cost
)


def _gradient(dq: Tensor, dr: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """Q depends on the leading square of R alone. The other columns of a wide matrix are Q times those of R."""
    count = r.shape[-2]
    if count > r.shape[-1]:
        raise RuntimeError("qr: with mode='complete', a matrix with more rows than columns has no gradient")
    within, dr = q.mT @ dq, dr.triu()
    turn = within - dr @ r.mT
    through_q = dq + q @ ((turn - turn.mT).tril(-1) - within)
    if count == r.shape[-1]:
        return q @ dr + substituted(r, through_q.mT, upper=True).mT
    leading = substituted(r[..., :count], through_q.mT, upper=True).mT
    return q @ dr + cat([leading, r.new_zeros(*q.shape[:-1], r.shape[-1] - count)], -1)


_linked = linking_factors("qr", "q r", _gradient)


@takes_out
def qr(A: Tensor, mode: str = "reduced") -> QR:
    """Q with orthonormal columns and upper-triangular R, whose product is A.

    Mode "complete" makes Q square, and "r" leaves it empty.
    """
    a = widened("qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    count = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    attrs = 0 if mode == "r" and not is_recorded(a) else count, count, a.dtype
    q, r = _linked(a, *apply(UNPACK, apply(REFLECT, (a.detach(),)), attrs))
    return QR(A.new_empty(0) if mode == "r" else q.to(dtype_for(A)), r.to(dtype_for(A)))


@takes_out
def qr_of_some(input: Tensor, some: bool = True) -> QR:
    """`linalg.qr`, whose mode is "reduced" with `some` and "complete" without."""
    return qr(input, "reduced" if some else "complete")


def _multiply_reflections(plan: Plan, out: Buffer, a: Buffer, tau: Buffer) -> None:
    vectors = transposed(block(a, columns=slice(tau.shape[-1])))
    columns = room(plan, out, out.shape[-1], out.shape[-2])
    fill_with_q(plan, columns, copied(plan, vectors, vectors), as_row(tau))
    plan.map({out: transposed(columns)})


HOUSEHOLDER_PRODUCT = Op("householder_product", "a tau", lambda a, tau: a.like(), _multiply_reflections, cost=_cost)


@remembered
def _check_reflections(op: str, a: Spec, tau: Spec) -> None:
    if tau.ndim + 1 != a.ndim or tau.shape[:-1] != a.shape[:-2] or not tau.shape[-1] <= a.shape[-1] <= a.shape[-2]:
        raise RuntimeError(f"{op}: shape {list(a.shape)} does not hold reflections for tau of shape {list(tau.shape)}")


@takes_out
def householder_product(A: Tensor, tau: Tensor) -> Tensor:
    """The leading columns of the product of reflections `I - tau * v @ v.T`, whose vectors lie below A's diagonal."""
    op = "householder_product"
    require_same_dtype(op, A=A, tau=tau)
    _check_reflections(op, require_matrices(op, A), tau._spec)
    if not (is_recorded(A) or is_recorded(tau)):
        return apply(HOUSEHOLDER_PRODUCT, (A.to(dtype_for(A)), tau))
    a = working(op, A)  # and all the reflections as one, in ops that have gradients
    v = a[..., : tau.shape[-1]].tril(-1) + identity(a, a.shape[-2], tau.shape[-1])
    scaled = v.mT * tau.double()[..., None]
    shares = substituted(scaled @ v, scaled[..., : a.shape[-1]], upper=True, unit=True)
    return (identity(a, *a.shape[-2:]) - v @ shares).to(dtype_for(A))
