"""All that is known about a tensor without looking at its data."""

from __future__ import annotations

import functools
import math
import operator
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, overload

from minitensor.base import dtypes, naming
from minitensor.base.devices import CPU, device
from minitensor.base.dtypes import dtype
from minitensor.base.forking import fork_safe
from minitensor.base.remembering import plain_types, remembered, sequence_types
from minitensor_kernels import layout

MAX_DIMS = 64
MAX_BYTES = 2**59  # leaves kernels room to turn strides into bytes

_item = tuple.__getitem__


class Size(tuple[int, ...]):
    """A shape: a tuple of integers."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Size: ...
    def __getitem__(self, index: Any) -> Any:
        item = _item(self, index)
        return Size(item) if type(item) is tuple else item

    def __repr__(self) -> str:
        return naming.qualified(f"Size({list(self)})")


class Spec:
    """Shape, strides in elements, dtype and device. Equal specs are one object, so they hash by identity."""

    __slots__ = (
        "__weakref__",
        "device",
        "dtype",
        "extent",
        "is_contiguous",
        "ndim",
        "numel",
        "shape",
        "size",
        "strides",
    )

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: dtype, device: device) -> None:
        self.shape, self.strides, self.dtype, self.device = shape, strides, dtype, device
        self.size, self.ndim, self.numel = Size(shape), len(shape), math.prod(shape)
        self.is_contiguous = layout.is_dense(shape, strides)
        last = sum(map(operator.mul, shape, strides)) - sum(strides)
        self.extent = (last + 1) * dtype.itemsize if self.numel else 0  # bytes from the first element to past the last

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"

    def like(self, shape: Sequence[int] | None = None, dtype: dtype | None = None) -> Spec:
        """A contiguous spec on the same device."""
        return _recent_spec(self.shape if shape is None else tuple(shape), None, dtype or self.dtype, self.device)

    def viewed(self, shape: Sequence[int], strides: Sequence[int]) -> Spec:
        return make_spec(shape, self.dtype, self.device, strides)

    def dense_order(self) -> tuple[int, ...] | None:
        """The order in memory of a permuted tensor without gaps. None stands for row-major, and for any with gaps."""
        if self.is_contiguous:
            return None
        order = layout.memory_order(self.strides)
        return order if layout.is_dense(self.shape, self.strides, order) else None

    @property
    def is_number(self) -> bool:
        return self in _NUMBERS


plain_types |= {Spec, dtype, device}
sequence_types.add(Size)

_interned: weakref.WeakValueDictionary[tuple[object, ...], Spec] = weakref.WeakValueDictionary()
_interning = fork_safe(threading.RLock())


def make_spec(shape: Iterable[int], dtype: dtype, device: device, strides: Iterable[int] | None = None) -> Spec:
    return _recent_spec(tuple(shape), None if strides is None else tuple(strides), dtype, device)


@functools.lru_cache(maxsize=1024)
def _recent_spec(shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: dtype, device: device) -> Spec:
    key = shape, layout.dense_strides(shape) if strides is None else strides, dtype, device
    if (spec := _interned.get(key)) is not None:
        return spec
    if len(shape) > MAX_DIMS:
        raise RuntimeError(f"a tensor may have at most {MAX_DIMS} dimensions, not {len(shape)}")
    if min((0, *shape, *key[1])) < 0 or len(key[1]) != len(shape):
        given = f"shape {list(shape)}" + ("" if strides is None else f" with strides {list(key[1])}")
        raise RuntimeError(f"{given} is invalid: each dimension needs a size and a stride that are not negative")
    spec = Spec(*key)
    if max(math.prod(filter(None, shape)) * dtype.itemsize, spec.extent, *spec.strides) > MAX_BYTES:
        raise RuntimeError(f"shape {list(shape)} with strides {list(spec.strides)} is too large for any memory")
    with _interning:
        return _interned.setdefault(key, spec)


@remembered
def as_pairs(spec: Spec) -> Spec:
    """A complex tensor's memory as floats, with a new last dimension for the real and the imaginary part."""
    return make_spec((*spec.shape, 2), spec.dtype.to_real(), spec.device, (*(2 * step for step in spec.strides), 1))


