"""Distinct values, their counts, and places in sorted sequences."""

from numbers import Real
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec, dimension, result_dtype
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.pointwise import Operand, as_number
from minitensor.ops.math.comparison import eq
from minitensor_kernels.expression import Buffer, Expr, call, number, position
from minitensor_kernels.plan import Plan

_FEW = 8  # values with which it is quicker to compare than to search among


def _openings(plan: Plan, rows: Buffer) -> Buffer:
    """Whether each row differs from the one before it."""
    count, opens = rows.shape[0], plan.temporary("bool", [rows.shape[0], 1])
    if count:
        plan.map({opens.slice(0, 0, 1): True})
        rows = rows if len(rows.shape) == 2 else rows.unsqueeze(1)
        differs = rows.slice(0, 1, count - 1).ne(rows.slice(0, 0, count - 1))
        plan.map(
            {opens.slice(0, 1, count - 1): differs if rows.shape[1] == 1 else plan.reduce("maximum", [differs], [1])[0]}
        )
    return opens.reshape(count)


def _count_runs(plan: Plan, out: Buffer, rows: Buffer) -> None:
    plan.map({out: plan.reduce("add", [_openings(plan, rows).to("int64")], [0])[0].reshape()})


def _infer_runs(rows: Spec, order: Spec | None, count: int, with_inverse: bool, with_counts: bool) -> tuple[Spec, ...]:
    lengths = rows.shape[0] * with_inverse, count * with_counts
    return rows.like((count, *rows.shape[1:])), *(rows.like([length], dtypes.int64) for length in lengths)


def _runs(
    plan: Plan,
    firsts: Buffer,
    inverse: Buffer,
    counts: Buffer,
    rows: Buffer,
    order: Buffer | None,
    count: int,
    *_: bool,
) -> None:
    """The first row and the length of each run of equals, and for each place that `order` took a row from, its run."""
    if not count:
        return
    opens, starts = _openings(plan, rows), plan.temporary("int64", [count + 1])
    plan.true_places(starts, opens)  # which ends with the number of rows
    plan.gather(firsts, rows, starts.restride(firsts.shape, (1, 0)[: len(rows.shape)]), 0)
    if counts.numel:
        plan.map({counts: starts.slice(0, 1, count) - starts.slice(0, 0, count)})
    if inverse.numel:
        numbers = plan.temporary("int64", inverse.shape) if order else inverse
        plan.running_sums(numbers, opens & (position(opens.shape) > 0), 0)
        if order:
            plan.scatter(inverse, numbers, order, 0, "set_unordered")


COUNT_RUNS = Op("count_runs", "rows", lambda rows: rows.like((), dtypes.int64), _count_runs)
RUNS = Op(
    "runs",
    "rows order",
    _infer_runs,
    _runs,
    attrs="count with_inverse with_counts",
    outputs="firsts inverse counts",
    optional="order",
)


