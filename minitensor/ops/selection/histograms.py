"""How many elements, or how much weight, falls into each of some bins."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.guards import guard
from minitensor.ops.common.pointwise import as_number, floating_input, widen
from minitensor.ops.selection.unique import searchsorted
from minitensor.ops.tensor.creation import arange
from minitensor_kernels.dtypes import is_float, widened
from minitensor_kernels.expression import Buffer, Expr, call, number, where
from minitensor_kernels.plan import Plan


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 up occurs in a vector, or the sum of its weights."""
    spec, length = require_tensor("bincount", input), integer("bincount", "minlength", minlength)
    if spec.ndim != 1 or spec.dtype.is_floating_point or spec.dtype is dtypes.bool_:
        raise RuntimeError(f"bincount: expected a vector of integers, not {spec}")
    if weights is not None and require_tensor("bincount", weights, "weights").shape != spec.shape:
        raise RuntimeError(f"bincount: weights of shape {list(weights.shape)} do not fit shape {list(spec.shape)}")
    mode.current().interceptor.needs_values("the shape that bincount gives")
    lowest, highest = (int(input.amin()), int(input.amax())) if spec.numel else (0, -1)
    if lowest < 0 or length < 0:
        raise RuntimeError(f"bincount: neither a value nor minlength may be negative, got {min(lowest, length)}")
    if weights is None or not spec.numel:
        terms = input.new_ones((), dtype=dtypes.int64).expand(spec.shape)
    else:
        terms = weights.detach().to(dtypes.float32 if weights.dtype is dtypes.float32 else dtypes.float64)
    return terms.new_zeros(max(highest + 1, length)).index_add_(0, input.long(), terms)


CHECK_RANGE = guard("check_range", lambda x: call("abs", x) < math.inf, RuntimeError, "the range must be finite")


def _count_in_bins(plan: Plan, out: Buffer, x: Buffer, low: Expr, high: Expr, count: int) -> None:
    kind = widened(x.dtype) if is_float(x.dtype) else "float64"
    value, margin = x.to(kind), low.to(kind).eq(high.to(kind)).to(kind)
    low, high = low.to(kind) - margin, high.to(kind) + margin
    place = call("minimum", (value - low) * count / (high - low), count - 1)
    places = plan.compute(where((value >= low) & (value <= high), place, count).to("int64"), x.shape).reshape(x.numel)
    totals = plan.compute(number(0), [count + 1])  # the last takes all that lies outside
    plan.scatter(totals, plan.compute(number(1), [1]).expand(places.shape), places, 0, "add")
    plan.map({out: totals.slice(0, 0, count)})


HISTC = Op(
    "histc", "x low high", lambda x, *rest: x.like([rest[-1]]), _count_in_bins, attrs="count", numbers="low high"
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
    x = input.detach() if input.requires_grad else input
    if low == high:
        low, high = (apply(CHECK_RANGE, (end,), ("histc",)) for end in x.aminmax())
    return apply(HISTC, (x, low, high), (count,))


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
    x = widen(input).detach().flatten()
    if weight is not None and require_tensor("histogram", weight, "weight").shape != spec.shape:
        raise RuntimeError(f"histogram: weights of shape {list(weight.shape)} do not fit shape {list(spec.shape)}")
    if not isinstance(bins, Tensor):
        edges = _equal_bins(x, integer("histogram", "bins", bins), range)
    elif bins.ndim == 1 and len(bins) > 1 and range is None:
        edges = bins.detach().to(x.dtype, copy=True)
    else:
        raise RuntimeError(f"histogram: edges must be a vector of at least two, with no range, not {bins._spec}")
    count = len(edges) - 1
    places = searchsorted(edges[1:-1], x, right=True).where((x >= edges[0]) & (x <= edges[-1]), count)
    terms = (
        x.new_ones((), dtype=dtypes.float64).expand(x.shape) if weight is None else weight.detach().double().flatten()
    )
    totals = terms.new_zeros(count + 1).index_add_(0, places, terms)[:count]
    return Histogram((totals / totals.sum() / edges.diff() if density else totals).to(spec.dtype), edges.to(spec.dtype))


def _equal_bins(x: Tensor, count: int, ends: Sequence[float] | None) -> Tensor:
    ends = (0, 1) if ends is None and not len(x) else ends
    if count < 1 or (ends is not None and not (len(ends) == 2 and -math.inf < ends[0] <= ends[1] < math.inf)):
        raise RuntimeError(f"histogram: cannot cut the range {ends} into {count} bins")
    if ends is None:
        low, high = (apply(CHECK_RANGE, (end,), ("histogram",)) for end in x.aminmax())
    else:
        low, high = (x.new_full((), end, dtype=dtypes.float64) for end in ends)
    low, high = low.to(x.dtype), high.to(x.dtype)
    margin = (low == high).to(x.dtype) / 2
    return (low - margin).lerp(high + margin, arange(count + 1, dtype=x.dtype, device=x.device) / count)