class Drawn(int):
    """Stands in a trace for a random op's seed or offset. Its value is its place among the numbers of a call."""

    __slots__ = ()


# Python numbers among an op's inputs. These specs are not interned, which is what tells them from 0-dim tensors.
NUMBER_SPECS: dict[type, Spec | None] = {
    float: Spec((), (), dtypes.float64, CPU),
    complex: Spec((), (), dtypes.complex128, CPU),
    int: Spec((), (), dtypes.int64, CPU),
    bool: Spec((), (), dtypes.bool_, CPU),
    type(None): None,
}
NUMBER_SPECS[Drawn] = NUMBER_SPECS[int]
_NUMBERS = frozenset(NUMBER_SPECS.values())


def result_dtype(*specs: Spec) -> dtype:
    """PyTorch's promotion: 0-dim tensors, and after them numbers, count only if they are of a higher category."""
    if len({spec.dtype for spec in specs}) == 1 and specs[0] not in _NUMBERS:
        return specs[0].dtype
    tiers = (
        [spec.dtype for spec in specs if spec.ndim],
        [spec.dtype for spec in specs if not spec.ndim and not spec.is_number],
        [number_dtype(spec.dtype) for spec in specs if spec.is_number],
    )
    first, *others = (functools.reduce(dtypes.promote_types, tier) for tier in tiers if tier)
    return functools.reduce(_with_lower_tier, others, first)


def number_dtype(held: dtype) -> dtype:
    """The dtype that a Python number counts as, from the one that holds it."""
    return dtypes.default.to_complex() if held.is_complex else dtypes.default if held.is_floating_point else held


def _with_lower_tier(chosen: dtype, other: dtype) -> dtype:
    if dtypes.can_cast(other, chosen):
        return chosen
    return chosen.to_complex() if chosen.is_floating_point else other


def broadcast(*specs: Spec) -> tuple[int, ...]:
    try:
        return layout.broadcast_shapes(*[spec.shape for spec in specs])
    except ValueError as reason:
        shapes = " and ".join(str(list(spec.shape)) for spec in specs if not spec.is_number)
        raise RuntimeError(f"shapes {shapes} do not broadcast: {reason}") from None


def integer(op: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer, not {value!r}") from None


_SEQUENCES = tuple, list, range


@remembered
def integers(op: str, name: str, values: Any) -> tuple[int, ...]:
    """Accepts `3`, `(2, 3)`, and `((2, 3),)`, which is how `*size` receives a tuple."""
    if isinstance(values, tuple) and len(values) == 1:
        values = values[0]
    try:
        return tuple(map(operator.index, values)) if isinstance(values, _SEQUENCES) else (operator.index(values),)
    except TypeError:
        raise TypeError(f"{op}: {name} must be integers, not {values!r}") from None


def dimension(op: str, dim: Any, ndim: int) -> int:
    """A dimension counted from the front. As in PyTorch, a 0-dim tensor answers to 0 and -1."""
    count = ndim or 1
    if type(dim) is not int:
        dim = integer(op, "dim", dim)
    if not -count <= dim < count:
        raise IndexError(f"{op}: dimension {dim} is out of range; expected one from {-count} to {count - 1}")
    return dim % count


@remembered
def dimensions(op: str, dims: Any, ndim: int) -> tuple[int, ...]:
    chosen = tuple(dimension(op, dim, ndim) for dim in integers(op, "dim", dims))
    if len(set(chosen)) < len(chosen):
        raise RuntimeError(f"{op}: a dimension appears twice in {dims}")
    return chosen


def may_overlap_itself(spec: Spec) -> bool:
    """False if each stride steps over all that the smaller ones reach, so that no two elements share memory."""
    reach = 0
    for stride, size in sorted(zip(spec.strides, spec.shape, strict=True)):
        if size > 1 and stride <= reach and spec.numel:
            return True
        reach += (size - 1) * stride
    return False
