"""Batch norm, as three ops: the statistics, the normalisation, and the side effect on the running statistics.

Kept apart, the normalisation can be run again from the small saved statistics without moving the running ones.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.core.views import edge_of
from minitensor.ops.common.pointwise import floats_only, same_dtype, widen
from minitensor.ops.nn.layer_norm import normalise_groups
from minitensor_kernels import layout
from minitensor_kernels.dtypes import widened
from minitensor_kernels.epilogue import Moments
from minitensor_kernels.expression import Buffer, Expr, Strided, call, lower, where
from minitensor_kernels.operands import Assignments
from minitensor_kernels.plan import Plan

_COSTLY = {"exp", "decay", "erf", "erfc", "tanh", "sigmoid"}  # the functions of smooth activations


def _other_dims(x: Buffer | Tensor) -> tuple[int, ...]:
    return 0, *range(2, len(x.shape))


def _count(x: Buffer | Spec | Tensor) -> int:
    """Of the values in one channel."""
    return x.shape[0] * math.prod(x.shape[2:])


def _in_summing_order(plan: Plan, x: Buffer) -> Buffer:
    """Images are always summed channels-last, so that the bits do not depend on how they happen to lie."""
    return plan.dense(x, layout.CHANNELS_LAST) if len(x.shape) == 4 else x


def _summable(plan: Plan, value: Expr, like: Buffer, room: Buffer | None = None) -> Expr:
    """`_in_summing_order` for an expression. It is left as one if its terms would be added in the same order.

    Otherwise it is stored, in `room` if that suits. So is one that costs more to evaluate twice than to put there.
    """
    if isinstance(value, Buffer):
        return _in_summing_order(plan, value)
    order = layout.CHANNELS_LAST if len(like.shape) == 4 else None

    def is_harmless(leaf: Strided) -> bool:
        if not isinstance(leaf, Buffer) or not leaf.address.is_multiple_of(16):
            return False
        is_whole = (leaf.shape, leaf.dtype) == (like.shape, like.dtype) and layout.is_dense(
            leaf.shape, leaf.strides, order
        )
        return is_whole or (leaf.numel == like.shape[1] and leaf.shape[1:2] == like.shape[1:2] and leaf.strides[1] == 1)

    tree = lower([value])
    is_fine = order and all(map(is_harmless, tree.leaves))
    has_room = room and room.dtype == value.dtype and layout.is_dense(room.shape, room.strides, order)
    if room and has_room and (not is_fine or any(function in _COSTLY for function, *_ in tree.instructions)):
        plan.map({room: value})
        return room
    return value if is_fine else plan.compute(value, like.shape, order)


def _by_channel(x: Buffer, *vectors: Any) -> list[Any]:
    """Vectors of one value a channel, shaped to broadcast against x."""
    return [vector and vector.unsqueeze(*_other_dims(x)) for vector in vectors]


def _channel_vector(x: Spec) -> Spec:
    return x.like(x.shape[1:2], floats_only(x))


def _statistic(x: Spec) -> Spec:
    return x.like(x.shape[1:2], dtypes.widened(floats_only(x)))


def _channel_sum(plan: Plan, out: Buffer, x: Buffer) -> None:
    terms = _in_summing_order(plan, x).to(plan.accumulator(x.dtype))
    plan.reduce_and_map("add", [terms], _other_dims(x), lambda total: {_by_channel(x, out)[0]: total})


CHANNEL_SUM = Op(
    "channel_sum",
    "x",
    _channel_vector,
    _channel_sum,
    {"x": lambda g, specs: g.view(-1, 1, 1).expand(specs[0].shape) if len(g) else g.new_zeros(specs[0].shape)},
    order=Order.ANY,
)


def _pivot(plan: Plan, x: Buffer, wide: str) -> Expr:
    """A value of each channel. It comes from the middle, since padding makes the corners of an image untypical."""
    for dim in _other_dims(x):
        x = x.slice(dim, x.shape[dim] // 2, 1)
    # Only a conversion to float64 costs enough to be worth a pass of its own.
    return x if widened(x.dtype) == wide else plan.compute(x.to(wide), x.shape)


def plan_statistics(plan: Plan, mean: Buffer, variance: Buffer, x: Buffer, moments: Moments | None = None) -> None:
    """One pass, over x or else over its moments.

    Measuring from one of the channel's own values keeps a large mean from swamping the variance.
    """
    x, (mean, variance), wide = _in_summing_order(plan, x), _by_channel(x, mean, variance), plan.accumulator(x.dtype)
    pivot = _pivot(plan, x, wide)
    deviation = x.to(wide) - pivot
    terms = moments.about(pivot.widen()) if moments else (deviation, deviation * deviation)

    def finish(total: Expr, squares: Expr) -> Assignments:
        shift = total / _count(x)
        return {mean: pivot + shift, variance: call("maximum", squares / _count(x) - shift * shift, 0)}

    plan.reduce_and_map("add", terms, _other_dims(x), finish)


BATCH_STATISTICS = Op(
    "batch_statistics", "x", lambda x: (_statistic(x),) * 2, plan_statistics, outputs="mean variance", order=Order.ANY
)


def _update(plan: Plan, new_mean: Buffer, new_variance: Buffer, *inputs: Expr) -> None:
    wide = plan.accumulator(new_mean.dtype)
    old_mean, old_variance, mean, variance, momentum, correction = (x.to(wide) for x in inputs)
    # A batch that overflowed costs one skipped step, but an inf or a NaN in here would stay for good.
    kept, is_finite = 1 - momentum, call("abs", mean) + variance < math.inf
    plan.map(
        {
            new_mean: where(is_finite, kept * old_mean + momentum * mean, old_mean),
            new_variance: where(is_finite, kept * old_variance + momentum * correction * variance, old_variance),
        }
    )


UPDATE_RUNNING_STATISTICS = Op(
    "update_running_statistics",
    "running_mean running_variance mean variance momentum correction",
    lambda *specs: specs[:2],
    _update,
    numbers="momentum correction",
    mutates=2,
)


def _inverse_deviation(plan: Plan, variance: Buffer, eps: Expr) -> Expr:
    return 1 / call("sqrt", variance.to(plan.accumulator(variance.dtype)) + eps)


def _scale(plan: Plan, variance: Buffer, weight: Buffer | None, eps: Expr) -> Expr:
    inverse = _inverse_deviation(plan, variance, eps)
    return (inverse * weight.to(inverse.dtype) if weight else inverse).to(widened(variance.dtype))


def _normalise_by(plan: Plan, out: Buffer, x: Expr, *vectors: Any) -> None:
    mean, scale, bias = _by_channel(out, *vectors)
    scaled = (x - mean) * scale
    plan.map({out: scaled + bias if bias else scaled})


def _normalise(plan: Plan, out: Buffer, x: Buffer, mean: Buffer, variance: Buffer, *rest: Any) -> None:
    weight, bias, eps, _ = rest
    _normalise_by(plan, out, x, mean, plan.compute(_scale(plan, variance, weight, eps), mean.shape), bias)


def _grad_sums(plan: Plan, *arguments: Any, also: Assignments | None = None) -> None:
    """The gradients of the weight and the bias, and the line that the input's gradient has to lose."""
    *outputs, dy, x, mean, variance, eps = arguments
    dweight, dbias, level, slope, mean, variance = _by_channel(x, *outputs, mean, variance)
    dy, centred, wide = _summable(plan, dy, x), _in_summing_order(plan, x) - mean, plan.accumulator(x.dtype)
    inverse = _inverse_deviation(plan, variance, eps)

    def finish(total: Expr, moment: Expr) -> Assignments:
        line = {level: total / _count(x), slope: moment * inverse * inverse / _count(x)}
        return {dweight: moment * inverse, dbias: total, **line, **(also or {})}

    plan.reduce_and_map("add", [dy.to(wide), (dy * centred).to(wide)], _other_dims(x), finish)


