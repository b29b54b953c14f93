"""Operations on vectors for which some processors have an instruction. Most also have a form for all the others."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from minitensor_kernels import emit
from minitensor_kernels.cpu import target
from minitensor_kernels.cpu.compiler import ENTRY
from minitensor_kernels.dtypes import ITEMSIZE
from minitensor_kernels.emit import Code, Value, ir_type, select

FRACTION_BITS, BIAS = {"float32": 23, "float64": 52}, {"float32": 127, "float64": 1023}
INTEGER = {"float32": "int32", "float64": "int64"}  # of the same size

_OF_LEVEL_3 = "avx2", "fma", "f16c"  # which `MINITENSOR_CPU=avx2` names only by its processor
_CURRENT_ROUNDING = 4
_NAN_OR_SUBNORMAL = 0b1010_0001  # as classes of `vfpclassps`
_AROUND_ONE_OR_NAN = 0b1111  # for `vgetmantps`: from 3/4 up to 3/2, and NaN for a negative number


def has(feature: str) -> bool:
    """Whether the processor is an x86 with this feature."""
    host = target.host()
    return host.is_x86 and (
        f"+{feature}" in host.features.split(",") or (host.cpu == "x86-64-v3" and feature in _OF_LEVEL_3)
    )


def fuses() -> bool:
    """Whether `fma` rounds only once."""
    return has("fma") or not target.host().is_x86


def fma(x: Value, y: Value | float, z: Value | float) -> Value:
    return x.code.intrinsic("fmuladd", x, x.code.value(y, x.dtype), x.code.value(z, x.dtype))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = x.code.value(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def size_of(x: Value) -> Value:
    return x.code.intrinsic("fabs", x)


def signed_as(x: Value, sign: Value) -> Value:
    return x.code.intrinsic("copysign", x, sign)


def at_most(x: Value, bound: float) -> Value:
    """Here and in `at_least`, NaN stays."""
    return select(x > bound, bound, x)


def at_least(x: Value, bound: float) -> Value:
    return select(x < bound, bound, x)


def rounder(dtype: str) -> float:
    """Adding this rounds to an integer, and leaves that in the low bits."""
    return 1.5 * 2 ** FRACTION_BITS[dtype]


def joined(parts: Sequence[Value]) -> Value:
    """One vector from a power of two of equal ones."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return first.shuffle(second, range(2 * first.lanes))


def _fills_registers(x: Value, feature: str = "avx512f") -> bool:
    return has(feature) and x.lanes * ITEMSIZE[x.dtype] >= 64


def _by_register(instruction: Callable[..., Value], *values: Value) -> Value:
    lanes = 64 // ITEMSIZE[values[0].dtype]
    starts = range(0, values[0].lanes, lanes)
    return joined([instruction(*(x.shuffle(x, range(at, at + lanes)) for x in values)) for at in starts])


def _avx512(name: str, *operands: Value, option: int | None = None) -> Value:
    """An instruction on floats, in every lane."""

    def instruction(x: Value, *others: Value) -> Value:
        word = ir_type("int32")
        arguments = [x.ir, *(other.ir for other in others), *([] if option is None else [word(option)])]
        arguments += x.ir, ir.IntType(x.lanes)(-1), word(_CURRENT_ROUNDING)
        full_name = f"llvm.x86.avx512.mask.{name}.{'ps' if x.dtype == 'float32' else 'pd'}.512"
        return x.like(x.code._call(full_name, x.ir.type, arguments))

    return _by_register(instruction, *operands)


def scaled(x: Value, exponent: Value) -> Value:
    """x * 2^exponent, rounded once, for an x near 1 and a whole exponent of at most 1.5 times the largest."""
    x, exponent = x.match(exponent)
    if _fills_registers(x):
        return _avx512("scalef", x, exponent)
    offset = rounder(x.dtype) + BIAS[x.dtype]
    first = fma(exponent, 0.5, offset)
    for half in (first, exponent - (first - offset) + offset):
        x *= (half.bits(INTEGER[x.dtype]) << FRACTION_BITS[x.dtype]).bits(x.dtype)
    return x


