"""Tensors put side by side."""

import functools
import itertools
from collections.abc import Sequence

from minitensor.base import dtypes
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec, dimension, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan

_MOST_PARTS = 256  # in one call, whose operands lie on the native stack


def _infer_cat(parts: Sequence[Spec], dim: int) -> Spec:
    dtype = functools.reduce(dtypes.promote_types, (part.dtype for part in parts))
    shape = parts[0].shape
    return parts[0].like((*shape[:dim], sum(part.shape[dim] for part in parts), *shape[dim + 1 :]), dtype)


def _starts(parts: Sequence[Spec] | Sequence[Buffer], dim: int) -> list[int]:
    return [0, *itertools.accumulate(part.shape[dim] for part in parts[:-1])]


def _cat(plan: Plan, out: Buffer, parts: Sequence[Buffer], dim: int) -> None:
    places = zip(parts, _starts(parts, dim), strict=True)
    plan.map_each([{out.slice(dim, start, part.shape[dim]): part} for part, start in places])


def _cat_grad(g: Tensor, specs: Sequence[Spec], dim: int) -> list[Tensor]:
    return [g.narrow(dim, start, spec.shape[dim]) for spec, start in zip(specs, _starts(specs, dim), strict=True)]


CAT = Op("cat", "*parts", _infer_cat, _cat, {"*parts": _cat_grad}, attrs="dim", order=Order.KEEP)


def _shapes(op: str, tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{op}: expected a list or tuple of tensors, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError(f"{op}: expected at least one tensor")
    shapes = [x._spec.shape for x in tensors if isinstance(x, Tensor)]
    for place, item in enumerate(tensors) if len(shapes) < len(tensors) else ():
        require_tensor(op, item, f"item {place}")
    return shapes


def _join(parts: Sequence[Tensor], dim: int) -> Tensor:
    if len(parts) > _MOST_PARTS:
        return _join([_join(parts[at : at + _MOST_PARTS], dim) for at in range(0, len(parts), _MOST_PARTS)], dim)
    return apply(CAT, parts, (dim,))


@functools.lru_cache(maxsize=256)
def _fit_together(shapes: tuple[tuple[int, ...], ...], dim: int) -> tuple[int, tuple[int, ...]]:
    """The dimension counted from the front, and the shape that a tensor of shape [0] stands for."""
    first = next((shape for shape in shapes if shape != (0,)), (0,))
    if () in shapes:
        raise RuntimeError(f"cat: tensor {shapes.index(())} has no dimensions; use stack()")
    dim = dimension("cat", dim, len(first))
    for place, shape in enumerate(shapes):
        others = shape[:dim], shape[dim + 1 :]
        if shape != (0,) and (len(shape) != len(first) or others != (first[:dim], first[dim + 1 :])):
            raise RuntimeError(
                f"cat: shapes must match except in dimension {dim}, but tensor {place} is {list(shape)} "
                f"and an earlier one is {list(first)}"
            )
    return dim, (*first[:dim], 0, *first[dim + 1 :])


@takes_out
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along a dimension. A tensor of shape `[0]` fits with any others."""
    shapes = _shapes("cat", tensors)
    dim, empty_shape = _fit_together(tuple(shapes), dim if type(dim) is int else integer("cat", "dim", dim))
    if (0,) in shapes:
        tensors = [x.view(empty_shape) if shape == (0,) else x for x, shape in zip(tensors, shapes, strict=True)]
    return _join(tensors, dim)


@takes_out
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    shapes = _shapes("stack", tensors)
    for place, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise RuntimeError(
                f"stack: shapes must be equal, but tensor 0 is {list(shapes[0])} and tensor {place} is {list(shape)}"
            )
    dim = dimension("stack", dim, len(shapes[0]) + 1)
    return _join([tensor.unsqueeze(dim) for tensor in tensors], dim)
