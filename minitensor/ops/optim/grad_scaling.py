"""Ops that measure and rescale many gradients at once, for clipping and loss scaling. Call them under `no_grad`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import floats_only
from minitensor.ops.math.arithmetic import add, maximum, minimum
from minitensor.ops.optim.foreach import (
    MOST_TENSORS,
    Scalar,
    by_device_and_dtype,
    check_scalars,
    read_scalars,
    targets_per_call,
)
from minitensor_kernels.dtypes import widened
from minitensor_kernels.expression import Buffer, Expr, call, number, where
from minitensor_kernels.layout import round_up
from minitensor_kernels.plan import Plan

_FOLDED = 8  # how many elements the first pass of a norm folds into one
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


def _apply_to_each(op: Op, tensors: Sequence[Tensor], value: Scalar) -> None:
    for alike in by_device_and_dtype(tensors):
        size, local = targets_per_call(alike), value.to(alike[0].device) if isinstance(value, Tensor) else value
        for start in range(0, len(alike), size):
            part = alike[start : start + size]
            apply(op, (*part, local), (len(part),))


def scale_each_(tensors: Sequence[Tensor], factor: Scalar) -> None:
    _apply_to_each(SCALE_EACH, tensors, factor)


def clamp_each_(tensors: Sequence[Tensor], bound: Scalar) -> None:
    """Hold every element between `-bound` and `bound`."""
    _apply_to_each(CLAMP_EACH, tensors, bound)


def _infer_fold(operands: Sequence[Spec], *_: str) -> Spec:
    _check(operands)
    return operands[0].like((), dtypes.float64)


_TERMS: dict[str, Callable[[Expr, Any], Expr]] = {
    "magnitude": lambda x, _: call("abs", x),
    "square": lambda x, _: x * x,
    "power": lambda x, exponent: call("pow", call("abs", x), exponent),
}


def _fold(plan: Plan, out: Buffer, operands: Sequence[Any], combine: str, term: str) -> None:
    """A reduction for each tensor would take launches for each. So maps, which share launches, first shrink them all
    into one buffer: the runs of a tensor are folded onto each other, and what is left over is carried across.
    """
    *tensors, exponent = operands
    dtype = plan.accumulator(tensors[0].dtype) if combine == "add" else widened(tensors[0].dtype)
    lengths = [x.numel // (_FOLDED * _ALIGNED) * _ALIGNED for x in tensors]
    rooms = [round_up(x.numel - length * (_FOLDED - 1), _ALIGNED) for x, length in zip(tensors, lengths, strict=True)]
    shrunk, at, maps = plan.temporary(dtype, [max(sum(rooms), 1)]), 0, []
    plan.map({shrunk: number(math.inf if combine == "minimum" else 0.0).to(dtype)})
    for x, length, room in zip(tensors, lengths, rooms, strict=True):
        flat, folded = plan.dense(x).reshape(x.numel), length * _FOLDED
        for place, size, starts in (
            (at, length, range(0, folded, length or 1)),
            (at + length, x.numel - folded, [folded]),
        ):
            if size:
                terms = (_TERMS[term](flat.slice(0, start, size).to(dtype), exponent) for start in starts)
                maps.append({shrunk.slice(0, place, size): functools.reduce(functools.partial(call, combine), terms)})
        at += room
    plan.map_each(maps)
    plan.map({out: plan.reduce(combine, [shrunk], [0])[0].reshape()})


FOLD_ALL = Op("fold_all", "*operands", _infer_fold, _fold, attrs="combine term", numbers="operands")

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"add": add, "maximum": maximum, "minimum": minimum}


def total_norm(tensors: Sequence[Tensor], order: float) -> Tensor:
    """The norm of one or more tensors as if they were one vector: 0-dim, float64, and on the first one's device."""
    home = tensors[0].device
    if order == 0:  # PyTorch takes the norm of the tensors' norms, which for this order alone is another thing
        counts = ((total_norm([x], math.inf) != 0).to(home, dtypes.float64) for x in tensors)
        return functools.reduce(add, counts)
    combine = {math.inf: "maximum", -math.inf: "minimum"}.get(order, "add")
    term = "square" if order == 2 else "magnitude" if order == 1 or combine != "add" else "power"
    parts = [
        apply(FOLD_ALL, (*alike[start : start + MOST_TENSORS], float(order)), (combine, term)).to(home)
        for alike in by_device_and_dtype(tensors)
        for start in range(0, len(alike), MOST_TENSORS)
    ]
    total: Tensor = functools.reduce(_COMBINE[combine], parts)
    return total if term == "magnitude" else total.sqrt() if term == "square" else total ** (1 / order)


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
