"""Special functions, the digits of numbers, and draws by rejection."""

import math
from dataclasses import replace

import numpy as np

from minitensor.ops.math.incomplete_gamma import quantile_slope
from minitensor.ops.rejection import _standard_gamma
from tests.ops.references import random_words
from tests.ops.table.creation import SEED, drawn, uniform
from tests.ops.table.maths import erfc, erfinv, real
from tests.ops.table.pointwise import named, pointwise
from tests.ops.table.row import FLOATS, INTEGERS, POSITIVE, Input, Refusal, X, floating, function, ones

ORDER = Input(low=0.25, constant=True)
lgamma = np.vectorize(math.lgamma, otypes=[float])


def special(name, reference, *inputs, **fields):
    def call(f, *tensors):
        return getattr(f.special, name)(*tensors)

    return pointwise(name, call, reference, inputs or (X,), result=floating, **fields)


def zeta(s, q):
    """A thousand terms, and the midpoint rule for the others."""
    edge = q + 999.5
    return sum((q + k) ** -s for k in range(1000)) + edge ** (1 - s) / (s - 1) - s / 24 * edge ** (-s - 1)


def digamma(x):
    return np.log(x + 999.5) + (x + 999.5) ** -2 / 24 - sum(1 / (x + k) for k in range(1000))


def series(a, x, factor=lambda order: 1):
    return sum(np.exp((a + k) * np.log(x) - x - lgamma(a + k + 1)) * factor(a + k) for k in range(60))


def slope(a, x):
    return -series(a, x, lambda order: np.log(x) - digamma(order + 1)) / np.exp((a - 1) * np.log(x) - x - lgamma(a))


def bessel(order, scaled):
    angles = (np.arange(64) + 0.5) * math.pi / 64
    return lambda x: np.mean([np.exp(x * np.cos(t) - abs(x) * scaled) * np.cos(order * t) for t in angles], 0)


def count(x, mass):
    return sum(uniform(x) >= total for total in np.cumsum([mass(k) for k in range(40)], 0))


def poisson(rate):
    return count(rate, lambda k: rate**k * np.exp(-rate) / math.factorial(k))


def binomial(p):
    return count(p, lambda k: math.comb(12, k) * p**k * (1 - p) ** (12 - k))


def gamma(shape):
    """For shapes from 1 up. Round 0 is for smaller ones, and the first round to be accepted counts."""
    centre, kept = shape - 1 / 3, 0
    for number in range(12, 0, -1):
        first, second = random_words(SEED, 0, shape.shape, number)
        z = np.sqrt(-2 * np.log(1 - first / 2**64)) * np.cos(2 * np.pi * (second >> 32) / 2**32)
        u, cube = (second & 0xFFFFFFFF) / 2**32, (1 + z / np.sqrt(9 * centre)) ** 3
        kept = np.where(np.log(1 - u) < z * z / 2 + centre * (1 - cube + np.log(cube)), centre * cube, kept)
    return kept


def as_quantile_slope(_, a, x):
    return quantile_slope(a, x).to(a.dtype if a.is_floating_point() else ones().dtype)


ROWS = [
    real("lgamma", lgamma, POSITIVE),
    real("digamma", digamma, POSITIVE),
    pointwise("polygamma", lambda f, x: f.polygamma(2, x), lambda x: -2 * zeta(3, x), (POSITIVE,), result=floating),
    pointwise("polygamma 1", lambda f, x: f.polygamma(1, x), lambda x: zeta(2, x), (POSITIVE,), result=floating),
    special("gammainc", series, ORDER, POSITIVE),
    special("gammaincc", lambda a, x: 1 - series(a, x), ORDER, POSITIVE),
    pointwise(
        "_standard_gamma slope",
        as_quantile_slope,
        slope,
        (POSITIVE, POSITIVE),
        result=floating,
        differentiable=False,
        peer=False,
    ),
    real("i0", bessel(0, False)),
    *(
        special(f"i{order}{'e' * scaled}", bessel(order, scaled), Input(nonzero=True))
        for order, scaled in ((1, 0), (0, 1), (1, 1))
    ),
    special("entr", lambda x: -x * np.log(x), POSITIVE),
    special("erfcx", lambda x: np.exp(x * x) * erfc(x), Input(low=-1)),
    special("ndtr", lambda x: erfc(-x / 2**0.5) / 2),
    special("log_ndtr", lambda x: np.log(erfc(-x / 2**0.5) / 2)),
    special("ndtri", lambda p: erfinv(2 * p - 1) * 2**0.5, Input(low=0.1, high=1)),
    special("xlog1py", lambda x, y: x * np.log1p(y), X, POSITIVE),
    real("ldexp", lambda x, y: x * 2**y, X, X),
    replace(named("frexp", np.frexp, (POSITIVE,), FLOATS, lambda dtype: (dtype, "int32")), strides=False),
    replace(
        named("nextafter", lambda x, y: x, (POSITIVE, Input(low=-1, high=0, constant=True)), FLOATS), strides=False
    ),
    *(named(name, getattr(np, name), (Input(low=-11, high=11),) * 2, INTEGERS) for name in ("gcd", "lcm")),
    drawn("_standard_gamma", lambda _, x: _standard_gamma(x), gamma, x=Input(low=1)),
    drawn("poisson", function("poisson"), poisson, x=POSITIVE),
    drawn("binomial", lambda f, p: f.binomial(f.full_like(p, 12), p), binomial, x=Input(low=0, high=0.5)),
    drawn(
        "cauchy_",
        lambda _, x: x.clone().cauchy_(1, 2).clamp(-8, 8),
        lambda x: (1 + 2 * np.tan(np.pi * (uniform(x) - 0.5))).clip(-8, 8),
    ),
]
# PyTorch has few of these in half precision, so only its own samples hold them to it.
ROWS = [replace(row, peer=False, slow=True) for row in ROWS]

REFUSALS = [
    Refusal(lambda f: f.polygamma(-1, ones(2)), RuntimeError, "polygamma: .*-1"),
    Refusal(lambda f: ones(2).cauchy_(0, -1), RuntimeError, "cauchy_: .*-1"),
]
