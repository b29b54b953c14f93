"""Exponentials, logarithms, powers and error functions on the CPU's vectors, for float32 and float64."""

import functools
import math
import struct
from decimal import Decimal

from minitensor_kernels import scalar, transcendental
from minitensor_kernels.cpu import vectors
from minitensor_kernels.cpu.vectors import BIAS, FRACTION_BITS, at_least, at_most, fma, polynomial, signed_as, size_of
from minitensor_kernels.emit import Value, select
from minitensor_kernels.fitting import fit, series

_LN2, _LOG2_E = Decimal(2).ln(), math.log2(math.e)
_TANH_REACH, _ERF_REACH, _ERF_END = 0.625, 0.92, 4.0
_PIECE = 0.375


def _exp_rest(r: Decimal) -> Decimal:
    return (r.exp() - 1 - r) / (r * r)


def _tanh_rest(z: Decimal) -> Decimal:
    x = z.sqrt()
    return ((1 - 2 / ((2 * x).exp() + 1)) / x - 1) / z


def _erf_rest(z: Decimal) -> Decimal:
    terms = series(lambda k: Decimal((-1) ** k) / (math.factorial(k) * (2 * k + 1)))
    return terms(z) * Decimal("1.12837916709551257389615890312") - 1


def _erfc(x: Decimal) -> Decimal:
    return Decimal(math.erfc(x))


# The function, its interval, the terms for float32 and for float64, and what its error is multiplied by in the result.
_SERIES = {
    "exp": (_exp_rest, -0.35, 0.35, (5, 10), lambda r: r * r),
    "closer exp": (_exp_rest, -0.35, 0.35, (6, 11), lambda r: r * r),
    "exp2": (lambda r: ((r * _LN2).exp() - 1) / r, -0.5, 0.5, (6, 11), abs),
    "log": (series(lambda k: Decimal(2) / (2 * k + 3)), 0, 0.04, (3, 8), abs),
    "closer log": (series(lambda k: Decimal(2) / (2 * k + 5)), 0, 0.04, (3, 8), lambda z: z * z),
    "tanh": (_tanh_rest, 0, _TANH_REACH**2, (5, 12), abs),
    "erf": (_erf_rest, 0, _ERF_REACH**2, (7, 12), None),
    "log2 erfc": (lambda x: _erfc(x).ln() / _LN2, _ERF_REACH, _ERF_END, (7, 0), _erfc),
}


@functools.cache
def _coefficients(name: str, dtype: str) -> list[float]:
    function, low, high, terms, weight = _SERIES[name]
    return fit(function, low, high, terms[dtype == "float64"], weight)


def _series(name: str, x: Value) -> Value:
    return polynomial(x, _coefficients(name, x.dtype))


def in_parts(number: Decimal, dtype: str, count: int = 2) -> list[float]:
    """Floats that add up to a number, each with the digits that those before it lack."""
    parts: list[float] = []
    for _ in range(count):
        rest = float(number - sum(map(Decimal, parts)))
        parts.append(struct.unpack("f", struct.pack("f", rest))[0] if dtype == "float32" else rest)
    return parts


def _short_and_rest(number: Decimal) -> tuple[float, float]:
    """The first has so few bits that its product with any exponent is exact. Neither is negative."""
    short = math.floor(number * 4096) / 4096
    return short, float(number - Decimal(short))


_LN2_HIGH, _LN2_LOW = _short_and_rest(_LN2)


def _reach(x: Value) -> float:
    """The exponent of two beyond which, either way, a result is zero or infinite."""
    return BIAS[x.dtype] + FRACTION_BITS[x.dtype] + 2


def _nearest(x: Value, factor: float) -> Value:
    return fma(x, factor, vectors.rounder(x.dtype)) - vectors.rounder(x.dtype)


def _doublings_and_rest(x: Value) -> tuple[Value, Value]:
    whole = _nearest(x, _LOG2_E)
    return whole, fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))


def _exp_within_reach(x: Value) -> Value:
    whole, rest = _doublings_and_rest(x)
    return vectors.scaled(polynomial(rest, [1, 1, *_coefficients("exp", x.dtype)]), whole)


