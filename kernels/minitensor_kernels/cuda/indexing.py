"""Gathers and scatters. Every index is checked before it is used."""

import math
from collections.abc import Sequence
from typing import Any

from minitensor_kernels import emit, expression, layout, scalar
from minitensor_kernels.cache import Kernel
from minitensor_kernels.cuda.arguments import INDEX_LIMIT, locate, nest
from minitensor_kernels.cuda.launcher import THREADS, GridPlan
from minitensor_kernels.cuda.pointwise import vector_lanes
from minitensor_kernels.cuda.ptx import Thread
from minitensor_kernels.dtypes import is_half, widened
from minitensor_kernels.emit import Value
from minitensor_kernels.expression import Buffer
from minitensor_kernels.operands import Loop

_UNORDERED = "gather", "set_unordered"
_SHORT_LINE, _MANY_LINES = 64, 1 << 15  # either makes a thread for each line cheaper than a sort
_SMALL = 1024  # with fewer elements, going without vectors means fewer kernels to compile
_TERMS_AT_ONCE = 4  # of a run of equal indices, whose loads are under way together


def _in_vectors(listed: Buffer, indexed: Buffer, loops: list[Loop], steps: Sequence[int]) -> tuple[int, list[Loop]]:
    """How many elements a thread moves at once, which is one unless whole slices go by one index; and the loops then.

    The operands are these two and then those of the index. `steps` are along the indexed dimension.
    """
    *outer, (width, inner) = loops or [(1, ())]
    if inner[:2] != (listed.itemsize, indexed.itemsize) or any(inner[2:]) or listed.numel < _SMALL:
        return 1, loops
    lanes = vector_lanes([listed, indexed], inner, [*outer, (1, tuple(steps))])
    return (1, loops) if width % lanes else (lanes, [*outer, (width // lanes, tuple(step * lanes for step in inner))])


def add_lookup(
    plan: GridPlan, how: str, listed: Buffer, indexed: Buffer, index: Buffer, dim: int, wraps: bool = False
) -> None:
    """`listed` has the shape of `index`, which points into `indexed`.

    A scatter that keeps order has a thread for each line along `dim`. The others have one for each element.
    """
    if index.numel == 0:
        return
    shape = [1 if how not in _UNORDERED and other == dim else size for other, size in enumerate(index.shape)]
    if math.prod(shape) > INDEX_LIMIT - THREADS:
        cut = shape.index(max(shape))
        for start, size in ((0, shape[cut] // 2), (shape[cut] // 2, shape[cut] - shape[cut] // 2)):
            part = indexed if cut == dim else indexed.slice(cut, start, size)
            add_lookup(plan, how, listed.slice(cut, start, size), part, index.slice(cut, start, size), dim, wraps)
        return
    others = tuple(0 if other == dim else step for other, step in enumerate(indexed.byte_strides))
    loops = layout.coalesce(
        shape, [listed.byte_strides, others, index.byte_strides], layout.memory_order(listed.strides)
    )
    steps = [x.byte_strides[dim] for x in (listed, indexed, index)]
    lanes, loops = _in_vectors(listed, indexed, loops, steps)
    count = math.prod(shape) // lanes
    named = {"count": count, "fault": plan.fault, "limit": indexed.shape[dim], "length": index.shape[dim]}
    named |= {"starts": [x.address for x in (listed, indexed, index)], "loops": nest(loops, 3), "steps": steps}
    named["wrap"] = indexed.shape[dim] * wraps
    kernel = Kernel("cuda.indexing", "build_lookup", (how, listed.dtype, index.dtype, lanes))
    plan.add_grid(kernel, layout.ceil_div(count, THREADS), named)


def build_lookup(thread: Thread, a: Any, how: str, dtype: str, index_dtype: str, lanes: int) -> None:
    number, (listed_step, indexed_step, index_step) = thread.block * THREADS + thread.index, a.steps
    with thread.when(number < a.count.to("int32")), thread.loop(0, 1 if how in _UNORDERED else a.length) as turn:
        listed, indexed, indices = locate(a.starts, a.loops, number)
        listed, index = listed + turn * listed_step, thread.load(indices + turn * index_step, index_dtype).to("int64")
        place = index + ((index >> 63) & a.wrap)
        with thread.either((place >= 0) & (place < a.limit)) as (valid, invalid):
            with valid:
                target = indexed + place * indexed_step
                if how == "gather":
                    thread.store(listed, thread.load(target, dtype, lanes))
                elif how.startswith("set"):
                    thread.store(target, thread.load(listed, dtype, lanes))
                else:
                    old, term = (thread.load(x, dtype, lanes).to(widened(dtype)) for x in (target, listed))
                    thread.store(target, scalar.FUNCTIONS[how](old, term).to(dtype))
            with invalid:
                thread.report_fault(a.fault, index)
                if how == "gather":
                    thread.store(listed, thread.value(0, widened(dtype)).to(dtype).splat(lanes))


def add_scatter(
    plan: GridPlan, how: str, listed: Buffer, indexed: Buffer, index: Buffer, dim: int, wraps: bool
) -> None:
    """A few long lines would leave the GPU idle, so their indices are sorted, and each run of equals gets a thread.

    The sort is stable, so the terms meet in the same order either way.
    """
    shape, length = index.shape, index.shape[dim]
    is_worth_sorting = length > _SHORT_LINE and 0 < index.numel < min(_MANY_LINES * length, INDEX_LIMIT - THREADS)
    if how in _UNORDERED or not is_worth_sorting:
        if is_half(indexed.dtype) and how in ("add", "mul") and length > 1:  # each place must round only once
            with plan.narrowing(indexed) as wide:
                plan.map({wide: indexed})
                add_lookup(plan, how, plan.widened(listed), wide, index, dim, wraps)
        else:
            add_lookup(plan, how, listed, indexed, index, dim, wraps)
        return
    lines = [size if other == dim or index.strides[other] else 1 for other, size in enumerate(shape)]
    index, limit = index.restride(lines, index.strides), indexed.shape[dim]
    if wraps:
        given = index.to("int64")
        index = plan.compute(expression.where((given < 0) & (given >= -limit), given + limit, given), lines)
    origins, keys = plan.temporary("int64", lines), plan.temporary(index.dtype, lines)
    plan.rank(origins, index, dim, largest=False)
    add_lookup(plan, "gather", keys, index, origins, dim)
    buffers = [listed, indexed, keys.expand(shape), origins.expand(shape)]
    others = [tuple(0 if other == dim else step for other, step in enumerate(x.byte_strides)) for x in buffers]
    loops = layout.coalesce(
        shape, [*others, expression.position(shape, dim).strides], layout.memory_order(indexed.strides)
    )
    steps = [x.byte_strides[dim] for x in buffers]
    lanes, loops = _in_vectors(listed, indexed, loops, steps)
    count = math.prod(shape) // lanes
    named = {"count": count, "fault": plan.fault, "limit": limit, "length": length}
    named |= {"starts": [*(x.address for x in buffers), 0], "loops": nest(loops, 5), "steps": steps}
    kernel = Kernel("cuda.indexing", "build_runs", (how, listed.dtype, index.dtype, lanes))
    plan.add_grid(kernel, layout.ceil_div(count, THREADS), named)


def build_runs(thread: Thread, a: Any, how: str, dtype: str, index_dtype: str, lanes: int) -> None:
    number, (listed_step, indexed_step, key_step, origin_step) = thread.block * THREADS + thread.index, a.steps
    with thread.when(number < a.count.to("int32")):
        listed, indexed, keys, origins, first = locate(a.starts, a.loops, number)

        def inside(place: Value) -> Value:
            return emit.greatest(emit.least(place, a.length - 1), 0)

        def key_at(place: Value) -> Value:
            return thread.load(keys + inside(place) * key_step, index_dtype).to("int64")

        key = key_at(first)
        is_valid, is_first = (key >= 0) & (key < a.limit), (first == 0) | (key_at(first - 1) != key)
        with thread.when(~is_valid):
            thread.report_fault(a.fault, key)
        with thread.when(is_valid & is_first):
            target = indexed + key * indexed_step
            wide = dtype if how == "set" else widened(dtype)
            start, result = thread.variable(first), thread.variable(thread.load(target, dtype, lanes).to(wide))
            goes_on = thread.variable(True, "bool")
            with thread.as_long_as(lambda: goes_on.value):
                places = [start.value + more for more in range(_TERMS_AT_ONCE + 1)]
                *in_run, goes_on.value = [(place < a.length) & (key_at(place) == key) for place in places]
                rows = [thread.load(origins + inside(place) * origin_step) for place in places[:-1]]
                rows = [emit.select(wanted, row, rows[0]) for wanted, row in zip(in_run, rows, strict=True)]
                terms = [thread.load(listed + row * listed_step, dtype, lanes).to(wide) for row in rows]
                for wanted, term in zip(in_run, terms, strict=True):
                    more = term if how == "set" else scalar.FUNCTIONS[how](result.value, term)
                    result.value = emit.select(wanted, more, result.value)
                start.value = places[-1]
            thread.store(target, result.value.to(dtype))
