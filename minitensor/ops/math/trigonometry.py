"""Trigonometric and hyperbolic functions, and their inverses. Angles are in radians."""

import math
from collections.abc import Callable

from minitensor.base.op import Amp, Op
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.forms import binary_forms, overwriting, unary_forms
from minitensor.ops.common.pointwise import Operand, floating, floats_only
from minitensor.ops.math.formulas import fusing, where
from minitensor_kernels import expression
from minitensor_kernels.expression import Expr, call

_HUGE = 2.0**60  # 1 is lost beside it, and its square is still finite


def smooth(name: str, slope: Callable[..., Tensor], formula: Callable[[Expr], Expr] | None, amp: Amp) -> Op:
    """The record of a function of one float, with its derivative."""
    return fusing(name, "x", {"x": lambda g, x: g * slope(x)}, formula=formula, compute=floating, amp=amp)


def sinh_of(x: Expr) -> Expr:
    """Far out it squares a root, since the result is finite for a while after exp(|x|) is not."""
    size = call("abs", x)
    excess = call("expm1", expression.where(size > 80, size * 0.5, size))
    return call(
        "copysign", expression.where(size > 80, excess * 0.5 * excess, (excess + excess / (excess + 1)) * 0.5), x
    )


def cosh_of(x: Expr) -> Expr:
    size = call("abs", x)
    power = call("exp", expression.where(size > 80, size * 0.5, size))
    return expression.where(size > 80, power * 0.5 * power, power * 0.5 + 0.5 / power)


def _log1p_or_far(size: Expr, excess: Expr) -> Expr:
    """log(1 + excess), where that tends to log(2 size) but `excess` overflows first."""
    far = size > _HUGE
    return call("log1p", expression.where(far, size, excess)) + far.to(excess.dtype) * math.log(2)


def asinh_of(x: Expr) -> Expr:
    size, square = call("abs", x), x * x
    return call("copysign", _log1p_or_far(size, size + square / (1 + call("sqrt", 1 + square))), x)


def _acosh(x: Expr) -> Expr:
    return _log1p_or_far(x, x - 1 + call("sqrt", x - 1) * call("sqrt", x + 1))


def _atanh(x: Expr) -> Expr:
    size = call("abs", x)
    return call("copysign", call("log1p", (size + size) / (1 - size)) * 0.5, x)


def hypot_of(x: Expr, y: Expr) -> Expr:
    """Scaling by a power of two keeps the squares in range, and rounds nothing."""
    x, y = call("abs", x), call("abs", y)
    longer, (edge, shift) = call("maximum", x, y), (2.0**500, 2.0**600) if x.dtype == "float64" else (2.0**50, 2.0**90)
    scale = expression.where(longer > edge, 1 / shift, expression.where(longer < 1 / edge, shift, 1.0).to(x.dtype))
    a, b = x * scale, y * scale
    return expression.where(x.eq(math.inf) | y.eq(math.inf), math.inf, call("sqrt", a * a + b * b) / scale)


def _over_squared_length(side: Operand, x: Tensor, y: Tensor) -> Tensor:
    squares = x * x + y * y
    return side / where(squares == 0, math.inf, squares)


TAN = smooth("tan", lambda x: x.cos() ** -2, None, "float32_on_cuda")
ASIN = smooth("asin", lambda x: (1 - x * x).rsqrt(), None, "float32_on_cuda")
ACOS = smooth("acos", lambda x: -(1 - x * x).rsqrt(), None, "float32_on_cuda")
ATAN = smooth("atan", lambda x: 1 / (1 + x * x), lambda x: call("atan2", x, 1), "keep")
SINH = smooth("sinh", lambda x: x.cosh(), sinh_of, "float32_on_cuda")
COSH = smooth("cosh", lambda x: x.sinh(), cosh_of, "float32_on_cuda")
ASINH = smooth("asinh", lambda x: (x * x + 1).rsqrt(), asinh_of, "keep")
ACOSH = smooth("acosh", lambda x: (x * x - 1).rsqrt(), _acosh, "keep")
ATANH = smooth("atanh", lambda x: 1 / (1 - x * x), _atanh, "keep")
ATAN2 = fusing(
    "atan2",
    "y x",
    {"y": lambda g, y, x: g * _over_squared_length(x, x, y), "x": lambda g, y, x: -g * _over_squared_length(y, x, y)},
    compute=floating,
    amp="widest",
)
HYPOT = fusing(
    "hypot",
    "x y",
    {"x": lambda g, x, out: g * (x / out), "y": lambda g, y, out: g * (y / out)},
    formula=hypot_of,
    compute=floats_only,
)


def _sinc(x: Expr) -> Expr:
    angle = x * math.pi
    return expression.where(x.eq(0), 1, call("sin", angle) / angle)


def _sinc_slope(x: Tensor) -> Tensor:
    """At zero it has the right curvature."""
    angle = where(x == 0, 1, x * math.pi)
    return math.pi * where(x == 0, x * (-math.pi / 3), (angle.cos() - angle.sin() / angle) / angle)


SINC = smooth("sinc", _sinc_slope, _sinc, "keep")

sinc, sinc_ = unary_forms(SINC, "`sin(pi * input) / (pi * input)`, and 1 at zero.")
tan, tan_ = unary_forms(TAN, "The tangent.")
asin, asin_ = unary_forms(ASIN, "The inverse sine.")
acos, acos_ = unary_forms(ACOS, "The inverse cosine.")
atan, atan_ = unary_forms(ATAN, "The inverse tangent.")
sinh, sinh_ = unary_forms(SINH, "The hyperbolic sine.")
cosh, cosh_ = unary_forms(COSH, "The hyperbolic cosine.")
asinh, asinh_ = unary_forms(ASINH, "The inverse hyperbolic sine.")
acosh, acosh_ = unary_forms(ACOSH, "The inverse hyperbolic cosine.")
atanh, atanh_ = unary_forms(ATANH, "The inverse hyperbolic tangent.")
atan2, atan2_ = binary_forms(ATAN2, "The angle of the point (other, input), from -pi to pi.")
hypot, hypot_ = binary_forms(HYPOT, "`sqrt(input**2 + other**2)`, with no overflow on the way.")


@takes_out
def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians."""
    require_tensor("deg2rad", input)
    return input * (math.pi / 180)


@takes_out
def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees."""
    require_tensor("rad2deg", input)
    return input * (180 / math.pi)


deg2rad_, rad2deg_ = overwriting(deg2rad), overwriting(rad2deg)
