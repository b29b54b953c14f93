"""The functions that an expression may call, written once for every device and vector width.

The operands of a function share one dtype, which is also its result's unless `RESULT_DTYPES` says otherwise.
"""

import math
import operator
from collections.abc import Callable
from functools import partial

from minitensor_kernels import philox, rejection, transcendental
from minitensor_kernels.dtypes import ITEMSIZE, is_float, is_signed
from minitensor_kernels.emit import Value, select

Unary = Callable[[Value], Value]
Binary = Callable[[Value, Value], Value]

PEAK_DENSITY = 1 / math.sqrt(math.tau)  # of the standard normal distribution
# GELU's (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its digits in the negative tail. 2u is this polynomial in x.
SHARE_LINEAR = 4 * PEAK_DENSITY
SHARE_CUBIC = 0.044715 * SHARE_LINEAR
# A minimax fit of log2 of the normal distribution's share beyond x, which it gives to within 2e-8 for x >= 0.
LOG2_NORMAL_TAIL = (
    -1, -1.15110651, -0.45919207, -0.0525603053, 0.00717879356, -0.000243242177, -0.000134477572, 2.68276404e-05,
    -1.6439516e-06,
)  # fmt: skip


def add(x: Value, y: Value) -> Value:
    return x | y if x.dtype == "bool" else x + y


def maximum(x: Value, y: Value) -> Value:
    return select((x > y) | (x != x), x, y)


def minimum(x: Value, y: Value) -> Value:
    return select((x < y) | (x != x), x, y)


def absolute(x: Value) -> Value:
    return x.code.intrinsic("fabs", x) if is_float(x.dtype) else select(x < 0, -x, x)


def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _rounding(name: str) -> Unary:
    return lambda x: x.code.intrinsic(name, x) if is_float(x.dtype) else x


def _intrinsic(name: str) -> Unary:
    return lambda x: x.code.intrinsic(name, x)