def _input_grad(plan: Plan, dx: Buffer, dy: Expr, x: Expr, *rest: Any) -> None:
    (mean, scale, level, slope), from_batch = _by_channel(dx, *rest[:4]), rest[4]
    plan.map({dx: (dy - level - (x - mean) * slope if from_batch else dy) * scale})


def _normalise_grad(plan: Plan, dx: Buffer, dweight: Buffer, dbias: Buffer, dy: Expr, x: Buffer, *rest: Any) -> None:
    mean, variance, weight, eps, from_batch = rest
    dy, x = _summable(plan, dy, x, room=dx), _in_summing_order(plan, x)
    scale, level, slope = (plan.temporary(widened(x.dtype), mean.shape) for _ in range(3))
    scales, variances, weights = _by_channel(x, scale, variance, weight)
    also = {scales: _scale(plan, variances, weights, eps)}
    _grad_sums(plan, dweight, dbias, level, slope, dy, x, mean, variance, eps, also=also)
    _input_grad(plan, dx, dy, x, mean, scale, level, slope, from_batch)


BATCH_NORM_GRAD = Op(
    "batch_norm_grad",
    "dy x mean variance weight eps",
    lambda dy, x, *_: (x.like(), _statistic(x), _statistic(x)),
    _normalise_grad,
    attrs="from_batch",
    outputs="dx dweight dbias",
    numbers="eps",
    optional="weight",
    order=Order.CHANNELS_LAST,
    takes_expressions="dy",
)


