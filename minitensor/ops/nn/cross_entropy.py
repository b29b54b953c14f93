"""The cross-entropy of logits against class labels, as one op forward and one backward.

A language model's logits are its largest tensor, so their gradient is the only other one of that size. Each row's
log-sum-exp is saved as two terms, `peak` and `excess`, since their sum would round the excess away beside large logits.
"""

from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import pointwise, widen
from minitensor.ops.math.weighting import weighted
from minitensor.ops.nn.softmax import log_sum_exp
from minitensor.ops.tensor.creation import arange
from minitensor_kernels.expression import Buffer, Expr, call, number, position, where
from minitensor_kernels.plan import Plan


def bad_label(label: int, scores: Spec, *rest: Any) -> Exception:
    classes = scores.shape[rest[-1]]
    return IndexError(
        f"cross_entropy or nll_loss: target {label} is out of bounds for {classes} classes (0 to {classes - 1})"
    )


USABLE_LABELS = pointwise(
    "usable_labels",
    "target ignored",
    formula=lambda target, ignored: where(target.eq(ignored), 0, target),
    compute=lambda *_: dtypes.int64,
)


def _counted(plan: Plan, target: Buffer, ignored: Expr, term: Expr, dtype: str) -> Expr:
    return where(target.to("int64").eq(ignored), 0, term).to(plan.accumulator(dtype))


def _over_labels(plan: Plan, out: Buffer, losses: Buffer, target: Buffer, ignored: Expr, *attrs: Any) -> None:
    (dims, averages), one = attrs, number(1.0).to(losses.dtype)
    terms = [_counted(plan, target, ignored, term, losses.dtype) for term in (losses, one)[: 1 + averages]]
    out = out.unsqueeze(*dims)
    plan.reduce_and_map("add", terms, dims, lambda total, *count: {out: total / count[0] if count else total})


def _over_labels_grad(plan: Plan, dlosses: Buffer, dy: Buffer, target: Buffer, ignored: Expr, *attrs: Any) -> None:
    """It counts the labels again, so that backward does not wait for the loss."""
    (dims, averages), share = attrs, dy.unsqueeze(*attrs[0]).widen()
    if averages:
        ones = _counted(plan, target, ignored, number(1.0).to(share.dtype), share.dtype)
        share /= plan.reduce_rows("add", [ones], target, dims)[0].to(share.dtype)
    plan.map({dlosses: where(target.to("int64").eq(ignored), 0, share)})


# The sum or the mean over `dims` of the losses whose labels count, and its transpose. Each is the other's gradient.
OVER_LABELS: Op = Op(
    "over_labels",
    "losses target ignored",
    lambda losses, target, ignored, dims, _: losses.like(losses.shape[: losses.ndim - len(dims)]),
    _over_labels,
    {
        "losses": lambda g, target, ignored, dims, averages: apply(
            OVER_LABELS_GRAD, (g, target, ignored), (dims, averages)
        )
    },
    attrs="dims averages",
    numbers="ignored",
)
OVER_LABELS_GRAD: Op = Op(
    "over_labels_grad",
    "dy target ignored",
    lambda dy, target, *_: dy.like(target.shape),
    _over_labels_grad,
    {"dy": lambda g, target, ignored, dims, averages: apply(OVER_LABELS, (g, target, ignored), (dims, averages))},
    attrs="dims averages",
    numbers="ignored",
)


def _at_labels(plan: Plan, x: Buffer, labels: Buffer, dim: int) -> Buffer:
    picked = plan.temporary(x.dtype, labels.shape)
    plan.gather(picked, x, labels, dim)
    return picked


def _weight_at_labels(plan: Plan, weight: Buffer, labels: Buffer, shape: tuple[int, ...], dim: int) -> Buffer:
    return _at_labels(plan, weight.unsqueeze(*range(1, len(shape) - dim)).expand(shape), labels, dim)


def _nll(plan: Plan, out: Buffer, x: Buffer, labels: Buffer, weight: Buffer | None, dim: int) -> None:
    labels = labels.unsqueeze(dim)
    loss = -_at_labels(plan, x, labels, dim)
    share = weight and _weight_at_labels(plan, weight, labels, x.shape, dim)
    plan.map({out.unsqueeze(dim): where(share.eq(0), 0, loss * share) if share else loss})


def _nll_grad(plan: Plan, dx: Buffer, dy: Buffer, labels: Buffer, weight: Buffer | None, dim: int, *_: Any) -> None:
    labels, slope = labels.unsqueeze(dim), -dy.unsqueeze(dim)
    if weight:
        share = _weight_at_labels(plan, weight, labels, dx.shape, dim)
        slope = where(share.eq(0), 0, slope * share)
    plan.map({dx: 0})
    plan.scatter(dx, plan.compute(slope.to(dx.dtype), labels.shape), labels, dim, "set_unordered")


