"""The largest, the smallest, and sorted order. NaN ranks above every number, and of equals the first comes first."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.base.spec import Spec, dimension, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.math.arithmetic import maximum, minimum
from minitensor.ops.math.reduction import AMAX, AMIN, reduce, reduction
from minitensor.ops.tensor.indexing import SCATTER_ADD_, at_least_1d
from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer, Expr, Position, where
from minitensor_kernels.plan import Plan


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


def _extreme_and_place(plan: Plan, x: Buffer, dims: tuple[int, ...], combine: str) -> tuple[Expr, Expr]:
    strides = layout.dense_strides([size if dim in dims else 1 for dim, size in enumerate(x.shape)])
    place = Position("int64", x.shape, tuple(stride * (dim in dims) for dim, stride in enumerate(strides)))
    (extreme,) = plan.reduce_rows(combine, [x], x, dims)
    wins = where(x.eq(extreme) | x.ne(x), place.to("int32" if x.numel < 2**31 else "int64"), x.numel)
    return extreme, plan.reduce_rows("minimum", [wins], x, dims)[0]


def _place_of(name: str, combine: str) -> Op:
    def fold(plan: Plan, x: Buffer, dims: tuple[int, ...]) -> Expr:
        return _extreme_and_place(plan, x, dims, combine)[1]

    return reduction(name, fold, lambda x: dtypes.int64, needs_elements=True)


def _infer_rank(x: Spec, k: int, dim: int, largest: bool) -> Spec:
    return x.like((*x.shape[:dim], k, *x.shape[dim + 1 :]), dtypes.int64)


def grad_of_chosen(g: Tensor, indices: Tensor, specs: Sequence[Spec], dim: int) -> Tensor:
    if g.ndim < specs[0].ndim:
        g, indices = g.unsqueeze(dim), indices.unsqueeze(dim)
    return apply(SCATTER_ADD_, (g.new_zeros(specs[0].shape), indices, g), (dim,))


def choosing(name: str, choose: Callable[..., None], attrs: str, count: Callable[..., int | None]) -> Op:
    """The record of an op that picks elements along `dim`, which is its first attribute, and gives their indices too.

    `count(*other attrs)` is how many it picks of each line, or None for one whose dimension is dropped.
    `choose(plan, values, indices, x, *attrs)` always gets buffers that have that dimension.
    """

    def infer(x: Spec, dim: int, *rest: Any) -> tuple[Spec, Spec]:
        kept = count(*rest)
        shape = (*x.shape[:dim], *([] if kept is None else [kept]), *x.shape[dim + 1 :]) if x.ndim else ()
        return x.like(shape), x.like(shape, dtypes.int64)

    def kernel(plan: Plan, values: Buffer, indices: Buffer, x: Buffer, dim: int, *rest: Any) -> None:
        (x,) = at_least_1d(x)
        if len(values.shape) < len(x.shape):
            values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
        if indices.numel:
            choose(plan, values, indices, x, dim, *rest)

    return Op(name, "x", infer, kernel, {"x": grad_of_chosen}, attrs=f"dim {attrs}", outputs="values indices")


def choosing_one(name: str, choose: Callable[..., None], attrs: str = "") -> Op:
    """The same for one element of each line. The second attribute is `keepdim`, which `choose` does not get."""

    def without_keepdim(plan: Plan, values: Buffer, indices: Buffer, x: Buffer, dim: int, _: bool, *rest: Any) -> None:
        choose(plan, values, indices, x, dim, *rest)

    return choosing(name, without_keepdim, f"keepdim {attrs}", lambda keepdim, *rest: 1 if keepdim else None)


def _leading(plan: Plan, values: Buffer, indices: Buffer, x: Buffer, dim: int, k: int, largest: bool) -> None:
    plan.rank(indices, x, dim, largest, values=values)


ARGMAX, ARGMIN = _place_of("argmax", "maximum"), _place_of("argmin", "minimum")
RANK = Op("rank", "x", _infer_rank, lambda plan, out, x, k, *how: plan.rank(out, x, *how), attrs="k dim largest")
SORT = choosing("sort", _leading, "k largest", lambda k, largest: k)


@takes_out
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the largest element along `dim`, or in the flattened tensor."""
    return reduce(ARGMAX, input, dim if dim is None else integer("argmax", "dim", dim), keepdim)


@takes_out
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the smallest element along `dim`, or in the flattened tensor."""
    return reduce(ARGMIN, input, dim if dim is None else integer("argmin", "dim", dim), keepdim)


def _extreme_along(name: str, combine: str) -> Op:
    def choose(plan: Plan, values: Buffer, indices: Buffer, x: Buffer, dim: int) -> None:
        plan.map(dict(zip((values, indices), _extreme_and_place(plan, x, (dim,), combine), strict=True)))

    return choosing_one(name, choose)


MAX, MIN = _extreme_along("max", "maximum"), _extreme_along("min", "minimum")


def _pick(op: Op, input: Tensor, dim: int, keepdim: bool) -> ValuesAndIndices:
    shape = require_tensor(op.name, input).shape
    dim = dimension(op.name, dim, len(shape))
    if shape and not shape[dim]:
        raise IndexError(f"{op.name}: there is nothing to choose from along dimension {dim} of shape {list(shape)}")
    return ValuesAndIndices(*apply(op, (input,), (dim, bool(keepdim))))


@overload
def max(input: Tensor, dim: Tensor | None = None) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@takes_out
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Tensor | ValuesAndIndices:
    """The largest element; the largest along a dimension, with their indices; or the larger of two tensors."""
    if isinstance(dim, Tensor):
        return maximum(input, dim)
    return reduce(AMAX, input, None, keepdim) if dim is None else _pick(MAX, input, dim, keepdim)


@overload
def min(input: Tensor, dim: Tensor | None = None) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@takes_out
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Tensor | ValuesAndIndices:
    """The smallest element; the smallest along a dimension, with their indices; or the smaller of two tensors."""
    if isinstance(dim, Tensor):
        return minimum(input, dim)
    return reduce(AMIN, input, None, keepdim) if dim is None else _pick(MIN, input, dim, keepdim)


def line_along(op: str, input: Tensor, dim: int) -> tuple[int, int]:
    """The dimension, counted from the front, and its length."""
    shape = require_tensor(op, input).shape
    dim = dimension(op, dim, len(shape))
    return dim, shape[dim] if shape else 1


@takes_out
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
    """The `k` largest, or smallest, elements along a dimension. They are always sorted."""
    k, (dim, length) = integer("topk", "k", k), line_along("topk", input, dim)
    if not 0 <= k <= length:
        raise RuntimeError(f"topk: k is {k}, but dimension {dim} of shape {list(input.shape)} has {length} elements")
    return ValuesAndIndices(*apply(SORT, (input,), (dim, k, bool(largest))))


@takes_out
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The indices that sort a dimension. The order is always stable."""
    dim, length = line_along("argsort", input, dim)
    if not input._spec.ndim:
        return sort(input).indices
    return apply(RANK, (input,), (length, dim, bool(descending)))


@takes_out
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> ValuesAndIndices:
    """Sort along a dimension. The order is always stable."""
    return ValuesAndIndices(*apply(SORT, (input,), (*line_along("sort", input, dim), bool(descending))))
