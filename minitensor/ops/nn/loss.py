"""Losses. Half precision is computed as float32, and under autocast the result stays so."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, broadcast, integer, result_dtype
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.assertions import _check_tensor_all_with
from minitensor.ops.common.pointwise import floating, floats_only, widen
from minitensor.ops.math.comparison import where
from minitensor.ops.math.formulas import fusing
from minitensor.ops.math.weighting import weighted
from minitensor.ops.nn import elementwise_losses as terms
from minitensor.ops.nn.cross_entropy import CROSS_ENTROPY, NLL, OVER_LABELS, USABLE_LABELS, bad_label
from minitensor.ops.nn.elementwise_losses import attrs_for, check_reduction
from minitensor.ops.tensor.indexing import gathering
from minitensor.ops.tensor.lookup import TAKE
from minitensor_kernels.expression import Expr, call

PICK_LABEL = gathering("pick_label", bad_label)


def autocast_wide(*operands: Any) -> Sequence[Any]:
    if mode.current().autocast is None:
        return operands
    return [widen(x) if isinstance(x, Tensor) and mode.is_autocasting(x.device.type) else x for x in operands]


def _loss_dtype(x: Spec) -> dtypes.dtype:
    return dtypes.widened(x.dtype) if mode.is_autocasting(x.device.type) else x.dtype


def reduced(op: str, losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count
    check_reduction(op, reduction)
    return losses.sum() if reduction == "sum" else losses


@remembered
def _checked_class_dim(op: str, scores: Spec, target: Spec) -> int:
    if target.device is not scores.device:
        raise RuntimeError(
            f"{op}: the scores and the target are on {scores.device} and {target.device}; move one with .to()"
        )
    if not scores.ndim or not scores.dtype.is_floating_point:
        raise RuntimeError(f"{op}: expected floating-point scores of shape [C] or [N, C, ...], got {scores}")
    return min(1, scores.ndim - 1)


def _class_dim(op: str, input: Tensor, target: Tensor, weight: Tensor | None) -> int:
    scores = require_tensor(op, input)
    dim = _checked_class_dim(op, scores, require_tensor(op, target, "target"))
    if weight is not None:
        given = require_tensor(op, weight, "weight")
        if (given.shape, given.dtype, given.device) != (
            scores.shape[dim : dim + 1],
            _loss_dtype(scores),
            scores.device,
        ):
            raise RuntimeError(f"{op}: {scores} scores need one weight of their dtype for each class, got {given}")
    return dim


def _by_class(x: Tensor, weight: Tensor | None, dim: int) -> Tensor:
    trailing = [1] * (x.ndim - dim - 1)
    return x if weight is None else weighted(weight.view(len(weight), *trailing), x)


@remembered
def _checked_ignore_index(op: str, scores: Spec, target: Spec, ignore_index: int, dim: int) -> int:
    expected = [*scores.shape[:dim], *scores.shape[dim + 1 :]]
    if target.dtype not in (dtypes.int64, dtypes.int32, dtypes.uint8):
        raise RuntimeError(f"{op}: class labels must be int64 or int32, not {target.dtype.name}")
    if list(target.shape) != expected:
        raise ValueError(
            f"{op}: scores of shape {list(scores.shape)} need labels of shape {expected}, not {list(target.shape)}"
        )
    return integer(op, "ignore_index", ignore_index)


def _labels(op: str, scores: Tensor, target: Tensor, ignore_index: int, dim: int) -> Tensor:
    """The labels with 0 in place of the ignored ones."""
    return apply(USABLE_LABELS, (target, _checked_ignore_index(op, scores._spec, target._spec, ignore_index, dim)))


def _over_labels(
    op: str, losses: Tensor, labels: Tensor, target: Tensor, ignored: int, weight: Tensor | None, reduction: str
) -> Tensor:
    if weight is None or reduction != "mean":
        return apply(OVER_LABELS, (losses, target, ignored), attrs_for(op, reduction, target._spec.ndim))
    shares, attrs = apply(TAKE, (weight, labels), (0, 1)), attrs_for(op, "sum", target._spec.ndim)
    return apply(OVER_LABELS, (losses, target, ignored), attrs) / apply(OVER_LABELS, (shares, target, ignored), attrs)


def _picked(log_probabilities: Tensor, labels: Tensor, weight: Tensor | None, smoothing: float, dim: int) -> Tensor:
    scores = _by_class(log_probabilities, weight, dim)
    picked = apply(PICK_LABEL, (scores, labels.unsqueeze(dim)), (dim,)).squeeze(dim)
    return (1 - smoothing) * picked + smoothing * scores.mean(dim) if smoothing else picked


def _label_losses(logits: Tensor, labels: Tensor, weight: Tensor | None, smoothing: float, dim: int) -> Tensor:
    if weight is not None and weight.requires_grad:  # the fused op has no gradient for it
        return -_picked(widen(logits).log_softmax(dim), labels, weight, smoothing, dim)
    weight = None if weight is None else weight.view(len(weight), *[1] * (logits.ndim - dim - 1))
    return apply(CROSS_ENTROPY, (logits, labels.unsqueeze(dim), weight, float(smoothing) or None), (dim,))[0].squeeze(
        dim
    )


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The negative of the log-probabilities in `input`, [N, C, ...], at the labels in `target`, [N, ...]."""
    input, weight = autocast_wide(input, weight)
    dim = _class_dim("nll_loss", input, target, weight)
    labels = _labels("nll_loss", input, target, ignore_index, dim)
    weight = None if weight is None else widen(weight)
    if weight is not None and weight.requires_grad:  # the op has no gradient for it
        losses = -_picked(widen(input), labels, weight, 0.0, dim)
    else:
        losses = apply(NLL, (input, labels, weight), (dim,))
    return _over_labels("nll_loss", losses, labels, target, int(ignore_index), weight, reduction).to(input.dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits, [N, C, ...], against class labels, [N, ...], or probabilities, [N, C, ...]."""
    op, (target, weight) = "cross_entropy", autocast_wide(target, weight)  # a wide copy of the logits would be large
    dim = _class_dim(op, input, target, weight)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"{op}: label_smoothing must be between 0 and 1, got {label_smoothing}")
    kind, weight = _loss_dtype(input._spec), None if weight is None else widen(weight)
    if not target.is_floating_point() or target.shape != input.shape:
        labels = _labels(op, input, target, ignore_index, dim)
        losses = _label_losses(input, labels, weight, label_smoothing, dim)
        return _over_labels(op, losses, labels, target, int(ignore_index), weight, reduction).to(kind)
    if ignore_index >= 0:
        raise RuntimeError(f"{op}: ignore_index={ignore_index} needs class labels, not probabilities")
    kind, scores, target = dtypes.promote_types(kind, target.dtype), widen(input).log_softmax(dim), widen(target)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / input.shape[dim]
    return reduced(op, -weighted(_by_class(target, weight, dim), scores).sum(dim), reduction).to(kind)


def loss_operands(
    op: str, promote: Callable[..., dtypes.dtype] = floats_only, /, **named: Any
) -> tuple[dtypes.dtype, list[Any]]:
    """The dtype of an elementwise loss, and its tensors widened to compute it. Weights may be None."""
    tensors = autocast_wide(*named.values())
    given = [(name, x) for name, x in zip(named, tensors, strict=True) if x is not None or "weight" not in name]
    kind, are_wide = _promotion(op, promote, dtypes.default, *[require_tensor(op, x, name) for name, x in given])
    if are_wide:
        return kind, list(tensors)
    if not result_dtype(*(x._spec for _, x in given)).is_floating_point:
        tensors = [None if x is None else x.to(kind) for x in tensors]
    return kind, [None if x is None else widen(x) for x in tensors]


@functools.lru_cache(maxsize=256)
def _promotion(
    op: str, promote: Callable[..., dtypes.dtype], default: dtypes.dtype, *specs: Spec
) -> tuple[dtypes.dtype, bool]:
    """The loss's dtype, which may be the `default` one, and whether the operands can be computed with as they are."""
    try:
        kind = promote(*specs)
        broadcast(*specs)
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None
    return kind, result_dtype(*specs).is_floating_point and all(dtypes.widened(x.dtype) is x.dtype for x in specs)


def _regression(
    op: str, loss: terms.Loss, reduction: str, weight: Tensor | None, input: Tensor, target: Tensor, *numbers: float
) -> Tensor:
    """With a weight for each element, the mean of all but Huber's loss is a weighted one."""
    given, wanted = require_tensor(op, input), require_tensor(op, target, "target")
    shapes = given.shape, wanted.shape
    if loss is terms.L1 and (given.dtype.is_complex or wanted.dtype.is_complex):
        input = (input - target).abs()
        target = input.new_zeros(())
    if weight is None:
        result = loss(reduction, input, target, *numbers)
    else:
        kind, (input, target, weight) = loss_operands(op, input=input, target=target, weight=weight)
        if weight.shape != input.shape:
            raise ValueError(f"{op}: the weight has shape {list(weight.shape)}, but the input {list(input.shape)}")
        count = None if loss is terms.HUBER else weight.sum()
        result = reduced(op, loss("none", input, target, *numbers) * weight, reduction, count).to(kind)
    if shapes[0] != shapes[1]:
        warnings.warn(
            f"{op}: shapes {list(shapes[0])} and {list(shapes[1])} differ, and will be broadcast", stacklevel=3
        )
    return result


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The squared error. With a `weight` for each element, the mean is a weighted one."""
    return _regression("mse_loss", terms.MSE, reduction, weight, input, target)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The absolute error. With a `weight` for each element, the mean is a weighted one."""
    return _regression("l1_loss", terms.L1, reduction, weight, input, target)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The absolute error, rounded off to a parabola within `beta` of 0."""
    if not beta >= 0:
        raise RuntimeError(f"smooth_l1_loss: beta must not be negative, got {beta}")
    if not beta:
        return _regression("smooth_l1_loss", terms.L1, reduction, None, input, target)
    return _regression("smooth_l1_loss", terms.SMOOTH_L1, reduction, None, input, target, float(beta))


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared error within `delta` of 0, and a straight line beyond."""
    if not delta > 0:
        raise RuntimeError(f"huber_loss: delta must be positive, got {delta}")
    return _regression("huber_loss", terms.HUBER, reduction, weight, input, target, float(delta))


def _scaled(op: str, losses: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    return reduced(op, losses if weight is None else losses * weight, reduction)


_LEAST_LOG = -100  # keeps the loss of a sure but wrong answer finite


def _binary_entropy(p: Expr, target: Expr) -> Expr:
    yes, no = call("maximum", call("log", p), _LEAST_LOG), call("maximum", call("log1p", -p), _LEAST_LOG)
    is_valid = (p >= 0) & (p <= 1) & (target >= 0) & (target <= 1)
    one = call("trunc_divide", 1, is_valid.to("int32"))  # an integer division by zero is how a `map` reports a fault
    return ((target - 1) * no - target * yes) * one.to(p.dtype)


BINARY_CROSS_ENTROPY = fusing(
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
    if require_tensor(op, input).shape != require_tensor(op, target, "target").shape:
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
    if weight is None and pos_weight is None:
        _check_binary(op, input, target)
        return terms.LOGISTIC(reduction, input, target, None)
    kind, (x, target, weight, boost) = loss_operands(
        op, input=input, target=target, weight=weight, pos_weight=pos_weight
    )
    _check_binary(op, x, target, weight, boost)
    return _scaled(op, terms.LOGISTIC("none", x, target, boost), weight, reduction).to(kind)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The Kullback-Leibler divergence, from log-probabilities. The reduction "batchmean" is its mean over a batch."""
    loss = terms.KL_DIV_OF_LOGS if log_target else terms.KL_DIV
    if reduction == "batchmean":
        kind, (input, target) = loss_operands("kl_div", input=input, target=target)
        return (loss("sum", input, target) / (len(input) if input.ndim else 1)).to(kind)
    if reduction == "mean":
        warnings.warn("kl_div: 'mean' also divides by the number of classes; 'batchmean' does not", stacklevel=2)
    return loss(reduction, input, target)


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
    if log_input and not full:
        return terms.POISSON(reduction, input, target)
    kind, (input, target) = loss_operands("poisson_nll_loss", floating, input=input, target=target)
    losses = terms.POISSON("none", input, target) if log_input else input - weighted(target, (input + eps).log())
    if full:
        count = target.to(losses.dtype).clamp(min=1)
        losses = losses + where(target > 1, count * count.log() - count + 0.5 * (math.tau * count).log(), 0)
    return reduced("poisson_nll_loss", losses, reduction).to(kind)


def soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The logistic loss, for targets of 1 and -1."""
    return terms.SOFT_MARGIN(reduction, input, target)


def multilabel_soft_margin_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """`binary_cross_entropy_with_logits`, averaged over the classes in the last dimension."""
    op = "multilabel_soft_margin_loss"
    kind, (x, target, weight) = loss_operands(op, input=input, target=target, weight=weight)
    losses = terms.LOGISTIC("none", x, target, None)
    return reduced(op, (losses if weight is None else losses * weight).mean(-1), reduction).to(kind)


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """The negative log-likelihood under normal distributions with the means `input`. `full` adds the constant term.

    `var` may lack the input's last dimension. It counts as at least `eps`, which its gradient does not see.
    """
    op, shape = "gaussian_nll_loss", require_tensor("gaussian_nll_loss", input).shape
    var = var if isinstance(var, Tensor) else input.new_full([1] * len(shape), var)
    var = var.unsqueeze(-1) if shape and var.shape == shape[:-1] else var
    if var.ndim != len(shape) or any(size not in (1, wanted) for size, wanted in zip(var.shape, shape, strict=True)):
        raise ValueError(f"{op}: var of shape {list(var.shape)} does not fit an input of shape {list(shape)}")
    kind, (input, target, variance) = loss_operands(op, input=input, target=target, var=var)
    _check_tensor_all_with(
        ValueError, ~(variance < 0), lambda: f"{op}: var must not be negative, got {variance.min().item()}"
    )
    variance = where(variance < eps, variance - variance.detach() + eps, variance)
    losses = 0.5 * (variance.log() + (input - target).square() / variance)
    return reduced(op, losses + 0.5 * math.log(math.tau) if full else losses, reduction).to(kind)
