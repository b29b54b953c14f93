"""What sorting and searching have in common on every device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from minitensor_kernels import layout
from minitensor_kernels.dtypes import ITEMSIZE, is_float, is_signed, widened
from minitensor_kernels.emit import Value, select
from minitensor_kernels.expression import Buffer

if TYPE_CHECKING:
    from minitensor_kernels.plan import Plan

_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


class Ranking(NamedTuple):
    """Of each row of x in sorted order, the part from `first` on. A device gets all three as dense matrices."""

    indices: Buffer
    values: Buffer | None
    x: Buffer
    largest: bool
    first: int


def _rows(plan: Plan, x: Buffer, dim: int) -> Buffer:
    """A dense matrix of the lines along `dim`."""
    x = plan.dense(x, layout.with_last(len(x.shape), dim))
    return x.restride([math.prod(x.shape[:dim] + x.shape[dim + 1 :]), x.shape[dim]], [x.shape[dim], 1])


def rank_in_rows(plan: Plan, add_rank: Callable[[Ranking], None], job: Ranking, dim: int) -> None:
    """Rank along any dimension, by way of a copy of each operand whose lines are not dense rows."""
    if not job.indices.numel:
        return
    order, outputs = layout.with_last(len(job.x.shape), dim), [out for out in (job.indices, job.values) if out]
    with plan.scope():
        filled = [
            out if layout.is_dense(out.shape, out.strides, order) else plan.temporary(out.dtype, out.shape, order)
            for out in outputs
        ]
        indices, *values, x = (_rows(plan, each, dim) for each in (*filled, job.x))
        add_rank(job._replace(indices=indices, values=values[0] if values else None, x=x))
        for out, each in zip(outputs, filled, strict=True):
            if each is not out:
                plan.map({out: each})


def search_in_rows(plan: Plan, out: Buffer, sequence: Buffer, values: Buffer) -> tuple[Buffer, Buffer, Buffer]:
    """The three as dense matrices, with a row for each of the sequence's."""
    rows = _rows(plan, sequence, len(sequence.shape) - 1)
    shape = rows.shape[0], out.numel // rows.shape[0]
    return out.reshape(*shape), rows, plan.dense(values).reshape(*shape)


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
