"""The QR decomposition, by Householder's reflections. The signs are those that LAPACK gives."""

from typing import NamedTuple

from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.linalg.matrices import (
    PANEL,
    block,
    dtype_for,
    identity,
    linking_factors,
    require_same_dtype,
    working,
)
from minitensor.ops.linalg.triangular import solve_triangular
from minitensor.ops.math import comparison
from minitensor.ops.tensor.joining import cat
from minitensor_kernels.expression import Buffer, call, where
from minitensor_kernels.plan import Plan


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


def _reflect(plan: Plan, out: Buffer, scales: Buffer, x: Buffer) -> None:
    """Leaves R on and above the diagonal. Below it is each reflection's vector v, less its leading 1.

    The reflection is `I - scale * v @ v.T`.
    """
    plan.map({out: x})
    down = [len(x.shape) - 2]
    for at in range(x.shape[-1]):
        later = slice(at + 1, None)
        head, tail, scale = block(out, at, at), block(out, later, at), block(scales, 0, at)
        with plan.scope():
            (squares,) = plan.reduce("add", [tail * tail], down)
            is_done = squares.eq(0)
            length = where(is_done, head, -call("copysign", call("sqrt", head * head + squares), head))
            lead = plan.temporary(x.dtype, head.shape)
            plan.map(
                {head: length, lead: where(is_done, 1, head - length), scale: where(is_done, 0, 1 - head / length)}
            )
            plan.map({tail: tail / lead})
            row, rest = block(out, at, later), block(out, later, later)
            if row.numel:
                shares = plan.compute((row + plan.reduce("add", [tail * rest], down)[0]) * scale, row.shape)
                plan.map({row: row - shares})
                plan.map({rest: rest - tail * shares})


def _infer_reflect(x: Spec) -> tuple[Spec, Spec]:
    return x.like(), x.like((*x.shape[:-2], 1, x.shape[-1]))


REFLECT = Op("reflect_panel", "x", _infer_reflect, _reflect, outputs="out scales")


def _combined(panel: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """V and T such that the product of a panel's reflections is `I - V @ T @ V.T`."""
    v = panel.tril(-1) + identity(panel, *panel.shape[-2:])
    weights = identity(panel, panel.shape[-1]) * scales
    return v, solve_triangular(scales.mT * (v.mT @ v), weights, upper=True, unitriangular=True)


def magnitudes(a: Tensor) -> Tensor:
    """For each matrix, a power of two near its largest element. Dividing by it keeps squares in range."""
    if not a.numel():
        return a.new_ones(*a.shape[:-2], 1, 1)
    largest = a.abs().amax((-2, -1), keepdim=True)
    return comparison.where(largest > 0, largest, 1).log2().floor().clamp(max=1023).exp2()


def orthogonalize(a: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """So many columns of Q, and all the rows of R, for float64 matrices with no history."""
    unit, count = magnitudes(a), min(a.shape[-2:])
    r, reflections = a / unit, []
    for start in range(0, count, PANEL):
        stop = min(start + PANEL, count)
        panel, scales = apply(REFLECT, (r[..., start:, start:stop],))
        r[..., start:, start:stop] = panel
        v, t = _combined(panel, scales)
        rest = r[..., start:, stop:]
        rest -= v @ (t.mT @ (v.mT @ rest))
        reflections.append((start, v, t))
    q = a.new_empty(*a.shape[:-1], columns).copy_(identity(a, a.shape[-2], columns))
    for start, v, t in reversed(reflections) if columns else ():
        rest = q[..., start:, start:]
        rest -= v @ (t @ (v.mT @ rest))
    return q, r.triu() * unit


def _gradient(dq: Tensor, dr: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """Q depends on the leading square of R alone. The other columns of a wide matrix are Q times those of R."""
    count = r.shape[-2]
    if count > r.shape[-1]:
        raise RuntimeError("qr: with mode='complete', a matrix with more rows than columns has no gradient")
    within = q.mT @ dq
    turn = within - dr.triu() @ r.mT
    through_q = dq + q @ ((turn - turn.mT).tril(-1) - within)
    leading = solve_triangular(r[..., :count].mT, through_q, upper=False, left=False)
    return q @ dr.triu() + cat([leading, r.new_zeros(*q.shape[:-1], r.shape[-1] - count)], -1)


_linked = linking_factors("qr", _gradient)


@takes_out
def qr(A: Tensor, mode: str = "reduced") -> QR:
    """Q with orthonormal columns and upper-triangular R, whose product is A.

    Mode "complete" makes Q square, and "r" leaves it empty.
    """
    a = working("qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    count = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    q, r = orthogonalize(a.detach(), 0 if mode == "r" and not a.requires_grad else count)
    q, r = _linked(a, q, r[..., :count, :].contiguous())
    return QR(A.new_empty(0) if mode == "r" else q.to(dtype_for(A)), r.to(dtype_for(A)))


@takes_out
def qr_of_some(input: Tensor, some: bool = True) -> QR:
    """`linalg.qr`, whose mode is "reduced" with `some` and "complete" without."""
    return qr(input, "reduced" if some else "complete")


@takes_out
def householder_product(A: Tensor, tau: Tensor) -> Tensor:
    """The leading columns of the product of reflections `I - tau * v @ v.T`, whose vectors lie below A's diagonal."""
    op = "householder_product"
    require_same_dtype(op, A=A, tau=tau)
    a = working(op, A)
    if tau.ndim + 1 != a.ndim or tau.shape[:-1] != a.shape[:-2] or not tau.shape[-1] <= a.shape[-1] <= a.shape[-2]:
        raise RuntimeError(f"{op}: shape {list(a.shape)} does not hold reflections for tau of shape {list(tau.shape)}")
    v, t = _combined(a[..., : tau.shape[-1]], tau.double()[..., None, :])
    return (identity(a, *a.shape[-2:]) - v @ (t @ v[..., : a.shape[-1], :].mT)).to(dtype_for(A))
