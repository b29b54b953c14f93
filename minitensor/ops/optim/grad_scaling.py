"""Ops that measure and rescale many gradients at once, for clipping and loss scaling. Call them under `no_grad`."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import floats_only
from minitensor.ops.math.arithmetic import add, maximum, minimum
from minitensor.ops.optim.foreach import Scalar, batches, check_scalars, read_scalars
from minitensor.ops.tensor.joining import cat
from minitensor_kernels.dtypes import widened
from minitensor_kernels.expression import Buffer, Expr, call, number, position, where
from minitensor_kernels.layout import round_up
from minitensor_kernels.operands import Assignments
from minitensor_kernels.plan import Plan

_FOLDED = 8  # how many elements a pass of a norm folds into one
_BLOCK = _FOLDED**3  # how many results of the first pass make one partial sum
_ALIGNED = 8  # elements that make a multiple of 16 bytes in any float dtype, as a shared launch needs on CUDA


def _check(operands: Sequence[Spec]) -> None:
    for x in operands[:-1]:
        floats_only(x)
    check_scalars(operands[-1:])


def _each(name: str, formula: Callable[..., Expr]) -> Op:
    """The record of an op that overwrites each of its tensors with `formula(tensor, number)`."""

    def infer(operands: Sequence[Spec], count: int) -> tuple[Spec, ...]:
        _check(operands)
        return tuple(operands[:count])

    def kernel(plan: Plan, *arguments: Any) -> None:
        *tensors, given = arguments[-2]
        (value,) = read_scalars(plan, [given], widened(tensors[0].dtype))
        plan.map_each([{x: formula(x, value)} for x in tensors])

    return Op(name, "*operands", infer, kernel, attrs="count", numbers="operands", mutates=int, order=Order.ANY)


SCALE_EACH = _each("scale_each_", lambda x, factor: x * factor)
CLAMP_EACH = _each("clamp_each_", lambda x, bound: call("minimum", call("maximum", x, -bound), bound))


def _apply_to_each(op: Op, tensors: Sequence[Tensor], value: Scalar, done: set[Tensor] | None) -> None:
    done = set() if done is None else done
    local = functools.cache(lambda where: value.to(where) if isinstance(value, Tensor) else value)
    for batch in batches([x for x in tensors if x not in done]):
        apply(op, (*batch, local(batch[0].device)), (len(batch),))
        done.update(batch)


def scale_each_(tensors: Sequence[Tensor], factor: Scalar, done: set[Tensor] | None = None) -> None:
    """Those in `done` are skipped, and the others join it as they are written."""
    _apply_to_each(SCALE_EACH, tensors, factor, done)


def clamp_each_(tensors: Sequence[Tensor], bound: Scalar) -> None:
    """Hold every element between `-bound` and `bound`."""
    _apply_to_each(CLAMP_EACH, tensors, bound, None)


def _infer_fold(operands: Sequence[Spec], *_: str) -> Spec:
    _check(operands)
    return operands[0].like((), dtypes.float64)


_TERMS: dict[str, Callable[[Expr, Any], Expr]] = {
    "magnitude": lambda x, _: call("abs", x),
    "square": lambda x, _: x * x,
    "power": lambda x, exponent: call("pow", call("abs", x), exponent),
}


def _folded_length(numel: int) -> int:
    """Of each of the runs of a tensor that are folded onto each other."""
    return numel // (_FOLDED * _ALIGNED) * _ALIGNED


def _rooms(tensors: Sequence[Spec] | Sequence[Buffer], unit: int) -> list[int]:
    """For each tensor once it has been shrunk: one or more whole units."""
    return [round_up(x.numel - _folded_length(x.numel) * (_FOLDED - 1), unit) or unit for x in tensors]


def _combined(combine: str, terms: Iterable[Expr]) -> Expr:
    return functools.reduce(functools.partial(call, combine), terms)


def _shrink(plan: Plan, operands: Sequence[Any], unit: int, combine: str, term: str) -> Buffer:
    """A reduction for each tensor would take launches for each. So maps, which share launches, first shrink them all
    into one buffer: the runs of a tensor are folded onto each other, and what is left over is carried across.
    """
    *tensors, exponent = operands
    rooms = _rooms(tensors, unit)
    dtype = plan.accumulator(tensors[0].dtype) if combine == "add" else widened(tensors[0].dtype)
    shrunk, neutral = plan.temporary(dtype, [sum(rooms)]), number(math.inf if combine == "minimum" else 0.0).to(dtype)
    paddings: list[Assignments] = []
    maps: list[Assignments] = []
    for x, at, room in zip(tensors, itertools.accumulate(rooms, initial=0), rooms, strict=False):
        flat, length = plan.dense(x).reshape(x.numel), _folded_length(x.numel)
        folded = length * _FOLDED
        if room > length:
            paddings.append({shrunk.slice(0, at + length, room - length): neutral})
        for place, size, starts in (
            (at, length, range(0, folded, length or 1)),
            (at + length, x.numel - folded, [folded]),
        ):
            if size:
                terms = (_TERMS[term](flat.slice(0, start, size).to(dtype), exponent) for start in starts)
                maps.append({shrunk.slice(0, place, size): _combined(combine, terms)})
    plan.map_each(paddings)
    plan.map_each(maps)
    return shrunk


def _fold(plan: Plan, out: Buffer, operands: Sequence[Any], combine: str, term: str) -> None:
    shrunk = _shrink(plan, operands, _ALIGNED, combine, term)
    plan.map({out: plan.reduce(combine, [shrunk], [0])[0].reshape()})


def _infer_partial_sums(operands: Sequence[Spec], term: str) -> Spec:
    _check(operands)
    return operands[0].like([sum(_rooms(operands[:-1], _BLOCK)) // _BLOCK], dtypes.float64)


def _partial_sums(plan: Plan, out: Buffer, operands: Sequence[Any], term: str) -> None:
    """A tensor that is larger than a tile is worth a reduction of its own, whose sum takes the first of its places."""
    (*tensors, exponent), at = operands, 0
    for is_large, run in itertools.groupby(tensors, lambda x: x.numel > plan.tile_elements):
        for some in ([x] for x in run) if is_large else [[*run]]:
            part = out.slice(0, at, sum(_rooms(some, _BLOCK)) // _BLOCK)
            with plan.scope():
                if is_large:
                    x = plan.dense(some[0]).reshape(some[0].numel)
                    (total,) = plan.reduce("add", [_TERMS[term](x.to(plan.accumulator(x.dtype)), exponent)], [0])
                    plan.map({part: where(position(part.shape).eq(0), total, 0)})
                else:
                    _sum_blocks(plan, part, [*some, exponent], term)
            at += part.numel


def _sum_blocks(plan: Plan, out: Buffer, operands: Sequence[Any], term: str) -> None:
    """Maps add up each block. The order of a `reduce` would depend on how many blocks there are."""
    blocks = _shrink(plan, operands, _BLOCK, "add", term).reshape(out.numel, _BLOCK)
    while (width := blocks.shape[1] // _FOLDED) > 0:
        runs = [blocks.slice(1, start, width) for start in range(0, blocks.shape[1], width)]
        blocks = runs[0] if width > 1 else out.reshape(out.numel, 1)
        plan.map({blocks: _combined("add", runs)})


FOLD_ALL = Op("fold_all", "*operands", _infer_fold, _fold, attrs="combine term", numbers="operands")
# A few sums for each tensor in turn, whose bits do not depend on what else is in the call.
PARTIAL_SUMS = Op("partial_sums", "*operands", _infer_partial_sums, _partial_sums, attrs="term", numbers="operands")


def total_norm(tensors: Sequence[Tensor], order: float) -> Tensor:
    """The norm of one or more tensors as if they were one vector: 0-dim, float64, and on the first one's device."""
    home = tensors[0].device
    if order == 0:  # PyTorch takes the norm of the tensors' norms, which for this order alone is another thing
        counts = ((total_norm([x], math.inf) != 0).to(home, dtypes.float64) for x in tensors)
        return functools.reduce(add, counts)

    def results(op: Op, *attrs: str) -> list[Tensor]:
        return [apply(op, (*batch, float(order)), attrs).to(home) for batch in batches(tensors, are_written=False)]

    if math.isinf(order):
        combine, pair = ("maximum", maximum) if order > 0 else ("minimum", minimum)
        return functools.reduce(pair, results(FOLD_ALL, combine, "magnitude"))
    sums = results(PARTIAL_SUMS, "square" if order == 2 else "magnitude" if order == 1 else "power")
    total: Tensor = (cat(sums) if len(sums) > 1 else sums[0]).sum()
    return total if order == 1 else total.sqrt() if order == 2 else total ** (1 / order)


def _next_loss_scale(plan: Plan, scale: Buffer, counter: Buffer, *operands: Expr) -> None:
    overflowed, growth, backoff, interval = operands[2:]
    wide, good_steps = scale.to("float64"), counter + 1
    is_due = good_steps >= interval
    grown = where(is_due, call("minimum", wide * growth, dtypes.finfo(dtypes.float32).max), wide)
    shrunk = call("maximum", wide * backoff, 1.0)
    plan.map({scale: where(overflowed, shrunk, grown), counter: where(overflowed | is_due, 0, good_steps)})


ADVANCE_LOSS_SCALE = Op(
    "advance_loss_scale_",
    "scale counter overflowed growth backoff interval",
    lambda scale, counter, *_: (scale, counter),
    _next_loss_scale,
    numbers="growth backoff interval",
    mutates=2,
)


def advance_loss_scale_(
    scale: Tensor, counter: Tensor, overflowed: Tensor, growth: float, backoff: float, interval: int
) -> None:
    """Shrink the scale after an overflow, down to 1. Grow it after `interval` good steps, as far as float32 goes."""
    apply(ADVANCE_LOSS_SCALE, (scale, counter, overflowed, float(growth), float(backoff), interval))
