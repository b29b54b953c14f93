"""Ops that give another look at the same memory."""

import math
from collections.abc import Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, dimension, dimensions, integer, integers, make_spec
from minitensor.base.spec import dimension as _dimension
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import numpy_keywords, spread_or_named
from minitensor.ops.tensor.creation import Shape, arange
from minitensor.ops.tensor.lookup import INDEX_PUT_
from minitensor.vm.copies import CONTIGUOUS
from minitensor_kernels import layout
from minitensor_kernels.expression import Strided


def _resolve(op: str, spec: Spec, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape with its -1 worked out."""
    known = math.prod(size for size in shape if size != -1)
    resolved = tuple(spec.numel // known if size == -1 and known else size for size in shape)
    if shape.count(-1) > 1 or min(resolved, default=0) < 0 or math.prod(resolved) != spec.numel:
        raise RuntimeError(f"{op}shape {list(shape)} is invalid for a tensor of shape {list(spec.shape)}")
    return resolved


def view_strides(x: Spec | Strided, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Strides that list the same elements under a new shape, if there are any."""
    if isinstance(x, Spec) and x.is_contiguous:
        return layout.dense_strides(shape)
    # Each run of evenly spaced elements can be cut into dimensions, but no dimension can span two runs.
    runs = layout.coalesce(x.shape, [x.strides], range(len(x.shape)))
    strides: list[int] = []
    left, step = 1, 1
    for size in reversed(shape):
        if left == 1 and runs and (size > 1 or not strides):
            left, (step,) = runs.pop()
        if left % size:
            return None
        strides.append(step)
        left, step = left // size, step * size
    return tuple(reversed(strides))


def _infer_view(x: Spec, shape: tuple[int, ...]) -> tuple[Spec, int]:
    shape = _resolve("", x, shape)
    if (strides := view_strides(x, shape)) is None:
        raise RuntimeError(
            f"a tensor of shape {list(x.shape)} with strides {list(x.strides)} cannot be viewed as {list(shape)}; "
            "use reshape(), which copies when it must"
        )
    return x.viewed(shape, strides), 0


def _infer_permute(x: Spec, dims: tuple[int, ...]) -> tuple[Spec, int]:
    if len(dims) != x.ndim:
        raise RuntimeError(f"{list(dims)} is not an order of the dimensions of shape {list(x.shape)}")
    return x.viewed([x.shape[dim] for dim in dims], [x.strides[dim] for dim in dims]), 0


@remembered
def _undoing(dims: tuple[int, ...]) -> tuple[tuple[int, ...]]:
    return (tuple(map(dims.index, range(len(dims)))),)


def _infer_expand(x: Spec, sizes: tuple[int, ...]) -> tuple[Spec, int]:
    added = len(sizes) - x.ndim
    shape = [x.shape[dim - added] if size == -1 and dim >= added >= 0 else size for dim, size in enumerate(sizes)]
    if (
        added < 0
        or min(shape, default=0) < 0
        or any(old not in (1, new) for old, new in zip(x.shape, shape[added:], strict=True))
    ):
        raise RuntimeError(f"shape {list(x.shape)} cannot be expanded to {list(sizes)}")
    kept = (stride if old == new else 0 for old, new, stride in zip(x.shape, shape[added:], x.strides, strict=True))
    return x.viewed(shape, [0] * added + [*kept]), 0


VIEW = Op("view", "x", _infer_view, None, {"x": lambda g, specs: reshape(g, specs[0].shape)}, attrs="shape")
PERMUTE: Op = Op(
    "permute", "x", _infer_permute, None, {"x": lambda g, dims: apply(PERMUTE, (g,), _undoing(dims))}, attrs="dims"
)
EXPAND = Op("expand", "x", _infer_expand, None, {"x": lambda g: g}, attrs="sizes")


def _infer_view_dtype(x: Spec, dtype: dtypes.dtype) -> tuple[Spec, int]:
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return make_spec(x.shape, dtype, x.device, x.strides), 0
    if not x.ndim or x.strides[-1] != 1 or any(count * old % new for count in (x.shape[-1], *x.strides[:-1])):
        raise RuntimeError(f"the last dimension of {x} with strides {list(x.strides)} cannot be read as {dtype.name}")
    strides = [*(stride * old // new for stride in x.strides[:-1]), 1]
    return make_spec((*x.shape[:-1], x.shape[-1] * old // new), dtype, x.device, strides), 0


VIEW_DTYPE = Op("view_dtype", "x", _infer_view_dtype, None, attrs="dtype")


@remembered
def _integers(op: str, name: str, spread: tuple[Any, ...], named: Shape | None) -> tuple[tuple[int, ...]]:
    return (integers(op, name, spread_or_named(op, spread, named)),)


def view(
    self: Tensor, *sizes: Shape | dtypes.dtype, size: Shape | None = None, dtype: dtypes.dtype | None = None
) -> Tensor:
    """The same memory under another shape, in which one size may be -1. Or its bits as another dtype, detached."""
    if dtype is None and not (sizes and type(sizes[0]) is dtypes.dtype):
        return apply(VIEW, (self,), _integers("view", "the shape", sizes, size))
    kind, *others = (given for given in (*sizes, size, dtype) if given is not None)
    if others or not isinstance(kind, dtypes.dtype):
        raise TypeError(f"view: expected either a shape or a dtype, got {[kind, *others]}")
    if self._offset % kind.itemsize:
        raise RuntimeError(f"view: an offset of {self._offset} bytes is not a whole number of {kind.name} elements")
    return apply(VIEW_DTYPE, (self.detach(),), (kind,)).detach()


def view_as(self: Tensor, other: Tensor) -> Tensor:
    """`view`, to the shape of `other`."""
    return view(self, require_tensor("view_as", other, "other").shape)


@remembered
def _reshaping(spec: Spec, sizes: tuple[Shape, ...], named: Shape | None) -> tuple[bool, tuple[Any, ...]]:
    """Whether it takes a copy, and the view's attributes."""
    shape = _resolve("reshape: ", spec, *_integers("reshape", "the shape", sizes, named))
    return not spec.is_contiguous and view_strides(spec, shape) is None, (shape,)


def reshape(input: Tensor, *sizes: Shape, shape: Shape | None = None) -> Tensor:
    """Like `view`, but copies if the strides allow no view."""
    copies, attrs = _reshaping(require_tensor("reshape", input), sizes, shape)
    return apply(VIEW, (apply(CONTIGUOUS, (input,)) if copies else input,), attrs)


def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """`reshape`, to the shape of `other`."""
    return reshape(self, require_tensor("reshape_as", other, "other").shape)


@remembered
def _flattening(spec: Spec, start_dim: int, end_dim: int) -> tuple[bool, tuple[Any, ...]]:
    shape = spec.shape
    first, last = dimension("flatten", start_dim, len(shape)), dimension("flatten", end_dim, len(shape))
    if first > last:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    if first == last and shape:
        return False, ()
    return _reshaping(spec, (), (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim` into one."""
    copies, attrs = _flattening(require_tensor("flatten", input), start_dim, end_dim)
    return apply(VIEW, (apply(CONTIGUOUS, (input,)) if copies else input,), attrs) if attrs else input


@remembered
def _squeezed(spec: Spec, dim: Any, more: tuple[int, ...]) -> tuple[tuple[int, ...]]:
    dims = range(spec.ndim) if dim is None else dimensions("squeeze", (dim, *more) if more else dim, spec.ndim)
    return (tuple(size for d, size in enumerate(spec.shape) if size != 1 or d not in dims),)


@numpy_keywords
def squeeze(input: Tensor, dim: Any = None, *more: int) -> Tensor:
    """Drop the dimensions of size 1: all of them, or those among `dim`."""
    return apply(VIEW, (input,), _squeezed(require_tensor("squeeze", input), dim, more))


@remembered
def _unsqueezed(spec: Spec, dim: Any, axis: int | None) -> tuple[tuple[int, ...]]:
    if axis is not None:  # it is too quick an op for `numpy_keywords`
        dim = spread_or_named("unsqueeze", () if dim is None else (dim,), axis)
    dim = dimension("unsqueeze", dim, spec.ndim + 1)
    return ((*spec.shape[:dim], 1, *spec.shape[dim:]),)


def unsqueeze(input: Tensor, dim: Any = None, *, axis: int | None = None) -> Tensor:
    """Insert a dimension of size 1."""
    return apply(VIEW, (input,), _unsqueezed(require_tensor("unsqueeze", input), dim, axis))


def permute(input: Tensor, *order: int | Sequence[int], dims: Sequence[int] | None = None) -> Tensor:
    """The dimensions in another order."""
    ndim = require_tensor("permute", input).ndim
    return apply(PERMUTE, (input,), (dimensions("permute", spread_or_named("permute", order, dims), ndim),))


@remembered
def _swapped(ndim: int, dim0: int, dim1: int) -> tuple[tuple[int, ...]]:
    first, second, dims = dimension("transpose", dim0, ndim), dimension("transpose", dim1, ndim), [*range(ndim)]
    if ndim:
        dims[first], dims[second] = second, first
    return (tuple(dims),)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two dimensions."""
    return apply(PERMUTE, (input,), _swapped(require_tensor("transpose", input).ndim, dim0, dim1))


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix."""
    if (ndim := require_tensor("t", input).ndim) > 2:
        raise RuntimeError(f"t: expected at most 2 dimensions, got shape {list(input.shape)}")
    return apply(PERMUTE, (input,), ((1, 0)[2 - ndim :],))


def expand(self: Tensor, *sizes: Shape, size: Shape | None = None) -> Tensor:
    """Repeat dimensions of size 1, and add leading ones, without copying. A size of -1 stays as it is."""
    return apply(EXPAND, (self,), _integers("expand", "the sizes", sizes, size))


def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """`expand`, to the shape of `other`."""
    return expand(self, require_tensor("expand_as", other, "other").shape)


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """A view that repeats the input up to `size` without copying, as `expand` gives."""
    return expand(input, size)


def _infer_unfold(x: Spec, dim: int, size: int, step: int) -> tuple[Spec, int]:
    length, stride = (x.shape[dim], x.strides[dim]) if x.ndim else (1, 1)
    if not 0 <= size <= length or step < 1:
        raise RuntimeError(f"windows of {size} in steps of {step} do not fit in dimension {dim} with size {length}")
    shape, strides = [*x.shape, size], [*x.strides, stride]
    if x.ndim:
        shape[dim], strides[dim] = (length - size) // step + 1, stride * step
    return x.viewed(shape, strides), 0


def _unfold_grad(g: Tensor, specs: Sequence[Spec], dim: int, size: int, step: int) -> Tensor:
    if not (shape := specs[0].shape):
        return g.sum()
    places = unfold(arange(shape[dim], device=g.device), 0, size, step)
    return apply(INDEX_PUT_, (g.new_zeros(shape), places, g.movedim(-1, dim + 1)), (dim, 1, "add"))


UNFOLD = Op("unfold_windows", "x", _infer_unfold, None, {"x": _unfold_grad}, attrs="dim size step")


def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the windows of `size` that start every `step` along a dimension. They form a new last one."""
    attrs = _dimension("unfold", dimension, self.ndim), integer("unfold", "size", size), integer("unfold", "step", step)
    return apply(UNFOLD, (self,), attrs)


def _covers(x: Spec, view: Spec, offset: int) -> bool:
    return not view.numel or 0 <= offset * x.dtype.itemsize <= x.extent - view.extent


def _infer_as_strided(x: Spec, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> tuple[Spec, int]:
    if not _covers(x, view := x.viewed(shape, strides), offset):
        raise RuntimeError(
            f"shape {list(shape)} with strides {list(strides)}, from {offset} elements in, reaches outside "
            f"the {x.extent // x.dtype.itemsize} elements that the tensor spans"
        )
    return view, offset


def _as_strided_grad(
    g: Tensor, specs: Sequence[Spec], shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> Tensor:
    x = specs[0]

    def totals(terms: Tensor | int, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
        reach = x.viewed(shape, strides).extent // x.dtype.itemsize
        index = apply(AS_STRIDED, (arange(reach, device=g.device),), (shape, strides, 0))
        summed = g.new_zeros(x.extent // x.dtype.itemsize)
        apply(INDEX_PUT_, (apply(AS_STRIDED, (summed,), ((reach,), (1,), offset)), index, terms), (0, 1, "add"))
        return apply(AS_STRIDED, (summed,), (x.shape, x.strides, 0))

    grad = totals(g, shape, strides, offset)
    # Elements of x that share memory share its gradient.
    return grad if x.is_contiguous else grad / totals(1, x.shape, x.strides, 0)


AS_STRIDED = Op("as_strided", "x", _infer_as_strided, None, {"x": _as_strided_grad}, attrs="shape strides offset")


def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """A view with any shape and strides. It must stay within the memory that the input, or its base, spans."""
    spec = require_tensor("as_strided", input)
    shape, strides = integers("as_strided", "size", size), integers("as_strided", "stride", stride)
    start = input.storage_offset() if storage_offset is None else integer("as_strided", "the offset", storage_offset)
    is_valid = len(shape) == len(strides) and min(shape + strides, default=0) >= 0
    base = input._base if input._base is not None and input._base.dtype is spec.dtype else None
    if is_valid and base is not None and not _covers(spec, spec.viewed(shape, strides), start - input.storage_offset()):
        input = base if base.requires_grad == input.requires_grad else base.detach()
    return apply(AS_STRIDED, (input,), (shape, strides, start - input.storage_offset()))