def _batch_norm_grads(
    g: Tensor, x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, eps: float, from_batch: bool
) -> Sequence[Tensor]:
    if not mode.current().grad_enabled:
        return apply(BATCH_NORM_GRAD, (g, x, mean, variance, weight, eps), (from_batch,))
    # The gradient is itself to be differentiated, so spell it out in ops that have gradients.
    g, x, mean, variance = map(widen, (g, x, mean, variance))
    dims, shape = _other_dims(x), (len(mean), *[1] * (x.ndim - 2))
    centred = x - (x.mean(dims, keepdim=True) if from_batch else mean.view(shape))
    inverse = (((centred * centred).mean(dims, keepdim=True) if from_batch else variance.view(shape)) + eps).rsqrt()
    normalised = centred * inverse
    dweight, dbias = (g * normalised).sum(dims), g.sum(dims)
    dx = g - (dbias.view(shape) + normalised * dweight.view(shape)) / _count(x) if from_batch else g
    return dx * (inverse if weight is None else inverse * weight.view(shape)), dweight, dbias


# With `from_batch`, the mean and the variance are x's own, and the gradient allows for that.
BATCH_NORM = Op(
    "batch_norm",
    "x mean variance weight bias eps",
    lambda x, *_: x.like(),
    _normalise,
    {"x weight bias": _batch_norm_grads},
    attrs="from_batch",
    numbers="eps",
    optional="weight bias",
    order=Order.KEEP,
    ends_in_map=True,
)


# A Graph on a GPU takes the two apart into these, so that each piece can join the launch of a neighbour.
BATCH_NORM_SCALE = Op(
    "batch_norm_scale",
    "variance weight eps",
    lambda variance, *_: variance.like(dtype=dtypes.widened(variance.dtype)),
    lambda plan, out, *inputs: plan.map({out: _scale(plan, *inputs)}),
    numbers="eps",
    optional="weight",
    ends_in_map=True,
    takes_expressions="variance weight",
)
BATCH_NORM_BY_SCALE = Op(
    "batch_norm_by_scale",
    "x mean scale bias",
    lambda x, *_: x.like(),
    _normalise_by,
    optional="bias",
    order=Order.CHANNELS_LAST,
    ends_in_map=True,
    takes_expressions="x",
)
BATCH_NORM_GRAD_SUMS = Op(
    "batch_norm_grad_sums",
    "dy x mean variance eps",
    lambda dy, x, *_: (_statistic(x),) * 4,
    _grad_sums,
    outputs="dweight dbias level slope",
    numbers="eps",
    order=Order.ANY,
    takes_expressions="dy",
)
BATCH_NORM_INPUT_GRAD = Op(
    "batch_norm_input_grad",
    "dy x mean scale level slope",
    lambda dy, x, *_: x.like(),
    _input_grad,
    attrs="from_batch",
    order=Order.CHANNELS_LAST,
    ends_in_map=True,
    takes_expressions="dy x",
)


