"""The scalar functions as the CPU computes them. Every CPU kernel evaluates expression trees through `evaluate`.

Functions of floats are polynomials in fused multiply-adds, with no call of the C library but for a huge angle or
quotient. Each rounding is spelled out, so the bits are the same in every kernel and in every lane.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from minitensor_kernels import expression, scalar
from minitensor_kernels.cpu import angles, exponentials, vectors
from minitensor_kernels.cpu.vectors import fma, signed_as, size_of
from minitensor_kernels.emit import Value, select
from minitensor_kernels.expression import Instruction


def _fmod(x: Value, y: Value) -> Value:
    if not vectors.fuses():
        return x % y
    size, step = size_of(x), size_of(y)
    times = x.code.intrinsic("trunc", size / step)
    rest = fma(-times, step, size)  # exact, and negative if the division rounded up to a whole number
    beyond = (times >= 2.0 ** vectors.FRACTION_BITS[x.dtype]) | (step == math.inf)
    return vectors.unless_beyond(beyond, signed_as(select(rest < 0, rest + step, rest), x), operator.mod, x, y)


def _quotient(x: Value, y: Value) -> Value:
    """`scalar.trunc_divide` for up to 32 bits. Unlike integers, float64s divide in vectors, with digits enough."""
    x.code.faults.append(y == 0)
    return (x.to("float64") / select(y == 0, 1, y).to("float64")).to(x.dtype)


_OF_FLOATS: dict[str, Callable[..., Value]] = {
    "multiply_add": fma,
    "divide_by_shared": lambda x, y: x * (1 / y),
    "fmod": _fmod,
    "remainder": partial(scalar.remainder, fmod=_fmod),
    "floor_divide": partial(scalar.floor_divide, fmod=_fmod),
    "pow": exponentials.power,
    "sigmoid": partial(scalar.sigmoid, exp=exponentials.decay),
    "bell": partial(scalar.bell, exp=exponentials.decay),
    **{name: getattr(angles, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan2")},
    **{name: getattr(exponentials, name) for name in ("exp", "decay", "exp2", "expm1", "tanh")},
    **{name: getattr(exponentials, name) for name in ("log", "log2", "log10", "log1p")},
    **{name: getattr(exponentials, name) for name in ("erf", "erfc", "normal_share", "normal_share_by_tanh")},
}

# Those that cost more than a store and a load of their result.
COSTLY = frozenset(_OF_FLOATS) - {"multiply_add", "divide_by_shared"}


def cost(instructions: Sequence[Instruction]) -> int:
    """Roughly, in instructions of the processor."""
    return sum(16 if function in COSTLY else 1 for function, *_ in instructions)


def call(name: str, *operands: Value) -> Value:
    """A function of `scalar.FUNCTIONS`."""
    if name == "trunc_divide" and operands[0].dtype in ("int8", "uint8", "int16", "int32"):
        return _quotient(*operands)
    forms = _OF_FLOATS if operands[-1].dtype in vectors.INTEGER else {}
    return forms.get(name, scalar.FUNCTIONS[name])(*operands)


evaluate = partial(expression.evaluate, apply=call)
