"""Square brackets: views by integers and slices, and copies by lists, index tensors and masks."""

import math
import operator
from collections.abc import Iterator, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.op import Op
from minitensor.core.apply import apply
from minitensor.core.batching import level_of
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import Operand
from minitensor.ops.selection.masking import true_places
from minitensor.ops.tensor.creation import tensor
from minitensor.ops.tensor.indexing import SLICE
from minitensor.ops.tensor.lookup import INDEX_PUT, INDEX_PUT_, TAKE, places, write
from minitensor_kernels import layout

_WHOLE = None, None, None
_LONG_LIST = 32
_PLAIN = frozenset([int, NoneType])
_NOT_NUMBERS = Tensor, np.ndarray, list, tuple, range, slice, EllipsisType, NoneType

Picks = dict[int, Tensor]  # index tensors and masks, by the first dimension that each applies to


def _is_advanced(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.ndim > 0 or item.dtype is dtypes.bool_ or level_of(item) is not None
    if isinstance(item, np.ndarray):
        return item.ndim > 0 or item.dtype == np.bool_
    return isinstance(item, list | range | tuple | bool | np.bool_)


def _basic(item: Any) -> Any:
    if type(item) is int or item is None or item is ...:
        return item
    try:
        if isinstance(item, slice):
            return tuple([x if x is None else operator.index(x) for x in (item.start, item.stop, item.step)])
        return operator.index(item)
    except TypeError:
        raise IndexError(
            f"index: {item!r} is not supported here. An index is made of integers, slices, None, an ellipsis, "
            "and lists or tensors of integers or bools."
        ) from None


def _as_pick(item: Any, x: Tensor) -> Tensor:
    index = item if isinstance(item, Tensor) else tensor(item, device=CPU)
    if not index.numel() and isinstance(item, list | range | tuple):
        index = index.long()
    if index.dtype not in (dtypes.int64, dtypes.int32, dtypes.bool_, dtypes.uint8):
        raise IndexError(f"index: expected int64, int32 or bool indices, not {index.dtype.name}")
    index = index.to(x.device) if index.device == CPU else index
    return index.bool() if index.dtype is dtypes.uint8 else index


def _span(pick: Tensor) -> int:
    """How many dimensions it applies to."""
    return pick.ndim if pick.dtype is dtypes.bool_ else 1


def _parse(x: Tensor, items: Sequence[Any]) -> tuple[Tensor, Picks]:
    """The view that the integers and slices give, and what is left to pick from it."""
    basic: list[Any] = []
    found: Picks = {}  # by place in `basic`
    for item in items:
        if _is_advanced(item):
            pick = _as_pick(item, x)
            found[len(basic)] = pick if _span(pick) else pick[None]
            basic += [_WHOLE] * _span(pick) or [None]  # a lone bool picks from a new dimension
        else:
            basic.append(_basic(item))
    view = x if basic == [_WHOLE] * len(basic) and len(basic) <= x.ndim else apply(SLICE, (x,), (tuple(basic),))
    picks = {}
    for place, pick in found.items():
        before, after = (sum(not isinstance(item, int) for item in part) for part in (basic[:place], basic[place:]))
        dim = view.ndim - after if ... in basic[:place] else before
        if pick.dtype is dtypes.bool_ and pick.shape != (covered := view.shape[dim : dim + pick.ndim]):
            raise IndexError(f"index: a mask of shape {list(pick.shape)} does not match sizes {list(covered)}")
        picks[dim] = pick
    return view, picks


class _Lookup(NamedTuple):
    order: list[int] | None  # the permutation that brings the picked dimensions to the front, if they lie apart
    places: Tensor
    span: tuple[int, int]  # the first picked dimension after that, and their count


def _look_up(x: Tensor, picks: Picks) -> _Lookup:
    if len(picks) == 1:
        ((dim, pick),) = picks.items()
        return _Lookup(None, true_places(pick) if pick.dtype is dtypes.bool_ else pick, (dim, _span(pick)))
    indices = [true_places(pick) if pick.dtype is dtypes.bool_ else pick for pick in picks.values()]
    try:
        layout.broadcast_shapes(*(index.shape for index in indices))
    except ValueError:
        shapes = " and ".join(str(list(index.shape)) for index in indices)
        raise IndexError(f"index: indices of shapes {shapes} do not broadcast") from None
    dims: list[int] = []
    combined: Any = None
    for (dim, pick), index in zip(picks.items(), indices, strict=True):
        dims += range(dim, dim + _span(pick))
        if combined is None and index is not pick:
            combined = index
        else:
            combined = places("index", index, dim, math.prod(x.shape[dim : dim + _span(pick)]), combined)
    if dims[-1] - dims[0] < len(dims):
        return _Lookup(None, combined, (dims[0], len(dims)))
    return _Lookup([*dims, *(dim for dim in range(x.ndim) if dim not in dims)], combined, (0, len(dims)))


def _as_basic(items: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The index of a view, or None if an item asks for a copy."""
    basic: list[Any] = []
    for item in items:
        if type(item) is slice:
            bounds = item.start, item.stop, item.step
            is_plain = type(bounds[0]) in _PLAIN and type(bounds[1]) in _PLAIN and type(bounds[2]) in _PLAIN
            basic.append(bounds if is_plain else _basic(item))
        elif type(item) in _PLAIN or item is ...:
            basic.append(item)
        elif _is_advanced(item):
            return None
        else:
            basic.append(_basic(item))
    return tuple(basic)


def _picks_rows(x: Tensor, index: Any) -> bool:
    """Whether this is the usual `x[indices]`, which needs no parsing."""
    return type(index) is Tensor and index._spec.dtype is dtypes.int64 and index._spec.ndim > 0 < x._spec.ndim


def _as_tuple(index: Any) -> tuple[Any, ...]:
    """As in PyTorch, `x[[rows, columns]]` means `x[rows, columns]`: a short list of more than numbers is a tuple."""
    if isinstance(index, list) and len(index) < _LONG_LIST and any(isinstance(item, _NOT_NUMBERS) for item in index):
        return tuple(index)
    return (index,)


def getitem(self: Tensor, index: Any) -> Tensor:
    if type(index) is int:
        return apply(SLICE, (self,), ((index,),))
    if isinstance(index, tuple):
        items = index
    elif type(index) is slice:
        items = (index,)
    elif _picks_rows(self, index):
        return apply(TAKE, (self, index), (0, 1))
    else:
        items = _as_tuple(index)
    if (basic := _as_basic(items)) is not None:
        return apply(SLICE, (self,), (basic,))
    view, picks = _parse(self, items)
    order, chosen, span = _look_up(view, picks)
    return apply(TAKE, (view.permute(order) if order else view, chosen), span)


def _without_leading_ones(source: Tensor, ndim: int) -> Tensor:
    while source.ndim > ndim and source.shape[0] == 1:
        source = source[0]
    return source


def _put(op: Op, x: Tensor, picks: Picks, source: Operand, how: str) -> Tensor:
    (dim, first), *others = picks.items()
    is_single = not isinstance(source, Tensor) or (source.numel() == 1 and source.dtype is x.dtype)
    if first.dtype is dtypes.bool_ and not others and is_single and how == "set":  # which needs no count
        mask = first[(..., *[None] * (x.ndim - dim - first.ndim))]
        value = source.reshape(()) if isinstance(source, Tensor) else source
        return x.masked_fill_(mask, value) if op.mutates else x.masked_fill(mask, value)
    order, chosen, span = _look_up(x, picks)
    if isinstance(source, Tensor):
        source = _without_leading_ones(source, x.ndim - span[1] + chosen.ndim)
    if not order:
        return write(op, x, chosen, source, (*span, how))
    written = write(op, x.permute(order), chosen, source, (*span, how))
    return x if op.mutates else written.permute([*map(order.index, range(x.ndim))]).contiguous()


def setitem(self: Tensor, index: Any, value: Any) -> None:
    items = index if isinstance(index, tuple) else _as_tuple(index)
    source = value if isinstance(value, Tensor | int | float) else self.new_tensor(value)
    if (basic := _as_basic(items)) is None:
        if isinstance(source, Tensor) and (source._spec.device is not self._spec.device or not source._spec.ndim):
            source = source.to(self.device, source.dtype if source.ndim else self.dtype)
        view, picks = (self, {0: index}) if _picks_rows(self, index) else _parse(self, items)
        _put(INDEX_PUT_, view, picks, source, "set")
        return
    target = apply(SLICE, (self,), (basic,))
    if isinstance(source, Tensor):
        target.copy_(_without_leading_ones(source, target.ndim))
    else:
        target.fill_(source)


def _index_put(op: Op, input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    require_tensor(op.name, input)
    require_tensor(op.name, values, "values")
    if not isinstance(indices, tuple | list) or all(index is None for index in indices):
        raise TypeError(f"{op.name}: indices must be a tuple with at least one tensor, not {indices!r}")
    items: list[Any] = []
    for index in indices:
        is_scalar = index is not None and not require_tensor(op.name, index, "each index").ndim
        items.append(slice(None) if index is None else index[None] if is_scalar and _span(index) else index)
    view, picks = _parse(input, items)
    written = _put(op, view, picks, values, "add" if accumulate else "set")
    return input if op.mutates else written if view is input else written.view(input.shape)


def index_put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy after `copy[indices] = values`. Of equal indices the last wins, or with `accumulate` all are added."""
    return _index_put(INDEX_PUT, input, indices, values, accumulate)


def index_put_(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """`index_put`, in place."""
    return _index_put(INDEX_PUT_, input, indices, values, accumulate)


def iterate(self: Tensor) -> Iterator[Tensor]:
    if not self._spec.ndim:
        raise TypeError("iteration over a 0-dim tensor")
    return (getitem(self, index) for index in range(len(self)))