_VECTORS = "running_mean", "running_var", "weight", "bias"


@functools.lru_cache(maxsize=1024)
def _check(x: Spec, *specs: Spec | None) -> None:
    vectors = {name: spec for name, spec in zip(_VECTORS, specs, strict=True) if spec}
    if x.ndim < 2:
        raise RuntimeError(f"expected an input of shape [N, C, ...], got {list(x.shape)}")
    floats_only(x)
    for name, spec in vectors.items():
        if spec.dtype is not dtypes.widened(x.dtype):
            same_dtype(input=x, **{name: spec})
        if spec.shape != x.shape[1:2]:
            raise RuntimeError(
                f"an input of shape {list(x.shape)} needs {name} of shape [{x.shape[1]}], not {list(spec.shape)}"
            )
    if vectors:
        same_dtype(**vectors)


def check_norm(op: str, input: Tensor, vectors: Sequence[Tensor | None], training: bool, eps: float) -> Spec:
    spec, (running_mean, running_var) = require_tensor(op, input), vectors[:2]
    named = zip(_VECTORS, vectors, strict=True)
    specs = [None if vector is None else require_tensor(op, vector, name) for name, vector in named]
    try:
        _check(spec, *specs)
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError(f"{op}: give both running_mean and running_var; in training, both may be None")
    if (
        running_mean is not None
        and running_var is not None
        and mode.current().grad_enabled
        and (edge_of(running_mean) or edge_of(running_var))
    ):
        raise RuntimeError(f"{op}: running_mean and running_var must not require grad")
    if not eps >= 0:
        raise ValueError(f"{op}: eps must not be negative, got {eps}")
    return spec


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of [N, C, ...]: in training by the batch's statistics, which move the running ones.

    The four vectors share a dtype: the input's, or float32 if the input is half-precision.
    """
    running = running_mean, running_var
    spec = check_norm("batch_norm", input, (*running, weight, bias), training, eps)
    count = _count(spec)
    if training and count == 1:
        raise ValueError(
            f"batch_norm: expected more than 1 value per channel when training, got shape {list(spec.shape)}"
        )
    if not training:
        statistics = running
    elif count == 0:
        statistics = input.new_zeros(spec.shape[1]), input.new_ones(spec.shape[1])
    else:
        statistics = apply(BATCH_STATISTICS, (input,))
        if running_mean is not None:
            rate = momentum.reshape(()) if isinstance(momentum, Tensor) else float(momentum)
            apply(UPDATE_RUNNING_STATISTICS, (*running, *statistics, rate, count / (count - 1)))
    return apply(BATCH_NORM, (input, *statistics, weight, bias, float(eps)), (bool(training),))


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample of [N, C, ...]. The mean of the samples' statistics moves running ones."""
    shape = check_norm("instance_norm", input, (running_mean, running_var, weight, bias), use_input_stats, eps).shape
    if not use_input_stats or not input.numel():
        return batch_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    if (count := math.prod(shape[2:])) == 1:
        raise ValueError(f"instance_norm: expected more than 1 value per channel of a sample, got shape {list(shape)}")
    if running_mean is None and len(shape) == 4:
        return normalise_groups(input, shape[1], weight, bias, eps)
    x = input.reshape(1, -1, count)  # one sample, with the channels of all
    statistics = apply(BATCH_STATISTICS, (x,))
    if running_mean is not None:
        means = [statistic.view(shape[:2]).mean(0) for statistic in statistics]
        apply(UPDATE_RUNNING_STATISTICS, (running_mean, running_var, *means, float(momentum), count / (count - 1)))
    repeated = [None if vector is None else widen(vector).expand(shape[:2]).flatten() for vector in (weight, bias)]
    return apply(BATCH_NORM, (x, *statistics, *repeated, float(eps)), (True,)).view(shape)
