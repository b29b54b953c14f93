"""A large matrix product a slab at a time, so that its copies and partial results are small and stay in the cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

from minitensor_kernels.dtypes import is_half
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import round_up

if TYPE_CHECKING:
    from minitensor_kernels.plan import Plan

_MOST_SLABS = 24
_MULTIPLE = 64  # of a slab's length, which keeps it aligned


def multiply(plan: Plan, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None, adds: bool) -> None:
    """The longest of the three dimensions is the one that is cut. Only factors in half precision are ever copied."""
    sizes = [*out.shape, a.shape[1]]
    _, breadth, length = sorted(sizes)
    step = round_up(max(plan.tile_elements // max(breadth, 1), length // _MOST_SLABS, 1), _MULTIPLE)
    if not adds and out.dtype == a.dtype and (length <= step or not is_half(a.dtype)):
        plan.matmul(out, a, b, bias)
        return
    cut = sizes.index(length)
    total = plan.temporary("float32", out.shape) if cut == 2 and is_half(out.dtype) else out
    for start in range(0, length, step):
        rows, columns, depth = (
            (start, min(step, length - start)) if dim == cut else (0, sizes[dim]) for dim in range(3)
        )
        goes_on, target = cut == 2 and start > 0, total.slice(0, *rows).slice(1, *columns)
        with plan.scope():
            part = plan.temporary(a.dtype, target.shape)
            factors = a.slice(0, *rows).slice(1, *depth), b.slice(0, *depth).slice(1, *columns)
            plan.matmul(part, *factors, None if goes_on else bias and bias.slice(0, *columns))
            before = target if goes_on else out.slice(0, *rows).slice(1, *columns) if adds else None
            plan.map({target: before + part if before else part})
    if total is not out:
        plan.map({out: total})
