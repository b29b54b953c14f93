"""Losses that ask one score or distance to lead another by a margin."""

import math
from collections.abc import Callable
from functools import partial

from minitensor.base import dtypes
from minitensor.base.op import Op
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floating
from minitensor.ops.math.arithmetic import minimum
from minitensor.ops.math.comparison import where
from minitensor.ops.math.norms import pairwise_distance
from minitensor.ops.nn.elementwise_losses import MARGIN_RANKING
from minitensor.ops.nn.loss import loss_operands, reduced
from minitensor.ops.tensor.indexing import out_of_bounds, require_indices
from minitensor_kernels import expression
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan
from minitensor_kernels.scanning import each

Distance = Callable[[Tensor, Tensor], Tensor]


def _check_ranks(op: str, *tensors: Tensor) -> None:
    if len({x.ndim for x in tensors}) > 1:
        shapes = ", ".join(str(list(x.shape)) for x in tensors)
        raise RuntimeError(f"{op}: shapes {shapes} must have the same number of dimensions")


def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """How far `input1` is from leading `input2` by `margin`, or for a target of -1 from trailing it."""
    result = MARGIN_RANKING(reduction, input1, input2, target, float(margin))
    _check_ranks("margin_ranking_loss", input1, input2, target)
    return result


def hinge_embedding_loss(input: Tensor, target: Tensor, margin: float = 1.0, *, reduction: str = "mean") -> Tensor:
    """For a target of 1 the input, a distance, and for -1 how far it falls short of `margin`."""
    kind, (input, target) = loss_operands("hinge_embedding_loss", input=input, target=target)
    losses = where(target != 1, (margin - input).clamp(min=0), 0) + where(target != -1, input, 0)
    return reduced("hinge_embedding_loss", losses, reduction).to(kind)


def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """For a target of 1, one less the cosine of two rows, and for -1 how far it exceeds `margin`."""
    op = "cosine_embedding_loss"
    kind, (first, second) = loss_operands(op, floating, input1=input1, input2=input2)
    if require_tensor(op, target, "target").ndim > 1 or not first.ndim == second.ndim == target.ndim + 1:
        shapes = ", ".join(str(list(x.shape)) for x in (first, second, target))
        raise RuntimeError(f"{op}: expected shapes [N, D], [N, D], [N], or those without N, got {shapes}")
    squares = [(x * x).sum(-1) + 1e-12 for x in (first, second)]
    cosine = (first * second).sum(-1) / (squares[0] * squares[1]).sqrt()
    losses = where(target == 1, 1 - cosine, where(target == -1, (cosine - margin).clamp(min=0), 0))
    return reduced(op, losses, reduction).to(kind)


