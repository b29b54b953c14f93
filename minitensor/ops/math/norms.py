"""Norms of vectors and matrices, and the distances and angles between vectors."""

import math
from collections.abc import Callable, Sequence

from minitensor.base import dtypes, mode
from minitensor.base.dtypes import dtype
from minitensor.base.spec import broadcast, dimensions
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import numpy_keywords, takes_out
from minitensor.ops.common.forms import cast_as_for, overwriting
from minitensor.ops.common.pointwise import floating, floating_input, floats_only, widen
from minitensor.ops.math.formulas import power, where
from minitensor.ops.math.reduction import Dims, extreme_grad, folded_dims, fused_over_rows, reduction, with_kept_dims
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan


def _length(plan: Plan, x: Buffer, dims: tuple[int, ...]) -> Expr:
    wide = x.to(plan.accumulator(x.dtype))
    return call("sqrt", plan.reduce_rows("add", [wide * wide], x, dims)[0])


def _p_norm(plan: Plan, x: Buffer, dims: tuple[int, ...], order: float) -> Expr:
    size = call("abs", x)
    if math.isinf(order):
        return plan.reduce_rows("maximum" if order > 0 else "minimum", [size], x, dims)[0]
    terms = power(size, order) if order else x.ne(0).to(size.dtype)
    (total,) = plan.reduce_rows("add", [terms.to(plan.accumulator(x.dtype))], x, dims)
    return power(total.to(size.dtype), 1 / order) if order else total


def _p_norm_grad(g: Tensor, x: Tensor, out: Tensor, dims: tuple[int, ...], order: float) -> Tensor:
    """It is zero where an element or the norm is."""
    if math.isinf(order):
        return extreme_grad(g, x.abs(), out, dims) * x.sign()
    if order in (0, 1):
        return g * order * x.sign()
    is_flat = (x == 0) | (out == 0)
    return where(is_flat, 0, g * x.sign() * (where(is_flat, 1, x.abs()) / where(out == 0, 1, out)) ** (order - 1))


_length_rule = fused_over_rows("norm", lambda g, x, out, dims: x * (g / where(out == 0, math.inf, out)))
NORM = reduction("norm", _length, floats_only, _length_rule, amp="float32_on_cuda")
P_NORM = reduction("p_norm", _p_norm, floats_only, fused_over_rows("p_norm", _p_norm_grad), attrs="order")


def _measured(op: str, x: Tensor, kind: dtype | None) -> Tensor:
    if require_tensor(op, x).dtype.is_complex:
        x, kind = x.abs(), kind and dtypes.checked(op, kind, kind).to_real()
    floating_input(op, x)
    if kind is None:
        return cast_as_for(NORM, x)[0]
    if dtypes.promote_types(x.dtype, dtypes.checked(op, kind, kind)) is not kind:
        raise RuntimeError(f"{op}: {x.dtype.name} does not fit in {kind.name}")
    return x.to(kind)


def _vector_norm(op: str, x: Tensor, order: float | str, dim: Dims, keepdim: bool, kind: dtype | None) -> Tensor:
    x, dims = _measured(op, x, kind), folded_dims(op, x, dim)
    if not isinstance(order, int | float):
        raise RuntimeError(f"{op}: the order of a vector norm must be a number, not {order!r}")
    if (order < 0 or order == math.inf) and any(x.shape[dim] == 0 for dim in dims):
        raise RuntimeError(f"{op}: no norm of order {order} along dimensions {list(dims)} of shape {list(x.shape)}")
    attrs = dims, bool(keepdim)
    return apply(NORM, (x,), attrs) if order == 2 else apply(P_NORM, (x,), (*attrs, float(order)))


