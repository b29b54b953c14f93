"""The scalar functions as a GPU computes them. Every CUDA kernel evaluates expression trees through `evaluate`.

At the memory's speed, a thread has time for about 17 instructions on each half-precision element that it maps. So the
usual float32 functions are built on fused multiply-adds and on the hardware's 2^x and 1/x, and float64 takes the forms
of libdevice. The errors stay within a few units in the last place, but the bits are not the CPU's. They are the same in
every kernel, since each rounding is spelled out. Random numbers keep the CPU's bits.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from minitensor_kernels import expression, philox, scalar
from minitensor_kernels.cuda.ptx import AMPERE
from minitensor_kernels.emit import Value, select

LOG2_E = math.log2(math.e)
_LOG2_E_REST = LOG2_E - struct.unpack("f", struct.pack("f", LOG2_E))[0]  # what float32 loses of it
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, and leaves that in the low bits
_BIAS, _WIDEST_EXPONENT = 127, 126

# Minimax fits in powers of x^2: (tanh(x) - x) / x^3, and erf(x) / x.
_TANH_REACH, _TANH_SERIES = 0.625, (-0.333332819, 0.133314421, -0.0537397049, 0.0206390525, -0.0057049464)
_ERF_REACH, _ERF_SERIES = 0.75, (1.12837917, -0.376126188, 0.112833765, -0.0268346225, 0.00511434123, -0.000674948076)


def instruction(name: str, *operands: Value | float) -> Value:
    """Lane by lane. Plain numbers take the dtype of the first operand."""
    first: Any = operands[0]
    thread, values = first.code, [first.code.value(x, first.dtype) for x in operands]
    lanes = max(value.lanes for value in values)
    text = f"{name}.f{first.dtype.removeprefix('float')} {', '.join(f'${at}' for at in range(len(values) + 1))};"
    by_lane = zip(*(thread.lanes_of(value.splat(lanes)) for value in values), strict=True)
    return thread.vector([thread.instruction(text, [first.dtype], inputs, "pure")[0] for inputs in by_lane])


fma = partial(instruction, "fma.rn")
power_of_two = partial(instruction, "ex2.approx.ftz")  # off by at most two units; subnormals become 0
reciprocal = partial(instruction, "rcp.approx.ftz")  # by at most one


def _libdevice(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.code.intrinsic(name, x, *others)


_signed_as = _libdevice("copysign")


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.code.value(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """(s, r) with exp(x) = s * 2^r. s is a normal power of two, and r is small unless s is at an end of the range."""
    span = 2 * _WIDEST_EXPONENT
    share = instruction("fma.rn.sat", x, LOG2_E / span, 0.5)  # saturation clamps the exponent for nothing
    biased = fma(share, span, _ROUNDER + _BIAS - _WIDEST_EXPONENT)
    rest = fma(x, _LOG2_E_REST, fma(x, LOG2_E, (_ROUNDER + _BIAS) - biased))
    return (biased.bits("int32") << 23).bits("float32"), rest


def _exp(x: Value) -> Value:
    scale, rest = _split_exponential(x)
    return scale * power_of_two(rest)


def _sigmoid(x: Value) -> Value:
    scale, rest = _split_exponential(x)
    return scale * reciprocal(scale + power_of_two(-rest))


def _tanh(x: Value) -> Value:
    size, square = scalar.absolute(x), x * x
    near = fma(size, square * _polynomial(square, _TANH_SERIES), size)
    far = fma(reciprocal(power_of_two(size * (2 * LOG2_E)) + 1), -2, 1)
    return _signed_as(select(size < _TANH_REACH, near, far), x)


def _erf(x: Value) -> Value:
    size = scalar.absolute(x)
    series = [coefficient * math.sqrt(2) ** power for power, coefficient in enumerate(scalar.LOG2_NORMAL_TAIL)]
    far = _signed_as(fma(power_of_two(_polynomial(size, series)), -2, 1), x)
    return select(size < _ERF_REACH, x * _polynomial(x * x, _ERF_SERIES), far)


def _normal_share(x: Value) -> Value:
    tail = power_of_two(_polynomial(scalar.absolute(x), scalar.LOG2_NORMAL_TAIL))
    return select(x < 0, tail, 1 - tail)


def _normal_share_by_tanh(x: Value) -> Value:
    """Here and in `_bell`, the argument is rounded anyway, so log2(e) costs nothing as a factor of its constants."""
    series = [-LOG2_E * coefficient for coefficient in (scalar.SHARE_LINEAR, scalar.SHARE_CUBIC)]
    return reciprocal(power_of_two(x * _polynomial(x * x, series)) + 1)


def _bell(x: Value) -> Value:
    return power_of_two(x * x * (-0.5 * LOG2_E))


def _extreme(name: str, x: Value, y: Value) -> Value:
    thread: Any = x.code
    return instruction(f"{name[:3]}.NaN", x, y) if thread.architecture >= AMPERE else scalar.FUNCTIONS[name](x, y)


def _wide_product(x: Value, factor: int) -> Value:
    """Given a 64-bit product of two 32-bit numbers, ptxas would spend an addition on their upper halves."""
    thread: Any = x.code
    text = f"mul.wide.u32 $0, $1, {factor};"
    lanes = thread.lanes_of(x.to("uint32"))
    return thread.vector([thread.instruction(text, ["uint64"], [lane], "pure")[0] for lane in lanes])


uniform = partial(philox.uniform, dtype="float32", multiply=_wide_product)

_FOR_ANY_FLOAT: dict[str, Callable[..., Value]] = {
    "multiply_add": fma,
    "divide_by_shared": lambda x, y: x * (1 / y),
    "log": _libdevice("log"),
}
_sigmoid64 = partial(scalar.sigmoid, exp=_libdevice("exp"))
_FORMS: dict[str, dict[str, Callable[..., Value]]] = {
    "int64": {"uniform_float32": uniform},
    "float32": {
        **_FOR_ANY_FLOAT,
        **{name: partial(_extreme, name) for name in ("maximum", "minimum")},
        "exp": _exp,
        "decay": lambda x: power_of_two(x * LOG2_E),
        "sigmoid": _sigmoid,
        "tanh": _tanh,
        "erf": _erf,
        "normal_share": _normal_share,
        "normal_share_by_tanh": _normal_share_by_tanh,
        "bell": _bell,
    },
    "float64": {
        **_FOR_ANY_FLOAT,
        **{name: _libdevice(name) for name in ("exp", "tanh", "erf")},
        "decay": _libdevice("exp"),
        "sigmoid": _sigmoid64,
        "normal_share": partial(scalar.normal_share, erf=_libdevice("erf")),
        "normal_share_by_tanh": partial(scalar.normal_share_by_tanh, sigmoid=_sigmoid64),
        "bell": partial(scalar.bell, exp=_libdevice("exp")),
    },
}


def call(name: str, *operands: Value) -> Value:
    """A function of `scalar.FUNCTIONS`."""
    thread: Any = operands[-1].code
    forms = _FORMS.get(operands[-1].dtype, {}) if thread.fast_maths else {}
    return forms.get(name, scalar.FUNCTIONS[name])(*operands)


evaluate = partial(expression.evaluate, apply=call)
