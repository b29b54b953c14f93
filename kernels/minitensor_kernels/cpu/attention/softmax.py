"""The arithmetic on a vector of scores."""

import math

from minitensor_kernels import emit
from minitensor_kernels.attention import NEGLIGIBLE
from minitensor_kernels.cpu import vectors
from minitensor_kernels.emit import Value

# 2^x from -1/2 to 1/2, fitted to within 1e-7 of itself.
_SERIES = 1, 0.693146978, 0.240222421, 0.0555073374, 0.00967151266, 0.00132647269


def as_float(word: Value) -> Value:
    """From the bits of a float64, which is how a number reaches a kernel."""
    return word.bits("float64").to("float32")


def decay(x: Value) -> Value:
    """exp(x) for x <= 0, with an error that is small beside 1. So it is shorter than a map's, and never subnormal."""
    rounder, log2_e = vectors.rounder("float32") + vectors.BIAS["float32"], math.log2(math.e)
    shifted = vectors.fma(x, log2_e, rounder)
    fraction = vectors.polynomial(vectors.fma(x, log2_e, rounder - shifted), _SERIES)
    power = (shifted.bits("int32") << vectors.FRACTION_BITS["float32"]).bits("float32")
    return emit.select(x < NEGLIGIBLE["float32"], 0, fraction * power)


def scored(product: Value, scale: Value, bias: Value | None) -> Value:
    """A bias of -inf hides even a NaN, as it does where a kernel skips it."""
    return product * scale if bias is None else emit.select(bias == -math.inf, bias, product * scale + bias)


def finite(peak: Value) -> Value:
    """What to subtract from a row's scores, even if it has seen no key."""
    return emit.select(peak == -math.inf, 0, peak)


def positive(total: Value) -> Value:
    """What to divide a row's sums by. Those of a row that has seen no key are zeros, and stay so."""
    return emit.select(total == 0, 1, total)
