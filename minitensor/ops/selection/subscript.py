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
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.batching import level_of
from minitensor.core.exchange import copy_in
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import Operand
from minitensor.ops.selection.masking import true_places
from minitensor.ops.tensor.creation import tensor
from minitensor.ops.tensor.indexing import SLICE
from minitensor.ops.tensor.lookup import INDEX_PUT, INDEX_PUT_, PLACES, TAKE, write
from minitensor.vm.preparing import named_after
from minitensor_kernels import layout

_WHOLE = None, None, None
_LONG_LIST = 32
_NEVER_PICKS = frozenset([int, slice, NoneType, EllipsisType])
_INDEX_DTYPES = dtypes.int64, dtypes.int32, dtypes.bool_, dtypes.uint8
_NOT_NUMBERS = Tensor, np.ndarray, list, tuple, range, slice, EllipsisType, NoneType


def _is_advanced(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item._spec.ndim > 0 or item._spec.dtype is dtypes.bool_ or level_of(item) is not None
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
    if isinstance(item, Tensor):
        index = item
    elif type(item) is list and set(map(type, item)) == {int} and max(map(abs, item)) < 2**63:
        index = copy_in(np.array(item, np.int64), dtypes.int64, CPU)
    elif not (index := tensor(item, device=CPU)).numel() and isinstance(item, list | range | tuple):
        index = index.long()
    spec = index._spec
    if spec.dtype not in _INDEX_DTYPES:
        raise IndexError(f"index: expected int64, int32 or bool indices, not {spec.dtype.name}")
    index = index.to(x.device) if spec.device is CPU and x._spec.device is not CPU else index
    return index.bool() if spec.dtype is dtypes.uint8 else index


def _span(pick: Spec) -> int:
    """How many dimensions it applies to."""
    return pick.ndim if pick.dtype is dtypes.bool_ else 1


class _Layout(NamedTuple):
    """What an index that copies does, as far as the specs tell."""

    basic: tuple[Any, ...] | None  # the index of the view that is picked from, unless that is the tensor itself
    dims: tuple[tuple[int, int], ...]  # for each pick, its first dimension in that view, and its number of places
    order: tuple[int, ...] | None  # the permutation that brings the picked dimensions to the front, if they lie apart
    span: tuple[int, int]  # the first picked dimension after that, and their count


@remembered
def _lay_out(x: Spec, items: Sequence[Any]) -> _Layout:
    """Each index tensor or mask is given by its spec."""
    basic: list[Any] = []
    found: dict[int, tuple[int, ...] | None] = {}  # by place in `basic`, a mask's shape
    for item in items:
        if type(item) is Spec:
            found[len(basic)] = (item.shape or (1,)) if item.dtype is dtypes.bool_ else None
            basic += [_WHOLE] * _span(item) or [None]  # a lone bool picks from a new dimension
        else:
            basic.append(_basic(item))
    try:
        shape = SLICE.infer(x, tuple(basic))[0].shape
    except (IndexError, ValueError) as error:
        raise named_after(SLICE, error) from None
    dims, picked = [], list[int]()
    for place, mask in found.items():
        before, after = (sum(not isinstance(item, int) for item in part) for part in (basic[:place], basic[place:]))
        dim = len(shape) - after if ... in basic[:place] else before
        covered = shape[dim : dim + len(mask or [0])]
        if mask and mask != covered:
            raise IndexError(f"index: a mask of shape {list(mask)} does not match sizes {list(covered)}")
        dims.append((dim, math.prod(covered)))
        picked += range(dim, dim + len(covered))
    view = None if all(item in (_WHOLE, ...) for item in basic) else tuple(basic)
    if picked[-1] - picked[0] < len(picked):
        return _Layout(view, tuple(dims), None, (picked[0], len(picked)))
    order = *picked, *(dim for dim in range(len(shape)) if dim not in picked)
    return _Layout(view, tuple(dims), order, (0, len(picked)))


def _parse(x: Tensor, items: Sequence[Any]) -> tuple[Tensor, list[Tensor], _Layout]:
    """The view that the integers and slices give, and the index tensors and masks that pick from it."""
    picks, outline, device = [], list(items), x._spec.device
    for place, item in enumerate(items):
        if (
            type(item) is Tensor
            and item._spec.dtype is dtypes.int64
            and item._spec.ndim
            and item._spec.device is device
        ):
            pick = item
        elif type(item) not in _NEVER_PICKS and _is_advanced(item):
            pick = _as_pick(item, x)
        else:
            continue
        picks.append(pick)
        outline[place] = pick._spec
    how = _lay_out(x._spec, outline)
    return x if how.basic is None else apply(SLICE, (x,), (how.basic,)), picks, how


@remembered
def _check_broadcast(indices: Sequence[Spec]) -> None:
    try:
        layout.broadcast_shapes(*(index.shape for index in indices))
    except ValueError:
        shapes = " and ".join(str(list(index.shape)) for index in indices)
        raise IndexError(f"index: indices of shapes {shapes} do not broadcast") from None


def _places_of(picks: list[Tensor], how: _Layout) -> Tensor:
    """One index into all the picked dimensions."""
    indices = [true_places(x if x._spec.ndim else x[None]) if x._spec.dtype is dtypes.bool_ else x for x in picks]
    if len(indices) == 1:
        return indices[0]
    _check_broadcast([index._spec for index in indices])
    combined: Any = None
    for pick, index, (dim, size) in zip(picks, indices, how.dims, strict=True):
        is_checked = combined is None and index is not pick
        combined = index if is_checked else apply(PLACES, (index, combined), ("index", dim, size))
    return combined


def _as_basic(items: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The index of a view, or None if an item asks for a copy."""
    for item in items:
        if type(item) not in _NEVER_PICKS and _is_advanced(item):
            return None
    return _hashable(items)


@remembered
def _hashable(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(_basic, items))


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
    elif type(index) is Tensor and index._spec.dtype is dtypes.int64 and index._spec.ndim > 0 < self._spec.ndim:
        return apply(TAKE, (self, index), (0, 1))
    else:
        items = _as_tuple(index)
    if (basic := _as_basic(items)) is not None:
        return apply(SLICE, (self,), (basic,))
    view, picks, how = _parse(self, items)
    return apply(TAKE, (view.permute(how.order) if how.order else view, _places_of(picks, how)), how.span)


def _without_leading_ones(source: Tensor, ndim: int) -> Tensor:
    while source._spec.ndim > ndim and source.shape[0] == 1:
        source = source[0]
    return source


def _put(op: Op, x: Tensor, picks: list[Tensor], how: _Layout, source: Operand, combine: str) -> Tensor:
    (dim, count), is_mask = how.span, len(picks) == 1 and picks[0]._spec.dtype is dtypes.bool_
    is_single = not isinstance(source, Tensor) or (source._spec.numel == 1 and source._spec.dtype is x._spec.dtype)
    if is_mask and is_single and combine == "set":  # which needs no count
        mask = picks[0][(..., *[None] * after)] if (after := x.ndim - dim - count) else picks[0]
        value = source.reshape(()) if isinstance(source, Tensor) else source
        return x.masked_fill_(mask, value) if op.mutates else x.masked_fill(mask, value)
    chosen = _places_of(picks, how)
    if isinstance(source, Tensor):
        source = _without_leading_ones(source, x._spec.ndim - count + chosen._spec.ndim)
    if not how.order:
        return write(op, x, chosen, source, (dim, count, combine))
    written = write(op, x.permute(how.order), chosen, source, (dim, count, combine))
    return x if op.mutates else written.permute([*map(how.order.index, range(x.ndim))]).contiguous()


def setitem(self: Tensor, index: Any, value: Any) -> None:
    items = index if isinstance(index, tuple) else _as_tuple(index)
    source = value if isinstance(value, Tensor | int | float) else self.new_tensor(value)
    if (basic := _as_basic(items)) is None:
        if isinstance(source, Tensor) and (source._spec.device is not self._spec.device or not source._spec.ndim):
            source = source.to(self.device, source.dtype if source.ndim else self.dtype)
        _put(INDEX_PUT_, *_parse(self, items), source, "set")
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
        items.append(slice(None) if index is None else index[None] if is_scalar and _span(index._spec) else index)
    view, picks, how = _parse(input, items)
    written = _put(op, view, picks, how, values, "add" if accumulate else "set")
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
