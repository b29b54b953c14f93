"""From labels to vectors."""

from collections.abc import Sequence

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import widen
from minitensor.ops.math.comparison import where
from minitensor.ops.tensor.lookup import INDEX_PUT_, check_range, infer_take, take_slices
from minitensor_kernels.expression import Buffer, position
from minitensor_kernels.plan import Plan


def _weight_grad(g: Tensor, index: Tensor, specs: Sequence[Spec], padding: int | None, by_frequency: bool) -> Tensor:
    shape, terms = specs[0].shape, g
    if by_frequency:
        counts = apply(INDEX_PUT_, (g.new_zeros(shape[0], dtype=dtypes.int64), index, 1), (0, 1, "add"))
        terms = widen(g) / counts[index[..., None]]
    grad = apply(INDEX_PUT_, (terms.new_zeros(shape), index, terms), (0, 1, "add"))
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
    padding = padding_row("embedding", padding_idx, len(weight))
    if max_norm is not None:
        _limit_norms(weight.detach(), input, max_norm, norm_type)
    return apply(EMBEDDING, (weight, input), (padding, bool(scale_grad_by_freq)))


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
