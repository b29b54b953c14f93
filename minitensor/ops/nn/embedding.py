"""From labels to vectors."""

from collections.abc import Sequence

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.assertions import _check_tensor_all_with
from minitensor.ops.common.pointwise import floating_input, widen
from minitensor.ops.math.comparison import where
from minitensor.ops.selection.unique import searchsorted
from minitensor.ops.tensor.creation import arange
from minitensor.ops.tensor.indexing import require_indices
from minitensor.ops.tensor.joining import cat
from minitensor.ops.tensor.lookup import INDEX_ADD_, INDEX_PUT_, check_range, infer_take, take_slices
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
    if require_tensor("embedding", weight, "weight").ndim != 2:
        raise RuntimeError(f"embedding: the weight must be a matrix, not of shape {list(weight.shape)}")
    if sparse:
        raise NotImplementedError("embedding: sparse=True is not supported; gradients are always dense")
    padding = None if padding_idx is None else padding_row("embedding", padding_idx, len(weight))
    if max_norm is not None:
        _limit_norms(weight.detach(), input, max_norm, norm_type)
    return apply(EMBEDDING, (weight, input), (padding, bool(scale_grad_by_freq)))


def _bags_of(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> tuple[Tensor, int]:
    """The bag of each index, and how many bags there are. An index that is in none gets that number."""
    op, places = "embedding_bag", arange(input.numel(), device=input.device)
    if input.ndim == 2 and offsets is None:
        return places // max(input.shape[1], 1), len(input)
    if input.ndim != 1 or offsets is None or require_tensor(op, offsets, "offsets").ndim != 1:
        raise ValueError(
            f"{op}: expected a matrix of indices with no offsets, or a vector of each; got shape {list(input.shape)}"
        )
    require_indices(offsets._spec, f"{op}: ")
    if len(offsets) < include_last_offset:
        raise RuntimeError(f"{op}: include_last_offset needs at least one offset")
    _check_tensor_all_with(
        RuntimeError,
        (offsets[:1] == 0).all() & (offsets[:-1] <= offsets[1:]).all() & (offsets <= len(input)).all(),
        lambda: f"{op}: offsets must rise from 0 to at most {len(input)}, got {offsets.tolist()}",
    )
    return searchsorted(offsets[1:].long(), places, right=True), len(offsets) - include_last_offset


def _first_maxima(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """For each bag and column, the first row with the greatest value. An empty bag gets the number of rows."""
    bags, shape = bags[:, None].expand(rows.shape), (count, rows.shape[1])
    peaks = rows.new_zeros(shape).scatter_reduce(0, bags, rows, "amax", include_self=False)
    places = where(rows < peaks.gather(0, bags), len(rows), arange(len(rows), device=rows.device)[:, None])
    return places.new_full(shape, len(rows)).scatter_reduce(0, bags, places, "amin")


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
    (bags, count), index = _bags_of(input, offsets, include_last_offset), input.flatten()
    rows = widen(embedding(index, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse))
    if padding_idx is not None:
        bags = where(index == padding_idx % len(weight), count, bags)
    if mode == "max":
        places = _first_maxima(rows.detach(), bags, count + 1)[:count]
        return cat([rows, rows.new_zeros(1, rows.shape[1])]).gather(0, places).to(weight.dtype)
    rows = rows if shares is None else rows * shares.reshape(-1, 1).to(rows.dtype)
    totals = rows.new_zeros(count + 1, rows.shape[1]).index_add_(0, bags, rows)
    if mode == "mean":
        totals = totals / bags.new_zeros(count + 1).index_add_(0, bags, bags.new_ones(len(bags))).clamp(min=1)[:, None]
    return totals[:count].to(weight.dtype, copy=True)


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