def _distinct(op: str, input: Tensor, dim: int | None, sorts: bool, with_inverse: bool, with_counts: bool) -> Any:
    ndim, order = require_tensor(op, input).ndim, None
    if dim is not None and not ndim:
        raise IndexError(f"{op}: a 0-dim tensor has no dimension {dim}")
    mode.current().interceptor.needs_values("the shape that a mask, nonzero or unique gives")
    source = input.detach() if input.requires_grad else input
    if dim is None:
        rows, order = source.flatten().sort() if sorts else (source.flatten(), None)
    else:
        source = source.movedim(dimension(op, dim, ndim), 0)
        rows = source.unsqueeze(-1).flatten(1)
        for column in reversed(rows.unbind(1)) if sorts else ():  # each sort is stable, so the first column counts most
            order = column.argsort() if order is None else order[column[order].argsort()]
        rows = rows if order is None else rows[order]
    count = apply(COUNT_RUNS, (rows,)).item()
    firsts, inverse, counts = apply(RUNS, (rows, order), (count, bool(with_inverse), bool(with_counts)))
    results = [firsts if dim is None else firsts.view(count, *source.shape[1:]).movedim(0, dim).contiguous()]
    if with_inverse:
        results.append(inverse.view(input.shape) if dim is None else inverse)
    if with_counts:
        results.append(counts)
    return tuple(results) if len(results) > 1 else results[0]


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, always sorted and without a gradient.

    On request, a tuple that adds where each of the input's went, and how often each occurs.
    """
    return _distinct("unique", input, dim, True, return_inverse, return_counts)


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """Like `unique`, but it keeps the order, and merges only neighbours."""
    return _distinct("unique_consecutive", input, dim, False, return_inverse, return_counts)


def _infer_search(sequence: Spec, values: Spec, right: bool, dtype: dtypes.dtype) -> Spec:
    if not sequence.ndim or (sequence.ndim > 1 and sequence.shape[:-1] != values.shape[:-1]):
        raise RuntimeError(f"cannot look for shape {list(values.shape)} in sequences of shape {list(sequence.shape)}")
    return sequence.like(values.shape, dtype)


def _search(plan: Plan, out: Buffer, sequence: Buffer, values: Expr, right: bool, dtype: dtypes.dtype) -> None:
    plan.search(
        out, sequence, values if isinstance(values, Buffer) else plan.compute(values.to(sequence.dtype), ()), right
    )


SEARCHSORTED = Op("searchsorted", "sequence values", _infer_search, _search, attrs="right dtype", numbers="values")


@takes_out
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in the sorted last dimension: before its equals, or with `right` after them."""
    spec = require_tensor("searchsorted", sorted_sequence, "sorted_sequence")
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"searchsorted: side must be 'left' or 'right' and agree with right={right}, not {side!r}")
    sequence = sorted_sequence
    if sorter is not None:
        if require_tensor("searchsorted", sorter, "sorter").shape != spec.shape:
            raise RuntimeError(f"searchsorted: a sorter of shape {list(sorter.shape)} does not fit {list(spec.shape)}")
        sequence = sequence.gather(-1, sorter)
    if isinstance(input, Tensor):
        if input.dtype is not spec.dtype:
            kind = result_dtype(spec, input._spec)
            sequence, input = sequence.to(kind), input.to(kind)
    else:
        input = as_number("searchsorted", input)
        if not spec.dtype.is_floating_point:
            sequence = sequence.long() if isinstance(input, int) else sequence.float()
    attrs = bool(right or side == "right"), dtypes.int32 if out_int32 else dtypes.int64
    return apply(SEARCHSORTED, (sequence, input), attrs)


@takes_out
def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """For each value, how many of the sorted boundaries are less than it, or with `right` no greater."""
    if not isinstance(input, Tensor | Real):
        raise TypeError(f"bucketize: input must be a tensor or a number, not {type(input).__name__}")
    values = input if isinstance(input, Tensor) else as_number("bucketize", input)
    if require_tensor("bucketize", boundaries, "boundaries").ndim != 1:
        raise RuntimeError(f"bucketize: the boundaries must be a vector, not of shape {list(boundaries.shape)}")
    return searchsorted(boundaries, values, out_int32=out_int32, right=right)


def _is_among(plan: Plan, out: Buffer, x: Buffer, known: Buffer, invert: bool) -> None:
    known = plan.dense(known).reshape(known.numel)
    found: Expr = number(0).to("bool")
    if known.numel > _FEW:
        ranked, places = plan.temporary(known.dtype, known.shape), plan.temporary("int64", [x.numel])
        plan.rank(plan.temporary("int64", known.shape), known, 0, False, values=ranked)
        plan.search(places, ranked.slice(0, 0, known.numel - 1), x, False)  # so that every place has an element
        plan.gather(nearest := plan.temporary(known.dtype, places.shape), ranked, places, 0)
        found = nearest.reshape(*x.shape).eq(x)
    elif known.numel:
        for place in range(_FEW):  # the last is repeated, so that one kernel serves any number
            found = found | x.eq(known.slice(0, min(place, known.numel - 1), 1).reshape())
    plan.map({out: call("bitwise_not", found) if invert else found})


ISIN = Op("isin", "x known", lambda x, *_: x.like(x.shape, dtypes.bool_), _is_among, attrs="invert")


@takes_out
def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each of `elements` is among `test_elements`, or with `invert` is not. One of the two may be a number."""
    if any(isinstance(x, Tensor) and x._spec.dtype.is_complex for x in (elements, test_elements)):
        raise RuntimeError("isin: not defined for complex numbers")
    if not isinstance(test_elements, Tensor):
        require_tensor("isin", elements, "elements")
        found = eq(elements, as_number("isin", test_elements))
    elif not isinstance(elements, Tensor):
        found = eq(test_elements, as_number("isin", elements)).any()
    else:
        kind = result_dtype(elements._spec, test_elements._spec)
        return apply(ISIN, (elements.to(kind), test_elements.to(kind)), (bool(invert),))
    return ~found if invert else found
