"""Copying out sliding windows, and adding them back into place. Each is the other's gradient.

The windows of [N, C, *sizes] have the shape [N, C, *taps, *counts].
"""

import itertools
import math
from collections.abc import Sequence

from minitensor.base.op import Op, Order
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.nn import images
from minitensor.ops.nn.images import Pair, batched, named, pair
from minitensor_kernels.dtypes import widened
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan
from minitensor_kernels.window import Axis


def _zeros_around(
    plan: Plan, dtype: str, shape: Sequence[int], window: Sequence[Axis], counts: Sequence[int]
) -> tuple[Buffer, Buffer]:
    """Zeros that reach as far as the windows do, and the part of them where the images belong."""
    reaches = [
        max(axis.padding + size, (count - 1) * axis.stride + axis.span)
        for size, axis, count in zip(shape[2:], window, counts, strict=True)
    ]
    whole = inner = plan.temporary(dtype, [*shape[:2], *reaches])
    plan.map({whole: 0})
    for dim, axis in enumerate(window, 2):
        inner = inner.slice(dim, axis.padding, shape[dim])
    return whole, inner


def _as_windows(padded: Buffer, shape: Sequence[int], window: Sequence[Axis]) -> Buffer:
    steps = list(zip(padded.strides[2:], window, strict=True))
    taps, slides = [step * axis.dilation for step, axis in steps], [step * axis.stride for step, axis in steps]
    return padded.restride(shape, [*padded.strides[:2], *taps, *slides])


def _infer_windows(x: Spec, window: Sequence[Axis], counts: Sequence[int]) -> Spec:
    return x.like((*x.shape[:2], *(axis.size for axis in window), *counts))


def _windows(plan: Plan, out: Buffer, x: Buffer, window: Sequence[Axis], counts: Sequence[int]) -> None:
    axes = zip(x.shape[2:], window, counts, strict=True)
    if any(axis.padding or (count - 1) * axis.stride + axis.span > size for size, axis, count in axes):
        padded, inner = _zeros_around(plan, x.dtype, x.shape, window, counts)
        plan.map({inner: x})
        x = padded
    plan.map({out: _as_windows(x, out.shape, window)})


def _disjoint_taps(axis: Axis, count: int) -> list[range]:
    """Runs of taps, within each of which no two meet the same pixel."""
    run = axis.size if count == 1 or axis.span <= axis.stride else axis.stride // math.gcd(axis.stride, axis.dilation)
    return [range(first, min(first + run, axis.size)) for first in range(0, axis.size, run)]


def _fold(plan: Plan, out: Buffer, x: Buffer, window: Sequence[Axis], sizes: Sequence[int]) -> None:
    counts = x.shape[-len(window) :]
    padded, inner = _zeros_around(plan, widened(x.dtype), out.shape, window, counts)
    for runs in itertools.product(*map(_disjoint_taps, window, counts)):
        totals, terms = _as_windows(padded, x.shape, window), x
        for dim, taps in enumerate(runs, 2):
            totals, terms = (part.slice(dim, taps.start, len(taps)) for part in (totals, terms))
        plan.map({totals: totals + terms})
    plan.map({out: inner})


WINDOWS: Op = Op(
    "windows",
    "x",
    _infer_windows,
    _windows,
    {"x": lambda g, specs, window: apply(FOLD, (g,), (window, specs[0].shape[2:]))},
    attrs="window counts",
    order=Order.ANY,
)
FOLD: Op = Op(
    "fold",
    "x",
    lambda x, window, sizes: x.like((*x.shape[:2], *sizes)),
    _fold,
    {"x": lambda g, specs, window: apply(WINDOWS, (g,), (window, specs[0].shape[-len(window) :]))},
    attrs="window sizes",
    order=Order.ANY,
)


@remembered
def _window(op: str, kernel_size: Pair, dilation: Pair, padding: Pair, stride: Pair) -> tuple[Axis, ...]:
    options = pair(op, "stride", stride), pair(op, "padding", padding, 0), pair(op, "dilation", dilation)
    return tuple(map(Axis, pair(op, "kernel_size", kernel_size), *options))


@remembered
def _unfolding(x: Spec, *options: Pair) -> tuple[tuple[Axis, ...], tuple[int, ...]]:
    window = _window("unfold", *options)
    with named("unfold"):
        return window, images.output_size(x, window)


def unfold(input: Tensor, kernel_size: Pair, dilation: Pair = 1, padding: Pair = 0, stride: Pair = 1) -> Tensor:
    """Copy each window of [N, C, H, W] into a column of [N, C * kH * kW, windows]."""

    def columns(x: Tensor) -> Tensor:
        attrs = _unfolding(x._spec, kernel_size, dilation, padding, stride)
        return apply(WINDOWS, (x,), attrs).flatten(4).flatten(1, 3)

    return batched("unfold", input, columns)


def fold(
    input: Tensor, output_size: Pair, kernel_size: Pair, dilation: Pair = 1, padding: Pair = 0, stride: Pair = 1
) -> Tensor:
    """Add each column of [N, C * kH * kW, windows] to its window in images of `output_size`: `unfold`'s transpose."""
    spec, sizes = require_tensor("fold", input), pair("fold", "output_size", output_size)
    window = _window("fold", kernel_size, dilation, padding, stride)
    with named("fold"):
        taps, counts = [axis.size for axis in window], images.output_size(spec.like((1, 1, *sizes)), window)
    if spec.ndim not in (2, 3) or spec.shape[-2] % math.prod(taps) or spec.shape[-1] != math.prod(counts):
        raise RuntimeError(
            f"fold: images of size {list(sizes)} have {list(counts)} windows of size {taps}, so expected an input of "
            f"shape [N, C * {math.prod(taps)}, {math.prod(counts)}], with or without N, but got {list(spec.shape)}"
        )
    shape = math.prod(spec.shape[:-2]), spec.shape[-2] // math.prod(taps), *taps, *counts
    folded = apply(FOLD, (input.reshape(shape),), (window, sizes))
    return folded if spec.ndim == 3 else folded.squeeze(0)
