"""Reductions and normalisations of the elements at which a mask holds, under the names of `torch.masked`."""

from minitensor.base import dtypes
from minitensor.base.dtypes import dtype
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floating, widen
from minitensor.ops.math.comparison import where
from minitensor.ops.math.norms import vector_norm
from minitensor.ops.math.reduction import Dims, root_of
from minitensor_kernels.operands import identity

__all__ = [
    "amax",
    "amin",
    "argmax",
    "argmin",
    "cumprod",
    "cumsum",
    "log_softmax",
    "logsumexp",
    "mean",
    "norm",
    "normalize",
    "prod",
    "softmax",
    "std",
    "sum",
    "var",
]


def _kept(op: str, input: Tensor, mask: Tensor | None) -> Tensor:
    shape = require_tensor(op, input).shape
    if mask is not None:
        require_tensor(op, mask, "mask")
    return (input.new_ones((), dtype=dtypes.bool_) if mask is None else mask.bool()).expand(shape)


def _filled(op: str, input: Tensor, kind: dtype | None, mask: Tensor | None, combine: str) -> Tensor:
    """The input, with what the mask leaves out replaced by a value that does not count."""
    kept, x = _kept(op, input, mask), input.to(kind)
    return where(kept, x, x.new_full((), identity(combine, x.dtype.to_real().name)))


def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None, mask: Tensor | None = None
) -> Tensor:
    """`sum` of the elements at which the mask holds."""
    return _filled("sum", input, dtype, mask, "add").sum(dim, keepdim, dtype=dtype)


def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None, mask: Tensor | None = None
) -> Tensor:
    """`prod` of the elements at which the mask holds."""
    return _filled("prod", input, dtype, mask, "mul").prod(dim, keepdim, dtype=dtype)


def amax(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None, mask: Tensor | None = None
) -> Tensor:
    """`amax` of the elements at which the mask holds."""
    return _filled("amax", input, dtype, mask, "maximum").amax(dim, keepdim)


def amin(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None, mask: Tensor | None = None
) -> Tensor:
    """`amin` of the elements at which the mask holds."""
    return _filled("amin", input, dtype, mask, "minimum").amin(dim, keepdim)


def argmax(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`argmax` of the elements at which the mask holds. As in PyTorch, it has the input's dtype."""
    return _filled("argmax", input, dtype, mask, "maximum").argmax(dim, keepdim).to(dtype or input.dtype)


def argmin(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`argmin` of the elements at which the mask holds. As in PyTorch, it has the input's dtype."""
    return _filled("argmin", input, dtype, mask, "minimum").argmin(dim, keepdim).to(dtype or input.dtype)


def logsumexp(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None, mask: Tensor | None = None
) -> Tensor:
    """`logsumexp` of the elements at which the mask holds. As in PyTorch, it has the input's dtype."""
    return _filled("logsumexp", input, dtype, mask, "maximum").logsumexp(dim, keepdim).to(dtype or input.dtype)


def cumsum(input: Tensor, dim: int, *, dtype: dtype | None = None, mask: Tensor | None = None) -> Tensor:
    """`cumsum` of the elements at which the mask holds."""
    return _filled("cumsum", input, dtype, mask, "add").cumsum(dim, dtype=dtype)


def cumprod(input: Tensor, dim: int, *, dtype: dtype | None = None, mask: Tensor | None = None) -> Tensor:
    """`cumprod` of the elements at which the mask holds."""
    return _filled("cumprod", input, dtype, mask, "mul").cumprod(dim, dtype=dtype)


def softmax(input: Tensor, dim: int, *, dtype: dtype | None = None, mask: Tensor | None = None) -> Tensor:
    """`softmax` of the elements at which the mask holds."""
    return _filled("softmax", input, dtype, mask, "maximum").softmax(dim)


def log_softmax(input: Tensor, dim: int, *, dtype: dtype | None = None, mask: Tensor | None = None) -> Tensor:
    """`log_softmax` of the elements at which the mask holds."""
    return _filled("log_softmax", input, dtype, mask, "maximum").log_softmax(dim)


def _average(x: Tensor, kept: Tensor, dim: Dims, keepdim: bool, correction: float = 0) -> Tensor:
    return where(kept, x, 0).sum(dim, keepdim) / (kept.sum(dim, keepdim).to(x.dtype) - correction).clamp(min=0)


def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None, mask: Tensor | None = None
) -> Tensor:
    """`mean` of the elements at which the mask holds, which is NaN where there are none."""
    kept, kind = _kept("mean", input, mask), dtype or input.dtype
    if not kind.is_floating_point:
        raise RuntimeError(f"mean: needs a floating-point dtype, not {kind.name}")
    return _average(widen(input.to(kind)), kept, dim, keepdim).to(kind)


def _spread(
    op: str,
    input: Tensor,
    dim: Dims,
    unbiased: bool | None,
    correction: float | None,
    keepdim: bool,
    kind: dtype | None,
    mask: Tensor | None,
) -> Tensor:
    if unbiased is not None and correction is not None:
        raise TypeError(f"{op}: give unbiased or correction, not both")
    kept, kind = _kept(op, input, mask), floating(input._spec.like(dtype=kind))
    x = widen(input.to(kind))
    squares = where(kept, x - _average(x, kept, dim, True), 0).square()
    variance = _average(squares, kept, dim, keepdim, unbiased is not False if correction is None else correction)
    return (root_of(variance) if op == "std" else variance).to(kind)


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    dtype: dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`var` of the elements at which the mask holds."""
    return _spread("var", input, dim, unbiased, correction, keepdim, dtype, mask)


def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    dtype: dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`std` of the elements at which the mask holds."""
    return _spread("std", input, dim, unbiased, correction, keepdim, dtype, mask)


def norm(
    input: Tensor,
    ord: float = 2.0,
    dim: Dims = None,
    *,
    keepdim: bool = False,
    dtype: dtype | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`linalg.vector_norm` of the elements at which the mask holds."""
    return vector_norm(_filled("norm", input, dtype, mask, "minimum" if ord < 0 else "add"), ord, dim, keepdim)


def normalize(
    input: Tensor, ord: float, dim: int, *, eps: float = 1e-12, dtype: dtype | None = None, mask: Tensor | None = None
) -> Tensor:
    """The elements at which the mask holds over their `norm`, or over `eps` if that is greater. The others are zero."""
    length = norm(input, ord, dim, keepdim=True, dtype=dtype, mask=mask)
    return _filled("normalize", input, dtype, mask, "add") / length.clamp(min=eps)
