"""From labels to vectors."""

import math
from collections.abc import Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floating_input, widen
from minitensor.ops.math.comparison import where
from minitensor.ops.nn.padding import pad
from minitensor.ops.selection.unique import searchsorted
from minitensor.ops.tensor.creation import ARANGE, arange
from minitensor.ops.tensor.indexing import require_indices
from minitensor.ops.tensor.lookup import INDEX_ADD_, INDEX_PUT_, check_range, infer_take, take_slices
from minitensor_kernels import expression
from minitensor_kernels.bags import Bags
from minitensor_kernels.expression import Buffer, position
from minitensor_kernels.plan import Plan


def _weight_grad(g: Tensor, index: Tensor, specs: Sequence[Spec], padding: int | None, by_frequency: bool) -> Tensor:
    shape, terms = specs[0].shape, g
    if by_frequency:
        counts = apply(INDEX_ADD_, (g.new_zeros(shape[0], dtype=dtypes.int64), index, 1), (0, 1, "add"))
        terms = widen(g) / counts[index[..., None]]
    grad = apply(INDEX_ADD_, (terms.new_zeros(shape), index, terms), (0, 1, "add"))
    if padding is not None:
        grad[padding] = 0
    return grad


def _bad_row(value: int, weight: Spec, *rest: object) -> Exception:
    return IndexError(f"embedding: index {value} is out of bounds for {weight.shape[0]} embeddings")


EMBEDDING = Op(
    "embedding",
    "weight index",
    lambda weight, index, *attrs: infer_take(weight, index, 0, 1),
    lambda plan, out, weight, index, *attrs: take_slices(plan, out, weight, index, 0, 1),
    {"weight": _weight_grad},
    attrs="padding by_frequency",
    fault=_bad_row,
    cost=lambda outputs, *rest: 2 * outputs[0].numel,
)


def padding_row(op: str, padding_idx: int | None, rows: int) -> int | None:
    """`padding_idx`, counted from the front."""
    if padding_idx is not None and not -rows <= integer(op, "padding_idx", padding_idx) < rows:
        raise ValueError(f"{op}: padding_idx {padding_idx} is out of bounds for {rows} embeddings")
    return None if padding_idx is None else int(padding_idx) % rows


def _limit_norms(weight: Tensor, index: Tensor, limit: float, power: float) -> None:
    if not power > 0:
        raise ValueError(f"embedding: norm_type must be positive, not {power}")
    rows = widen(apply(EMBEDDING, (weight, index), (None, False)))
    sizes = rows.abs()
    norms = sizes.amax(-1, True) if power == float("inf") else sizes.pow(power).sum(-1, True).pow(1 / power)
    shrunk = where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    apply(INDEX_PUT_, (weight, index, shrunk.to(weight.dtype)), (0, 1, "set"))


