"""Draws by rejection, for any device and vector width. A vector goes on proposing until all its lanes have a result.

Each round has random words of its own for each element, so no result depends on its neighbours. Parameters are float64.
"""

import math
import operator
from collections.abc import Callable

from minitensor_kernels import philox
from minitensor_kernels.emit import Value, select
from minitensor_kernels.transcendental import cos_of_turns, exp, log, log1p

_MOST_ROUNDS = 64  # a round accepts most proposals, so only a parameter that is not finite gets this far
_SMALL_MEAN, _SMALL_COUNTS = 10, 48  # a count with a mean below the first is all but never above the second

Words = Callable[[Value], tuple[Value, Value]]  # from the number of a round
Proposal = Callable[[Value, Value], tuple[Value, Value]]  # from two random words, a candidate and whether it passes


def _rounds(seed: Value, offset: Value, index: Value) -> Words:
    return lambda number: philox.random_words(seed, offset, index + (number << 56))


def _uniform(word: Value) -> Value:
    return philox.fraction(word, "float64")


def _sqrt(x: Value) -> Value:
    return x.code.intrinsic("sqrt", x)


def _floor(x: Value) -> Value:
    return x.code.intrinsic("floor", x)


def _first_accepted(words: Words, propose: Proposal, wanted: Value, otherwise: Value) -> Value:
    code = wanted.code
    result, pending, number = code.variable(otherwise), code.variable(wanted), code.variable(1)
    with code.as_long_as(lambda: pending.value.fold(operator.or_) & (number.value <= _MOST_ROUNDS)):
        candidate, passes = propose(*words(number.value))
        result.value = select(pending.value & passes, candidate, result.value)
        pending.value &= ~passes
        number.value += 1
    return result.value


def gamma(seed: Value, offset: Value, index: Value, shape: Value) -> Value:
    """Marsaglia and Tsang's method (2000). A shape below 1 is raised by 1, and the draw is shrunk to make up for it."""
    words, shape = _rounds(seed, offset, index), shape.splat(index.lanes)
    centre = select(shape < 1, shape + 1, shape) - 1 / 3
    slope = 1 / _sqrt(9 * centre)

    def propose(first: Value, second: Value) -> tuple[Value, Value]:
        z = _sqrt(-2 * log(1 - _uniform(first))) * cos_of_turns(_uniform(second >> 32 << 32))
        root = 1 + z * slope
        cube = root * root * root
        return centre * cube, log(1 - _uniform(second << 32)) < z * z * 0.5 + centre * (1 - cube + log(cube))

    result = index.code.variable(_first_accepted(words, propose, centre < math.inf, centre))
    with index.code.when((shape < 1).fold(operator.or_)):
        shrinking = exp(log(1 - _uniform(words(index.code.value(0))[0])) / shape)
        result.value = select(shape < 1, result.value * shrinking, result.value)
    return result.value


def _by_inversion(words: Words, wanted: Value, log_mass: Value, ratio: Callable[[Value], Value]) -> Value:
    """A small count, from the probability of 0 and the ratio of each count's probability to that of the one before."""
    code = wanted.code
    count = code.variable(code.value(0, "float64").splat(wanted.lanes))
    with code.when(wanted.fold(operator.or_)):
        rest, mass = code.variable(_uniform(words(code.value(0))[0])), code.variable(exp(log_mass))
        goes_on, k = code.variable(wanted), code.variable(1, "float64")
        with code.as_long_as(lambda: goes_on.value.fold(operator.or_) & (k.value <= _SMALL_COUNTS)):
            rest.value, mass.value = rest.value - mass.value, mass.value * ratio(k.value)
            goes_on.value &= (rest.value >= 0) & (mass.value > 0)
            count.value, k.value = select(goes_on.value, k.value, count.value), k.value + 1
    return count.value


def _log_factorial(k: Value) -> Value:
    """To within 1e-9, by Stirling's series at k + 5."""
    far, inverse = k + 5, 1 / (k + 5)
    square = inverse * inverse
    excess = inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square * (1 / 1680))))
    skipped = log((k + 1) * inverse * ((k + 2) * inverse) * ((k + 3) * inverse) * ((k + 4) * inverse))
    return (k + 0.5) * log(far) - far + math.log(math.tau) / 2 + excess - skipped


def _under_hat(first: Value, second: Value, a: Value, b: Value, centre: Value, hat: Value) -> tuple[Value, Value]:
    """A count for Hörmann's transformed rejection (1993), and the logarithm of a random height below the hat there."""
    u = _uniform(first) - 0.5
    steepness = 1 / (0.5 - u.code.intrinsic("fabs", u))
    height = (1 - _uniform(second)) * hat / (a * steepness * steepness + b)
    return _floor((2 * a * steepness + b) * u + centre), log(height)


def poisson(seed: Value, offset: Value, index: Value, rate: Value) -> Value:
    words, rate = _rounds(seed, offset, index), rate.splat(index.lanes)
    is_small, b = rate < _SMALL_MEAN, 0.931 + 2.53 * _sqrt(rate)

    def propose(first: Value, second: Value) -> tuple[Value, Value]:
        k, height = _under_hat(first, second, 0.02483 * b - 0.059, b, rate + 0.43, 1.1239 + 1.1328 / (b - 3.4))
        return k, (k >= 0) & (height <= k * log(rate) - rate - _log_factorial(k))

    small = _by_inversion(words, is_small, -rate, lambda k: rate * (1 / k))
    return _first_accepted(words, propose, ~is_small, select(is_small, small, _floor(rate)))


def binomial(seed: Value, offset: Value, index: Value, n: Value, chance: Value) -> Value:
    words, n, chance = _rounds(seed, offset, index), n.splat(index.lanes), chance.splat(index.lanes)
    p = select(chance > 0.5, 1 - chance, chance)  # the rarer outcome is the one counted
    is_small, spread, odds, peak = n * p < _SMALL_MEAN, _sqrt(n * p * (1 - p)), p / (1 - p), _floor((n + 1) * p)
    b = 1.15 + 2.53 * spread

    def log_mass(k: Value) -> Value:
        return k * log(odds) - _log_factorial(k) - _log_factorial(n - k)

    def propose(first: Value, second: Value) -> tuple[Value, Value]:
        a, hat = 0.0248 * b - 0.0873 + 0.01 * p, (2.83 + 5.1 / b) * spread
        k, height = _under_hat(first, second, a, b, n * p + 0.5, hat)
        return k, (k >= 0) & (k <= n) & (height <= log_mass(k) - log_mass(peak))

    small = _by_inversion(words, is_small, n * log1p(-p), lambda k: odds * (n - (k - 1)) * (1 / k))
    count = _first_accepted(words, propose, ~is_small, select(is_small, small, peak))
    return select(chance > 0.5, n - count, count)
