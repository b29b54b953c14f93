"""Summaries that build on the plain reductions and on sorting."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, overload

from minitensor.base import dtypes
from minitensor.base.dtypes import dtype
from minitensor.base.mode import is_autocasting
from minitensor.base.op import Op
from minitensor.base.spec import integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import numpy_keywords, takes_out
from minitensor.ops.common.guards import guard
from minitensor.ops.common.pointwise import as_number, floating, floating_input, floats_only, widen
from minitensor.ops.math import formulas
from minitensor.ops.math.comparison import where
from minitensor.ops.math.matmul import UNROUNDED_MATMUL
from minitensor.ops.math.reduction import (
    STD,
    VAR,
    Dims,
    folded_dims,
    fused_over_rows,
    reduce,
    reduction,
    spread,
)
from minitensor.ops.math.sorting import ValuesAndIndices, choosing_one, line_along
from minitensor_kernels import expression, layout
from minitensor_kernels.dtypes import is_float, widened
from minitensor_kernels.expression import Buffer, Expr, call, position
from minitensor_kernels.plan import Plan
from minitensor_kernels.scanning import each


class MinAndMax(NamedTuple):
    min: Tensor
    max: Tensor


def _logsumexp(plan: Plan, x: Buffer, dims: tuple[int, ...]) -> Expr:
    values = x.widen() if is_float(x.dtype) else x.to("float32")
    (top,) = plan.reduce_rows("maximum", [values], x, dims)
    shift = expression.where(call("abs", top).eq(math.inf), 0, top)
    (total,) = plan.reduce_rows("add", [call("exp", values - shift).to(plan.accumulator(values.dtype))], x, dims)
    return call("log", total.to(values.dtype)) + shift


_shares = fused_over_rows("logsumexp", lambda g, x, out, dims: g * (x - out).exp())


def _logsumexp_grad(g: Tensor, x: Tensor, out: Tensor, dims: tuple[int, ...]) -> Tensor:
    if (wide := widen(x)) is not x:  # the exponential would magnify the rounding of a half-precision result
        out = logsumexp(wide, dims)
    return _shares(g, x, out, dims)


LOGSUMEXP = reduction("logsumexp", _logsumexp, floating, _logsumexp_grad, amp="float32_on_cuda")


@takes_out
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` over `dim`, with no overflow on the way."""
    return reduce(LOGSUMEXP, input, dim, keepdim)


def _mean_beside(first: Tensor, input: Tensor, dim: Dims, keepdim: bool) -> tuple[Tensor, Tensor]:
    return first, input.mean(None if isinstance(dim, bool) else dim, keepdim)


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
    return _mean_beside(spread("var_mean", VAR, input, dim, unbiased, keepdim, correction), input, dim, keepdim)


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
    return _mean_beside(spread("std_mean", STD, input, dim, unbiased, keepdim, correction), input, dim, keepdim)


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


def _sum_and_count(plan: Plan, x: Buffer, dims: tuple[int, ...]) -> Sequence[Expr]:
    """Of the elements that are not NaN."""
    terms = expression.where(x.eq(x), x, 0), x.eq(x).to(widened(x.dtype))
    return plan.reduce_rows("add", [term.to(plan.accumulator(x.dtype)) for term in terms], x, dims)


NANSUM = reduction(
    "nansum",
    lambda *given: _sum_and_count(*given)[0],
    floats_only,
    fused_over_rows("nansum", lambda g, x, dims: formulas.where(x == x, g, 0)),
    amp="float32_on_cuda",
)
NANMEAN = reduction(
    "nanmean",
    lambda *given: operator.truediv(*_sum_and_count(*given)),
    floats_only,
    fused_over_rows("nanmean", lambda g, x, dims: formulas.where(x == x, g / (x == x).sum(dims, True), 0)),
)


@takes_out
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None) -> Tensor:
    """`sum`, with NaN taken for zero."""
    if require_tensor("nansum", input).dtype.is_floating_point and (dtype is None or dtype.is_floating_point):
        return reduce(NANSUM, input, dim, keepdim, dtype)
    return input.masked_fill(input != input, 0).sum(dim, keepdim, dtype=dtype)


@takes_out
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtype | None = None) -> Tensor:
    """The mean of the elements that are not NaN."""
    given = require_tensor("nanmean", input).dtype
    if not (kind := dtype or given).is_floating_point:
        raise RuntimeError(f"nanmean: needs a floating-point dtype, not {kind.name}")
    return reduce(NANMEAN, input.to(kind), dim, keepdim)


def _nonempty_line(op: str, input: Tensor, dim: int) -> tuple[int, int]:
    dim, length = line_along(op, input, dim)
    if not length:
        raise IndexError(f"{op}: there is nothing to choose from along dimension {dim} of shape {list(input.shape)}")
    return dim, length


def _with_length(x: Buffer, dim: int, length: int) -> tuple[int, ...]:
    return (*x.shape[:dim], length, *x.shape[dim + 1 :])


