"""The incomplete gamma functions, by a quadrature whose cost does not depend on its arguments.

The gamma density at `x * exp(u)`, over its value at x, is integrated from u = 0 outwards on the side where it falls.
"""

import math
from typing import NamedTuple

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.forms import overwriting
from minitensor.ops.common.pointwise import floats_only, result_spec
from minitensor.ops.math.gamma import floating_operands, log_gamma, no_gradient
from minitensor_kernels.expression import Buffer, Expr, call, position, where
from minitensor_kernels.layout import broadcast_shapes
from minitensor_kernels.plan import Plan


class _Rule(NamedTuple):
    """The trapezoidal rule in t, where u = exp(t - exp(-t))."""

    nodes: int
    step: float
    first: float


_FINE, _COARSE = _Rule(96, 1 / 12, -3.75), _Rule(44, 1 / 6, -3.25)  # for the digits of float64, and of float32


def _integrals(plan: Plan, a: Buffer, x: Buffer, rule: _Rule, with_moment: bool) -> list[Expr]:
    """Whether the side is the one below x, the integral there, and on request the integral with a factor of |u|."""
    ndim = max(len(a.shape), len(x.shape))
    t = position([rule.nodes, *[1] * ndim], 0).to("float64") * rule.step + rule.first
    nodes, weights = (plan.temporary("float64", [rule.nodes, *[1] * ndim]) for _ in range(2))
    node = call("exp", t - call("exp", -t))
    plan.map({nodes: node, weights: node * (1 + call("exp", -t)) * rule.step})
    is_below = x < a + 1
    order = where(is_below, a + 1, a)  # for a small a, the side below would fall too slowly
    width = 1 / (call("abs", order - x) + call("sqrt", x))
    shape = broadcast_shapes(a.shape, x.shape)
    u = plan.compute(where(is_below, -width, width), shape) * nodes
    term = call("decay", call("multiply_add", -x, call("expm1", u), plan.compute(order, shape) * u)) * weights
    totals = plan.reduce("add", [term, term * call("abs", u)][: 1 + with_moment], [0])
    area, *moments = (total.restride(total.shape[1:], total.strides[1:]) * width for total in totals)
    lowered = (1 + x * area) / a  # by parts, back to the order a
    shifted = [where(is_below, (lowered + x * moment) / a, moment) for moment in moments]
    return [is_below, where(is_below, lowered, area), *shifted]


def _share(plan: Plan, out: Buffer, a: Buffer, x: Buffer, upper: bool, is_fine: bool) -> None:
    is_below, area = _integrals(plan, a, x, _FINE if is_fine else _COARSE, False)
    side = area * call("exp", a * call("log", x) - x - log_gamma(a))
    share = where(is_below.ne(upper), side, 1 - side)
    share = where(a.eq(0) | x.eq(math.inf), float(not upper), where(a.eq(math.inf) | x.eq(0), float(upper), share))
    is_defined = (a >= 0) & (x >= 0) & (a.ne(x) | ((x > 0) & (x < math.inf)))
    plan.map({out: where(is_defined, share, math.nan)})


def _share_grad(g: Tensor, a: Tensor, x: Tensor, upper: bool) -> Tensor:
    return (-g if upper else g) * ((a - 1).xlogy(x) - x - a.lgamma()).exp()


GAMMAINC = Op(
    "gammainc",
    "a x",
    lambda a, x, *_: result_spec(floats_only(a, x), a, x),
    _share,
    {"a": no_gradient("gammainc", "the first argument"), "x": _share_grad},
    attrs="upper is_fine",
)


def _quantile_slope(plan: Plan, out: Buffer, a: Buffer, x: Buffer, offset: Buffer) -> None:
    is_below, area, moment = _integrals(plan, a, x, _FINE, True)
    plan.map({out: x * (moment + where(is_below, -offset, offset) * area)})


QUANTILE_SLOPE = Op(
    "gamma_quantile_slope",
    "a x offset",
    lambda a, x, offset: offset.like(),
    _quantile_slope,
    {"offset": no_gradient("_standard_gamma", "its gradient")},
)


def quantile_slope(a: Tensor, x: Tensor) -> Tensor:
    """How fast x must move with a to keep `gammainc(a, x)` as it is, in float64."""
    a, x = a.double(), x.double()
    return apply(QUANTILE_SLOPE, (a, x, x.log() - a.digamma()))


@takes_out
def igamma(input: Tensor, other: Tensor) -> Tensor:
    """The share of a gamma distribution with shape `input` that lies below `other`."""
    kind, a, x = floating_operands("igamma", input, other)
    return apply(GAMMAINC, (a, x), (False, kind is dtypes.float64)).to(kind)


@takes_out
def igammac(input: Tensor, other: Tensor) -> Tensor:
    """`1 - igamma(input, other)`, accurate where that is tiny."""
    kind, a, x = floating_operands("igammac", input, other)
    return apply(GAMMAINC, (a, x), (True, kind is dtypes.float64)).to(kind)


igamma_, igammac_ = overwriting(igamma), overwriting(igammac)
