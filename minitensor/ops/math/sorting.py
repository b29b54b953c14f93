"""The largest, the smallest, and sorted order. NaN ranks above every number, and of equals the first comes first."""

from typing import NamedTuple, overload

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec, dimension, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.math.arithmetic import maximum, minimum
from minitensor.ops.math.reduction import AMAX, AMIN, reduce, reduction
from minitensor.ops.tensor.indexing import gather
from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer, Expr, Position, where
from minitensor_kernels.plan import Plan


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


def _place_of(name: str, combine: str) -> Op:
    def fold(plan: Plan, x: Buffer, dims: tuple[int, ...]) -> Expr:
        strides = layout.dense_strides([size if dim in dims else 1 for dim, size in enumerate(x.shape)])
        place = Position("int64", x.shape, tuple(stride * (dim in dims) for dim, stride in enumerate(strides)))
        wins = x.eq(plan.reduce(combine, [x], dims)[0]) | x.ne(x)
        return plan.reduce("minimum", [where(wins, place, x.numel)], dims)[0]

    return reduction(name, fold, lambda x: dtypes.int64, needs_elements=True)


def _infer_rank(x: Spec, k: int, dim: int, largest: bool) -> Spec:
    return x.like((*x.shape[:dim], k, *x.shape[dim + 1 :]), dtypes.int64)


ARGMAX, ARGMIN = _place_of("argmax", "maximum"), _place_of("argmin", "minimum")
RANK = Op("rank", "x", _infer_rank, lambda plan, out, x, k, *how: plan.rank(out, x, *how), attrs="k dim largest")


@takes_out
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the largest element along `dim`, or in the flattened tensor."""
    return reduce(ARGMAX, input, dim if dim is None else integer("argmax", "dim", dim), keepdim)


@takes_out
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the smallest element along `dim`, or in the flattened tensor."""
    return reduce(ARGMIN, input, dim if dim is None else integer("argmin", "dim", dim), keepdim)


def picked(input: Tensor, dim: int, indices: Tensor, keepdim: bool) -> ValuesAndIndices:
    values = gather(input, dim, indices)
    return ValuesAndIndices(values, indices) if keepdim else ValuesAndIndices(values.squeeze(dim), indices.squeeze(dim))


def _pick(name: str, op: Op, input: Tensor, dim: int, keepdim: bool) -> ValuesAndIndices:
    indices = reduce(op, input, dimension(name, dim, require_tensor(name, input).ndim), True)
    return picked(input, dim, indices, keepdim)


@overload
def max(input: Tensor, dim: Tensor | None = None) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@takes_out
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Tensor | ValuesAndIndices:
    """The largest element; the largest along a dimension, with their indices; or the larger of two tensors."""
    if isinstance(dim, Tensor):
        return maximum(input, dim)
    return reduce(AMAX, input, None, keepdim) if dim is None else _pick("max", ARGMAX, input, dim, keepdim)


@overload
def min(input: Tensor, dim: Tensor | None = None) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@takes_out
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Tensor | ValuesAndIndices:
    """The smallest element; the smallest along a dimension, with their indices; or the smaller of two tensors."""
    if isinstance(dim, Tensor):
        return minimum(input, dim)
    return reduce(AMIN, input, None, keepdim) if dim is None else _pick("min", ARGMIN, input, dim, keepdim)


def _rank(op: str, input: Tensor, k: int | None, dim: int, largest: bool) -> Tensor:
    shape = require_tensor(op, input).shape
    dim = dimension(op, dim, len(shape))
    size = shape[dim] if shape else 1
    k = size if k is None else integer(op, "k", k)
    if not 0 <= k <= size:
        raise RuntimeError(f"{op}: k is {k}, but dimension {dim} of shape {list(shape)} has {size} elements")
    return apply(RANK, (input,), (k, dim, bool(largest))) if shape else input.new_zeros((), dtype=dtypes.int64)


@takes_out
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
    """The `k` largest, or smallest, elements along a dimension. They are always sorted."""
    indices = _rank("topk", input, integer("topk", "k", k), dim, largest)
    return ValuesAndIndices(gather(input, dim, indices), indices)


@takes_out
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The indices that sort a dimension. The order is always stable."""
    return _rank("argsort", input, None, dim, descending)


@takes_out
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> ValuesAndIndices:
    """Sort along a dimension. The order is always stable."""
    indices = _rank("sort", input, None, dim, descending)
    return ValuesAndIndices(gather(input, dim, indices), indices)
