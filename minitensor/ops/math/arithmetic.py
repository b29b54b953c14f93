"""Arithmetic on two or three operands. A name that ends in `_` writes its result into its first argument."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minitensor.base import dtypes
from minitensor.base.dtypes import dtype
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.destinations import into
from minitensor.ops.common.forms import binary, binary_forms, overwriting
from minitensor.ops.common.pointwise import (
    Number,
    Operand,
    as_complex_number,
    floating,
    floats_only,
    numeric,
    pointwise,
)
from minitensor.ops.math.formulas import QUICK_POWERS, applied, fused, fusing, where
from minitensor.ops.tensor.copies import check_fits
from minitensor_kernels import expression
from minitensor_kernels.dtypes import limits
from minitensor_kernels.expression import Expr, call

ADD = pointwise("add", "x y", {"x": lambda g: g, "y": lambda g: g})
SUB = pointwise("sub", "x y", {"x": lambda g: g, "y": lambda g: -g}, compute=numeric)
MUL = pointwise("mul", "x y", {"x": lambda g, y: g * y, "y": lambda g, x: g * x})
DIV = pointwise(
    "div", "x y", {"x": lambda g, y: g / y, "y": fused("div_y", lambda g, x, y: -g * (x / y / y))}, compute=floating
)
ADD_SCALED = pointwise(
    "add_scaled",
    "x y alpha",
    {"x": lambda g: g, "y": lambda g, alpha: g * alpha},
    formula=lambda x, y, alpha: x + alpha * y,
)


def _division(name: str, grad: dict[str, Any]) -> Op:
    def by_zero(*_: object) -> Exception:
        return RuntimeError(f"{name}: ZeroDivisionError: integer division by zero")

    return pointwise(name, "x y", grad, compute=numeric, fault=by_zero)


def flat(g: Tensor) -> Tensor:
    """The gradient of a step function."""
    return g.new_zeros(g.shape)


FLOOR_DIVIDE = _division("floor_divide", {"x": flat, "y": flat})
TRUNC_DIVIDE = _division("trunc_divide", {"x": flat, "y": flat})
REMAINDER = _division(
    "remainder", {"x": lambda g: g, "y": fused("remainder_y", lambda g, x, y: -g * x.floor_divide(y))}
)
FMOD = _division("fmod", {"x": lambda g: g, "y": fused("fmod_y", lambda g, x, y: -g * applied(TRUNC_DIVIDE, x, y))})


POW = fusing(
    "pow",
    "x y",
    {
        "x": lambda g, x, y: g * where(y == 0, 0, y * x ** (y - 1)),
        "y": lambda g, x, y, out: g * where((x == 0) & (y >= 0), 0, out * x.log()),
    },
    compute=numeric,
    amp="float32_on_cuda",
)


def _fixed_power(name: str, exponent: float, rule: Callable[..., Tensor]) -> tuple[Op, Op]:
    op = fusing(name, "x", {"x": rule}, formula=QUICK_POWERS[exponent], amp="float32_on_cuda")
    return op, op.in_place()


_FIXED_POWERS: dict[Any, tuple[Op, Op]] = {
    exponent: _fixed_power(name, exponent, rule)
    for name, exponent, rule in (
        ("pow_minus_two", -2, lambda g, x: g * (-2 / x**3)),
        ("pow_minus_one", -1, lambda g, x: g * -(x**-2)),
        ("pow_minus_half", -0.5, lambda g, x: g * (-0.5 * x**-0.5 / x)),
        ("pow_zero", 0, flat),
        ("pow_half", 0.5, lambda g, x: g * (0.5 * x**-0.5)),
        ("pow_one", 1, lambda g: g),
        ("pow_two", 2, lambda g, x: g * (2 * x)),
        ("pow_three", 3, lambda g, x: g * (3 * x**2)),
    )
}


def _share(g: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    return where(loses, 0, where(ties, g / 2, g))


MAXIMUM = fusing(
    "maximum", "x y", {"x": lambda g, x, y: _share(g, x < y, x == y), "y": lambda g, x, y: _share(g, y < x, x == y)}
)
MINIMUM = fusing(
    "minimum", "x y", {"x": lambda g, x, y: _share(g, x > y, x == y), "y": lambda g, x, y: _share(g, y > x, x == y)}
)


def _clamped(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = call("maximum", x, low) if low else x
    return call("minimum", x, high) if high else x


def _unclamped(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    """The methods round a number as a half-precision x is, which the operators of a fused rule do not."""
    return x.ge(-math.inf if low is None else low) & x.le(math.inf if high is None else high)


CLAMP = fusing(
    "clamp",
    "x low high",
    {
        "x": lambda g, x, low, high: where(_unclamped(x, low, high), g, 0),
        "low": lambda g, x, low, high: where(x < low if high is None else (x < low) & (low < high), g, 0),
        "high": lambda g, x, low, high: where(x > high if low is None else (x > high) | (high < low), g, 0),
    },
    formula=_clamped,
    optional="low high",
)

ADD_, SUB_, MUL_, DIV_, ADD_SCALED_ = (op.in_place() for op in (ADD, SUB, MUL, DIV, ADD_SCALED))
FLOOR_DIVIDE_, TRUNC_DIVIDE_, REMAINDER_ = (op.in_place() for op in (FLOOR_DIVIDE, TRUNC_DIVIDE, REMAINDER))
POW_, CLAMP_ = POW.in_place(), CLAMP.in_place()

_DIVISIONS = {None: (DIV, DIV_), "floor": (FLOOR_DIVIDE, FLOOR_DIVIDE_), "trunc": (TRUNC_DIVIDE, TRUNC_DIVIDE_)}


mul = binary(MUL, "`input * other`, element by element.")
floor_divide = binary(FLOOR_DIVIDE, "`input // other`: the quotient, rounded towards minus infinity.")
remainder = binary(REMAINDER, "Python's `%`: the result has the sign of the divisor.")
mul_, floor_divide_, remainder_ = binary(MUL_), binary(FLOOR_DIVIDE_), binary(REMAINDER_)
fmod, fmod_ = binary_forms(FMOD, "C's `%`: the result has the sign of the dividend.")
maximum = binary(MAXIMUM, "The larger of each pair. NaN wins.")
minimum = binary(MINIMUM, "The smaller of each pair. NaN wins.")


def _is_float(x: Operand | None) -> bool:
    """Or complex."""
    return x._spec.dtype.is_differentiable if isinstance(x, Tensor) else isinstance(x, float | complex | np.inexact)


def _scaled(name: str, op: Op, x: Tensor, y: Operand, alpha: Number, subtract: bool = False) -> Tensor:
    alpha = as_complex_number(name, alpha)
    if not (_is_float(x) or _is_float(y)):
        if isinstance(alpha, float):
            raise RuntimeError(f"{name}: for integer operands alpha must be an integer, not {alpha}")
        if all(isinstance(operand, bool) or getattr(operand, "dtype", None) is dtypes.bool_ for operand in (x, y)):
            if subtract:
                raise RuntimeError(f"{name}: not defined for bool")
            alpha = bool(alpha)
    try:
        return apply(op, (x, y, -alpha if subtract else alpha))
    except (RuntimeError, TypeError) as error:
        raise type(error)(str(error).replace(op.name, name, 1)) from None


def add(input: Tensor, other: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """`input + alpha * other`."""
    if out is not None:
        return into(out, add, input, other, alpha=alpha)
    return apply(ADD, (input, other)) if alpha == 1 else _scaled("add", ADD_SCALED, input, other, alpha)


def add_(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    return apply(ADD_, (input, other)) if alpha == 1 else _scaled("add_", ADD_SCALED_, input, other, alpha)


def sub(input: Tensor, other: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """`input - alpha * other`."""
    if out is not None:
        return into(out, sub, input, other, alpha=alpha)
    return apply(SUB, (input, other)) if alpha == 1 else _scaled("sub", ADD_SCALED, input, other, alpha, True)


def sub_(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    return apply(SUB_, (input, other)) if alpha == 1 else _scaled("sub_", ADD_SCALED_, input, other, alpha, True)


def _divisions(rounding_mode: str | None) -> tuple[Op, Op]:
    if rounding_mode not in _DIVISIONS:
        raise RuntimeError(f"div: rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    return _DIVISIONS[rounding_mode]


def div(input: Tensor, other: Operand, *, rounding_mode: str | None = None, out: Tensor | None = None) -> Tensor:
    """True division, or with `rounding_mode` "trunc" or "floor", the rounded quotient."""
    if out is not None:
        return into(out, div, input, other, rounding_mode=rounding_mode)
    return apply(_divisions(rounding_mode)[0], (input, other))


def div_(input: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    return apply(_divisions(rounding_mode)[1], (input, other))


def _power(op: Op, input: Operand, exponent: Operand) -> Tensor:
    if isinstance(input, Tensor) and isinstance(exponent, int | float | np.number):
        if input.is_floating_point() and exponent in _FIXED_POWERS:
            return apply(_FIXED_POWERS[exponent][op is POW_], (input,))
        if not (_is_float(input) or _is_float(exponent)):
            if exponent < 0:
                raise RuntimeError(f"{op.name}: integers cannot be raised to the negative power {exponent}")
            check_fits(op.name, exponent, input.dtype)
    return apply(op, (input, exponent))


def pow(input: Operand, exponent: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input ** exponent`, element by element. Either may be a number."""
    return _power(POW, input, exponent) if out is None else into(out, pow, input, exponent)


