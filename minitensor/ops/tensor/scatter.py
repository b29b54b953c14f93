"""Writing single elements by index: the reverse of `gather`."""

from typing import TypeVar

from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec, dimension
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import numpy_keywords, takes_out
from minitensor.ops.common.pointwise import Operand, same_dtype
from minitensor.ops.tensor.indexing import GATHER, at_least_1d, check_lookup, out_of_bounds
from minitensor.ops.tensor.lookup import LAST_WRITES, ready_to_write, write
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.plan import Plan

Source = TypeVar("Source", Tensor, Operand)

_REDUCTIONS = {None: "set", "add": "add", "multiply": "mul"}


def _infer(x: Spec, index: Spec, source: Spec, dim: int, how: str) -> Spec:
    check_lookup(x.like(x.shape or (1,)), index, dim)
    same_dtype(input=x, src=None if source.is_number else source)
    return x.like()


def _kernel(plan: Plan, out: Buffer, x: Buffer, index: Buffer, source: Expr, dim: int, how: str) -> None:
    values = ready_to_write(plan, out, x, source).expand(index.shape)
    (target,) = at_least_1d(out)
    if out is x:
        plan.check_indices(index, target.shape[dim])
    plan.scatter(target, values, index, dim, how)


def _grads(g: Tensor, index: Tensor, dim: int, how: str, needs: list[bool]) -> tuple[Tensor | None, Tensor | None]:
    if how == "mul":
        raise NotImplementedError("scatter: reduce='multiply' has no gradient")
    kept = apply(SCATTER, (g, index, 0), (dim, how)) if needs[0] and how == "set" else g
    if not needs[1]:
        return kept, None
    whole = g if g.ndim else g[None]
    taken = apply(GATHER, (whole, index), (dim,))
    if how == "set" and index.shape[dim] > 1:
        taken = taken.where(apply(LAST_WRITES, (index,), (dim, whole._spec.shape[dim])), 0)
    return kept if needs[0] else None, taken


def _fault(value: int, x: Spec, index: Spec, source: Spec, dim: int, how: str) -> Exception:
    return out_of_bounds("scatter", value, dim, x.shape[dim] if x.ndim else 1)


SCATTER = Op(
    "scatter",
    "x index source",
    _infer,
    _kernel,
    {"x source": _grads},
    attrs="dim how",
    numbers="source",
    order=Order.ANY,
    fault=_fault,
    amp="widest",
)
SCATTER_ = SCATTER.in_place()


def lined_up(op: str, input: Tensor, index: Tensor, source: Source) -> tuple[Tensor, Source]:
    """The indices with at least one dimension, and the part of the source that they cover."""
    places = require_tensor(op, index, "index")
    if places.ndim == input._spec.ndim > 0 and (not isinstance(source, Tensor) or source._spec.shape == places.shape):
        return index, source
    if not places.numel and index.ndim != input.ndim:
        index = index.reshape([0] * (input.ndim or 1))
    index = index if index.ndim else index[None]
    if isinstance(source, Tensor):
        source = source if source.ndim else source[None]
        if source.ndim != index.ndim or any(ours > its for ours, its in zip(index.shape, source.shape, strict=True)):
            raise RuntimeError(
                f"{op}: indices of shape {list(index.shape)} do not fit in a src of shape {list(source.shape)}"
            )
        source = source if source.shape == index.shape else source[tuple(map(slice, index.shape))]
    return index, source


def _scatter(
    op: Op, input: Tensor, dim: int, index: Tensor, src: Operand | None, value: Operand | None, reduce: str | None
) -> Tensor:
    dim = dimension(op.name, dim, require_tensor(op.name, input).ndim)
    if reduce not in _REDUCTIONS:
        raise RuntimeError(f"{op.name}: reduce must be 'add' or 'multiply', not {reduce!r}")
    source = value if src is None else src
    if source is None or (src is not None and value is not None):
        raise TypeError(f"{op.name}: expected either src or value")
    index, source = lined_up(op.name, input, index, source)
    return write(op, input, index, source, (dim, _REDUCTIONS[reduce]))


@takes_out
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
) -> Tensor:
    """For `dim` 1, `out[i, index[i, j, k], k] = src[i, j, k]` in order of j, so that the last of equal indices wins.

    `reduce` may be "add" or "multiply".
    """
    return _scatter(SCATTER, input, dim, index, src, value, reduce)


@numpy_keywords
def scatter_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
) -> Tensor:
    return _scatter(SCATTER_, input, dim, index, src, value, reduce)


@takes_out
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """For `dim` 1, `out[i, index[i, j, k], k] += src[i, j, k]` in order of j."""
    return _scatter(SCATTER, input, dim, index, src, None, "add")


@numpy_keywords
def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return _scatter(SCATTER_, input, dim, index, src, None, "add")