# The negative of each row's element at its label, times that class's weight. It and its transpose are linear.
NLL: Op = Op(
    "nll",
    "x labels weight",
    lambda x, labels, *_: x.like(labels.shape, dtypes.widened(x.dtype)),
    _nll,
    {
        "x": lambda g, labels, weight, dim, specs: apply(
            NLL_GRAD, (g, labels, weight), (dim, specs[0].shape[dim], specs[0].dtype)
        )
    },
    attrs="dim",
    optional="weight",
    fault=bad_label,
)
NLL_GRAD: Op = Op(
    "nll_grad",
    "dy labels weight",
    lambda dy, labels, weight, dim, classes, dtype: dy.like((*dy.shape[:dim], classes, *dy.shape[dim:]), dtype),
    _nll_grad,
    {"dy": lambda g, labels, weight, dim: apply(NLL, (g, labels, weight), (dim,))},
    attrs="dim classes dtype",
    optional="weight",
    fault=lambda label, *_: IndexError(f"nll_loss: target {label} is out of bounds"),
)


def _mean(plan: Plan, terms: Expr, x: Buffer, dim: int) -> Expr:
    (total,) = plan.reduce_rows("add", [terms.to(plan.accumulator(x.dtype))], x, [dim])
    return (total / x.shape[dim]).to(terms.dtype)


def _losses(plan: Plan, out: Buffer, peaks: Buffer, excesses: Buffer, x: Buffer, labels: Buffer, *rest: Any) -> None:
    weight, smoothing, dim = rest
    peak, excess = log_sum_exp(plan, x, (dim,))
    loss = excess - (_at_labels(plan, x, labels, dim) - peak)
    if weight:
        loss *= _at_labels(plan, weight.expand(x.shape), labels, dim)
    if smoothing:
        surprise = excess - (x - peak)
        loss = (1 - smoothing.to(out.dtype)) * loss + smoothing * _mean(
            plan, where(weight.eq(0), 0, surprise * weight) if weight else surprise, x, dim
        )
    plan.map({out: loss, peaks: peak, excesses: excess})


def _logits_grad(plan: Plan, dx: Buffer, dy: Buffer, x: Buffer, peak: Buffer, excess: Buffer, *rest: Any) -> None:
    """The probabilities times the sum of the targets, less the targets, which have `dy` and the weights in them."""
    labels, weight, smoothing, dim = rest
    at_label: Expr = dy * _at_labels(plan, weight.expand(x.shape), labels, dim) if weight else dy
    total, elsewhere = at_label, None
    if smoothing:
        at_label, spread = at_label * (1 - smoothing.to(dy.dtype)), dy * smoothing
        weight = weight and weight.unsqueeze(*range(dim))
        mean_weight = weight and _mean(plan, weight, weight, dim)
        total = plan.compute(at_label + (spread * mean_weight if weight else spread), dy.shape)
        elsewhere = (spread * weight if weight else spread) / x.shape[dim]
    index = "int32" if x.shape[dim] < 2**31 else "int64"
    is_label = position(x.shape, dim).to(index).eq(labels.to(index))
    value = call("multiply_add", call("decay", x - peak - excess), total, where(is_label, -at_label, -0.0))
    # An ignored row may be masked throughout, and then its probabilities are NaN.
    plan.map({dx: where(total.eq(0), 0, value - elsewhere if elsewhere else value)})


CROSS_ENTROPY_GRAD = Op(
    "cross_entropy_grad",
    "dy x peak excess labels weight smoothing",
    lambda dy, x, *_: x.like(),
    _logits_grad,
    attrs="dim",
    numbers="smoothing",
    optional="weight smoothing",
    fault=lambda label, dy, *rest: bad_label(label, *rest),
)


def _grad(
    g: Tensor,
    x: Tensor,
    peak: Tensor,
    excess: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    smoothing: float | None,
    dim: int,
) -> Tensor:
    if not mode.current().grad_enabled:
        return apply(CROSS_ENTROPY_GRAD, (g, x, peak, excess, labels, weight, smoothing), (dim,))
    # The gradient is itself to be differentiated, so spell it out in ops that have gradients.
    classes = arange(x.shape[dim], device=x.device).view(x.shape[dim], *[1] * (x.ndim - dim - 1))
    targets = (labels == classes).to(g.dtype)
    targets = targets * (1 - smoothing) + smoothing / len(classes) if smoothing else targets
    targets = g * (targets if weight is None else targets * weight)
    return weighted(targets.sum(dim, keepdim=True), widen(x).softmax(dim)) - targets


# The labels and the results keep `dim`, with size 1. Half precision gives float32, which is what autocast asks for.
CROSS_ENTROPY = Op(
    "cross_entropy",
    "x labels weight smoothing",
    lambda x, labels, *_: (x.like(labels.shape, dtypes.widened(x.dtype)),) * 3,
    _losses,
    {"x": _grad},
    attrs="dim",
    outputs="out peak excess",
    numbers="smoothing",
    optional="weight smoothing",
    fault=bad_label,
)
