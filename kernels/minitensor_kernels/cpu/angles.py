"""The circular functions and their inverses on the CPU's vectors, for float32 and float64."""

import decimal
import functools
import math
from collections.abc import Callable
from decimal import Decimal

from minitensor_kernels.cpu import vectors
from minitensor_kernels.cpu.exponentials import in_parts
from minitensor_kernels.cpu.vectors import INTEGER, fma, polynomial, signed_as, size_of
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Value, select
from minitensor_kernels.fitting import fit, series

_RIGHT_ANGLE = Decimal("1.570796326794896619231321691639751442098584699687552910487472")
_REACH = {"float32": 1e5, "float64": 1e12}  # to which three parts of that are enough. The C library takes the rest

_sine_rest = series(lambda k: Decimal((-1) ** (k + 1)) / math.factorial(2 * k + 3), 16)
_cosine_rest = series(lambda k: Decimal((-1) ** k) / math.factorial(2 * k + 4), 16)


def _tangent_rest(z: Decimal) -> Decimal:
    return ((1 + z * _sine_rest(z)) / (1 - z / 2 + z * z * _cosine_rest(z)) - 1) / z


def _arctangent_rest(z: Decimal) -> Decimal:
    shrink = 1 + (1 + z).sqrt()  # halving the angle makes the series converge
    return (series(lambda k: Decimal((-1) ** k) / (2 * k + 1))(z / shrink**2) * 2 / shrink - 1) / z


# In powers of x^2: what follows the first terms, the greatest square, and the terms for float32 and for float64.
_SERIES = {
    "sin": (_sine_rest, 0.625, (3, 6)),
    "cos": (_cosine_rest, 0.625, (3, 6)),
    "tan": (_tangent_rest, 0.625, (7, 15)),
    "asin": (series(lambda k: Decimal(math.comb(2 * k + 2, k + 1)) / (4 ** (k + 1) * (2 * k + 3))), 0.25, (5, 12)),
    "atan": (_arctangent_rest, 1, (8, 20)),
}


@functools.cache
def _coefficients(name: str, dtype: str) -> list[float]:
    function, high, terms = _SERIES[name]
    return fit(function, 0, high, terms[dtype == "float64"], abs)


@functools.cache
def _right_angle(dtype: str) -> list[float]:
    with decimal.localcontext(decimal.Context(prec=80)):
        return in_parts(_RIGHT_ANGLE, dtype, 3)


def _odd(name: str, x: Value, square: Value | None = None) -> Value:
    square = x * x if square is None else square
    return fma(x * square, polynomial(square, _coefficients(name, x.dtype)), x)


def _negated_if_odd(x: Value, count: Value) -> Value:
    return (x.bits(count.dtype) ^ (count << (8 * ITEMSIZE[x.dtype] - 1))).bits(x.dtype)


def _periodic(name: str, function: Callable[[Value, Value], Value], x: Value) -> Value:
    """`function` gets the nearest count of right angles, in the low bits of an integer, and the rest."""
    if not vectors.fuses():
        return x.code.intrinsic(name, x)
    shifted = fma(x, 2 / math.pi, vectors.rounder(x.dtype))
    whole, rest = shifted - vectors.rounder(x.dtype), x
    for part in _right_angle(x.dtype):
        rest = fma(whole, -part, rest)
    value = function(shifted.bits(INTEGER[x.dtype]), rest)
    value = value if name == "cos" else select(x == 0, x, value)  # which may have a sign
    return vectors.unless_beyond(size_of(x) > _REACH[x.dtype], value, functools.partial(x.code.intrinsic, name), x)


def _sine(quarters: Value, rest: Value) -> Value:
    cosine = polynomial(rest * rest, [1, -0.5, *_coefficients("cos", rest.dtype)])
    return _negated_if_odd(select((quarters & 1) != 0, cosine, _odd("sin", rest)), quarters >> 1)


def _tangent(quarters: Value, rest: Value) -> Value:
    near = _odd("tan", rest)
    return select((quarters & 1) != 0, -1 / near, near)


sin, tan = functools.partial(_periodic, "sin", _sine), functools.partial(_periodic, "tan", _tangent)
cos = functools.partial(_periodic, "cos", lambda quarters, rest: _sine(quarters + 1, rest))


def _short_of(right_angles: int, angle: Value) -> Value:
    high, low, _ = _right_angle(angle.dtype)
    return right_angles * high - (angle - right_angles * low)


def _half_arcsine(x: Value) -> tuple[Value, Value]:
    """Whether |x| is above 1/2, and then half of acos(|x|), or else asin(|x|)."""
    size = size_of(x)
    is_far = size > 0.5
    square = select(is_far, fma(size, -0.5, 0.5), x * x)
    return is_far, _odd("asin", select(is_far, x.code.intrinsic("sqrt", square), size), square)


def asin(x: Value) -> Value:
    is_far, angle = _half_arcsine(x)
    return signed_as(select(is_far, _short_of(1, angle + angle), angle), x)


def acos(x: Value) -> Value:
    is_far, angle = _half_arcsine(x)
    return select(is_far, select(x < 0, _short_of(2, angle + angle), angle + angle), _short_of(1, signed_as(angle, x)))


def atan2(y: Value, x: Value) -> Value:
    rise, run = size_of(y).match(size_of(x))
    steep = rise > run
    slope = select(rise == run, (rise != 0).to(x.dtype), select(steep, run, rise) / select(steep, rise, run))
    angle = _odd("atan", slope)
    angle = select(steep, _short_of(1, angle), angle)
    return signed_as(select(x.bits(INTEGER[x.dtype]) < 0, _short_of(2, angle), angle), y)
