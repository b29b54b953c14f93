"""Losses, composed from other ops. Half precision is computed as float32, and under autocast the result stays so."""

import warnings
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.spec import Spec, broadcast, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.comparison import where
from minitensor.ops.cross_entropy import CROSS_ENTROPY, bad_label
from minitensor.ops.indexing import gathering
from minitensor.ops.pointwise import floats_only, widen
from minitensor.ops.weighting import weighted

PICK_LABEL = gathering("pick_label", bad_label)


def autocast_wide(*operands: Any) -> list[Any]:
    return [widen(x) if isinstance(x, Tensor) and mode.is_autocasting(x.device.type) else x for x in operands]


def _loss_dtype(x: Spec) -> dtypes.dtype:
    return dtypes.widened(x.dtype) if mode.is_autocasting(x.device.type) else x.dtype


def reduced(op: str, losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count
    if reduction not in ("sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return losses.sum() if reduction == "sum" else losses


def _class_dim(op: str, input: Tensor, target: Tensor, weight: Tensor | None) -> int:
    scores = require_tensor(op, input)
    if require_tensor(op, target, "target").device is not scores.device:
        raise RuntimeError(
            f"{op}: the scores and the target are on {scores.device} and {target.device}; move one with .to()"
        )
    if not scores.ndim or not scores.dtype.is_floating_point:
        raise RuntimeError(f"{op}: expected floating-point scores of shape [C] or [N, C, ...], got {scores}")
    dim = min(1, scores.ndim - 1)
    wanted = scores.like(scores.shape[dim : dim + 1], _loss_dtype(scores))
    if weight is not None and require_tensor(op, weight, "weight").like() is not wanted:
        raise RuntimeError(f"{op}: {scores} scores need one weight of their dtype for each class, got {weight._spec}")
    return dim


def _by_class(x: Tensor, weight: Tensor | None, dim: int) -> Tensor:
    trailing = [1] * (x.ndim - dim - 1)
    return x if weight is None else weighted(weight.view(len(weight), *trailing), x)


def _labels(op: str, scores: Tensor, target: Tensor, ignore_index: int, dim: int) -> tuple[Tensor, Tensor]:
    """The labels with 0 in place of the ignored ones, and which of them count."""
    expected = [*scores.shape[:dim], *scores.shape[dim + 1 :]]
    if target.dtype not in (dtypes.int64, dtypes.int32, dtypes.uint8):
        raise RuntimeError(f"{op}: class labels must be int64 or int32, not {target.dtype.name}")
    if list(target.shape) != expected:
        raise ValueError(
            f"{op}: scores of shape {list(scores.shape)} need labels of shape {expected}, not {list(target.shape)}"
        )
    counted = target != integer(op, "ignore_index", ignore_index)
    return where(counted, target.long(), 0), counted


def _over_labels(
    op: str, losses: Tensor, labels: Tensor, counted: Tensor, weight: Tensor | None, reduction: str
) -> Tensor:
    shares = (
        counted if weight is None else where(counted, weight.index_select(0, labels.flatten()).view(labels.shape), 0)
    )
    return reduced(op, where(counted, losses, 0), reduction, shares.sum())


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
    labels, counted = _labels("nll_loss", input, target, ignore_index, dim)
    weight = None if weight is None else widen(weight)
    losses = -_picked(widen(input), labels, weight, 0.0, dim)
    return _over_labels("nll_loss", losses, labels, counted, weight, reduction).to(input.dtype)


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
        labels, counted = _labels(op, input, target, ignore_index, dim)
        losses = _label_losses(input, labels, weight, label_smoothing, dim)
        return _over_labels(op, losses, labels, counted, weight, reduction).to(kind)
    if ignore_index >= 0:
        raise RuntimeError(f"{op}: ignore_index={ignore_index} needs class labels, not probabilities")
    kind, scores, target = dtypes.promote_types(kind, target.dtype), widen(input).log_softmax(dim), widen(target)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / input.shape[dim]
    return reduced(op, -weighted(_by_class(target, weight, dim), scores).sum(dim), reduction).to(kind)


def loss_operands(op: str, **named: Any) -> tuple[dtypes.dtype, list[Any]]:
    """The dtype of an elementwise loss, and its tensors widened to compute it. Weights may be None."""
    tensors = autocast_wide(*named.values())
    given = [(name, x) for name, x in zip(named, tensors, strict=True) if x is not None or "weight" not in name]
    specs = [require_tensor(op, x, name) for name, x in given]
    try:
        kind = floats_only(*specs)
        broadcast(*specs)
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None
    return kind, [None if x is None else widen(x) for x in tensors]


def errors_of(op: str, input: Tensor, target: Tensor, weight: Tensor | None = None) -> tuple[dtypes.dtype, Tensor, Any]:
    """For a regression loss: its dtype, `input - target`, and the weight of each element."""
    kind, (input, target, weight) = loss_operands(op, input=input, target=target, weight=weight)
    if input.shape != target.shape:
        warnings.warn(
            f"{op}: shapes {list(input.shape)} and {list(target.shape)} differ, and will be broadcast", stacklevel=3
        )
    if weight is not None and weight.shape != input.shape:
        raise ValueError(f"{op}: the weight has shape {list(weight.shape)}, but the input {list(input.shape)}")
    return kind, input - target, weight


def weighted_by_element(op: str, losses: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    return reduced(op, losses, reduction) if weight is None else reduced(op, losses * weight, reduction, weight.sum())


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The squared error. With a `weight` for each element, the mean is a weighted one."""
    kind, errors, weight = errors_of("mse_loss", input, target, weight)
    return weighted_by_element("mse_loss", errors.square(), weight, reduction).to(kind)
