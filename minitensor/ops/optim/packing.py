"""Ops that copy many tensors into one flat tensor and back, each in one pass. Call them under `no_grad`."""

import itertools
from collections.abc import Sequence
from typing import Any

from minitensor.base.dtypes import dtype
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.optim.foreach import cut
from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer
from minitensor_kernels.operands import Assignments
from minitensor_kernels.plan import Plan

MOST_PARTS = 256  # in one call, whose operands lie on the native stack
_ALIGNED = 16  # bytes, as a shared launch needs on CUDA


def edges_in_pack(sizes: Sequence[int], itemsize: int) -> list[int]:
    """The element at which each part starts, and then the length of the whole."""
    return [0, *itertools.accumulate(layout.round_up(size, _ALIGNED // itemsize) for size in sizes)]


def _room(flat: Buffer, start: int, part: Buffer) -> Buffer:
    return flat.slice(0, start, part.numel).restride(part.shape, layout.dense_strides(part.shape))


def _infer_pack(parts: Sequence[Spec], dtype: dtype, divisor: int) -> Spec:
    return parts[0].like(edges_in_pack([part.numel for part in parts], dtype.itemsize)[-1:], dtype)


def _pack(plan: Plan, flat: Buffer, parts: Sequence[Buffer], dtype: dtype, divisor: int) -> None:
    maps: list[Assignments] = []
    edges = edges_in_pack([part.numel for part in parts], flat.itemsize)
    for part, (start, stop) in zip(parts, itertools.pairwise(edges), strict=True):
        maps.append({_room(flat, start, part): part if divisor == 1 else part.to(flat.dtype) / float(divisor)})
        if gap := stop - start - part.numel:
            maps.append({flat.slice(0, stop - gap, gap): 0})
    plan.map_each(maps)


def _infer_unpack(operands: Sequence[Spec], count: int, starts: tuple[int, ...]) -> tuple[Spec, ...]:
    *parts, flat = operands
    if flat.strides != (1,) or any(not 0 <= at <= flat.numel - x.numel for x, at in zip(parts, starts, strict=True)):
        raise RuntimeError(f"the parts do not lie within a {flat} tensor")
    return tuple(parts)


def _unpack(plan: Plan, *arguments: Any) -> None:
    (*parts, flat), _, starts = arguments[-3:]
    plan.map_each([{part: _room(flat, start, part)} for part, start in zip(parts, starts, strict=True)])


PACK = Op("pack", "*parts", _infer_pack, _pack, attrs="dtype divisor", order=Order.ANY)
UNPACK = Op(
    "unpack_", "*operands", _infer_unpack, _unpack,
    attrs="count starts", mutates=lambda count, starts: count, order=Order.ANY,
)  # fmt: skip


def pack(parts: Sequence[Tensor], dtype: dtype, divisor: int = 1) -> Tensor:
    """The parts in row-major order, cast and then divided, with zeros in the gaps that `edges_in_pack` leaves."""
    flat: Tensor = apply(PACK, parts, (dtype, divisor))
    return flat


def unpack_(parts: Sequence[Tensor], flat: Tensor, starts: Sequence[int]) -> None:
    """Overwrite each part with the elements of `flat` from its start on."""
    for run in cut(parts):
        apply(UNPACK, (*parts[run], flat), (len(parts[run]), tuple(starts[run])))
