"""Ops on how numbers are written: the exponents and neighbours of floats, and the divisors of integers."""

import math
from dataclasses import replace
from typing import NamedTuple

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec, result_dtype
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.forms import binary, binary_forms, overwriting
from minitensor.ops.common.pointwise import (
    floating,
    floating_input,
    floats_only,
    integral,
    numeric,
    pointwise,
    result_spec,
)
from minitensor.ops.math.arithmetic import flat
from minitensor.ops.math.comparison import where
from minitensor_kernels import expression
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan


class MantissaAndExponent(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


def times_power_of_two(value: Expr, exponent: Expr) -> Expr:
    """In three steps, as one power of two does not reach from the least float64 to the greatest."""
    exponent = call("minimum", call("maximum", exponent, -3000.0), 3000.0)
    third = call("round", exponent / 3)
    step = call("exp2", third)
    return value * step * step * call("exp2", exponent - 2 * third)


LDEXP: Op = pointwise(
    "ldexp",
    "x exponent",
    {"x": lambda g, exponent: apply(LDEXP, (g, exponent)), "exponent": lambda g, out: g * out * math.log(2)},
    formula=lambda x, exponent: times_power_of_two(x.to("float64"), exponent.to("float64")),
    compute=floating,
)
ldexp, ldexp_ = binary_forms(LDEXP, "`input * 2 ** other`, with no overflow on the way.")


def _exponent(x: Expr) -> Expr:
    size = call("abs", x.to("float64"))
    is_small = size < 1  # scaled up, even a subnormal number shows its exponent
    biased = call("bitwise_right_shift", call("float64_bits", expression.where(is_small, size * 2.0**64, size)), 52)
    return expression.where((size > 0) & (size < math.inf), biased - expression.where(is_small, 1086, 1022), 0)


EXPONENT = pointwise("frexp", "x", formula=_exponent, compute=floats_only, result=dtypes.int32)


@takes_out
def frexp(input: Tensor) -> MantissaAndExponent:
    """Mantissas of a magnitude from 1/2 up to 1, and the powers of two that `ldexp` takes back to the input."""
    exponent = apply(EXPONENT, (input,))
    return MantissaAndExponent(apply(LDEXP, (input, -exponent)), exponent)


@takes_out
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    """The float that is next to each element, on the side of `other`. The gradient is that of the input."""
    x, towards = floating_input("nextafter", input), floating_input("nextafter", other, "other")
    if x.dtype is not towards.dtype:
        kind = result_dtype(x, towards)
        input, other = input.to(kind), other.to(kind)
    return apply(NEXTAFTER, (input, other))


def _next_float(plan: Plan, out: Buffer, x: Buffer, towards: Buffer) -> None:
    """Floats of one sign are ordered as their bits are."""
    out, bits, other_bits = (replace(each, dtype=f"int{8 * out.itemsize}") for each in (out, x, towards))
    sign, choose = -(1 << (8 * out.itemsize - 1)), expression.where
    moved = choose(x.eq(0), (other_bits & sign) | 1, choose((towards > x).ne(bits < 0), bits + 1, bits - 1))
    plan.map({out: choose(x.ne(x), bits, choose(x.eq(towards) | towards.ne(towards), other_bits, moved))})


NEXTAFTER = Op(
    "nextafter",
    "x other",
    lambda x, other: result_spec(x.dtype, x, other),
    _next_float,
    {"x": lambda g, x, other: where(x == other, 0, g), "other": flat},
)


def _common_dtype(x: Spec, y: Spec) -> dtypes.dtype:
    integral(x, y)
    return numeric(x, y)


GCD = pointwise("gcd", "x y", formula=lambda x, y: call("gcd", x.to("int64"), y.to("int64")), compute=_common_dtype)
gcd = binary(GCD, "The greatest common divisor of each pair of integers.")


def _least_multiple(x: Expr, y: Expr) -> Expr:
    """It wraps in the operands' own dtype."""
    divisor = call("maximum", call("gcd", x.to("int64"), y.to("int64")).to(x.dtype), 1)
    return call("abs", call("trunc_divide", x, divisor) * y)


LCM = pointwise("lcm", "x y", formula=_least_multiple, compute=_common_dtype)


@takes_out
def lcm(input: Tensor, other: Tensor) -> Tensor:
    """The least common multiple of each pair of integers."""
    kind = result_dtype(require_tensor("lcm", input), require_tensor("lcm", other, "other"))
    if kind.is_floating_point or kind is dtypes.bool_:
        raise RuntimeError(f"lcm: needs integers, not {kind.name}")
    return apply(LCM, (input, other))


gcd_, lcm_, nextafter_ = overwriting(gcd), overwriting(lcm), overwriting(nextafter)
