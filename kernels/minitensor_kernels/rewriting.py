"""What it takes to move an expression tree, or a buffer, into another pass."""

import math
import operator
from collections.abc import Callable, Iterable

from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer, Call, Expr, Strided


def substituted(values: Iterable[Expr], leaf_for: Callable[[Strided], Expr]) -> list[Expr]:
    """The trees with other leaves. Subtrees that were shared stay shared."""
    done: dict[Expr, Expr] = {}
    return [_substituted(value, leaf_for, done) for value in values]


def _substituted(value: Expr, leaf_for: Callable[[Strided], Expr], done: dict[Expr, Expr]) -> Expr:
    if value not in done:
        if isinstance(value, Call):
            arguments = tuple([_substituted(x, leaf_for, done) for x in value.arguments])
            done[value] = Call(value.dtype, value.function, arguments)
        else:
            done[value] = leaf_for(value) if isinstance(value, Strided) else value
    return done[value]


def _end(x: Buffer) -> int:
    reach = sum(map(operator.mul, x.shape, x.strides)) - sum(x.strides)
    return x.address.constant + (reach + 1) * x.itemsize


def overlap(x: Buffer, y: Buffer) -> bool:
    """Whether two views of one operand may share bytes."""
    return x.address.operands == y.address.operands and x.address.constant < _end(y) and y.address.constant < _end(x)


def flattened(x: Buffer, first: int, stop: int) -> Buffer | None:
    """The buffer with these dimensions as one, if its strides allow that."""
    loops = layout.coalesce(x.shape, [x.strides], range(first, stop))
    if len(loops) > 1 and x.numel:
        return None
    size, stride = math.prod(x.shape[first:stop]), loops[-1][1][0] if loops else 1
    return x.restride((*x.shape[:first], size, *x.shape[stop:]), (*x.strides[:first], stride, *x.strides[stop:]))
