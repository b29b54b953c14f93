"""A linear layer and the cross-entropy of its logits as one op, which holds only a chunk of their rows at a time.

Given the gradient of each loss, the op turns a chunk into its own gradient and multiplies that out before it goes on.
So where those gradients are known beforehand but for a factor, as for a mean, nothing is computed twice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec, integer
from minitensor.core.apply import apply
from minitensor.core.node import Node
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floats_only, same_dtype, widen
from minitensor.ops.math.comparison import where
from minitensor.ops.math.matmul import LINEAR, linear
from minitensor.ops.math.weighting import weighted
from minitensor.ops.nn.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRAD, bad_label
from minitensor.ops.nn.loss import cross_entropy, reduced
from minitensor.ops.nn.quantized import (
    QUANTIZED_LINEAR,
    check_weight,
    is_quantized,
    plan_quantized_linear,
    quantized_linear,
)
from minitensor.ops.nn.softmax import log_sum_exp
from minitensor.ops.tensor.creation import arange
from minitensor_kernels import expression, layout
from minitensor_kernels.dtypes import ITEMSIZE, is_float, is_half, widened
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan

_NAME = "linear_cross_entropy"
NO_GRADS = False, False, False

# Each chunk reads the weight twice and adds to its gradient, so a chunk must have rows enough to pay for that.
_WANTED_CHUNKS, _LEAST_ROWS, _LEAST_LOGITS = 6, 192, 1 << 18
_MOST_ROWS = {"cpu": 384, "cuda": 4096}
_MOST_ROUNDINGS = 8  # of a weight's gradient that is summed in half precision


@dataclass(frozen=True, slots=True)
class LinearCrossEntropyOptions:
    """How `linear_cross_entropy` cuts its work.

    `batch_chunk_size` is the rows of logits that are held at once. With `chunking_method="aspect_ratio:N"` they have an
    Nth of the input's elements, and with None and no size there is one chunk. An `acc_policy` of "accurate" or
    "balanced" sums a half-precision weight's gradient in float32, and "compact" in its own dtype. All other sums are
    float32 or wider, and backward can always be repeated, so `acc_dtype` and `allow_retain_graph` change nothing.
    """

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: dtypes.dtype | None = None

    def __post_init__(self) -> None:
        name, size = type(self).__name__, self.batch_chunk_size
        if size is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"{name}: batch_chunk_size must be a positive integer or None, not {size!r}")
        if self.chunking_method not in (None, "auto") and not self._divisor():
            raise ValueError(
                f"{name}: chunking_method must be 'auto', 'aspect_ratio', 'aspect_ratio:N' or None, "
                f"not {self.chunking_method!r}"
            )
        if self.acc_policy not in ("auto", "accurate", "balanced", "compact"):
            raise ValueError(
                f"{name}: acc_policy must be 'auto', 'accurate', 'balanced' or 'compact', not {self.acc_policy!r}"
            )
        if self.acc_dtype is not None and not getattr(self.acc_dtype, "is_floating_point", False):
            raise ValueError(f"{name}: acc_dtype must be a floating-point dtype or None, not {self.acc_dtype!r}")

    def _divisor(self) -> int:
        method, colon, divisor = str(self.chunking_method).partition(":")
        return int(divisor or 1) if method == "aspect_ratio" and (divisor.isdecimal() or not colon) else 0


def chunking(x: Spec, classes: int, options: LinearCrossEntropyOptions | None = None) -> tuple[int, bool]:
    """The rows in a chunk, and whether the weight's gradient is summed in a wider dtype than its own."""
    options, rows, width = options or LinearCrossEntropyOptions(), math.prod(x.shape[:-1]), x.shape[-1]
    if options.batch_chunk_size or not options.chunking_method:
        size = options.batch_chunk_size or rows
    elif divisor := options._divisor():
        size = rows * width // max(classes * divisor, 1)
    else:
        count = min(_WANTED_CHUNKS, layout.ceil_div(rows, _LEAST_ROWS), rows * classes // _LEAST_LOGITS)
        most = max(_MOST_ROWS.get(x.device.type, _MOST_ROWS["cpu"]), _LEAST_LOGITS // max(classes, 1))
        most += 2 * width * is_half(x.dtype.name)  # rows that take no more room than wider sums would
        size = layout.ceil_div(rows, max(count, layout.ceil_div(rows, most), 1))
    count = layout.ceil_div(rows, size := max(size, 1))
    most_roundings = {"auto": _MOST_ROUNDINGS, "compact": count}.get(options.acc_policy, 1)
    return size, is_half(x.dtype.name) and count > most_roundings


# The op. Labels and losses are [N, 1, ...], probabilities are [N, C, ...], and the weight has a row for each [C, ...].
# `columns` is the number of those, which the shape of a quantised weight does not tell.


def _logits_shape(target: Sequence[int], columns: int) -> tuple[int, ...]:
    rows, _, *places = target
    return rows, columns // max(math.prod(places), 1), *places


def _infer(x: Spec, weight: Spec, bias: Spec | None, target: Spec, *rest: Any) -> tuple[Spec, ...]:
    *_, columns, _, _, wanted = rest
    if has_codes := weight.ndim > 2:
        check_weight(weight, (columns, x.shape[1]))
    elif weight.shape != (columns, x.shape[1]):
        raise RuntimeError(f"expected a weight of shape {[columns, x.shape[1]]}, not {list(weight.shape)}")
    same_dtype(input=x, linear_weight=None if has_codes else weight, linear_bias=bias)
    losses = x.like((x.shape[0], 1, *target.shape[2:]), dtypes.widened(floats_only(x)))
    pairs = zip((x, weight, bias), wanted, strict=True)
    return losses, *(like.like() if like and is_wanted else x.like((0,)) for like, is_wanted in pairs)


def _against_labels(plan: Plan, losses: Buffer, logits: Buffer, dlosses: Buffer | None, *target: Any) -> None:
    """Leaves the logits' gradient in their place, if there are `dlosses`. So does the next."""
    terms = [plan.temporary(losses.dtype, losses.shape) for _ in range(2)]
    CROSS_ENTROPY.kernel(plan, losses, *terms, logits, *target, 1)  # type: ignore[misc]
    if dlosses:
        CROSS_ENTROPY_GRAD.kernel(plan, logits, dlosses, logits, *terms, *target, 1)  # type: ignore[misc]


def _against_probabilities(plan: Plan, losses: Buffer, logits: Buffer, dlosses: Buffer | None, *target: Any) -> None:
    probabilities, class_weight, smoothing = target
    shares: Expr = probabilities.to(losses.dtype)
    if smoothing:
        shares = shares * (1 - smoothing.to(losses.dtype)) + smoothing.to(losses.dtype) / logits.shape[1]
    if class_weight:
        shares = shares * class_weight
    peak, excess = (plan.compute(term, losses.shape) for term in log_sum_exp(plan, logits, (1,)))
    surprise = excess - (logits - peak)
    terms = [expression.where(shares.eq(0), 0, shares * surprise), shares]
    loss, total = plan.reduce("add", [x.to(plan.accumulator(losses.dtype)) for x in terms], [1])
    plan.map({losses: loss})
    if dlosses:
        plan.map({logits: dlosses * (call("decay", -surprise) * total.to(losses.dtype) - shares)})


def _kernel(plan: Plan, losses: Buffer, dx: Buffer, dweight: Buffer, dbias: Buffer, *rest: Any) -> None:
    x, weight, bias, target, class_weight, smoothing, dlosses, columns, size, sums_wide, wanted = rest
    rows, classes, *places = _logits_shape(target.shape, columns)
    has_codes, features = not is_float(weight.dtype), (columns, x.shape[1])
    against = _against_probabilities if is_float(target.dtype) else _against_labels
    weight_sum = plan.temporary("float32", dweight.shape) if sums_wide else dweight
    bias_sum = plan.temporary(widened(x.dtype), dbias.shape)
    plan.map_each([{total: 0} for total in ([bias_sum] if rows else [bias_sum, weight_sum])])
    pitch = columns if has_codes else layout.round_up(columns, max(plan.row_alignment // ITEMSIZE[x.dtype], 1))

    def multiply(out: Buffer, a: Buffer, addend: Buffer | None, transposed: bool) -> None:
        with plan.scope():
            if has_codes:
                plan_quantized_linear(plan, out, a, weight, addend, features, transposed)
            else:
                plan.matmul_lean(out, a, weight if transposed else weight.permute(1, 0), addend)

    for top in range(0, rows, size):
        count = min(size, rows - top)
        x_rows = x.slice(0, top, count)
        with plan.scope():
            logits = plan.temporary(x.dtype, [count, pitch]).slice(1, 0, columns)
            multiply(logits, x_rows, bias, transposed=False)
            with plan.scope():
                by_class = logits.restride(
                    (count, classes, *places), (pitch, *layout.dense_strides((classes, *places)))
                )
                own_losses, own_target = (y.slice(0, top, count) for y in (losses, target))
                own_dlosses = dlosses.slice(0, top, count) if any(wanted) else None
                against(plan, own_losses, by_class, own_dlosses, own_target, class_weight, smoothing)
            if wanted[0]:
                multiply(dx.slice(0, top, count), logits, None, transposed=True)
            if wanted[1]:
                with plan.scope():
                    plan.matmul_lean(weight_sum, logits.permute(1, 0), x_rows, adds=top > 0)
            if wanted[2]:
                (total,) = plan.reduce("add", [logits.to(plan.accumulator(x.dtype))], [0])
                plan.map({bias_sum.unsqueeze(0): bias_sum + total.to(bias_sum.dtype)})
    plan.map_each([{grad: total} for grad, total in ((dweight, weight_sum), (dbias, bias_sum)) if grad is not total])


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, columns: int) -> Tensor:
    if is_quantized(weight):
        return quantized_linear(x, weight, bias, (columns, x.shape[-1]))
    return linear(x, weight, bias)


def _grads(
    g: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    smoothing: float | None,
    columns: int,
    size: int,
    sums_wide: bool,
    needs: Sequence[bool],
) -> Sequence[Tensor | None]:
    if not mode.current().grad_enabled:
        inputs = x, weight, bias, target, class_weight, smoothing, g
        grads = apply(LINEAR_CROSS_ENTROPY, inputs, (columns, size, sums_wide, tuple(map(bool, needs))))[1:]
        return [grad if is_needed else None for grad, is_needed in zip(grads, needs, strict=True)]
    # The gradient is itself to be differentiated, so spell it out in ops that have gradients.
    _, classes, *places = shape = _logits_shape(target.shape, columns)
    if not target.is_floating_point():
        target = target == arange(classes, device=x.device).view(classes, *[1] * len(places))
    shares = target.to(g.dtype) * (1 - (smoothing or 0)) + (smoothing or 0) / classes
    shares = g * (shares if class_weight is None else shares * class_weight)
    probabilities = widen(_logits(x, weight, bias, columns)).view(shape).softmax(1)
    dlogits = weighted(shares.sum(1, keepdim=True), probabilities) - shares
    dlogits = dlogits.flatten(1).to(x.dtype)
    dbias = dlogits.sum(0) if needs[2] else None
    if is_quantized(weight):
        return apply(QUANTIZED_LINEAR, (dlogits, weight, None), ((columns, x.shape[1]), True)), None, dbias
    return dlogits @ weight, dlogits.mT @ x, dbias


def _bad_label(label: int, x: Spec, weight: Spec, bias: Spec | None, target: Spec, *rest: Any) -> Exception:
    *_, columns, _, _, _ = rest
    return bad_label(label, x.like(_logits_shape(target.shape, columns)), 1)


# The outputs after the first are the gradients that `wanted` names, given those of the losses. The others are empty.
LINEAR_CROSS_ENTROPY = Op(
    _NAME,
    "x weight bias target class_weight smoothing dlosses",
    _infer,
    _kernel,
    {"x weight bias": _grads},
    attrs="columns size sums_wide wanted",
    outputs="losses dx dweight dbias",
    numbers="smoothing",
    optional="bias class_weight smoothing dlosses",
    fault=_bad_label,
    cost=lambda outputs, inputs, columns, *rest: 2 * inputs[0].numel * columns * (1 + sum(rest[-1][:2])),
)


class _Foreseen(Node):
    """Takes the place of the op's node and of the reduction after it, where `dlosses` lack only a factor.

    It scales the gradients where they lie and hands them over. If the forward pass has not made them, or an earlier
    backward pass has taken them, the op's node makes them first, with the same bits.
    """

    __slots__ = ("_dlosses", "_grads", "_node")

    def __init__(self, node: Node, out: Spec, dlosses: Tensor, grads: Sequence[Tensor]) -> None:
        super().__init__(node.edges, (out,))
        self._node, self._dlosses, self._grads = node, dlosses, grads
        if on_node := mode.current().interceptor.on_node:
            on_node(self)

    def name(self) -> str:
        return self._node.name()

    def release(self) -> None:
        self._node.release()

    def backward(self, grads: Sequence[Any], needs: tuple[bool, ...]) -> Sequence[Tensor | None]:
        (g,), ready, self._grads = grads, self._grads, ()
        if mode.current().grad_enabled or mode.current().batch is not None:
            return self._node.backward([where(self._dlosses == 0, 0, self._dlosses * g)], needs)
        made: Sequence[Any] = ready or self._node.backward([self._dlosses], needs)
        g = where(self._dlosses == 0, 0, g) if g.ndim else g  # an ignored row's may be infinite
        return [made[place].mul_(g) if is_needed else None for place, is_needed in enumerate(needs)]


def _can_foresee(x: Tensor, needs: Sequence[bool], reduction: str, is_by_row: bool) -> bool:
    """Whether the gradients can be made without that of the result, and scaled by it afterwards."""
    current = mode.current()
    if not (current.grad_enabled and any(needs)) or current.batch is not None:
        return False
    # Losses that each have a gradient of their own mix in that of the weight. float16 needs the loss's scale for range.
    return (reduction != "none" or (is_by_row and not any(needs[1:]))) and x.dtype is not dtypes.float16


def _check(x: Tensor, sizes: Sequence[int], bias: Tensor | None, target: Tensor, class_weight: Tensor | None) -> bool:
    """Returns whether the target holds probabilities. `sizes` are the weight's."""
    if x.ndim not in (1, 2) or len(sizes) < 2 or x.shape[-1] != sizes[-1] or (x.ndim < 2 < len(sizes)):
        raise RuntimeError(
            f"{_NAME}: expected an input [N, in_features] and a linear_weight [C, ..., in_features], or [in_features] "
            f"and [C, in_features], got {list(x.shape)} and {list(sizes)}"
        )
    for name, given, shape in ("linear_bias", bias, sizes[:-1]), ("weight", class_weight, sizes[:1]):
        if given is not None and (given.shape != shape or not given.is_floating_point()):
            raise RuntimeError(f"{_NAME}: {name} must be floats of shape {list(shape)}, not {given._spec}")
    logits, labels = [*x.shape[:-1], *sizes[:-1]], [*x.shape[:-1], *sizes[1:-1]]
    if target.is_floating_point() and list(target.shape) == logits:
        return True
    if target.dtype not in (dtypes.int64, dtypes.int32, dtypes.uint8) or list(target.shape) != labels:
        raise RuntimeError(
            f"{_NAME}: the target must be integer labels of shape {labels} or probabilities of shape {logits}, "
            f"not {target._spec}"
        )
    return False


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: LinearCrossEntropyOptions | None = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target, weight)`, with few rows of logits at a time.

    `input` is [N, in_features] and `linear_weight` is [C, ..., in_features]. `target` holds labels, [N, ...], of which
    `ignore_index` (by default -100) does not count, or probabilities, [N, C, ...]. For a mean or a sum, the forward
    pass already makes the gradients, so call it under `no_grad()` if no backward pass will follow.
    """
    sizes = require_tensor(_NAME, linear_weight, "linear_weight").shape
    matrix = linear_weight.flatten(0, -2) if len(sizes) > 2 else linear_weight
    settings = weight, reduction, ignore_index, label_smoothing, options
    return cross_entropy_of_layer(input, matrix, linear_bias, sizes, target, *settings)


def cross_entropy_of_layer(
    input: Tensor,
    matrix: Tensor,
    linear_bias: Tensor | None,
    sizes: tuple[int, ...],
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    options: LinearCrossEntropyOptions | None,
) -> Tensor:
    """The same for a layer's `matrix`, which may be quantised. It stands for a `linear_weight` of these `sizes`."""
    named = {"input": input, "target": target}
    for name, given in (named | {"linear_bias": linear_bias, "weight": weight}).items():
        if given is not None or name in named:
            require_tensor(_NAME, given, name)
    has_probabilities = _check(input, sizes, linear_bias, target, weight)
    if has_probabilities and ignore_index is not None:
        raise RuntimeError(f"{_NAME}: ignore_index={ignore_index} needs class labels, not probabilities")
    ignore_index = -100 if ignore_index is None else integer(_NAME, "ignore_index", ignore_index)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"{_NAME}: label_smoothing must be between 0 and 1, got {label_smoothing}")
    if not (options is None or isinstance(options, LinearCrossEntropyOptions)):
        raise TypeError(f"{_NAME}: options must be LinearCrossEntropyOptions or None, not {type(options).__name__}")

    current, (classes, *places, _) = mode.current(), sizes
    columns = classes * math.prod(places)
    factors: tuple[Any, Any, Any] = input, matrix, None if linear_bias is None else linear_bias.flatten()
    # The op has no gradient for these two.
    if current.grad_enabled and any(x is not None and x.requires_grad for x in (target, weight)):
        logits = _logits(*factors, columns).unflatten(-1, (classes, *places))
        settings: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        return cross_entropy(logits, target, weight, reduction=reduction, **settings)
    x, matrix, bias = current.autocast(LINEAR, factors) if current.autocast else factors
    kind = dtypes.widened(x.dtype) if mode.is_autocasting(x.device.type) else x.dtype
    x, wide = x if x.ndim == 2 else x.unsqueeze(0), dtypes.widened(x.dtype)
    shape, class_weight = (len(x), 1, *places), None if weight is None else weight.to(wide)

    if has_probabilities:
        kind, target = dtypes.promote_types(kind, target.dtype), target.reshape(len(x), classes, *places)
        shares = counted = x.new_ones(shape, dtype=dtypes.bool_)
    else:
        shares = counted = (target != ignore_index).reshape(shape)
        target = where(counted, target.long().reshape(shape), 0)
        if class_weight is not None:  # a bad label is for the op to report
            picked = class_weight.index_select(0, target.clamp(0, classes - 1).flatten())
            shares = where(counted, picked.view(shape), 0)
    count = shares.sum().to(wide)

    needs, dlosses = tuple(factor is not None and factor.requires_grad for factor in (x, matrix, bias)), None
    if _can_foresee(x, needs, reduction, not places):
        dlosses = where(counted, 1 / count if reduction == "mean" else count.new_ones(()), 0)
    # A checkpoint and hooks are there to hold less until backward.
    is_early = dlosses is not None and current.region is None and current.saved_hooks is None
    class_weight = None if class_weight is None else class_weight.view(classes, *[1] * len(places))
    inputs = x, matrix, bias, target, class_weight, float(label_smoothing) or None, dlosses if is_early else None
    attrs = columns, *chunking(x._spec, columns, options), needs if is_early else NO_GRADS
    losses, *grads = apply(LINEAR_CROSS_ENTROPY, inputs, attrs)
    loss = reduced(_NAME, where(counted, losses if dlosses is None else losses.detach(), 0), reduction, count)
    if dlosses is not None:
        loss._edge = _Foreseen(losses._edge[0], loss._spec, dlosses, grads if is_early else ()), 0
    return (loss.view((*input.shape[:-1], *places)) if reduction == "none" else loss).to(kind)
