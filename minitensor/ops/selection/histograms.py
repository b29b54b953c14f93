"""How many elements, or how much weight, falls into each of some bins."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.guards import check, offending
from minitensor.ops.common.pointwise import as_number, floating_input
from minitensor_kernels.dtypes import is_float
from minitensor_kernels.expression import Buffer, Expr, call, number, position, where
from minitensor_kernels.plan import Plan

_SHARES, _MANY = 8, 1 << 16  # more places than the second are counted in so many shares
_GAP = 16  # unused counts after each share's, so that no two threads write one line of the cache
_HUGE = 2.0**64  # a range that goes beyond it is divided by it, so that no product overflows
_NOT_NEGATIVE = "bincount: neither a value nor minlength may be negative, got {}"


def _tally(plan: Plan, totals: Buffer, places: Buffer, weights: Buffer | None) -> Buffer:
    """Fill a vector with the weight, or the count, of each place. Both are vectors."""
    terms = plan.compute(number(1).to(totals.dtype), [1]).expand(places.shape) if weights is None else weights
    terms = terms if terms.dtype == totals.dtype else plan.compute(terms.to(totals.dtype), terms.shape)
    share = places.numel // _SHARES if weights is None and places.numel > max(_MANY, _SHARES**2 * totals.numel) else 0
    if share:  # for the threads
        counts = plan.compute(number(0), [_SHARES, totals.numel + _GAP]).slice(1, 0, totals.numel)
        step = places.strides[0]
        shared = places.restride([_SHARES, share], [share * step, step])
        plan.scatter(counts, terms.slice(0, 0, 1).expand(shared.shape), shared, 1, "add")
    plan.map({totals: plan.reduce("add", [counts], [0])[0].reshape(totals.numel) if share else 0})
    rest = _SHARES * share, places.numel - _SHARES * share
    plan.scatter(totals, terms.slice(0, *rest), places.slice(0, *rest), 0, "add")
    return totals


def _infer_bincount(x: Spec, weights: Spec | None, length: int) -> Spec:
    if weights is None or not x.numel:
        return x.like([length], dtypes.int64)
    return x.like([length], dtypes.float32 if weights.dtype is dtypes.float32 else dtypes.float64)


def _bincount(plan: Plan, out: Buffer, x: Buffer, weights: Buffer | None, length: int) -> None:
    _tally(plan, out, x if x.itemsize >= 4 else plan.compute(x.to("int32"), x.shape), weights)


BINCOUNT = Op(
    "bincount", "x weights", _infer_bincount, _bincount, attrs="length", optional="weights",
    fault=lambda value, *_: RuntimeError(_NOT_NEGATIVE.format(value)),
)  # fmt: skip


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 up occurs in a vector, or the sum of its weights."""
    spec, length = require_tensor("bincount", input), integer("bincount", "minlength", minlength)
    if spec.ndim != 1 or spec.dtype.is_floating_point or spec.dtype is dtypes.bool_:
        raise RuntimeError(f"bincount: expected a vector of integers, not {spec}")
    if weights is not None and require_tensor("bincount", weights, "weights").shape != spec.shape:
        raise RuntimeError(f"bincount: weights of shape {list(weights.shape)} do not fit shape {list(spec.shape)}")
    mode.current().interceptor.needs_values("the shape that bincount gives")
    highest = input.amax().item() if spec.numel else 0
    if min(highest, length) < 0:
        raise RuntimeError(_NOT_NEGATIVE.format(min(highest, length)))
    return apply(BINCOUNT, (input, weights), (max(highest + bool(spec.numel), length),))


def _ends(plan: Plan, x: Buffer, low: Expr | None, high: Expr | None, kind: str) -> tuple[Expr, Expr]:
    """The given range, or else that of x."""
    if low is None or high is None:
        extremes = (plan.reduce(combine, [x], range(len(x.shape)))[0].reshape() for combine in ("minimum", "maximum"))
        low, high = (check(plan, end, lambda value: call("abs", value) < math.inf) for end in extremes)
    return low.to(kind), high.to(kind)


def _over_range(name: str, infer: Callable[..., Spec], kernel: Callable[..., None]) -> Op:
    def fault(value: int, *_: Any) -> Exception:
        return RuntimeError(f"{name.removesuffix('_edges')}: the range must be finite, got {offending(value)}")

    return Op(name, "x low high", infer, kernel, attrs="count", numbers="low high", optional="low high", fault=fault)


