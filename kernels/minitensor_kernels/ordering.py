"""What sorting and searching have in common on every device."""

from typing import NamedTuple

from minitensor_kernels.dtypes import ITEMSIZE, is_float, is_signed, widened
from minitensor_kernels.emit import Value, select
from minitensor_kernels.expression import Buffer

_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


class Ranking(NamedTuple):
    """Of each row of x in sorted order, the part from `first` on. All three are dense matrices."""

    indices: Buffer
    values: Buffer | None
    x: Buffer
    largest: bool
    first: int


def key_dtype(dtype: str) -> str:
    return "uint64" if ITEMSIZE[dtype] == 8 else "uint32"


def sort_key(x: Value, largest: Value) -> Value:
    """An unsigned number, of as many bits as x, that rises with x, or falls if `largest` is 1.

    NaN lies beyond infinity, and the two zeros are equal.
    """
    bits = 8 * ITEMSIZE[x.dtype]
    sign, ones = 1 << bits - 1, (1 << bits) - 1
    key = (x if x.dtype == "bool" else x.bits(f"uint{bits}")).to(key_dtype(x.dtype))
    if is_float(x.dtype):
        size, infinity = key & sign - 1, sign - (1 << _FRACTION_BITS[x.dtype])
        key = select(size > infinity, ones, select(key >= sign, sign - size, key | sign))
    elif is_signed(x.dtype):
        key ^= sign
    return key ^ (-largest.to(key.dtype) & ones)


def element_of(key: Value, largest: Value, dtype: str) -> tuple[Value, Value]:
    """The bits that have this `sort_key`, and whether they are the only ones, as they are but for zero and NaN."""
    bits = 8 * ITEMSIZE[dtype]
    sign, ones = 1 << bits - 1, (1 << bits) - 1
    key ^= -largest.to(key.dtype) & ones
    if not is_float(dtype):
        return (key ^ sign * is_signed(dtype)).to(f"uint{bits}"), key == key
    return select(key < sign, sign - key | sign, key ^ sign).to(f"uint{bits}"), (key != sign) & (key != ones)


def bisect(sequence: Value, length: Value, dtype: str, value: Value, right: bool) -> Value:
    """How many of the sorted elements at an address are less than `value`, or with `right` no greater.

    The number of probes depends on the length alone, so all lanes keep in step.
    """
    code, value, size = value.code, value.to(widened(value.dtype)), ITEMSIZE[dtype]
    low, left = code.variable(sequence.splat(value.lanes)), code.variable(length)
    with code.as_long_as(lambda: left.value > 0):
        half = (left.value + 1) >> 1
        probed = code.load(low.value + (half - 1) * size, dtype, value.lanes).to(value.dtype)
        low.value = select(probed <= value if right else probed < value, low.value + half * size, low.value)
        left.value -= half
    return select(value != value, length, low.value - sequence >> size.bit_length() - 1)
