"""Counter-based random numbers: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).

The key is the seed. The counter is the element's logical index and the draw's offset, so a number depends on neither
the memory order nor the thread that makes it, and a draw can be repeated from two integers.
"""

import operator
from collections.abc import Callable

from minitensor_kernels import transcendental
from minitensor_kernels.emit import Value, select

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85

Multiply = Callable[[Value, int], Value]  # two 32-bit numbers into 64 bits


def _halves(word: Value) -> tuple[Value, Value]:
    """The low and the high 32 bits, each kept in 64 so that a product needs no widening."""
    word = word.to("uint64")
    return word & 0xFFFFFFFF, word >> 32


def random_words(seed: Value, offset: Value, index: Value, multiply: Multiply = operator.mul) -> tuple[Value, Value]:
    """128 random bits, as two uint64."""
    keys = list(_halves(seed))
    (a, b), (c, d) = _halves(index), _halves(offset)
    for _ in range(10):
        (low_a, high_a), (low_c, high_c) = map(_halves, map(multiply, (a, c), _MULTIPLIERS))
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = [(key + step) & 0xFFFFFFFF for key, step in zip(keys, _KEY_STEPS, strict=True)]
    return a | (b << 32), c | (d << 32)


def fraction(word: Value, dtype: str) -> Value:
    """As many of the top bits as the dtype holds exactly, as a number in [0, 1)."""
    digits, integer = (24, "int32") if dtype == "float32" else (53, "int64")
    return (word >> (64 - digits)).to(integer).to(dtype) * 2.0**-digits


def uniform(seed: Value, offset: Value, index: Value, dtype: str, multiply: Multiply = operator.mul) -> Value:
    return fraction(random_words(seed, offset, index, multiply)[0], dtype)


def normal(seed: Value, offset: Value, index: Value, dtype: str) -> Value:
    """The Box-Muller transform."""
    first, second = (fraction(word, dtype) for word in random_words(seed, offset, index))
    radius = index.code.intrinsic("sqrt", transcendental.log(1 - first) * -2)
    return radius * transcendental.cos_of_turns(second)


def below(seed: Value, offset: Value, index: Value, bound: Value) -> Value:
    """The remainder of a random word, by Barrett's method, as no vector unit divides. The quotient may be 1 short."""
    word, bound = random_words(seed, offset, index)[0], bound.to("uint64")
    (a, b), (c, d) = _halves(word), _halves(word.code.value(-1, "uint64") // bound)
    low, high = _halves(b * c + (a * c >> 32))
    rest = word - (b * d + high + (a * d + low >> 32)) * bound
    return select(rest >= bound, rest - bound, rest).to("int64")
