"""Tensors put side by side."""

import functools
import itertools
from collections.abc import Callable, Sequence

from minitensor.base import dtypes
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec, dimension
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.destinations import into
from minitensor.ops.tensor.indexing import SLICE
from minitensor.vm.preparing import named_after
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan

MOST_PARTS = 256  # in one call, whose operands lie on the native stack


def _promoted(parts: Sequence[Spec]) -> dtypes.dtype:
    return functools.reduce(dtypes.promote_types, {part.dtype: None for part in parts})


def _starts(parts: Sequence[Spec] | Sequence[Buffer], dim: int) -> list[int]:
    return [0, *itertools.accumulate(part.shape[dim] for part in parts[:-1])]


def _check_fit(parts: Sequence[Spec], dim: int) -> None:
    first = parts[0].shape
    for place, part in enumerate(parts):
        if not (shape := part.shape):
            raise RuntimeError(f"tensor {place} has no dimensions; use stack()")
        if len(shape) != len(first) or (shape[:dim], shape[dim + 1 :]) != (first[:dim], first[dim + 1 :]):
            raise RuntimeError(
                f"shapes must match except in dimension {dim}, but tensor {place} is {list(shape)} "
                f"and an earlier one is {list(first)}"
            )


def _infer_cat(parts: Sequence[Spec], dim: int) -> Spec:
    _check_fit(parts, dim)
    shape = parts[0].shape
    return parts[0].like((*shape[:dim], sum(part.shape[dim] for part in parts), *shape[dim + 1 :]), _promoted(parts))


def _cat(plan: Plan, out: Buffer, parts: Sequence[Buffer], dim: int) -> None:
    places = zip(parts, _starts(parts, dim), strict=True)
    plan.map_each([{out.slice(dim, start, part.shape[dim]): part} for part, start in places])


def _cat_grad(g: Tensor, specs: Sequence[Spec], dim: int) -> list[Tensor]:
    skipped, places = ((None, None, None),) * dim, zip(specs, _starts(specs, dim), strict=True)
    return [apply(SLICE, (g,), ((*skipped, (start, start + spec.shape[dim], None)),)) for spec, start in places]


def _check_alike(parts: Sequence[Spec], dim: int) -> None:
    first = parts[0].shape
    for place, part in enumerate(parts):
        if part.shape != first:
            raise RuntimeError(
                f"shapes must be equal, but tensor 0 is {list(first)} and tensor {place} is {list(part.shape)}"
            )


def _infer_stack(parts: Sequence[Spec], dim: int) -> Spec:
    _check_alike(parts, dim)
    shape = parts[0].shape
    return parts[0].like((*shape[:dim], len(parts), *shape[dim:]), _promoted(parts))


def _stack(plan: Plan, out: Buffer, parts: Sequence[Buffer], dim: int) -> None:
    _cat(plan, out, [part.unsqueeze(dim) for part in parts], dim)


CAT = Op("cat", "*parts", _infer_cat, _cat, {"*parts": _cat_grad}, attrs="dim", order=Order.KEEP)
STACK = Op(
    "stack", "*parts", _infer_stack, _stack, {"*parts": lambda g, dim: g.unbind(dim)}, attrs="dim", order=Order.ANY
)


def _shapes(op: str, tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{op}: expected a list or tuple of tensors, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError(f"{op}: expected at least one tensor")
    try:
        return [x._spec.shape for x in tensors]
    except AttributeError:
        return [require_tensor(op, x, f"item {place}").shape for place, x in enumerate(tensors)]


def _in_turns(op: Op, check: Callable[[Sequence[Spec], int], None], parts: Sequence[Tensor], dim: int) -> Tensor:
    """More parts than one call takes."""
    try:
        return cat([apply(op, parts[at : at + MOST_PARTS], (dim,)) for at in range(0, len(parts), MOST_PARTS)], dim)
    except RuntimeError:
        try:
            check([x._spec for x in parts], dim)
        except RuntimeError as error:  # which counts the parts as the caller does
            raise named_after(op, error) from None
        raise


def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None, axis: int | None = None) -> Tensor:
    """Join tensors along a dimension. A tensor of shape `[0]` fits with any others."""
    if out is not None or axis is not None:
        return _respelled(cat, tensors, dim, out, axis)
    shapes = _shapes("cat", tensors)
    if (0,) in shapes:
        first = next((shape for shape in shapes if shape != (0,)), (0,))
        dim = dimension("cat", dim, len(first))
        tensors = [x.view(*first[:dim], 0, *first[dim + 1 :]) if x.shape == (0,) else x for x in tensors]
    elif type(dim) is not int or not 0 <= dim < len(shapes[0]):
        dim = dimension("cat", dim, len(shapes[0]))
    return apply(CAT, tensors, (dim,)) if len(shapes) <= MOST_PARTS else _in_turns(CAT, _check_fit, tensors, dim)


def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None, axis: int | None = None) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    if out is not None or axis is not None:
        return _respelled(stack, tensors, dim, out, axis)
    shapes = _shapes("stack", tensors)
    dim = dimension("stack", dim, len(shapes[0]) + 1)
    return apply(STACK, tensors, (dim,)) if len(shapes) <= MOST_PARTS else _in_turns(STACK, _check_alike, tensors, dim)


def _respelled(
    join: Callable[..., Tensor], tensors: Sequence[Tensor], dim: int, out: Tensor | None, axis: int | None
) -> Tensor:
    """What `takes_out` does, which would cost every other call as much as a small copy."""
    if dim != 0 and axis is not None:
        raise TypeError(f"{join.__name__}: give dim or axis, not both")
    dim = dim if axis is None else axis
    return join(tensors, dim) if out is None else into(out, join, tensors, dim)
