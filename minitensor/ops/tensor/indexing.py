"""Slices, and the ops that gather elements by index."""

from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec, dimension, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import numpy_keywords, takes_out
from minitensor.ops.common.pointwise import same_dtype
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan

# Basic indices in hashable form: an integer, None, an Ellipsis, or a slice as (start, stop, step).
Index = tuple[Any, ...]
newaxis = None
_WHOLE = None, None, None


def _infer_slice(x: Spec, index: Index) -> tuple[Spec, int]:
    used = len(index) - index.count(None) - index.count(...)
    if used > x.ndim:
        raise IndexError(f"too many indices ({used}) for a tensor of shape {list(x.shape)}")
    if index.count(...) > 1:
        raise IndexError("an index may have only one ellipsis")
    at = index.index(...) if ... in index else len(index)
    shape, strides, offset, dim = [], [], 0, 0
    for item in (*index[:at], *[_WHOLE] * (x.ndim - used), *index[at + 1 :]):
        if item is None:
            shape.append(1)
            strides.append(x.shape[dim] * x.strides[dim] if dim < x.ndim else 1)
            continue
        size, stride = x.shape[dim], x.strides[dim]
        if item == _WHOLE:
            shape.append(size)
            strides.append(stride)
        elif isinstance(item, tuple):
            if item[2] is not None and item[2] <= 0:
                raise ValueError(f"a step must be greater than zero, not {item[2]}")
            chosen = range(size)[slice(*item)]
            shape.append(len(chosen))
            strides.append(stride * min(chosen.step, max(size, 1)))
            offset += chosen.start * stride
        elif -size <= item < size:
            offset += item % size * stride
        else:
            raise IndexError(f"index {item} is out of bounds for dimension {dim} with size {size}")
        dim += 1
    return x.viewed(shape, strides), offset


def _slice_grad(g: Tensor, specs: Sequence[Spec], index: Index) -> Tensor:
    if g._spec.numel == specs[0].numel:  # as for `x[:, None]`
        return g.reshape(specs[0].shape)
    whole = g.new_zeros(specs[0].shape)
    apply(SLICE, (whole,), (index,)).copy_(g)
    return whole


SLICE = Op("index", "x", _infer_slice, None, {"x": _slice_grad}, attrs="index")


def require_indices(index: Spec, prefix: str = "") -> None:
    if index.dtype not in (dtypes.int64, dtypes.int32):
        raise RuntimeError(f"{prefix}indices must be int64 or int32, not {index.dtype.name}")


def check_lookup(x: Spec, index: Spec, dim: int) -> None:
    require_indices(index)
    if index.ndim != x.ndim or any(d != dim and size > x.shape[d] for d, size in enumerate(index.shape)):
        raise RuntimeError(
            f"indices of shape {list(index.shape)} do not fit shape {list(x.shape)} apart from dimension {dim}"
        )


def at_least_1d(*buffers: Buffer) -> list[Buffer]:
    return [buffer if buffer.shape else buffer.unsqueeze(0) for buffer in buffers]


def out_of_bounds(name: str, value: int, dim: int, size: int) -> IndexError:
    return IndexError(f"{name}: index {value} is out of bounds for dimension {dim} with size {size}")


def fault_along(name: str) -> Callable[..., Exception]:
    """For an op whose first input is indexed, and whose last attribute is the dimension."""

    def fault(value: int, x: Spec, *rest: Any) -> Exception:
        dim = rest[-1]
        return out_of_bounds(name, value, dim, x.shape[dim] if x.ndim else 1)

    return fault


def gathering(name: str, fault: Callable[..., Exception] | None = None) -> Op:
    """The record of a gather. Ops that are gathers at heart have one each, so that errors carry their name."""

    def infer(x: Spec, index: Spec, dim: int) -> Spec:
        check_lookup(x, index, dim)
        return x.like(index.shape)

    def kernel(plan: Plan, out: Buffer, x: Buffer, index: Buffer, dim: int) -> None:
        out, x, index = at_least_1d(out, x, index)
        plan.gather(out, x, index, dim)

    grad = {"x": lambda g, index, specs, dim: apply(SCATTER_ADD_, (g.new_zeros(specs[0].shape), index, g), (dim,))}
    return Op(name, "x index", infer, kernel, grad, attrs="dim", fault=fault or fault_along(name))


def _infer_scatter_add(x: Spec, index: Spec, source: Spec, dim: int) -> Spec:
    check_lookup(x, index, dim)
    same_dtype(input=x, src=source)
    return x


def _scatter_add(plan: Plan, out: Buffer, x: Buffer, index: Buffer, source: Buffer, dim: int) -> None:
    out, index, source = at_least_1d(out, index, source)
    plan.scatter(out, source, index, dim, "add")


GATHER = gathering("gather")
# Private, for gradients: the target is fresh and row-major, and the source has the shape of the indices.
SCATTER_ADD_ = Op(
    "scatter_add_",
    "x index source",
    _infer_scatter_add,
    _scatter_add,
    {"x": lambda g: g, "source": lambda g, index, dim: apply(GATHER, (g, index), (dim,))},
    attrs="dim",
    mutates=1,
    fault=fault_along("scatter_add"),
)


@takes_out
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For `dim` 1, `out[i, j, k] = input[i, index[i, j, k], k]`."""
    x, places = require_tensor("gather", input), require_tensor("gather", index, "index")
    dim = dimension("gather", dim, x.ndim)
    if not places.numel:  # as in PyTorch, it may then be of any shape and dtype
        return input[None][:0].reshape(index.shape).clone()
    if x.ndim + places.ndim == 1:
        return apply(GATHER, (input.reshape(-1), index.reshape(-1)), (dim,)).view(index.shape)
    return apply(GATHER, (input, index), (dim,))


def skip_to(op: str, input: Tensor, dim: int) -> tuple[Index, int]:
    """The index that skips to a dimension, and that dimension's size."""
    shape = require_tensor(op, input).shape
    if not shape:
        raise IndexError(f"{op}: a 0-dim tensor has no dimension {dim}")
    dim = dimension(op, dim, len(shape))
    return ((None, None, None),) * dim, shape[dim]


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """The view at one index of a dimension."""
    (skip, size), index = skip_to("select", input, dim), integer("select", "index", index)
    if not -size <= index < size:
        raise out_of_bounds("select", index, dim, size)
    return apply(SLICE, (input,), ((*skip, index),))


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """The view of `length` indices of a dimension, from `start`."""
    skip, size = skip_to("narrow", input, dim)
    start, length = integer("narrow", "start", start), integer("narrow", "length", length)
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise IndexError(f"narrow: {length} indices from {start} do not fit in dimension {dim} with size {size}")
    return apply(SLICE, (input,), ((*skip, (first, first + length, None)),))


@numpy_keywords
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """The views at every index of a dimension."""
    skip, size = skip_to("unbind", input, dim)
    return tuple([apply(SLICE, (input,), ((*skip, index),)) for index in range(size)])
