"""Cutting volumes into the planes that windows along their depth meet, and adding those back into place.

Each is the other's gradient. The planes of [N, C, D, H, W] are images: one for each sample and window,
with the channels [groups, taps, C / groups].
"""

from collections.abc import Iterator, Sequence

from minitensor.base.op import Op, Order
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor_kernels.dtypes import widened
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import CHANNELS_LAST, ceil_div
from minitensor_kernels.plan import Plan
from minitensor_kernels.window import Axis

_SHORT_RUN = 8  # of a group's channels. All taps of fewer are better transposed together


def _split(x: Buffer, dim: int, *sizes: int) -> Buffer:
    strides = [x.strides[dim]]
    for size in reversed(sizes[1:]):
        strides.insert(0, strides[0] * size)
    return x.restride(
        [*x.shape[:dim], *sizes, *x.shape[dim + 1 :]], [*x.strides[:dim], *strides, *x.strides[dim + 1 :]]
    )


def _taps(planes: Buffer, volume: Buffer, axis: Axis, groups: int) -> Iterator[tuple[Buffer, Buffer, list[Buffer]]]:
    """For each tap: its planes that meet the volume, those of the volume, and its planes that meet padding."""
    (samples, channels, depth), count = volume.shape[:3], planes.shape[0] // volume.shape[0]
    planes = _split(_split(planes, 1, groups, axis.size, channels // groups), 0, samples, count)
    volume = _split(volume.permute(0, 2, 1, 3, 4), 2, groups, 1, channels // groups)
    for tap in range(axis.size):
        offset, own = tap * axis.dilation - axis.padding, planes.slice(3, tap, 1)
        start, stop = (min(max(ceil_div(edge - offset, axis.stride), 0), count) for edge in (0, depth))
        inside = volume.slice(1, start * axis.stride + offset, stop - start, axis.stride)
        yield own.slice(1, start, stop - start), inside, [own.slice(1, 0, start), own.slice(1, stop, count - stop)]


def _has_short_runs(volume: Buffer, axis: Axis, groups: int) -> bool:
    return axis.size > 1 and volume.shape[1] // groups < _SHORT_RUN


def _cut(plan: Plan, out: Buffer, x: Buffer, axis: Axis, count: int, groups: int) -> None:
    if not out.numel:
        return
    planes = plan.temporary(out.dtype, out.shape) if _has_short_runs(x, axis, groups) else out
    for inside, source, margins in _taps(planes, x, axis, groups):
        plan.map_each([{inside: source}, *({margin: 0} for margin in margins if margin.numel)])
    if planes is not out:
        plan.map({out: planes})


def _join(plan: Plan, out: Buffer, x: Buffer, axis: Axis, shape: Sequence[int], groups: int) -> None:
    if not out.numel:
        return
    is_short, overlaps = _has_short_runs(out, axis, groups), axis.span > axis.stride
    x = plan.dense(x) if is_short else plan.dense(x, CHANNELS_LAST) if overlaps else x
    total = plan.temporary(widened(x.dtype), out.shape, None if is_short else (0, 2, 3, 4, 1)) if overlaps else out
    if overlaps or sum(inside.numel for inside, _, _ in _taps(x, out, axis, groups)) < out.numel:
        plan.map({total: 0})
    for inside, target, _ in _taps(x, total, axis, groups):
        plan.map({target: target + inside if overlaps else inside})
    if overlaps:
        plan.map({out: total})


def _infer_planes(x: Spec, axis: Axis, count: int, groups: int) -> Spec:
    return x.like((x.shape[0] * count, x.shape[1] * axis.size, *x.shape[3:]))


CUT_PLANES: Op = Op(
    "cut_planes",
    "x",
    _infer_planes,
    _cut,
    {"x": lambda g, specs, axis, groups: apply(JOIN_PLANES, (g,), (axis, specs[0].shape, groups))},
    attrs="axis count groups",
    order=Order.CHANNELS_LAST,
)
JOIN_PLANES: Op = Op(
    "join_planes",
    "x",
    lambda x, axis, shape, groups: x.like(shape),
    _join,
    {"x": lambda g, specs, axis, groups: apply(CUT_PLANES, (g,), (axis, specs[0].shape[0] // max(len(g), 1), groups))},
    attrs="axis shape groups",
    order=Order.ANY,
)