def exponent_and_mantissa(x: Value) -> tuple[Value, Value]:
    """The mantissa is from 3/4 up to 3/2. If x has no finite logarithm, that of the two together is the same as x's."""
    if _fills_registers(x):
        mantissa = _avx512("getmant", x, option=_AROUND_ONE_OR_NAN)
        return _avx512("getexp", x) - _avx512("getexp", mantissa), mantissa
    bits, integer = FRACTION_BITS[x.dtype], INTEGER[x.dtype]
    subnormal = x < 2.0 ** (1 - BIAS[x.dtype])
    word = select(subnormal, x * 2.0**bits, x).bits(integer)
    whole = (word - x.code.value(0.75, x.dtype).bits(integer)) >> bits
    exponent = select(subnormal, whole - bits, whole).to("int32").to(x.dtype)
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), exponent, special), (word - (whole << bits)).bits(x.dtype)


def looked_up(table: Sequence[float], index: Value) -> Value:
    """Of 16 float32s, those that the low bits of an int32 name. Only for AVX-512."""
    entries = ir.Constant(ir_type("float32", 16), [*table])

    def instruction(x: Value) -> Value:
        return x.like(x.code._call("llvm.x86.avx512.permvar.sf.512", entries.type, [entries, x.ir]), "float32")

    if index.lanes >= 16:
        return _by_register(instruction, index)
    whole = instruction(index.splat(16) if index.lanes == 1 else joined([index] * (16 // index.lanes)))
    return whole.shuffle(whole, range(index.lanes))


@contextmanager
def rarely(condition: Value) -> Iterator[None]:
    """A branch for when the condition holds in any lane."""
    builder, word = condition.code.builder, ir.IntType(condition.lanes)
    with builder.if_then(builder.icmp_unsigned("!=", builder.bitcast(condition.ir, word), word(0)), likely=False):
        yield


def unless_beyond(beyond: Value, usual: Value, function: Callable[..., Value], *operands: Value) -> Value:
    """`usual`, but in the lanes that are `beyond` it, what a function of scalars gives."""
    code, builder, result = usual.code, usual.code.builder, usual.code.variable(usual)
    with rarely(beyond):
        if usual.lanes == 1:
            result.value = function(*operands)
        else:
            vectors = [x.splat(usual.lanes) for x in operands]
            with code.loop(0, usual.lanes) as lane:
                scalar = function(*(Value(code, builder.extract_element(x.ir, lane.ir), x.dtype) for x in vectors))
                result.value = usual.like(builder.insert_element(result.value.ir, scalar.ir, lane.ir))
            result.value = select(beyond, result.value, usual)
    return result.value


class _Half(ir.Type):
    """llvmlite knows only one of the two."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _to_string(self) -> str:
        return self._name


class VectorCode(Code):
    """Converts half precision with the processor's instructions, to the bits that `Code` gives."""

    def widen(self, half: Value) -> Value:
        if half.dtype != "float16" or half.lanes == 1 or not has("f16c"):
            return super().widen(half)
        halves = self.builder.bitcast(half.ir, ir.VectorType(ir.HalfType(), half.lanes))
        return half.like(self.builder.fpext(halves, ir_type("float32", half.lanes)), "float32")

    def narrow(self, value: Value, dtype: str) -> Value:
        def converted(name: str) -> Value:
            halves = self.builder.fptrunc(value.ir, ir.VectorType(_Half(name), value.lanes))
            return value.like(self.builder.bitcast(halves, ir_type(dtype, value.lanes)), dtype)

        def is_unusual(x: Value) -> Value:
            arguments = [x.ir, ir_type("int32")(_NAN_OR_SUBNORMAL)]
            return x.like(self._call("llvm.x86.avx512.fpclass.ps.512", ir_type("bool", x.lanes), arguments), "bool")

        if dtype == "float16" and value.lanes > 1 and has("f16c"):
            return select(value != value, 0x7FFF, converted("half").bits("uint16")).bits(dtype)
        if dtype == "bfloat16" and _fills_registers(value, "avx512bf16"):
            result = self.variable(converted("bfloat"))
            with rarely(_by_register(is_unusual, value)):  # the instruction takes a subnormal number for zero
                result.value = super().narrow(value, dtype)
            return result.value
        return super().narrow(value, dtype)


@contextmanager
def kernel(module: ir.Module, parameter_count: int = 3) -> Iterator[tuple[Code, list[Value]]]:
    """Define a stage's entry, whose parameters are the address of its arguments, its part, and the number of parts."""
    with emit.function(module, ENTRY, parameter_count) as (plain, parameters):
        code = VectorCode(plain.builder)
        yield code, [Value(code, x.ir, x.dtype) for x in parameters]