def decay(x: Value) -> Value:
    """exp(x), for an x that is not far above zero."""
    return _exp_within_reach(at_least(x, -_reach(x) / _LOG2_E))


def exp(x: Value) -> Value:
    return decay(at_most(x, _reach(x) / _LOG2_E))


def _exp2_within_reach(x: Value) -> Value:
    whole = _nearest(x, 1)
    return vectors.scaled(polynomial(x - whole, [1, *_coefficients("exp2", x.dtype)]), whole)


def exp2(x: Value) -> Value:
    return _exp2_within_reach(at_most(at_least(x, -_reach(x)), _reach(x)))


def expm1(x: Value) -> Value:
    whole, rest = _doublings_and_rest(at_most(at_least(x, -40), (BIAS[x.dtype] + 1.25) / _LOG2_E))
    excess = fma(rest * rest, _series("closer exp", rest), rest)
    half = vectors.scaled(x.code.value(0.5, x.dtype), whole)  # the whole power could overflow before the result does
    return select(size_of(x) < 2.0**-60, x, fma(excess, half, half - 0.5) * 2)


def tanh(x: Value) -> Value:
    size, square = size_of(x), x * x
    near = fma(size, square * _series("tanh", square), size)
    far = 1 - 2 / (_exp_within_reach(at_most(size, 20) * 2) + 1)
    return signed_as(select(size < _TANH_REACH, near, far), x)


def _logarithm(x: Value, base: int | None = None, excess: Value | None = None) -> Value:
    """Natural without a base. `excess` is a small term of the natural logarithm that x has lost."""
    if base and not vectors.fuses():
        return x.code.intrinsic(f"log{base}", x)
    exponent, mantissa = vectors.exponent_and_mantissa(x)
    # log(1 + f) = 2 atanh(s), and 2s = f - s f, so the exact f leads the sum.
    f = mantissa - 1
    s = f / (mantissa + 1)
    factor = fma(s * s, _series("log", s * s), -f)
    rest, unit = s * factor if excess is None else fma(s, factor, excess), Decimal(base).ln() if base else Decimal(1)
    (high, low), (short, small) = in_parts(1 / unit, x.dtype), _short_and_rest(_LN2 / unit)
    rest = fma(f, low, rest * high) if base else rest
    return fma(exponent, short, fma(f, high, fma(exponent, small, rest) if base != 2 else rest))


log, log2, log10 = (functools.partial(_logarithm, base=base) for base in (None, 2, 10))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = x - (rounded - 1)
    return select(x == 0, x, _logarithm(rounded, excess=select(size_of(lost) > 0, lost / rounded, 0)))


def _exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    total = larger + smaller
    return total, larger - total + smaller


def _exact_product(x: Value, y: Value | float) -> tuple[Value, Value]:
    product = x * y
    return product, fma(x, y, -product)


def _long_logarithm(x: Value) -> tuple[Value, Value]:
    """As two terms, with about ten more bits than one has."""
    exponent, mantissa = vectors.exponent_and_mantissa(x)
    f = mantissa - 1
    s = f / (mantissa + 1)
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    high, low = in_parts(Decimal(2) / 3, x.dtype)
    third, rest = _exact_product(cube, high)
    rest = fma(cube, fma(square, _series("closer log", square), low), fma(fma(square_low, s, cube_low), high, rest))
    rest = fma(fma(-s, f, fma(s, -2, f)), 1 / (1 + s), rest)  # for the rounding of s
    total, first_loss = _exact_sum(exponent * _LN2_HIGH, s + s)
    total, second_loss = _exact_sum(total, third)
    total, rest = _exact_sum(total, fma(exponent, _LN2_LOW, rest) + (first_loss + second_loss))
    return select(size_of(exponent) < math.inf, total, exponent), rest


