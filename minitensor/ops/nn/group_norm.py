"""Group norm of images, which reads them row-major or channels-last, as they lie, and gives the same bits either way.

It sums each channel of each sample, works out the groups from those few numbers, and then maps the images.
"""

from collections.abc import Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.math.reduction import as_pixels
from minitensor.ops.nn.norm_grads import differentiable_grads
from minitensor_kernels.expression import Buffer, Expr, call
from minitensor_kernels.plan import Plan


def _grouped(x: Any, groups: int) -> Any:
    """A value for each channel, [C] or [N, C, ...], as [groups, C / groups] or [N, groups, C / groups]."""
    if x is None:
        return None
    at = min(len(x.shape) - 1, 1)
    size, step = x.shape[at] // groups, x.strides[at]
    return x.restride((*x.shape[:at], groups, size), (*x.strides[:at], size * step, step))


def _over_group(plan: Plan, terms: Sequence[Expr], like: Buffer) -> Sequence[Expr]:
    return plan.reduce_rows("add", terms, like, [2])


def _normalise(plan: Plan, out: Buffer, mean: Buffer, inverse: Buffer, x: Buffer, *rest: Any) -> None:
    """Measuring from one of each channel's own values keeps a large mean from swamping the variance."""
    (weight, bias, eps, groups), wide, images = rest, plan.accumulator(x.dtype), as_pixels(plan, x)
    pixels, count = images.shape[2], images.shape[2] * images.shape[1] // groups
    pivot = images.slice(2, pixels // 2, 1)

    def moments(images: Buffer) -> Sequence[Expr]:
        deviation = (images - pivot).to(wide)
        return deviation, deviation * deviation

    total, squares = (_grouped(each, groups) for each in plan.sum_pixels(moments, images))
    own = _grouped(pivot, groups).to(wide) + total / pixels
    centre = _over_group(plan, [own], total)[0] / total.shape[2]
    (spread,) = _over_group(plan, [squares - total * total / pixels + (own - centre) * (own - centre) * pixels], total)
    variance = call("maximum", spread / count, 0)
    plan.map({_grouped(mean, groups): centre, _grouped(inverse, groups): 1 / call("sqrt", variance + eps)})
    value = (x - mean.unsqueeze(2, 3)) * inverse.unsqueeze(2, 3)
    value = value * weight.unsqueeze(1, 2) if weight else value
    plan.map({out: value + bias.unsqueeze(1, 2) if bias else value})


def _grads(plan: Plan, dx: Buffer, dweight: Buffer, dbias: Buffer, dy: Buffer, x: Buffer, *rest: Any) -> None:
    (mean, inverse, weight, groups), wide = rest, plan.accumulator(x.dtype)
    count = x.numel // (x.shape[0] * groups)

    def terms(x: Buffer, dy: Buffer) -> Sequence[Expr]:
        return dy.to(wide), (dy * (x - mean.unsqueeze(2))).to(wide)

    sums = plan.sum_pixels(terms, as_pixels(plan, x), as_pixels(plan, dy))
    total, moment, own_inverse = (_grouped(each, groups) for each in (*sums, inverse))
    dweight, dbias, moment = _grouped(dweight, groups), _grouped(dbias, groups), moment * own_inverse.to(wide)
    outputs = dweight.unsqueeze(0), dbias.unsqueeze(0)
    plan.reduce_and_map("add", [moment, total], [0], lambda *totals: dict(zip(outputs, totals, strict=True)))
    scaled = [each * _grouped(weight, groups).to(wide) if weight else each for each in (total, moment)]
    level, slope = (plan.temporary(mean.dtype, mean.shape) for _ in range(2))
    first, second = _over_group(plan, scaled, total)
    plan.map({_grouped(level, groups): first / count, _grouped(slope, groups): second / count * own_inverse.to(wide)})
    mean, inverse, level, slope = (each.unsqueeze(2, 3) for each in (mean, inverse, level, slope))
    plan.map({dx: ((dy * weight.unsqueeze(1, 2) if weight else dy) - level - (x - mean) * slope) * inverse})


GROUP_NORM_GRAD = Op(
    "group_norm_grad",
    "dy x mean inverse weight",
    lambda dy, x, mean, *_: (x.like(), *[mean.like(x.shape[1:2])] * 2),
    _grads,
    attrs="groups",
    outputs="dx dweight dbias",
    optional="weight",
    order=Order.KEEP,
)


def _rule(g: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None, eps: float, groups: int) -> Any:
    if not mode.current().grad_enabled:
        return apply(GROUP_NORM_GRAD, (g, x, mean, inverse, weight), (groups,))
    grouped = len(x), groups, x.shape[1] // groups, -1
    weight = None if weight is None else weight.reshape(groups, -1, 1)
    dx, *affine = differentiable_grads(g.reshape(grouped), x.reshape(grouped), weight, eps, (2, 3), True)
    return dx.reshape(x.shape), *(each.sum((0, 3)).flatten() for each in affine)


def _infer(x: Spec, *_: Any) -> tuple[Spec, ...]:
    """The statistics are repeated for each channel of a group."""
    return x.like(), *[x.like(x.shape[:2], dtypes.widened(x.dtype))] * 2


GROUP_NORM = Op(
    "group_norm",
    "x weight bias eps",
    _infer,
    _normalise,
    {"x weight bias": _rule},
    attrs="groups",
    outputs="out mean inverse",
    numbers="eps",
    optional="weight bias",
    order=Order.KEEP,
)