def _kth(plan: Plan, values: Buffer, indices: Buffer, x: Buffer, dim: int, k: int) -> None:
    plan.rank(indices, x, dim, False, k - 1, values)


def _middle(plan: Plan, values: Buffer, indices: Buffer, x: Buffer, dim: int, skips_nan: bool) -> None:
    length = x.shape[dim]
    if not is_float(x.dtype):
        _kth(plan, values, indices, x, dim, (length + 1) // 2)
        return
    if skips_nan:  # which sorts after the numbers
        plan.rank(order := plan.temporary("int64", _with_length(x, dim, (length + 1) // 2)), x, dim, False)
        (numbers,) = plan.reduce("add", [x.eq(x).to("int64")], [dim])
        middle = call("bitwise_right_shift", call("maximum", numbers - 1, 0), 1)
        plan.gather(indices, order, plan.compute(middle, indices.shape), dim)
    else:
        plan.rank(indices, x, dim, False, (length - 1) // 2)
        (first_nan,) = plan.reduce("minimum", [expression.where(x.ne(x), position(x.shape, dim), length)], [dim])
        plan.map({indices: expression.where(first_nan < length, first_nan, indices)})
    plan.gather(values, x, indices, dim)


def _commonest(plan: Plan, values: Buffer, indices: Buffer, x: Buffer, dim: int) -> None:
    """Where the first of the longest runs of equals ends, in sorted order."""
    length, lines = x.shape[dim], layout.with_last(len(x.shape), dim)
    order, ranked = (plan.temporary(kind, x.shape, lines) for kind in ("int64", x.dtype))
    plan.rank(order, x, dim, False, values=ranked)
    end = plan.compute(expression.number(0), indices.shape)
    if length > 1:
        before, after = (ranked.slice(dim, start, length - 1) for start in (0, 1))
        place, starts = position(after.shape, dim) + 1, plan.temporary("int64", after.shape, lines)
        opens = expression.where(before.ne(after), place, 0)
        plan.scan([opens], each("maximum"), lambda start: {starts: start}, dim)
        (score,) = plan.reduce("maximum", [(place - starts) * length - place], [dim])
        plan.map({end: expression.where(score > 0, call("remainder", -score, length), 0)})
    plan.gather(indices, order, end, dim)
    plan.gather(values, x, indices, dim)


KTHVALUE, MEDIAN = choosing_one("kthvalue", _kth, "k"), choosing_one("median", _middle, "skips_nan")
MODE = choosing_one("mode", _commonest)


def _shared_among_equals(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    is_equal = (x == out) | ((x != x) & (out != out))
    return where(is_equal, widen(g) / is_equal.sum(), 0)


# A copy of the median of all of x, whose gradient the elements that equal it share.
SHARED_MEDIAN = Op(
    "shared_median",
    "value x",
    lambda value, x: value.like(),
    lambda plan, out, value, x: plan.map({out: value}),
    {"x": _shared_among_equals},
)


@takes_out
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The `k`-th smallest element along `dim`, counting from 1, and its index."""
    k, (dim, length) = integer("kthvalue", "k", k), _nonempty_line("kthvalue", input, dim)
    if not 1 <= k <= length:
        raise RuntimeError(f"kthvalue: k is {k}, but dimension {dim} has {length} elements")
    return ValuesAndIndices(*apply(KTHVALUE, (input,), (dim, bool(keepdim), k)))


def _median(op: str, input: Tensor, dim: int | None, keepdim: bool) -> Tensor | ValuesAndIndices:
    if dim is not None:
        attrs = _nonempty_line(op, input, dim)[0], bool(keepdim), op == "nanmedian"
        return ValuesAndIndices(*apply(MEDIAN, (input,), attrs))
    if not require_tensor(op, input).numel and input.is_floating_point():
        return input.sum() * math.nan
    if not input.requires_grad:
        return _median(op, input.flatten(), 0, False)[0]
    value = _median(op, input.detach().flatten(), 0, False)[0]
    return apply(SHARED_MEDIAN, (value, input))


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


@takes_out
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The commonest element along `dim`, or the least of those, and the last index at which it stands."""
    return ValuesAndIndices(*apply(MODE, (input,), (_nonempty_line("mode", input, dim)[0], bool(keepdim))))


_FRACTION_RULE = "q must lie between 0 and 1"
CHECK_FRACTIONS = guard("check_fractions", lambda q: (q >= 0) & (q <= 1), RuntimeError, _FRACTION_RULE)
_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}


def _fractions(op: str, q: float | Tensor, like: Tensor) -> Tensor:
    if not isinstance(q, Tensor):
        if not 0 <= as_number(op, q) <= 1:
            raise RuntimeError(f"{op}: {_FRACTION_RULE}, got {q}")
        return like.new_full((), q)
    if q.ndim > 1 or not q.is_floating_point():
        raise RuntimeError(f"{op}: q must be a float or a vector of floats, not {q._spec}")
    return (apply(CHECK_FRACTIONS, (q,), (op,)) + (q - q.detach())).to(like.dtype)


def _quantile(op: str, input: Tensor, q: float | Tensor, dim: int | None, keepdim: bool, interpolation: str) -> Tensor:
    spec = floating_input(op, input)
    kind = dtypes.widened(spec.dtype) if is_autocasting(spec.device.type) else spec.dtype
    if interpolation not in (*_ROUNDINGS, "linear", "midpoint"):
        raise RuntimeError(f"{op}: there is no interpolation {interpolation!r}")
    dims = folded_dims(op, input, dim if dim is None else integer(op, "dim", dim))
    lines = widen(input.flatten() if dim is None or not spec.ndim else input.movedim(dim, -1))
    last, fractions = _nonempty_line(op, lines, -1)[1] - 1, _fractions(op, q, lines)
    lines = lines.sort().values
    numbers = (lines == lines).sum(-1, keepdim=True)  # NaN sorts after them
    ranks = where(numbers > (0 if op == "nanquantile" else last), fractions.view(-1) * (numbers - 1), last)

    def at(rounding: str) -> Tensor:
        return lines.gather(-1, getattr(ranks.detach(), rounding)().long().clamp(max=last))

    if interpolation in _ROUNDINGS:
        found = at(_ROUNDINGS[interpolation])
    else:
        found = at("floor").lerp(at("ceil"), 0.5 if interpolation == "midpoint" else ranks.frac())
    shape = [1 if d in dims else size for d, size in enumerate(spec.shape) if keepdim or d not in dims]
    return found.movedim(-1, 0).reshape((*fractions.shape, *shape)).to(kind)


@takes_out
def quantile(
    input: Tensor, q: float | Tensor, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The value below which the share `q` of the elements lies. A vector of shares gives a new first dimension.

    Between two elements it is "linear", their "midpoint", or the "lower", "higher" or "nearest" one. NaN wins.
    """
    return _quantile("quantile", input, q, dim, keepdim, interpolation)


@takes_out
def nanquantile(
    input: Tensor, q: float | Tensor, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The `quantile` of the elements that are not NaN."""
    return _quantile("nanquantile", input, q, dim, keepdim, interpolation)


CHECK_EMPHASES = guard("check_emphases", lambda x: x >= 0, RuntimeError, "a weight must not be negative")


def _emphases(name: str, weights: Tensor | None, x: Tensor) -> Tensor:
    if weights is None:
        return x.new_ones(x.shape[1])
    spec = require_tensor("cov", weights, name)
    if spec.ndim > 1 or spec.numel != x.shape[1] or spec.dtype.is_floating_point != (name == "aweights"):
        kind = "floats" if name == "aweights" else "integers"
        raise RuntimeError(f"cov: {name} must be a vector of {x.shape[1]} {kind}, not {spec}")
    checked = apply(CHECK_EMPHASES, (weights,), ("cov",))
    return (checked + (weights - weights.detach())).to(x.dtype).view(-1)


def _covariances(
    op: str, input: Tensor, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    spec = require_tensor(op, input)
    if spec.ndim > 2 or spec.dtype is dtypes.bool_:
        raise RuntimeError(f"{op}: expected numbers in at most two dimensions, not {spec}")
    x = input if input.ndim == 2 else input.reshape(1, spec.numel)
    is_plain = fweights is None and aweights is None
    if is_plain and spec.dtype is dtypes.bfloat16:  # whose products are twice as fast, and whose range is float32's
        deviations = (x - x.mean(1, keepdim=True, dtype=dtypes.float32)).to(spec.dtype)
        return apply(UNROUNDED_MATMUL, (deviations, deviations.mT)) / max(x.shape[1] - correction, 0)
    x = widen(x.to(floating(spec)))
    if is_plain:
        deviations = x - x.mean(1, keepdim=True)
        return deviations @ deviations.mH / max(x.shape[1] - correction, 0)
    importance = _emphases("aweights", aweights, x)
    weights = _emphases("fweights", fweights, x) * importance
    total = weights.sum()
    deviations = x - (x * weights).sum(1, keepdim=True) / total
    freedom = total - correction * (1 if aweights is None else (weights * importance).sum() / total)
    return (deviations * weights) @ deviations.mH / freedom.real.clamp(min=0)


def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariance of each pair of rows. A column counts `fweights` times, with an importance of `aweights`."""
    return _covariances("cov", input, correction, fweights, aweights).squeeze().to(floating(input._spec))


def corrcoef(input: Tensor) -> Tensor:
    """Pearson's correlation of each pair of rows."""
    covariances = _covariances("corrcoef", input)
    spreads = covariances.diagonal().sqrt()
    return (covariances / spreads[:, None] / spreads).clamp(-1, 1).squeeze().to(floating(input._spec))
