"""Finding, reading and replacing the elements that a mask picks. A result of unknown size is counted first."""

from typing import Literal, overload

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.guards import check
from minitensor.ops.math.comparison import where
from minitensor.ops.math.reduction import SUM
from minitensor.ops.tensor.joining import cat
from minitensor.ops.tensor.lookup import TAKE, taking
from minitensor.ops.tensor.shaping import broadcast_together
from minitensor_kernels import expression
from minitensor_kernels.expression import Buffer, Expr
from minitensor_kernels.plan import Plan


def _true_places(plan: Plan, out: Buffer, x: Buffer, count: int) -> None:
    if count:
        plan.true_places(out, plan.dense(x))


def _true_indices(plan: Plan, out: Buffer, x: Buffer, filler: Expr | None, count: int, in_rows: bool) -> None:
    """The indices along each dimension make a row if `in_rows`, or else a column. Spare ones get `filler`."""
    if not out.numel:
        return
    if len(x.shape) == 1 and filler is None:
        _true_places(plan, out.reshape(count), x, count)
        return
    _true_places(plan, places := plan.temporary("int64", [count]), x, count)
    rest, columns = places.to("float64"), {}  # in which a vector can divide, and a quotient's floor is exact
    for dim, size in reversed([*enumerate(x.shape)]):
        quotient = expression.call("floor", rest / size)
        index, rest = (rest - quotient * size if dim else rest).to("int64"), quotient
        column = (out if in_rows else out.permute(1, 0)).slice(0, dim, 1)
        columns[column] = index if filler is None else expression.where(places < x.numel, index, filler)
    plan.map(columns)


def _infer_indices(x: Spec, filler: Spec | None, count: int, in_rows: bool) -> Spec:
    return x.like((x.ndim, count) if in_rows else (count, x.ndim), dtypes.int64)


TRUE_PLACES = Op("true_places", "x", lambda x, count: x.like([count], dtypes.int64), _true_places, attrs="count")
NONZERO = Op(
    "nonzero", "x filler", _infer_indices, _true_indices, attrs="count in_rows", numbers="filler", optional="filler"
)


def _count(mask: Tensor) -> int:
    mode.current().interceptor.needs_values("the shape that a mask, nonzero or unique gives")
    return apply(SUM, (mask,), (tuple(range(mask._spec.ndim)), False)).item()


def true_places(mask: Tensor) -> Tensor:
    """Where a mask holds, as row-major places."""
    return apply(TRUE_PLACES, (mask,), (_count(mask),))


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
@takes_out
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The indices of the elements that are not zero: a row for each, or with `as_tuple` a vector for each dimension."""
    mask = input if require_tensor("nonzero", input).dtype is dtypes.bool_ else input.to(dtypes.bool_)
    if as_tuple and mask.ndim < 2:
        return (true_places(mask),)
    indices = apply(NONZERO, (mask, None), (_count(mask), bool(as_tuple)))
    return tuple(indices.unbind()) if as_tuple else indices


def argwhere(input: Tensor) -> Tensor:
    """A row of indices for each element that is not zero."""
    require_tensor("argwhere", input)
    return nonzero(input)


def _with_mask(op: str, input: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    require_tensor(op, input)
    if require_tensor(op, mask, "mask").dtype is not dtypes.bool_:
        raise RuntimeError(f"{op}: the mask must be bool, not {mask.dtype.name}")
    return broadcast_together(op, (input, mask))


@takes_out
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements at which the mask holds. The two are broadcast."""
    input, mask = _with_mask("masked_select", input, mask)
    places = true_places(mask)
    # To find a place in a strided input takes divisions, which for many places cost more than a copy.
    return apply(TAKE, (input.contiguous() if 8 * places.numel() > input.numel() else input, places), (0, input.ndim))


def _turns(plan: Plan, out: Buffer, mask: Buffer, supply: int) -> None:
    """For each place at which the mask holds, at how many before it. Elsewhere 0. To need over `supply` is a fault."""
    if not out.numel:
        return
    out, mask = out.reshape(out.numel), plan.dense(mask).reshape(out.numel)
    plan.running_sums(out, mask, 0)
    check(plan, out.slice(0, out.numel - 1, 1), lambda count: count <= supply)
    plan.map({out: expression.where(mask & (out <= supply), out - 1, 0)})


def _too_short(value: int, mask: Spec, supply: int) -> Exception:
    return RuntimeError(f"masked_scatter: the mask picks more elements than the {supply} of the source")


TURNS = Op(
    "turns", "mask", lambda mask, supply: mask.like(dtype=dtypes.int64), _turns, attrs="supply", fault=_too_short
)
# For a mask each of whose elements stands for a row of this width.
ROW_TURNS = Op(
    "row_turns",
    "mask",
    lambda mask, *_: mask.like(dtype=dtypes.int64),
    lambda plan, out, mask, supply, width: _turns(plan, out, mask, supply // width),
    attrs="supply width",
    fault=lambda value, mask, supply, width: _too_short(value, mask, supply),
)
# Only in Graphs of 0.1.0 can this fault. They give it a source that starts with one more element.
TAKE_IN_TURN = taking("masked_scatter", lambda value, padded, *_: _too_short(value, padded, padded.numel - 1))


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`input`, with the elements of `source` put one after another wherever the mask holds."""
    input, mask = _with_mask("masked_scatter", input, mask)
    if require_tensor("masked_scatter", source, "source").dtype is not input.dtype:
        raise RuntimeError(f"masked_scatter: input is {input.dtype.name}, but source is {source.dtype.name}")
    supply, listed = source._spec.numel, source.flatten()
    if (
        mask._spec.strides[-1:] == (0,) and 1 < (width := mask.shape[-1]) <= supply
    ):  # as for an image's tokens in a text
        turns = apply(ROW_TURNS, (mask[..., 0],), (supply, width))
        listed = listed[: supply - supply % width].view(-1, width)
    else:
        turns = apply(TURNS, (mask,), (supply,))
        listed = listed if supply else cat([listed, source.new_zeros(1)])  # for the places that take nothing
    return where(mask, apply(TAKE_IN_TURN, (listed, turns), (0, 1)), input)


def masked_scatter_(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return input.copy_(masked_scatter(input, mask, source))
