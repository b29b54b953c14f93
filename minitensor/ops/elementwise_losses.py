"""Losses for regression, for yes-or-no targets and for embeddings. They treat precision as those of `loss` do."""

import math
import warnings

from minitensor.base import dtypes
from minitensor.base.spec import broadcast
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.arithmetic import minimum
from minitensor.ops.comparison import where
from minitensor.ops.distances import pairwise_distance
from minitensor.ops.loss import errors_of, loss_operands, reduced, weighted_by_element
from minitensor.ops.pointwise import pointwise
from minitensor.ops.smooth_activations import logsigmoid
from minitensor.ops.weighting import weighted
from minitensor_kernels.expression import Expr, call


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The absolute error. With a `weight` for each element, the mean is a weighted one."""
    kind, errors, weight = errors_of("l1_loss", input, target, weight)
    return weighted_by_element("l1_loss", errors.abs(), weight, reduction).to(kind)


def _huber(errors: Tensor, delta: float) -> Tensor:
    near = errors.clamp(-delta, delta)
    return near * (errors - 0.5 * near)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The absolute error, rounded off to a parabola within `beta` of 0."""
    kind, errors, _ = errors_of("smooth_l1_loss", input, target)
    if not beta >= 0:
        raise RuntimeError(f"smooth_l1_loss: beta must not be negative, got {beta}")
    return reduced("smooth_l1_loss", _huber(errors, beta) / beta if beta else errors.abs(), reduction).to(kind)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared error within `delta` of 0, and a straight line beyond."""
    kind, errors, weight = errors_of("huber_loss", input, target, weight)
    if not delta > 0:
        raise RuntimeError(f"huber_loss: delta must be positive, got {delta}")
    return _scaled("huber_loss", _huber(errors, delta), weight, reduction).to(kind)


def _scaled(op: str, losses: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    return reduced(op, losses if weight is None else losses * weight, reduction)


_LEAST_LOG = -100  # keeps the loss of a sure but wrong answer finite


def _binary_entropy(p: Expr, target: Expr) -> Expr:
    yes, no = call("maximum", call("log", p), _LEAST_LOG), call("maximum", call("log1p", -p), _LEAST_LOG)
    is_valid = (p >= 0) & (p <= 1) & (target >= 0) & (target <= 1)
    one = call("trunc_divide", 1, is_valid.to("int32"))  # an integer division by zero is how a `map` reports a fault
    return ((target - 1) * no - target * yes) * one.to(p.dtype)


BINARY_CROSS_ENTROPY = pointwise(
    "binary_cross_entropy",
    "p target",
    {
        "p": lambda g, p, target: g * (p - target) / (p * (1 - p)).clamp(min=1e-12),
        "target": lambda g, p: g * ((1 - p).log().clamp(min=_LEAST_LOG) - p.log().clamp(min=_LEAST_LOG)),
    },
    formula=_binary_entropy,
    fault=lambda *_: RuntimeError("binary_cross_entropy: every input and target must be between 0 and 1"),
)


def _check_binary(op: str, input: Tensor, target: Tensor, *weights: Tensor | None) -> None:
    if input.shape != target.shape:
        raise ValueError(f"{op}: the target has shape {list(target.shape)}, but the input {list(input.shape)}")
    for weight in weights:
        if weight is not None and broadcast(input._spec, weight._spec) != input.shape:
            raise RuntimeError(f"{op}: a weight of shape {list(weight.shape)} does not fit into {list(input.shape)}")


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of probabilities against targets from 0 to 1. No logarithm counts as less than -100."""
    op = "binary_cross_entropy"
    kind, (input, target, weight) = loss_operands(op, input=input, target=target, weight=weight)
    _check_binary(op, input, target, weight)
    return _scaled(op, apply(BINARY_CROSS_ENTROPY, (input.to(dtypes.widened(kind)), target)), weight, reduction).to(
        kind
    )


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of the sigmoid of the input. `pos_weight` scales the terms of positive targets."""
    op = "binary_cross_entropy_with_logits"
    kind, (x, target, weight, boost) = loss_operands(
        op, input=input, target=target, weight=weight, pos_weight=pos_weight
    )
    _check_binary(op, x, target, weight, boost)
    losses = weighted(target - 1, logsigmoid(-x)) - weighted(target if boost is None else target * boost, logsigmoid(x))
    return _scaled(op, losses, weight, reduction).to(kind)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The Kullback-Leibler divergence, from log-probabilities. The reduction "batchmean" is its mean over a batch."""
    kind, (input, target) = loss_operands("kl_div", input=input, target=target)
    shares, logarithms = (target.exp(), target) if log_target else (target, where(target == 0, 1, target).log())
    losses = weighted(shares, logarithms - input)
    if reduction == "batchmean":
        return (losses.sum() / (len(input) if input.ndim else 1)).to(kind)
    if reduction == "mean":
        warnings.warn("kl_div: 'mean' also divides by the number of classes; 'batchmean' does not", stacklevel=2)
    return reduced("kl_div", losses, reduction).to(kind)


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of counts under Poisson rates. `full` adds Stirling's estimate of log(count!)."""
    kind, (input, target) = loss_operands("poisson_nll_loss", input=input, target=target)
    losses = input.exp() - weighted(target, input) if log_input else input - weighted(target, (input + eps).log())
    if full:
        count = target.to(losses.dtype).clamp(min=1)
        losses = losses + where(target > 1, count * count.log() - count + 0.5 * (math.tau * count).log(), 0)
    return reduced("poisson_nll_loss", losses, reduction).to(kind)


def soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The logistic loss, for targets of 1 and -1."""
    kind, (input, target) = loss_operands("soft_margin_loss", input=input, target=target)
    return reduced("soft_margin_loss", -logsigmoid(input * target), reduction).to(kind)


def _check_ranks(op: str, *tensors: Tensor) -> None:
    if len({x.ndim for x in tensors}) > 1:
        shapes = ", ".join(str(list(x.shape)) for x in tensors)
        raise RuntimeError(f"{op}: shapes {shapes} must have the same number of dimensions")


def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """How far `input1` is from leading `input2` by `margin`, or for a target of -1 from trailing it."""
    op = "margin_ranking_loss"
    kind, (first, second, target) = loss_operands(op, input1=input1, input2=input2, target=target)
    _check_ranks(op, first, second, target)
    return reduced(op, (margin - target * (first - second)).clamp(min=0), reduction).to(kind)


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
    kind, (first, second) = loss_operands(op, input1=input1, input2=input2)
    if require_tensor(op, target, "target").ndim > 1 or not first.ndim == second.ndim == target.ndim + 1:
        shapes = ", ".join(str(list(x.shape)) for x in (first, second, target))
        raise RuntimeError(f"{op}: expected shapes [N, D], [N, D], [N], or those without N, got {shapes}")
    squares = [(x * x).sum(-1) + 1e-12 for x in (first, second)]
    cosine = (first * second).sum(-1) / (squares[0] * squares[1]).sqrt()
    losses = where(target == 1, 1 - cosine, where(target == -1, (cosine - margin).clamp(min=0), 0))
    return reduced(op, losses, reduction).to(kind)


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
    kind, (anchor, positive, negative) = loss_operands(op, anchor=anchor, positive=positive, negative=negative)
    _check_ranks(op, anchor, positive, negative)
    if not margin > 0:
        raise ValueError(f"{op}: margin must be positive, got {margin}")
    far = pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = minimum(far, pairwise_distance(positive, negative, p, eps))
    return reduced(op, (margin + pairwise_distance(anchor, positive, p, eps) - far).clamp(min=0), reduction).to(kind)
