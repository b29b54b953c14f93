"""Summaries that build on the plain reductions and on sorting."""

import math
from typing import NamedTuple, overload

from minitensor.base.dtypes import dtype
from minitensor.base.spec import dimension, integer
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import numpy_keywords, takes_out
from minitensor.ops.common.pointwise import floating, widen
from minitensor.ops.math.comparison import where
from minitensor.ops.math.reduction import Dims, reduce, reduction, root_of, variance, with_kept_dims
from minitensor.ops.math.sorting import ValuesAndIndices, picked
from minitensor_kernels import expression
from minitensor_kernels.dtypes import is_float
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan


class MinAndMax(NamedTuple):
    min: Tensor
    max: Tensor


def _logsumexp(plan: Plan, x: Buffer, dims: tuple[int, ...]) -> Expr:
    values = x.widen() if is_float(x.dtype) else x.to("float32")
    top = plan.reduce("maximum", [values], dims)[0]
    shift = expression.where(call("abs", top).eq(math.inf), 0, top)
    total = plan.reduce("add", [call("exp", values - shift).to(plan.accumulator(values.dtype))], dims)[0]
    return call("log", total.to(values.dtype)) + shift


def _logsumexp_grad(g: Tensor, x: Tensor, out: Tensor, dims: tuple[int, ...]) -> Tensor:
    if (wide := widen(x)) is not x:  # the exponential would magnify the rounding of a half-precision result
        out = logsumexp(wide, dims)
    return with_kept_dims(g, x, dims) * (wide - with_kept_dims(out, x, dims)).exp()


LOGSUMEXP = reduction("logsumexp", _logsumexp, floating, _logsumexp_grad, amp="float32_on_cuda")


@takes_out
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` over `dim`, with no overflow on the way."""
    return reduce(LOGSUMEXP, input, dim, keepdim)


def _mean_beside(spread: Tensor, input: Tensor, dim: Dims, keepdim: bool) -> tuple[Tensor, Tensor]:
    return spread.to(input.dtype), input.mean(None if isinstance(dim, bool) else dim, keepdim)


@numpy_keywords
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`."""
    return _mean_beside(variance("var_mean", input, dim, unbiased, keepdim, correction), input, dim, keepdim)


@numpy_keywords
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`."""
    return _mean_beside(root_of(variance("std_mean", input, dim, unbiased, keepdim, correction)), input, dim, keepdim)


@takes_out
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinAndMax:
    """`amin` and `amax`."""
    require_tensor("aminmax", input)
    return MinAndMax(input.amin(dim, keepdim), input.amax(dim, keepdim))


@numpy_keywords
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements are not zero."""
    require_tensor("count_nonzero", input)
    return (input != 0).sum(dim)


@takes_out
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None) -> Tensor:
    """`sum`, with NaN taken for zero."""
    require_tensor("nansum", input)
    return input.masked_fill(input != input, 0).sum(dim, keepdim, dtype=dtype)


@takes_out
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None) -> Tensor:
    """The mean of the elements that are not NaN."""
    given = require_tensor("nanmean", input).dtype
    if not (kind := dtype or given).is_floating_point:
        raise RuntimeError(f"nanmean: needs a floating-point dtype, not {kind.name}")
    return (nansum(widen(input.to(kind)), dim, keepdim) / (input == input).sum(dim, keepdim)).to(kind)


def _length_along(op: str, input: Tensor, dim: int) -> int:
    shape = require_tensor(op, input).shape
    dim = dimension(op, dim, len(shape))
    if shape and not shape[dim]:
        raise IndexError(f"{op}: there is nothing to choose from along dimension {dim} of shape {list(shape)}")
    return shape[dim] if shape else 1


@takes_out
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The `k`-th smallest element along `dim`, counting from 1, and its index."""
    length = _length_along("kthvalue", input, dim)
    if not 1 <= integer("kthvalue", "k", k) <= length:
        raise RuntimeError(f"kthvalue: k is {k}, but dimension {dim} has {length} elements")
    order = input.argsort(dim)
    return picked(input, dim, order.narrow(dim, k - 1, 1).clone() if input.ndim else order, keepdim)


def _median_along(op: str, input: Tensor, dim: int, keepdim: bool) -> ValuesAndIndices:
    length = _length_along(op, input, dim)
    numbers = (input == input).sum(dim, keepdim=True)  # NaN sorts after them
    middle = (numbers - 1).clamp(min=0) >> 1
    rank = middle if op == "nanmedian" else where(numbers < length, numbers, middle)
    return picked(input, dim, input.argsort(dim).gather(dim, rank), keepdim)


def _median(op: str, input: Tensor, dim: int | None, keepdim: bool) -> Tensor | ValuesAndIndices:
    if dim is not None:
        return _median_along(op, input, dim, keepdim)
    if not require_tensor(op, input).numel and input.is_floating_point():
        return input.sum() * math.nan
    value = _median_along(op, input.detach().flatten(), 0, False).values
    if not input.is_floating_point():
        return value
    return where((input <= value) | (value != value), input, -math.inf).amax()  # so that equals share the gradient


@overload
def median(input: Tensor) -> Tensor: ...
@overload
def median(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@takes_out
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | ValuesAndIndices:
    """The middle element, or the lower of two; along `dim`, with its index. NaN wins."""
    return _median("median", input, dim, keepdim)


@overload
def nanmedian(input: Tensor) -> Tensor: ...
@overload
def nanmedian(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@takes_out
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | ValuesAndIndices:
    """The `median` of the elements that are not NaN."""
    return _median("nanmedian", input, dim, keepdim)


@takes_out
def msort(input: Tensor) -> Tensor:
    """The values, sorted along the first dimension."""
    require_tensor("msort", input)
    return input.sort(0).values