def trunc_divide(x: Value, y: Value) -> Value:
    if is_float(x.dtype):
        return x.code.intrinsic("trunc", x / y)
    # The processor traps on a zero divisor, and on the least integer over -1.
    x.code.faults.append(y == 0)
    if not is_signed(x.dtype):
        return x // select(y == 0, 1, y)
    return select(y == -1, -x, x // select((y == 0) | (y == -1), 1, y))


def fmod(x: Value, y: Value) -> Value:
    return x % y if is_float(x.dtype) else x - trunc_divide(x, y) * y


def _rounded_up(rest: Value, y: Value) -> Value:
    """Whether a truncating division that left `rest` went above the floor."""
    return (rest != 0) & ((rest < 0) != (y < 0))


def remainder(x: Value, y: Value, fmod: Binary = fmod) -> Value:
    rest = fmod(x, y)
    return select(_rounded_up(rest, y), rest + y, rest)


def floor_divide(x: Value, y: Value, fmod: Binary = fmod) -> Value:
    rest = fmod(x, y)
    correction = _rounded_up(rest, y).to(x.dtype)
    if not is_float(x.dtype):
        return trunc_divide(x, y) - correction
    # floor(x / y) is wrong when the division rounds up to an integer, as 1 / 0.1 does.
    quotient = x.code.intrinsic("rint", (x - rest) / y) - correction
    return select(y == 0, x / y, x.code.intrinsic("copysign", quotient, x / y))


def power(base: Value, exponent: Value) -> Value:
    code = base.code
    if is_float(base.dtype):
        return code.intrinsic("pow", base, exponent)
    base, exponent = base.match(exponent)
    result = code.variable(code.value(1, base.dtype).splat(base.lanes))
    square, rest = code.variable(base), code.variable(absolute(exponent).to("uint64"))
    with code.as_long_as(lambda: (rest.value != 0).fold(operator.or_)):
        result.value = select((rest.value & 1) != 0, result.value * square.value, result.value)
        square.value *= square.value
        rest.value >>= 1
    return select((exponent < 0) & (absolute(base) != 1), 0, result.value)


def gcd(x: Value, y: Value) -> Value:
    """By Euclid's method, until every lane is done."""
    code = x.code
    larger, smaller = (code.variable(absolute(each).to("uint64")) for each in x.match(y))
    with code.as_long_as(lambda: (smaller.value != 0).fold(operator.or_)):
        a, b = larger.value, smaller.value
        larger.value, smaller.value = select(b == 0, a, b), a % select(b == 0, 1, b)
    return larger.value.to(x.dtype)


def _shifts_out(count: Value) -> Value:
    """LLVM leaves a shift by such a count undefined."""
    return (count < 0) | (count >= 8 * ITEMSIZE[count.dtype])


def left_shift(x: Value, count: Value) -> Value:
    return select(_shifts_out(count), 0, x << count)


def right_shift(x: Value, count: Value) -> Value:
    return select(_shifts_out(count), -(x < 0).to(x.dtype), x >> count)


def sigmoid(x: Value, exp: Unary = transcendental.exp) -> Value:
    decay = exp(-absolute(x))  # never overflows, so tiny results keep their digits
    return select(x < 0, decay, 1) / (decay + 1)


def normal_share(x: Value, erf: Unary = transcendental.erf) -> Value:
    """The share of a standard normal distribution that lies below x. Its error is small beside 1, not beside itself."""
    return 0.5 * (1 + erf(x * math.sqrt(0.5)))


def normal_share_by_tanh(x: Value, sigmoid: Unary = sigmoid) -> Value:
    return sigmoid(x * (SHARE_LINEAR + SHARE_CUBIC * x * x))


def bell(x: Value, exp: Unary = transcendental.exp) -> Value:
    return exp(-0.5 * x * x)


def _other_side(x: Value) -> Value:
    """Of a right triangle whose hypotenuse is 1."""
    return x.code.intrinsic("sqrt", (1 - x) * (1 + x))


_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_DRAWS = {
    (f"{draw.__name__}_{dtype}", dtype): partial(draw, dtype=dtype)
    for draw in (philox.uniform, philox.normal)
    for dtype in ("float32", "float64")
}
_REJECTIONS = {f"random_{draw.__name__}": draw for draw in (rejection.gamma, rejection.poisson, rejection.binomial)}

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    # With these two, an op lets a device round otherwise: only once, and by way of one reciprocal for many elements.
    "multiply_add": lambda x, y, z: x * y + z,
    "divide_by_shared": operator.truediv,
    "neg": operator.neg,
    "trunc_divide": trunc_divide,
    "floor_divide": floor_divide,
    "fmod": fmod,
    "remainder": remainder,
    "pow": power,
    "gcd": gcd,
    "abs": absolute,
    "sign": sign,
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "trunc": _rounding("trunc"),
    "round": _rounding("rint"),
    "maximum": maximum,
    "minimum": minimum,
    "sqrt": _intrinsic("sqrt"),
    "sin": _intrinsic("sin"),
    "cos": _intrinsic("cos"),
    "tan": lambda x: x.code.intrinsic("sin", x) / x.code.intrinsic("cos", x),
    "asin": lambda x: transcendental.atan2(x, _other_side(x)),
    "acos": lambda x: transcendental.atan2(_other_side(x), x),
    **{name: _intrinsic(name) for name in ("exp2", "log2", "log10")},  # exact at whole powers
    "exp": transcendental.exp,
    "decay": transcendental.exp,  # for x <= 0, where an error that is small beside 1 will do
    "expm1": transcendental.expm1,
    "log": transcendental.log,
    "log1p": transcendental.log1p,
    "tanh": transcendental.tanh,
    "sigmoid": sigmoid,
    "normal_share": normal_share,
    "normal_share_by_tanh": normal_share_by_tanh,
    "bell": bell,
    "erf": transcendental.erf,
    "erfc": transcendental.erfc,
    "atan2": transcendental.atan2,
    "copysign": lambda x, y: x.code.intrinsic("copysign", x, y),
    "float64_bits": lambda x: x.to("float64").bits("int64"),
    "bitwise_left_shift": left_shift,
    "bitwise_right_shift": right_shift,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "where": select,
    "random_below": philox.below,
    **_REJECTIONS,
    **_COMPARISONS,
    **{name: draw for (name, _), draw in _DRAWS.items()},
}

RESULT_DTYPES = dict.fromkeys(_COMPARISONS, "bool") | dict(_DRAWS.keys()) | {"float64_bits": "int64"}
RESULT_DTYPES |= dict.fromkeys(_REJECTIONS, "float64")