@takes_out
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `dim`. Order 0 counts what is not zero, and `inf` takes the largest."""
    return _vector_norm("vector_norm", x, ord, dim, keepdim, dtype)


@takes_out
def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: dtype | None = None,
) -> Tensor:
    """The norm of order "fro", "nuc", 1, 2 or `inf`. A negative order takes the least in place of the greatest."""
    x = _measured("matrix_norm", A, dtype)
    if len(dims := dimensions("matrix_norm", dim, x.ndim)) != 2:
        raise RuntimeError(f"matrix_norm: expected two dimensions, got {dim}")
    if ord == "fro":
        return vector_norm(x, 2, dims, keepdim, dtype=dtype and x.dtype)
    if ord in ("nuc", 2, -2):
        if A.dtype.is_complex:
            raise NotImplementedError(f"matrix_norm: the order {ord!r} is not implemented for complex numbers")
        values = widen(x).movedim(dims, (-2, -1)).svd(compute_uv=False).S
        result = vector_norm(
            values, 1 if ord == "nuc" or (ord == 2 and not values.shape[-1]) else float(ord) * math.inf, -1
        )
        return (with_kept_dims(result, x, dims) if keepdim else result).to(x.dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise RuntimeError(f"matrix_norm: the order must be 'fro', 'nuc', or 1, 2 or inf with either sign, not {ord!r}")
    summed, compared = dims if abs(ord) == 1 else dims[::-1]
    sums = widen(x).abs().sum(summed, keepdim=True)
    extreme = math.copysign(math.inf, ord) if x.shape[compared] or ord < 0 else 1  # the largest of no sums is zero
    return vector_norm(sums, extreme, dims, keepdim).to(x.dtype)


@takes_out
def linalg_norm(
    A: Tensor, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None
) -> Tensor:
    """`vector_norm` over one dimension, or `matrix_norm` over two. With no `ord`, the 2-norm of all the elements."""
    ndim = require_tensor("norm", A, "A").ndim
    dims = tuple(range(ndim)) if dim is None else dimensions("norm", dim, ndim)
    if len(dims) not in (1, 2) and (dim is not None or ord is not None):
        raise RuntimeError(f"norm: expected one or two dimensions of shape {list(A.shape)}, got {list(dims)}")
    if ord is not None and len(dims) == 2:
        return matrix_norm(A, ord, dims, keepdim, dtype=dtype)
    return _vector_norm("norm", A, 2 if ord is None else ord, dims, keepdim, dtype)


@takes_out
def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None
) -> Tensor:
    """The `p`-norm of the elements along `dim`, taken as one vector. "nuc" is `linalg.matrix_norm`'s."""
    if p == "nuc":
        return linalg_norm(input, p, dim, keepdim, dtype=dtype)
    return _vector_norm("norm", input, 2 if p is None or p == "fro" else p, dim, keepdim, dtype)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of `input - other`."""
    require_tensor("dist", input)
    return _vector_norm("dist", input - other, p, None, False, None)


def kept_wide_on_cuda(kind: dtypes.dtype, x: Tensor) -> dtypes.dtype:
    """The dtype of the result of a composite op whose autocast class is "float32_on_cuda"."""
    return dtypes.widened(kind) if x.device.type == "cuda" and mode.is_autocasting("cuda") else kind


def _paired(
    op: str, x1: Tensor, x2: Tensor, promote: Callable[..., dtype] = floats_only
) -> tuple[dtypes.dtype, Tensor, Tensor]:
    specs = require_tensor(op, x1, "x1"), require_tensor(op, x2, "x2")
    try:
        kind, shape = promote(*specs), broadcast(*specs)
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None
    return kind, x1.to(dtypes.widened(kind)).expand(shape), x2.to(dtypes.widened(kind)).expand(shape)


@takes_out
def normalize(input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the p-norm along `dim`, or by `eps` if that is greater."""
    kind, x = kept_wide_on_cuda(floating_input("normalize", input).dtype, input), widen(input)
    return (x / vector_norm(x, p, dim, True).clamp(min=eps)).to(kind)


@numpy_keywords
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. Each counts as at least `eps` long."""
    op = "cosine_similarity"
    kind, *vectors = _paired(op, x1, x2)
    first, second = (x / vector_norm(x, 2, dim, True).clamp(min=eps) for x in vectors)
    return (first * second).sum(dim).to(kept_wide_on_cuda(kind, x1))


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of `x1 - x2 + eps` along the last dimension."""
    kind, first, second = _paired("pairwise_distance", x1, x2, floating)
    return vector_norm(first - second + eps, p, -1, keepdim).to(kept_wide_on_cuda(kind.to_real(), x1))


@takes_out
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Each slice along `dim`, scaled down to a p-norm of `maxnorm` if it has a greater one."""
    ndim = floating_input("renorm", input).ndim
    if ndim < 2 or not (p > 0 and maxnorm >= 0):
        raise RuntimeError(f"renorm: cannot bound the {p}-norms in shape {list(input.shape)} by {maxnorm}")
    x, along = widen(input), dimensions("renorm", dim, ndim)
    lengths = vector_norm(x, p, [d for d in range(ndim) if d not in along], True)
    return (x * where(lengths > maxnorm, maxnorm / (lengths + 1e-7), 1)).to(input.dtype)


renorm_ = overwriting(renorm)
