"""Which elements of a tensor a view of its memory covers, and where they would be if the tensor lay otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from minitensor.base.spec import Spec
from minitensor.vm.fusion import Read
from minitensor_kernels import layout
from minitensor_kernels.operands import Loop


class Region(NamedTuple):
    """In indices along the loops through a tensor."""

    first: list[int]
    last: list[int]
    steps: list[list[int]]  # for each of the view's dimensions

    def is_apart_from(self, other: Region) -> bool:
        bounds = zip(self.first, self.last, other.first, other.last, strict=True)
        return any(end < other_start or other_end < start for start, end, other_start, other_end in bounds)


def _indices(count: int, loops: Sequence[Loop]) -> list[int]:
    indices = []
    for _, (stride, *_) in loops:
        index, count = divmod(count, stride)
        indices.append(index)
    return indices


def _region(read: Read, whole: Spec, loops: Sequence[Loop]) -> Region | None:
    spec, order = read.spec, layout.memory_order(whole.strides)
    if (
        read.tag
        or spec.dtype is not whole.dtype
        or not spec.numel
        or not layout.is_dense(whole.shape, whole.strides, order)
    ):
        return None
    first = last = _indices(read.offset // spec.dtype.itemsize, loops)
    steps = [_indices(stride if size > 1 else 0, loops) for size, stride in zip(spec.shape, spec.strides, strict=True)]
    for size, step in zip(spec.shape, steps, strict=True):
        last = [index + (size - 1) * move for index, move in zip(last, step, strict=True)]
    return (
        Region(first, last, steps) if all(index < size for index, (size, _) in zip(last, loops, strict=True)) else None
    )


def region_of(read: Read, whole: Spec) -> Region | None:
    """Along the dimensions of the tensor that fills the read's value. None if the view runs across their ends."""
    dims = (dim for dim in layout.memory_order(whole.strides) if whole.shape[dim] > 1)
    return _region(read, whole, [(whole.shape[dim], (whole.strides[dim],)) for dim in dims])


def moved(read: Read, whole: Spec, copy: Read) -> Read | None:
    """The same view in a copy of the tensor that fills the read's value, if strides can describe it there."""
    loops = layout.coalesce(whole.shape, [whole.strides, copy.spec.strides], layout.memory_order(whole.strides))
    if (region := _region(read, whole, loops)) is None:
        return None
    offset, *strides = (
        sum(index * stride for index, (_, (_, stride)) in zip(indices, loops, strict=True))
        for indices in (region.first, *region.steps)
    )
    spec = copy.spec.viewed(read.spec.shape, strides)
    return copy._replace(
        offset=copy.offset + offset * spec.dtype.itemsize, spec=spec.like() if spec.is_contiguous else spec
    )