def power(x: Value, y: Value) -> Value:
    """Before its last rounding it is off by less than half a unit, so a power that the dtype can hold is exact."""
    if not vectors.fuses():
        return scalar.power(x, y)
    (x, y), reach = x.match(y), _reach(x) / _LOG2_E
    logarithm, logarithm_low = _long_logarithm(size_of(x))
    product, low = _exact_product(logarithm, y)
    low = select(size_of(product) < reach, fma(logarithm_low, y, low), 0)
    product = select((y == 0) | (size_of(x) == 1), 0, at_most(at_least(product, -reach), reach))
    whole = _nearest(product, _LOG2_E)
    rest, lost = _exact_sum(fma(whole, -_LN2_HIGH, product), fma(whole, -_LN2_LOW, low))
    size = vectors.scaled(rest + fma(rest * rest, _series("closer exp", rest), fma(lost, rest, lost)) + 1, whole)
    is_whole, is_even = (x.code.intrinsic("trunc", each) == each for each in (y, y * 0.5))
    size = select(~is_whole & (x < 0) & (x > -math.inf), math.nan, size)
    return select(is_whole & ~is_even, signed_as(size, x), size)


def _erf_near_zero(x: Value) -> Value:
    return fma(x, _series("erf", x * x), x)


def _erfc_of_size(x: Value, reach: float) -> Value:
    """erfc(min(|x|, reach)), for sizes from 1/2."""
    size = at_most(size_of(x), reach)
    square, lost = _exact_product(size, size)  # the exponential magnifies what is lost
    tail = polynomial((size - 3) / (size + 3), transcendental.ERFC_SERIES[x.dtype]) / (size + 0.5)
    return decay(-square) * fma(-tail, lost, tail)


def erf(x: Value) -> Value:
    if x.dtype == "float32":
        tail = _exp2_within_reach(_series("log2 erfc", at_most(size_of(x), _ERF_END)))
    else:
        tail = _erfc_of_size(x, 6)
    return select(size_of(x) < _ERF_REACH, _erf_near_zero(x), signed_as(1 - tail, x))


def erfc(x: Value) -> Value:
    if not vectors.fuses():
        return transcendental.erfc(x)
    tail = _erfc_of_size(x, 28)
    return select(size_of(x) < 0.5, 1 - _erf_near_zero(x), select(x < 0, 2 - tail, tail))


@functools.cache
def _normal_tail_pieces() -> list[tuple[float, ...]]:
    """For each power, its coefficients around 16 multiples of `_PIECE`. The last piece is zero."""

    def around(centre: float) -> list[float]:
        return fit(lambda t: Decimal(math.erfc((centre + float(t)) / math.sqrt(2)) / 2), -_PIECE / 2, _PIECE / 2, 6)

    return [*zip(*(around(at * _PIECE) for at in range(15)), [0.0] * 6, strict=True)]


def _normal_tail_by_pieces(size: Value) -> Value:
    """Its chain of dependent instructions is a third as long as that of an exponential's."""
    size = at_most(size, 15 * _PIECE)
    shifted = fma(size, 1 / _PIECE, vectors.rounder(size.dtype))
    offset = fma(shifted - vectors.rounder(size.dtype), -_PIECE, size)
    coefficients = [vectors.looked_up(table, shifted.bits("int32")) for table in _normal_tail_pieces()]
    return functools.reduce(lambda total, coefficient: fma(total, offset, coefficient), reversed(coefficients))


def normal_share(x: Value) -> Value:
    if x.dtype == "float64":
        return scalar.normal_share(x, erf)
    if vectors.has("avx512f"):
        tail = _normal_tail_by_pieces(size_of(x))
    else:
        tail = _exp2_within_reach(at_least(polynomial(size_of(x), scalar.LOG2_NORMAL_TAIL), -_reach(x)))
    return select(x < 0, tail, 1 - tail)


def normal_share_by_tanh(x: Value) -> Value:
    """The argument is rounded anyway, so log2(e) costs nothing as a factor of its constants."""
    return 1 / (exp2(x * fma(x * x, -_LOG2_E * scalar.SHARE_CUBIC, -_LOG2_E * scalar.SHARE_LINEAR)) + 1)