def _check_table(op: str, weight: Tensor, sparse: bool) -> None:
    if require_tensor(op, weight, "weight").ndim != 2:
        raise RuntimeError(f"{op}: the weight must be a matrix, not of shape {list(weight.shape)}")
    if sparse:
        raise NotImplementedError(f"{op}: sparse=True is not supported; gradients are always dense")


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The row of `weight` for each index. Row `padding_idx` gets no gradient.

    With `max_norm`, the rows that are read are first shrunk to that norm, in place.
    """
    require_tensor("embedding", input)
    _check_table("embedding", weight, sparse)
    padding = None if padding_idx is None else padding_row("embedding", padding_idx, len(weight))
    if max_norm is not None:
        _limit_norms(weight.detach(), input, max_norm, norm_type)
    return apply(EMBEDDING, (weight, input), (padding, bool(scale_grad_by_freq)))


def _infer_bounds(offsets: Spec, length: int, include_last: bool) -> Spec:
    return offsets.like((offsets.numel + (not include_last),), dtypes.int64)


def _bounds(plan: Plan, out: Buffer, offsets: Buffer, length: int, include_last: bool) -> None:
    count = offsets.numel
    plan.map({out: length})
    if count:
        plan.map({out.slice(0, 0, count): offsets})
        check_range(plan, out.slice(0, 0, 1), 1)
        starts, ends = out.slice(0, 0, count - 1), out.slice(0, 1, count - 1)
        check_range(plan, plan.compute(expression.where(starts <= ends, ends, -1), ends.shape), length + 1)


def _bad_offset(value: int, offsets: Spec, length: int, include_last: bool) -> Exception:
    found = "some fall" if value == -1 else f"one is {value}"
    return RuntimeError(f"embedding_bag: offsets must rise from 0 to at most {length}, but {found}")


# Where each bag starts, and where the last one ends.
BAG_BOUNDS = Op(
    "bag_bounds",
    "offsets",
    _infer_bounds,
    _bounds,
    attrs="length include_last",
    fault=_bad_offset,
)


def _bounds_of(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    op = "embedding_bag"
    if input.ndim == 2 and offsets is None:
        return apply(ARANGE, (0, input.shape[1]), (input._spec.like((len(input) + 1,), dtypes.int64),))
    if input.ndim != 1 or offsets is None or require_tensor(op, offsets, "offsets").ndim != 1:
        raise ValueError(
            f"{op}: expected a matrix of indices with no offsets, or a vector of each; got shape {list(input.shape)}"
        )
    require_indices(offsets._spec, f"{op}: ")
    if len(offsets) < include_last_offset:
        raise RuntimeError(f"{op}: include_last_offset needs at least one offset")
    return apply(BAG_BOUNDS, (offsets,), (len(input), bool(include_last_offset)))


def _bag_of_each(index: Tensor, bounds: Tensor, padding: int | None) -> Tensor:
    """An index that is in no bag gets the number of bags."""
    bags = searchsorted(bounds[1:], arange(len(index), device=index.device), right=True)
    return bags if padding is None else where(index == padding, len(bounds) - 1, bags)


def _infer_bags(weight: Spec, index: Spec, bounds: Spec, *rest: object) -> Spec:
    require_indices(index)
    return weight.like((bounds.numel - 1, weight.shape[1]))


def _sum_bags(
    plan: Plan, out: Buffer, weight: Buffer, index: Buffer, bounds: Buffer, shares: Buffer | None, *attrs: Any
) -> None:
    averages, padding, _ = attrs
    if out.numel:
        table = weight if weight.strides[1] == 1 else plan.dense(weight)
        shares = shares and plan.dense(shares)
        plan.sum_bags(Bags(out, table, plan.dense(index), plan.dense(bounds), shares, averages, padding))


def _shared_out(g: Tensor, index: Tensor, bounds: Tensor, averages: bool, padding: int | None) -> Tensor:
    """For each index, the gradient of its row."""
    bags, g = _bag_of_each(index, bounds, padding), pad(widen(g), (0, 0, 0, 1))
    if averages:
        g = g / apply(INDEX_ADD_, (bounds.new_zeros(len(bounds)), bags, 1), (0, 1, "add")).clamp(min=1)[:, None]
    return g.index_select(0, bags)


def _table_grad(
    g: Tensor,
    index: Tensor,
    bounds: Tensor,
    shares: Tensor | None,
    specs: Sequence[Spec],
    averages: bool,
    padding: int | None,
    by_frequency: bool,
) -> Tensor:
    terms = _shared_out(g, index, bounds, averages, padding)
    return _weight_grad(terms if shares is None else terms * shares[:, None], index, specs, None, by_frequency)


def _shares_grad(g: Tensor, weight: Tensor, index: Tensor, bounds: Tensor, padding: int | None) -> Tensor:
    return (_shared_out(g, index, bounds, False, padding) * apply(EMBEDDING, (weight, index), (padding, False))).sum(1)


EMBEDDING_BAG = Op(
    "embedding_bag",
    "weight index bounds shares",
    _infer_bags,
    _sum_bags,
    {"weight": _table_grad, "shares": _shares_grad},
    attrs="averages padding by_frequency",
    optional="shares",
    fault=_bad_row,
    cost=lambda outputs, specs, *rest: outputs[0].shape[1] * (outputs[0].shape[0] + specs[1].numel),
)


def _first_maxima(plan: Plan, out: Buffer, rows: Buffer, bags: Buffer, count: int) -> None:
    (length, width), bags = rows.shape, bags.unsqueeze(1).expand(rows.shape)
    peaks, firsts = (plan.temporary(kind, (count + 1, width)) for kind in (rows.dtype, "int64"))  # the last is no bag's
    plan.map({peaks: -math.inf, firsts: length})
    plan.scatter(peaks, rows, bags, 0, "maximum")
    plan.gather(own := plan.temporary(rows.dtype, rows.shape), peaks, bags, 0)
    places = plan.compute(expression.where(rows < own, length, position(rows.shape, 0)), rows.shape)
    plan.scatter(firsts, places, bags, 0, "minimum")
    plan.map({out: firsts.slice(0, 0, count)})


# For each bag and column, the first row with the greatest value. An empty bag gets the number of rows.
FIRST_MAXIMA = Op(
    "first_maxima",
    "rows bags",
    lambda rows, bags, count: rows.like((count, rows.shape[1]), dtypes.int64),
    _first_maxima,
    attrs="count",
)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the rows of `weight` in each bag. An empty bag gives zeros.

    A bag is a row of a matrix of indices, or the run of a vector that starts at one of `offsets`. With
    `include_last_offset`, the last of those only ends a bag. `padding_idx` counts as absent.
    """
    op, shares = "embedding_bag", per_sample_weights
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"{op}: mode must be 'sum', 'mean' or 'max', not {mode!r}")
    require_tensor(op, input)
    floating_input(op, weight, "weight")
    if shares is not None and mode != "sum":
        raise NotImplementedError(f"{op}: per_sample_weights needs mode='sum', not {mode!r}")
    if shares is not None and require_tensor(op, shares, "per_sample_weights").shape != input.shape:
        raise ValueError(f"{op}: per_sample_weights has shape {list(shares.shape)}, but the input {list(input.shape)}")
    _check_table(op, weight, sparse)
    bounds, index = _bounds_of(input, offsets, include_last_offset), input.flatten()
    padding = padding_row(op, padding_idx, len(weight))
    if mode == "max":
        rows, count = widen(embedding(index, weight, padding, max_norm, norm_type, scale_grad_by_freq)), len(bounds) - 1
        places = apply(FIRST_MAXIMA, (rows, _bag_of_each(index, bounds, padding)), (count,))
        return pad(rows, (0, 0, 0, 1)).gather(0, places).to(weight.dtype)
    if max_norm is not None:
        _limit_norms(weight.detach(), index, max_norm, norm_type)
    shares = None if shares is None else shares.flatten().to(dtypes.widened(weight.dtype))
    return apply(EMBEDDING_BAG, (weight, index, bounds, shares), (mode == "mean", padding, bool(scale_grad_by_freq)))


def _one_hot(plan: Plan, out: Buffer, labels: Buffer, classes: int) -> None:
    check_range(plan, labels, classes)
    last = len(labels.shape)
    plan.map({out: labels.unsqueeze(last).eq(position(out.shape, last))})


ONE_HOT = Op(
    "one_hot",
    "labels",
    lambda labels, classes: labels.like((*labels.shape, classes)),
    _one_hot,
    attrs="classes",
    fault=lambda value, _, classes: RuntimeError(f"one_hot: label {value} is out of bounds for {classes} classes"),
)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Adds a last dimension with a 1 at each label. By default it is just long enough for the greatest."""
    if require_tensor("one_hot", tensor).dtype not in (dtypes.int64, dtypes.int32):
        raise RuntimeError(f"one_hot: labels must be int64 or int32, not {tensor.dtype.name}")
    classes = integer("one_hot", "num_classes", num_classes)
    if not tensor.numel() and classes < 1:
        raise RuntimeError("one_hot: an empty tensor needs a positive num_classes")
    if classes == -1:
        mode.current().interceptor.needs_values("the shape that one_hot gives with no num_classes")
        classes = max(int(tensor.amax()) + 1, 0)
    return apply(ONE_HOT, (tensor.long(),), (classes,))