def _histc(plan: Plan, out: Buffer, x: Buffer, low: Expr | None, high: Expr | None, count: int) -> None:
    value = x.widen() if is_float(x.dtype) else x.to("float64")
    of_a_point = count // 2 if low is None else 0  # the bin, if both ends are the same number
    low, high = _ends(plan, x, low, high, value.dtype)
    scale = where(call("maximum", -low, high) > _HUGE, number(1 / _HUGE).to(value.dtype), 1)
    place = where(low.eq(high), of_a_point, (value * scale - low * scale) * count / (high * scale - low * scale))
    places = plan.compute(
        where((value >= low) & (value <= high), call("minimum", place.to("int64"), count - 1), count), x.shape
    )
    totals = plan.temporary("int64", [count + 1])  # the last takes all that lies outside
    plan.map({out: _tally(plan, totals, places.reshape(x.numel), None).slice(0, 0, count)})


def _equal_edges(plan: Plan, out: Buffer, x: Buffer, low: Expr | None, high: Expr | None, count: int) -> None:
    low, high = _ends(plan, x, low, high, out.dtype)
    low, high = where(low.eq(high), low - 0.5, low), where(low.eq(high), high + 0.5, high)
    step, halves = (high * 0.5 - low * 0.5) / count, 2 * position(out.shape)  # a whole step might overflow
    # Each edge is measured from the nearer end, so that both ends are exact.
    rising, falling = low + halves.to(out.dtype) * step, high - (2 * count - halves).to(out.dtype) * step
    plan.map({out: where(halves < count, rising, falling)})


def _histogram(plan: Plan, out: Buffer, x: Buffer, edges: Buffer, weights: Buffer | None, density: bool) -> None:
    count, places = out.numel, plan.temporary("int64", [x.numel])
    x, weights = plan.dense(plan.widened(x)).reshape(x.numel), weights and plan.dense(weights).reshape(x.numel)
    plan.search(places, edges.slice(0, 1, count - 1), x, True)
    plan.map({places: where((x >= edges.slice(0, 0, 1)) & (x <= edges.slice(0, count, 1)), places, count)})
    tallies = plan.temporary("float64" if weights else "int64", [count + 1])  # the last takes all that lies outside
    totals = _tally(plan, tallies, places, weights).slice(0, 0, count).to("float64")
    if density:
        widths = edges.slice(0, 1, count) - edges.slice(0, 0, count)
        totals = totals / plan.reduce("add", [totals], [0])[0] / widths.to("float64")
    plan.map({out: totals})


HISTC = _over_range("histc", lambda x, low, high, count: x.like([count]), _histc)
EQUAL_EDGES = _over_range(
    "histogram_edges", lambda x, low, high, count: x.like([count + 1], dtypes.widened(x.dtype)), _equal_edges
)
HISTOGRAM = Op(
    "histogram",
    "x edges weights",
    lambda x, edges, *_: x.like([edges.numel - 1]),
    _histogram,
    attrs="density",
    optional="weights",
)


@takes_out
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """How many elements lie in each of `bins` equal parts of [min, max]. Equal bounds stand for the input's own."""
    kind, count = require_tensor("histc", input).dtype, integer("histc", "bins", bins)
    low: Any = as_number("histc", min)
    high: Any = as_number("histc", max)
    if kind is dtypes.bool_:
        raise RuntimeError("histc: not defined for bool")
    if count < 1 or not -math.inf < low <= high < math.inf:
        raise RuntimeError(f"histc: cannot cut the range from {low} to {high} into {count} bins")
    if not input.numel():
        return input.new_zeros(count)
    return apply(HISTC, (input, None, None) if low == high else (input, low, high), (count,))


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Tensor


@takes_out
def histogram(
    input: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """The count, or the weight, in each bin, and the bins' edges. `bins` is those edges, or a number of equal bins.

    `range` is by default the input's own. With `density`, the histogram's area is 1.
    """
    spec = floating_input("histogram", input)
    if weight is not None and require_tensor("histogram", weight, "weight").shape != spec.shape:
        raise RuntimeError(f"histogram: weights of shape {list(weight.shape)} do not fit shape {list(spec.shape)}")
    if not isinstance(bins, Tensor):
        edges = _equal_bins(input, integer("histogram", "bins", bins), range)
    elif bins.ndim == 1 and len(bins) > 1 and range is None:
        edges = bins.detach().to(dtypes.widened(spec.dtype), copy=True)
    else:
        raise RuntimeError(f"histogram: edges must be a vector of at least two, with no range, not {bins._spec}")
    return Histogram(apply(HISTOGRAM, (input, edges, weight), (bool(density),)), edges.to(spec.dtype))


def _equal_bins(x: Tensor, count: int, ends: Sequence[float] | None) -> Tensor:
    ends = (0, 1) if ends is None and not x.numel() else ends
    if count < 1 or (ends is not None and not (len(ends) == 2 and -math.inf < ends[0] <= ends[1] < math.inf)):
        raise RuntimeError(f"histogram: cannot cut the range {ends} into {count} bins")
    return apply(EQUAL_EDGES, (x, None, None) if ends is None else (x, *map(float, ends)), (count,))
