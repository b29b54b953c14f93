"""A large matrix product a slab at a time, so that its copies and partial results are small and stay in the cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

from minitensor_kernels import layout
from minitensor_kernels.dtypes import is_half
from minitensor_kernels.epilogue import Epilogue
from minitensor_kernels.expression import Buffer

if TYPE_CHECKING:
    from minitensor_kernels.plan import Plan

_MOST_SLABS = 24
_MULTIPLE = 64  # of a slab's length, which keeps it aligned


def _in_one_product(plan: Plan, out: Buffer, a: Buffer, adds: bool) -> bool:
    is_dense = layout.is_dense(out.shape, out.strides)
    return out.dtype == a.dtype and is_dense and not (adds and a.shape[1] > plan.in_place_depth)


def multiply(plan: Plan, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None, adds: bool) -> None:
    """The longest of the three dimensions is the one that is cut. Only factors in half precision are ever copied."""
    sizes = [*out.shape, a.shape[1]]
    _, breadth, length = sorted(sizes)
    step = layout.round_up(max(plan.tile_elements // max(breadth, 1), length // _MOST_SLABS, 1), _MULTIPLE)
    if _in_one_product(plan, out, a, adds) and (length <= step or not is_half(a.dtype)):
        plan.matmul(out, a, b, bias, Epilogue(out if adds else None))
        return
    cut = sizes.index(length)
    total = plan.temporary("float32", out.shape) if cut == 2 and is_half(out.dtype) else out
    for start in range(0, length, step):
        rows, columns, depth = (
            (start, min(step, length - start)) if dim == cut else (0, sizes[dim]) for dim in range(3)
        )
        factors = a.slice(0, *rows).slice(1, *depth), b.slice(0, *depth).slice(1, *columns)
        target, first = (x.slice(0, *rows).slice(1, *columns) for x in (total, out))
        before, own_bias = (target, None) if depth[0] else (first if adds else None, bias and bias.slice(0, *columns))
        with plan.scope():
            if _in_one_product(plan, target, factors[0], bool(before)):
                plan.matmul(target, *factors, own_bias, Epilogue(before))
            else:
                plan.matmul(part := plan.temporary(a.dtype, target.shape), *factors, own_bias)
                plan.map({target: before + part if before else part})
    if total is not out:
        plan.map({out: total})
