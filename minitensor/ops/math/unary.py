"""Functions of one element. A name that ends in `_` writes its result into its argument."""

import math

from minitensor.base import dtypes
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.forms import overwriting, unary, unary_forms
from minitensor.ops.common.pointwise import as_number, floating, floats_only, numeric, pointwise
from minitensor.ops.math.arithmetic import flat
from minitensor.ops.math.formulas import fusing
from minitensor_kernels import expression
from minitensor_kernels.expression import Expr, call

NEG = pointwise("neg", "x", {"x": lambda g: -g}, compute=numeric)
ABS = fusing("abs", "x", {"x": lambda g, x: g * x.sign()}, compute=numeric)
SIGN = pointwise("sign", "x", {"x": flat})
FLOOR, CEIL, ROUND, TRUNC = (
    pointwise(name, "x", {"x": flat}, compute=numeric) for name in ("floor", "ceil", "round", "trunc")
)
ROUND_DECIMALS = pointwise(
    "round_decimals", "x up down", {"x": flat}, formula=lambda x, up, down: call("round", x * up / down) * down / up
)
RECIPROCAL = fusing(
    "reciprocal",
    "x",
    {"x": lambda g, out: -g * out * out},
    formula=lambda x: 1 / x,
    compute=floating,
    amp="float32_on_cuda",
)
SQRT = fusing("sqrt", "x", {"x": lambda g, out: g / (2 * out)}, compute=floating)
RSQRT = fusing(
    "rsqrt",
    "x",
    {"x": lambda g, out: -0.5 * g * out**3},
    formula=lambda x: 1 / call("sqrt", x),
    compute=floating,
    amp="float32_on_cuda",
)
EXP = pointwise("exp", "x", {"x": lambda g, out: g * out}, compute=floating, amp="float32_on_cuda")
EXPM1 = fusing("expm1", "x", {"x": lambda g, out: g * (out + 1)}, compute=floating, amp="float32_on_cuda")
LOG = pointwise("log", "x", {"x": lambda g, x: g / x}, compute=floating, amp="float32_on_cuda")
LOG1P = fusing("log1p", "x", {"x": lambda g, x: g / (x + 1)}, compute=floating, amp="float32_on_cuda")
SIN = fusing("sin", "x", {"x": lambda g, x: g * x.cos()}, compute=floating)
COS = fusing("cos", "x", {"x": lambda g, x: -g * x.sin()}, compute=floating)
TANH = fusing("tanh", "x", {"x": lambda g, out: g * (1 - out * out)}, compute=floating)
SIGMOID = fusing("sigmoid", "x", {"x": lambda g, out: g * (1 - out) * out}, compute=floating)
FRAC = pointwise("frac", "x", {"x": lambda g: g}, formula=lambda x: x - call("trunc", x), compute=floats_only)
SIGNBIT = pointwise("signbit", "x", formula=lambda x: call("copysign", 1, x) < 0, compute=floating, result=dtypes.bool_)

neg, neg_ = unary_forms(NEG, "`-input`: each element with the other sign.")
abs, abs_ = unary_forms(ABS, "The magnitude of each element.")
sign, sign_ = unary_forms(SIGN, "-1, 0 or 1, as each element is negative, zero or positive.")
floor, floor_ = unary_forms(FLOOR, "Each element rounded down to a whole number.")
ceil, ceil_ = unary_forms(CEIL, "Each element rounded up to a whole number.")
trunc, trunc_ = unary_forms(TRUNC, "Each element without its fraction, which rounds it towards zero.")
reciprocal, reciprocal_ = unary_forms(RECIPROCAL, "`1 / input`. Integers give floats.")
sqrt, sqrt_ = unary_forms(SQRT, "The square root of each element, which is NaN for a negative one.")
rsqrt, rsqrt_ = unary_forms(RSQRT, "`1 / sqrt(input)`.")
exp, exp_ = unary_forms(EXP, "e to the power of each element.")
expm1, expm1_ = unary_forms(EXPM1, "`exp(input) - 1`, accurate near zero.")
log, log_ = unary_forms(LOG, "The natural logarithm.")
log1p, log1p_ = unary_forms(LOG1P, "`log(1 + input)`, accurate near zero.")
sin, sin_ = unary_forms(SIN, "The sine of each angle, in radians.")
cos, cos_ = unary_forms(COS, "The cosine of each angle, in radians.")
tanh, tanh_ = unary_forms(TANH, "The hyperbolic tangent, which squeezes each element to between -1 and 1.")
sigmoid, sigmoid_ = unary_forms(SIGMOID, "`1 / (1 + exp(-input))`, which squeezes each element to between 0 and 1.")
frac, frac_ = unary_forms(FRAC, "`input - trunc(input)`.")
signbit = unary(SIGNBIT, "Where the sign is negative, as it is for -0.0 too.")


@takes_out
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """The nearest number with so many decimal places, and the even one on ties."""
    if not decimals:
        return apply(ROUND, (input,))
    if not require_tensor("round", input).dtype.is_floating_point:
        raise RuntimeError(f"round: decimals={decimals} needs a floating-point tensor, not {input.dtype.name}")
    return apply(ROUND_DECIMALS, (input, 10.0 ** max(decimals, 0), 10.0 ** max(-decimals, 0)))


def positive(input: Tensor) -> Tensor:
    """The tensor itself."""
    if require_tensor("positive", input).dtype is dtypes.bool_:
        raise RuntimeError("positive: not defined for bool")
    return input


def _finite(x: Expr, nan: Expr, posinf: Expr, neginf: Expr) -> Expr:
    bounded = expression.where(x.eq(math.inf), posinf, expression.where(x.eq(-math.inf), neginf, x))
    return expression.where(x.ne(x), nan, bounded)


NAN_TO_NUM = fusing("nan_to_num", "x nan posinf neginf", {"x": lambda g, x: g * x.isfinite()}, formula=_finite)


@takes_out
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities, by default with zero and the ends of the dtype's range."""
    op = "nan_to_num"
    if not (kind := require_tensor(op, input).dtype).is_differentiable:
        return input.clone()
    largest = dtypes.largest_float(kind)
    high = largest if posinf is None else as_number(op, posinf)
    low = -largest if neginf is None else as_number(op, neginf)
    return apply(NAN_TO_NUM, (input, 0.0 if nan is None else as_number(op, nan), high, low))


round_, nan_to_num_ = overwriting(round), overwriting(nan_to_num)