def pow_(input: Tensor, exponent: Operand) -> Tensor:
    return _power(POW_, input, exponent)


def square(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each element times itself."""
    return pow(input, 2, out=out)


def _clamp(op: Op, input: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    if low is None and high is None:
        raise RuntimeError(f"{op.name}: at least one of min and max must be given")
    kind = require_tensor(op.name, input).dtype
    if dtypes.can_cast(kind, dtypes.int64) and kind is not dtypes.bool_ and not (_is_float(low) or _is_float(high)):
        # The bounds are read in the tensor's dtype, where those out of its range would wrap.
        lowest, highest = limits(kind.name)
        low = max(low, lowest) if isinstance(low, int) else low
        high = min(high, highest) if isinstance(high, int) else high
        for bound in (low, high):
            if isinstance(bound, int) and not lowest <= bound <= highest:
                raise RuntimeError(f"{op.name}: the bound {bound} does not fit in {kind.name}")
    return apply(op, (input, low, high))


def clamp(
    input: Tensor, min: Operand | None = None, max: Operand | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Each element, raised to `min` and then lowered to `max`."""
    return _clamp(CLAMP, input, min, max) if out is None else into(out, clamp, input, min, max)


def clamp_(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    return _clamp(CLAMP_, input, min, max)


def rsub(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`other - alpha * input`."""
    if require_tensor("rsub", input).dtype is dtypes.bool_:
        raise RuntimeError("rsub: not defined for bool")
    return sub(other, input, alpha=alpha)  # type: ignore[arg-type]


@takes_out
def true_divide(input: Tensor, other: Operand) -> Tensor:
    """`div` with no rounding."""
    return div(input, other)


@takes_out
def float_power(input: Operand, exponent: Operand) -> Tensor:
    """`pow` in float64, or in complex128."""
    operands = input, exponent
    return pow(*(x.to(dtypes.promote_types(x.dtype, dtypes.float64)) if isinstance(x, Tensor) else x for x in operands))


def clamp_min(input: Tensor, min: Operand, *, out: Tensor | None = None) -> Tensor:
    """Each element, raised to `min`."""
    return clamp(input, min=min, out=out)


def clamp_min_(input: Tensor, min: Operand) -> Tensor:
    """`clamp_min`, written into its first argument."""
    return clamp_(input, min=min)


def clamp_max(input: Tensor, max: Operand, *, out: Tensor | None = None) -> Tensor:
    """Each element, lowered to `max`."""
    return clamp(input, max=max, out=out)


def clamp_max_(input: Tensor, max: Operand) -> Tensor:
    """`clamp_max`, written into its first argument."""
    return clamp_(input, max=max)


def _skipping_nan(name: str, beats: Callable[..., Tensor]) -> Op:
    def first_wins(x: Tensor, y: Tensor) -> Tensor:
        return beats(x, y) | (y != y)

    return fusing(
        name,
        "x y",
        {"x": lambda g, x, y: where(first_wins(x, y), g, 0), "y": lambda g, x, y: where(first_wins(x, y), 0, g)},
        formula=lambda x, y: expression.where(beats(x, y) | y.ne(y), x, y),
    )


fmax = binary(_skipping_nan("fmax", lambda x, y: x >= y), "The larger of each pair. NaN loses.")
fmin = binary(_skipping_nan("fmin", lambda x, y: x <= y), "The smaller of each pair. NaN loses.")


COPYSIGN = fusing("copysign", "x y", {"x": lambda g, x, out: g * (x.sign() * out.sign()), "y": flat}, compute=floating)
copysign, copysign_ = binary_forms(COPYSIGN, "The size of `input` with the sign of `other`.")
true_divide_, square_, float_power_ = overwriting(true_divide), overwriting(square), overwriting(float_power)


def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """Measured from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    span = end - start
    return expression.where(call("abs", weight) < 0.5, start + weight * span, end - span * (1 - weight))


LERP = fusing(
    "lerp",
    "x end weight",
    {
        "x": lambda g, weight: g * (1 - weight),
        "end": lambda g, weight: g * weight,
        "weight": lambda g, x, end: g * (end - x),
    },
    formula=_lerp,
    compute=floats_only,
)
ADDCMUL = fusing(
    "addcmul",
    "x a b value",
    {"x": lambda g: g, "a": lambda g, b, value: g * (b * value), "b": lambda g, a, value: g * (a * value)},
    formula=lambda x, a, b, value: x + value * a * b,
    compute=lambda *specs: numeric(*specs[:3]),
    amp="widest",
)


def _quotient_dtype(x: Spec, a: Spec, b: Spec, value: Spec) -> dtype:
    floats_only(a, b)
    return floats_only(x, a, b)


ADDCDIV = fusing(
    "addcdiv",
    "x a b value",
    {"x": lambda g: g, "a": lambda g, b, value: g * (value / b), "b": lambda g, a, b, value: g * -value * (a / b / b)},
    formula=lambda x, a, b, value: x + value * a / b,
    compute=_quotient_dtype,
    amp="widest",
)
LERP_, ADDCMUL_, ADDCDIV_ = LERP.in_place(), ADDCMUL.in_place(), ADDCDIV.in_place()


@takes_out
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`."""
    return apply(LERP, (input, end, weight))


def lerp_(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`lerp`, written into its first argument."""
    return apply(LERP_, (input, end, weight))


def _accumulating(op: Op, doc: str) -> Callable[..., Tensor]:
    def function(
        input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1, out: Tensor | None = None
    ) -> Tensor:
        if out is not None:
            return into(out, function, input, tensor1, tensor2, value=value)
        return apply(op, (input, tensor1, tensor2, value))

    function.__name__, function.__qualname__, function.__doc__ = op.name, op.name, doc
    return function


addcmul = _accumulating(ADDCMUL, "`input + value * tensor1 * tensor2`.")
addcmul_ = _accumulating(ADDCMUL_, "`input += value * tensor1 * tensor2`.")
addcdiv = _accumulating(ADDCDIV, "`input + value * tensor1 / tensor2`.")
addcdiv_ = _accumulating(ADDCDIV_, "`input += value * tensor1 / tensor2`.")
