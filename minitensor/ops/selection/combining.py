"""Writes by index that combine all the values which go to one place."""

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec, dimension
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.forms import overwriting
from minitensor.ops.common.pointwise import widen
from minitensor.ops.math.comparison import where
from minitensor.ops.math.formulas import fused
from minitensor.ops.math.reduction import product_of_others
from minitensor.ops.tensor.indexing import check_lookup, out_of_bounds, require_indices
from minitensor.ops.tensor.scatter import lined_up
from minitensor_kernels.expression import Buffer
from minitensor_kernels.operands import identity
from minitensor_kernels.plan import Plan

_COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


def _infer(x: Spec, index: Spec, source: Spec, dim: int, how: str) -> Spec:
    check_lookup(x, index, dim)
    return x.like()


def _kernel(plan: Plan, out: Buffer, x: Buffer, index: Buffer, source: Buffer, dim: int, how: str) -> None:
    plan.map({out: x})
    plan.scatter(out, source, index, dim, how)


_factor_grad = fused(
    "scatter_product", lambda g, x, product, count, zeros: g * product_of_others(x, product, count, zeros)
)


def _product_grads(g: Tensor, x: Tensor, index: Tensor, source: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    ours, theirs = x == 0, source == 0
    product = apply(SCATTER_REDUCE, (where(ours, 1, x), index, where(theirs, 1, source)), (dim, "mul"))
    count = ours.to(x.dtype).scatter_add(dim, index, theirs.to(x.dtype))
    zeros = x.new_zeros(()).expand(x.shape)
    if mode.current().grad_enabled:  # their sum matters only for its own gradient
        zeros = where(ours, x, 0).scatter_add(dim, index, where(theirs, source, 0))
    met = [total.gather(dim, index) for total in (g, product, count, zeros)]
    return _factor_grad(g, x, product, count, zeros), _factor_grad(met[0], source, *met[1:])


def _grads(
    g: Tensor, x: Tensor, index: Tensor, source: Tensor, out: Tensor, dim: int, how: str
) -> tuple[Tensor, Tensor]:
    if how == "mul":
        return _product_grads(g, widen(x), index, widen(source), dim)
    stays, wins = (x == out) | (x != x), (source == out.gather(dim, index)) | (source != source)
    share = widen(g) / stays.long().scatter_add(dim, index, wins.long())  # ties share it evenly
    return where(stays, share, 0), where(wins, share.gather(dim, index), 0)


SCATTER_REDUCE: Op = Op(
    "scatter_reduce",
    "x index source",
    _infer,
    _kernel,
    {"x source": _grads},
    attrs="dim how",
    fault=lambda value, x, index, source, dim, how: out_of_bounds("scatter_reduce", value, dim, x.shape[dim]),
)


def _combined(op: str, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    if reduce not in _COMBINERS:
        raise RuntimeError(f"{op}: reduce must be one of {', '.join(_COMBINERS)}, not {reduce!r}")
    if (kind := x.dtype) is not source.dtype or (reduce == "mean" and kind is dtypes.bool_):
        raise RuntimeError(f"{op}: cannot take the {reduce} of an input of {x._spec} and a source of {source._spec}")
    if not x.ndim:
        return _combined(op, x[None], dim, index, source, reduce, include_self).view(())
    how = _COMBINERS[reduce]
    if not include_self:
        x = x.scatter(dim, index, identity(how, kind.name))
    if how != "add":
        return apply(SCATTER_REDUCE, (x, index, source), (dim, how))
    if reduce == "sum":
        return x.scatter_add(dim, index, source)
    counts = x.new_full(x.shape, include_self, dtype=dtypes.int64).scatter_(dim, index, 1, reduce="add").clamp(min=1)
    total = widen(x).scatter_add(dim, index, widen(source))
    return (total / counts if kind.is_floating_point else total // counts).to(kind)


@takes_out
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter`, where each place takes the "sum", "prod", "mean", "amax" or "amin" of the values that go to it.

    Its own value is one of them, unless `include_self` is False and there are others.
    """
    op = "scatter_reduce"
    dim = dimension(op, dim, require_tensor(op, input).ndim)
    require_tensor(op, src, "src")
    return _combined(op, input, dim, *lined_up(op, input, index, src), reduce, include_self)


@takes_out
def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter_reduce` for whole slices, which a vector of indices names."""
    op = "index_reduce"
    shape = list(require_tensor(op, input).shape or (1,))
    dim = dimension(op, dim, input.ndim)
    require_indices(require_tensor(op, index, "index"), f"{op}: ")
    shape[dim] = index.numel()
    if index.ndim > 1 or list(require_tensor(op, source, "source").shape or (1,)) != shape:
        raise RuntimeError(
            f"{op}: a source of shape {list(source.shape)} and indices of shape {list(index.shape)} do not fit "
            f"dimension {dim} of shape {list(input.shape)}"
        )
    places = index.reshape(shape[dim], *[1] * (len(shape) - dim - 1)).expand(shape)
    return _combined(op, input, dim, places, source.reshape(shape), reduce, include_self)


scatter_reduce_, index_reduce_ = overwriting(scatter_reduce), overwriting(index_reduce)
