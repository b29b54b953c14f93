"""Exponentials, logarithms, error functions and angles from adds, multiplies and bit operations.

Unlike calls to a C library, these vectorise, and they round alike on every machine. Each reduces its argument to a
short interval and sums a Taylor series there, with enough terms for an error of a few units in the last place.
"""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from minitensor_kernels.emit import Value, select


class _Format(NamedTuple):
    integer: str  # the integer type of the same size
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int
    sine_terms: int
    atan_terms: int
    erf_terms: int


_FORMATS = {
    "float32": _Format("int32", 23, 127, 7, 4, 7, 9, 7),
    "float64": _Format("int64", 52, 1023, 13, 10, 11, 20, 13),
}

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 2839 / 4096
_LN2_LOW = float(Decimal(2).ln() - Decimal(_LN2_HIGH))

# erfc(x) exp(x^2) (x + 1/2) in powers of (x - 3) / (x + 3): a Chebyshev fit from 1/2 to where erfc underflows.
ERFC_SERIES = {
    "float32": (
        0.626504046, -0.0678104323, -0.0237828456, 0.0648178059, -0.0596108857,
        0.0342088415, -0.0120092758, 0.00101947495, 0.00111403681,
    ),
    "float64": (
        0.6265040291348648, -0.06781055306229042, -0.02378114717671692, 0.06482257935135909,
        -0.059636831708187954, 0.03415401367278701, -0.011885257446226939, 0.0012646958937080185,
        0.0009443450154466568, -0.00038991598938353746, -5.2578707458275e-05, 6.254874547584198e-05,
        2.4693987671217202e-06, -1.00464916522943e-05, -3.5062314865817497e-07, 1.7262598508076522e-06,
        1.5153703551546689e-07, -2.9203737759550225e-07, -4.21275978699962e-08, 3.562122515286398e-08,
        4.317840707153913e-09,
    ),
}  # fmt: skip


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.code.value(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _split_exponential(x: Value) -> tuple[Value, Value, Value]:
    """(m, a, b) with exp(x) = (1 + m) * a * b. Two powers of two reach subnormals and infinity, where one cannot."""
    form = _FORMATS[x.dtype]
    reach = (form.bias + form.fraction_bits + 2) * math.log(2)
    x = select(x > reach, reach, select(x < -reach, -reach, x))
    # Adding this constant rounds to an integer and leaves it in the low bits.
    rounder = x.code.value(1.5 * 2**form.fraction_bits, x.dtype)
    shifted = x * math.log2(math.e) + rounder
    exponent, whole = shifted.bits(form.integer) - rounder.bits(form.integer), shifted - rounder
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    excess = rest + rest * rest * _polynomial(rest, [1 / math.factorial(k) for k in range(2, form.exp_terms + 1)])
    halves = exponent >> 1, exponent - (exponent >> 1)
    first, second = (((half + form.bias) << form.fraction_bits).bits(x.dtype) for half in halves)
    return excess, first, second


def exp(x: Value) -> Value:
    excess, first, second = _split_exponential(x)
    return (excess + 1) * first * second


def expm1(x: Value) -> Value:
    excess, first, second = _split_exponential(x)
    power = first * second
    return select(x > 40, (excess + 1) * first * second, select(x == 0, x, excess * power + (power - 1)))


def log(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    word = select(subnormal, x * 2.0**form.fraction_bits, x).bits(form.integer)
    # x = 2^exponent * (1 + f), with 1 + f between the square roots of a half and of two.
    exponent = (word - x.code.value(math.sqrt(0.5), x.dtype).bits(form.integer)) >> form.fraction_bits
    f = (word - (exponent << form.fraction_bits)).bits(x.dtype) - 1
    whole = select(subnormal, exponent - form.fraction_bits, exponent).to(x.dtype)
    # log(1 + f) = 2 atanh(s), and 2s = f - s f, so the exact f leads the sum.
    s = f / (f + 2)
    series = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    result = whole * _LN2_HIGH + (f - (s * (f - series) - whole * _LN2_LOW))
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    rounded = x + 1
    # The quotient undoes the rounding of 1 + x.
    return select((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


def tanh(x: Value) -> Value:
    decay = expm1(x.code.intrinsic("fabs", x) * -2)
    return x.code.intrinsic("copysign", decay / (decay + 2), x)


def cos_of_turns(turns: Value) -> Value:
    """cos(2 pi turns), for turns from 0 to 1."""
    angle = (turns.code.intrinsic("fabs", turns - 0.5) - 0.25) * math.tau
    terms = range(_FORMATS[turns.dtype].sine_terms)
    return angle * _polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])


def _erf_near_zero(x: Value) -> Value:
    terms = range(_FORMATS[x.dtype].erf_terms)
    series = [(-1) ** k / (math.factorial(k) * (2 * k + 1)) * 2 / math.sqrt(math.pi) for k in terms]
    return x * _polynomial(x * x, series)


def _erfc_of_size(x: Value, reach: float) -> Value:
    """erfc(min(|x|, reach)), for sizes from 1/2."""
    form, size = _FORMATS[x.dtype], x.code.intrinsic("fabs", x)
    size = select(size > reach, reach, size)
    # The exponential magnifies the rounding of the square. Half of the bits square exactly, which shows what was lost.
    high, square = (size.bits(form.integer) & -(1 << (form.fraction_bits // 2 + 1))).bits(x.dtype), size * size
    lost = (high * high - square) + (size - high) * (size + high)
    scaled = _polynomial((size - 3) / (size + 3), ERFC_SERIES[x.dtype]) / (size + 0.5)
    return exp(-square) * (scaled - scaled * lost)


def erf(x: Value) -> Value:
    # Beyond 6 the result is 1, and stopping there keeps slow subnormals out.
    far = x.code.intrinsic("copysign", 1 - _erfc_of_size(x, 6), x)
    return select(x.code.intrinsic("fabs", x) < 0.5, _erf_near_zero(x), far)


def erfc(x: Value) -> Value:
    tail = _erfc_of_size(x, 28)
    return select(x.code.intrinsic("fabs", x) < 0.5, 1 - _erf_near_zero(x), select(x < 0, 2 - tail, tail))


def atan2(y: Value, x: Value) -> Value:
    (y, x), form = y.match(x), _FORMATS[x.dtype]
    rise, run = (x.code.intrinsic("fabs", side) for side in (y, x))
    steep = rise > run
    slope = select(rise == run, (rise != 0).to(x.dtype), select(steep, run, rise) / select(steep, rise, run))
    turned = slope > math.sqrt(2) - 1  # then measure from the diagonal
    z = select(turned, (slope - 1) / (slope + 1), slope)
    angle = z + z * (z * z) * _polynomial(z * z, [(-1) ** k / (2 * k + 1) for k in range(1, form.atan_terms + 1)])
    angle = select(turned, angle + math.pi / 4, angle)
    angle = select(steep, math.pi / 2 - angle, angle)
    return x.code.intrinsic("copysign", select(x.bits(form.integer) < 0, math.pi - angle, angle), y)