def _triplets(
    op: str,
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    distance: Distance,
    margin: float,
    swap: bool,
    reduction: str,
) -> Tensor:
    _check_ranks(op, anchor, positive, negative)
    if not margin > 0:
        raise ValueError(f"{op}: margin must be positive, got {margin}")
    far = distance(anchor, negative)
    if swap:
        far = minimum(far, distance(positive, negative))
    return reduced(op, (margin + distance(anchor, positive) - far).clamp(min=0), reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """How far the positive is from being nearer to the anchor than the negative is, by `margin`.

    With `swap`, the negative's distance from the positive counts instead if it is smaller.
    """
    op = "triplet_margin_loss"
    kind, (anchor, positive, negative) = loss_operands(
        op, floating, anchor=anchor, positive=positive, negative=negative
    )
    distance = partial(pairwise_distance, p=p, eps=eps)
    return _triplets(op, anchor, positive, negative, distance, margin, swap, reduction).to(kind.to_real())


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Distance | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_loss` with a distance of your own."""
    op, distance = "triplet_margin_with_distance_loss", distance_function or pairwise_distance
    return _triplets(op, anchor, positive, negative, distance, margin, swap, reduction)


def _as_rows(op: str, input: Tensor, target: Tensor) -> tuple[dtypes.dtype, Tensor]:
    """The dtype of the loss, and the scores as [N, C]."""
    kind, (x,) = loss_operands(op, input=input)
    if x.ndim > 2 or x.shape[-1:] == (0,):
        raise RuntimeError(f"{op}: expected scores of shape [N, C] or [C], got {list(x.shape)}")
    require_indices(require_tensor(op, target, "target"), f"{op}: ")
    return kind, x if x.ndim == 2 else x.reshape(1, -1)


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """Over the classes, the mean of how far the label is from leading each by `margin`, to the power `p`."""
    op = "multi_margin_loss"
    kind, x = _as_rows(op, input, target)
    if p not in (1, 2):
        raise ValueError(f"{op}: p must be 1 or 2, not {p}")
    if target.ndim > 1 or target.numel() != len(x):
        raise RuntimeError(f"{op}: scores of shape {list(input.shape)} do not fit labels of shape {list(target.shape)}")
    if weight is not None and require_tensor(op, weight, "weight").shape != x.shape[1:]:
        raise RuntimeError(f"{op}: {x.shape[1]} classes need a weight each, got shape {list(weight.shape)}")
    labels = target.reshape(len(x), 1)
    losses = (margin - x.gather(1, labels) + x).relu().scatter(1, labels, 0).pow(p).mean(1)
    losses = losses if weight is None else losses * weight[labels[:, 0]]
    return reduced(op, losses.view(target.shape), reduction).to(kind)


def _several_margins(plan: Plan, out: Buffer, slopes: Buffer, x: Buffer, target: Buffer) -> None:
    """With the rivals sorted, best first, those within a label's margin are a leading run. So no pairs are formed."""
    if not out.numel:
        return
    shape, classes = x.shape, x.shape[1]
    ends, times, order, runs, beaten = (plan.temporary("int64", shape) for _ in range(5))
    plan.running_sums(ends, target.eq(-1), 1)
    labels, is_listed = (plan.compute(expression.where(ends.eq(0), y, 0).to("int64"), shape) for y in (target, 1))
    plan.map({times: 0})
    plan.scatter(times, is_listed, labels, 1, "add")  # how often each class is a label
    ranked = plan.temporary(x.dtype, shape)
    plan.rank(order, plan.compute(expression.where(times > 0, math.inf, -x), shape), 1, False, values=ranked)
    plan.search(runs, ranked, plan.compute(1 - x, shape), False)

    stops = plan.temporary("int64", (shape[0], classes + 1))  # how many labels have a run of each length
    plan.map({stops: 0})
    plan.scatter(stops, times, runs, 1, "add")
    plan.scan([stops.slice(1, 1, classes)], each("add"), lambda total: {ends: total}, 1, reverse=True)
    plan.scatter(beaten, ends, order, 1, "set_unordered")  # in how many labels' runs each class is
    wide = plan.accumulator(x.dtype)
    pulls, pushes = (times * runs).to(wide), beaten.to(wide)
    plan.map({slopes: (pushes - pulls) / classes})
    terms = expression.where(pulls > 0, pulls * (1 - x.to(wide)), expression.where(pushes > 0, pushes * x.to(wide), 0))
    plan.reduce_and_map("add", [terms], [1], lambda total: {out.unsqueeze(1): total / classes})


SEVERAL_MARGINS = Op(
    "multilabel_margin_loss",
    "x target",
    lambda x, target: (x.like(x.shape[:1]), x.like()),
    _several_margins,
    {"x": lambda g, slopes: g.unsqueeze(1) * slopes},
    outputs="out slopes",
    fault=lambda label, x, _: out_of_bounds("multilabel_margin_loss", label, 1, x.shape[1]),
)


def multilabel_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`multi_margin_loss` summed over several labels, against the other classes. A row's labels end at its first -1."""
    op = "multilabel_margin_loss"
    kind, x = _as_rows(op, input, target)
    if target.shape != input.shape and not (target.numel() == input.numel() == 1):
        raise RuntimeError(f"{op}: the target has shape {list(target.shape)}, but the input {list(input.shape)}")
    losses = apply(SEVERAL_MARGINS, (x, target if target._spec.ndim == 2 else target.reshape(x.shape)))[0]
    return reduced(op, losses if input._spec.ndim == 2 else losses.view(()), reduction).to(kind)
