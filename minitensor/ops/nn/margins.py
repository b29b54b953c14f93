"""Losses that ask one score or distance to lead another by a margin."""

import math
from collections.abc import Callable
from functools import partial

from minitensor.base import dtypes
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floating
from minitensor.ops.math.arithmetic import minimum
from minitensor.ops.math.comparison import where
from minitensor.ops.math.norms import pairwise_distance
from minitensor.ops.nn.elementwise_losses import MARGIN_RANKING
from minitensor.ops.nn.loss import loss_operands, reduced
from minitensor.ops.selection.unique import searchsorted
from minitensor.ops.tensor.indexing import require_indices
from minitensor.ops.tensor.joining import cat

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


def multilabel_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`multi_margin_loss` summed over several labels, against the other classes. A row's labels end at its first -1."""
    op = "multilabel_margin_loss"
    kind, x = _as_rows(op, input, target)
    if target.shape != input.shape and not (target.numel() == input.numel() == 1):
        raise RuntimeError(f"{op}: the target has shape {list(target.shape)}, but the input {list(input.shape)}")
    is_listed = (target.reshape(x.shape) == -1).cumsum(1) == 0
    labels = where(is_listed, target.reshape(x.shape), 0)
    is_label = labels.new_zeros(x.shape).scatter_add(1, labels, is_listed.to(labels.dtype)) > 0
    # With the rivals sorted, best first, those within a label's margin are a leading run. So no pairs are formed.
    rivals, bars = where(is_label, math.inf, -x).sort(1).values, 1 - x.gather(1, labels)
    counts = searchsorted(rivals.detach(), bars.detach())
    totals = cat([x.new_zeros(len(x), 1), where(rivals == math.inf, 0, rivals).cumsum(1)], 1)
    losses = where(is_listed, counts * bars - totals.gather(1, counts), 0).mean(1)
    return reduced(op, losses.view(input.shape[:-1]), reduction).to(kind)
