"""The distances between all pairs of points. No tensor of all their differences is made."""

import math

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec, broadcast
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.forms import cast_as_for
from minitensor.ops.common.pointwise import (
    floating_input,
    same_dtype,
    widen,
)
from minitensor.ops.linalg.blocks import transposed
from minitensor.ops.math.comparison import where
from minitensor.ops.selection.places import triangle_places
from minitensor_kernels import expression
from minitensor_kernels.dtypes import is_half, widened
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan

_MODES = "use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"
_FEW = 25  # points, beyond which PyTorch takes Euclidean distances from a matrix product


def _infer(a: Spec, b: Spec, p: float) -> Spec:
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1]:
        raise RuntimeError(f"shapes {list(a.shape)} and {list(b.shape)} are not rows of points in one space")
    batch = broadcast(a.like(a.shape[:-2]), b.like(b.shape[:-2]))
    return a.like((*batch, a.shape[-2], b.shape[-2]), same_dtype(x1=a, x2=b))


def _differences(a: Buffer, b: Buffer) -> Expr:
    """[..., a's point, b's point, coordinate]"""
    return a.unsqueeze(len(a.shape) - 1) - b.unsqueeze(len(b.shape) - 2)


def _raised(size: Expr, p: float) -> Expr:
    return size if p == 1 else size * size if p == 2 else call("sqrt", size) if p == 0.5 else call("pow", size, p)


def _distances(plan: Plan, out: Buffer, a: Buffer, b: Buffer, p: float) -> None:
    size, along = call("abs", _differences(a, b)), [len(out.shape)]
    if p == math.inf:
        distance = call("maximum", plan.reduce("maximum", [size], along)[0], 0)
    else:
        (total,) = plan.reduce("add", [(_raised(size, p) if p else size.ne(0)).to(plan.accumulator(a.dtype))], along)
        distance = _raised(total, 1 / p) if p else total
    plan.map({out.unsqueeze(*along): distance})


def _pulls(plan: Plan, out: Buffer, g: Buffer, a: Buffer, b: Buffer, distances: Buffer, p: float) -> None:
    gap, ndim = _differences(a, b), len(g.shape)
    size, distance = call("abs", gap), distances.unsqueeze(ndim)
    share = size.eq(distance).to(gap.dtype) if p == math.inf else 1 if p == 1 else _raised(size / distance, p - 1)
    pull = expression.where(gap.eq(0), 0, call("sign", gap) * share * g.unsqueeze(ndim))
    plan.map({out.unsqueeze(ndim - 1): plan.reduce("add", [pull.to(plan.accumulator(a.dtype))], [ndim - 1])[0]})


PULLS = Op("cdist_grad", "g a b distances", lambda g, a, *_: a.like((*g.shape[:-1], a.shape[-1])), _pulls, attrs="p")


def _gradient(g: Tensor, a: Tensor, b: Tensor, distances: Tensor, p: float) -> Tensor:
    if not p:
        return a.new_zeros(a.shape)
    if not mode.current().grad_enabled:
        return apply(PULLS, (g, a, b, distances), (p,))
    gap, distances = a.unsqueeze(-2) - b.unsqueeze(-3), distances[..., None]
    ratio = where(gap == 0, 1, gap.abs()) / where(gap == 0, 1, distances)
    return (gap.sign() * (ratio == 1 if p == math.inf else ratio ** (p - 1)) * g[..., None]).sum(-2)


CDIST = Op(
    "cdist",
    "a b",
    _infer,
    _distances,
    {
        "a": lambda g, a, b, out, p: _gradient(g, a, b, out, p),
        "b": lambda g, a, b, out, p: _gradient(g.mT, b, a, out.mT, p),
    },
    attrs="p",
    cost=lambda outputs, inputs, p: 3 * outputs[0].numel * inputs[0].shape[-1],
    amp="float32",
)


def _by_product(plan: Plan, out: Buffer, a: Buffer, b: Buffer) -> None:
    """The terms may cancel, so they have twice the points' digits, if a dtype has so many."""
    if not out.numel:
        return
    exact = "float32" if is_half(a.dtype) else "float64"
    own, theirs = (plan.reduce("add", [x.to(exact) * x.to(exact)], [len(x.shape) - 1])[0] for x in (a, b))
    products = plan.temporary(exact, out.shape)
    if is_half(a.dtype):
        plan.matmul_unrounded(products, a, transposed(b))
    else:
        a, b = (x if x.dtype == exact else plan.compute(x.to(exact), x.shape) for x in (a, b))
        plan.matmul(products, a, transposed(b))
    square = (own + transposed(theirs) - 2 * products).to(widened(out.dtype))
    plan.map({out: call("sqrt", call("maximum", square, 0))})


def _gradients_by_product(g: Tensor, a: Tensor, b: Tensor, out: Tensor, needs: list[bool]) -> list[Tensor | None]:
    """Where the root has no slope, PyTorch takes the gradient to be zero."""
    exact = dtypes.float32 if is_half(a.dtype.name) else dtypes.float64
    a, b, flat = a.to(exact), b.to(exact), out == 0
    pull = where(flat, 0, g.to(exact) / where(flat, 1, out))
    return [
        own * each.sum(-1, keepdim=True) - each @ other if needed else None
        for own, other, each, needed in zip((a, b), (b, a), (pull, pull.mT), needs, strict=True)
    ]


CDIST_BY_PRODUCT = Op(
    "cdist_by_product",
    "a b",
    lambda a, b: _infer(a, b, 2),
    _by_product,
    {"a b": _gradients_by_product},
    cost=lambda outputs, inputs: 2 * outputs[0].numel * inputs[0].shape[-1],
)


def _measured(op: str, x1: Tensor, x2: Tensor, p: float, by_product: bool) -> Tensor:
    floating_input(op, x1, "x1"), floating_input(op, x2, "x2")
    if not p >= 0:
        raise RuntimeError(f"{op}: p must not be negative, got {p}")
    x1, x2 = cast_as_for(CDIST, x1, x2)
    try:
        kind = _infer(x1._spec, x2._spec, p).dtype
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None
    if by_product:
        return apply(CDIST_BY_PRODUCT, (x1, x2))
    return apply(CDIST, (widen(x1), widen(x2)), (float(p),)).to(kind)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _MODES[0]) -> Tensor:
    """The p-norm of the difference of each row of `x1` and each row of `x2`.

    `compute_mode` says when Euclidean distances come from a matrix product, which is faster and rounds more.
    """
    if compute_mode not in _MODES:
        raise ValueError(f"cdist: compute_mode must be one of {', '.join(_MODES)}, not {compute_mode!r}")
    are_many = any(require_tensor("cdist", x).shape[-2:] > (_FEW + 1,) for x in (x1, x2))
    return _measured("cdist", x1, x2, p, p == 2 and (are_many, True, False)[_MODES.index(compute_mode)])


def pdist(input: Tensor, p: float = 2) -> Tensor:
    """The distances above the diagonal of `cdist(input, input, p)`, as a vector."""
    if require_tensor("pdist", input).ndim != 2:
        raise RuntimeError(f"pdist: expected a matrix, got shape {list(input.shape)}")
    rows, columns = triangle_places(len(input), len(input), 1, True, input.device)
    return _measured("pdist", input, input, p, False)[rows, columns]
