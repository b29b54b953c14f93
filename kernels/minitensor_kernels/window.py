"""How a convolution or a pooling window slides along one axis."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer


class Axis(NamedTuple):
    """Output `p` reads the inputs `p * stride - padding + tap * dilation`, for each tap below `size`."""

    size: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


Window = tuple[Axis, Axis]  # down the height, then along the width


def _phase(dim: int, phase: int, axis: Axis, dx: Buffer, weight: Buffer) -> tuple[Axis, Buffer, Buffer]:
    """The inputs at `phase`, `phase + stride`, ... meet only some of the taps, and form a convolution of stride 1."""
    shared = math.gcd(axis.stride, axis.dilation)
    gap, (distance, misses) = axis.stride // shared, divmod(phase + axis.padding, shared)
    # Those for which tap * dilation == phase + padding, modulo the stride.
    taps = range(axis.size if misses else distance * pow(axis.dilation // shared, -1, gap) % gap, axis.size, gap)
    first_tap = taps[0] if taps else 0
    first_output = (phase + axis.padding - first_tap * axis.dilation) // axis.stride
    backwards = Axis(len(taps), 1, -first_output, -gap * axis.dilation // axis.stride)
    count = layout.ceil_div(dx.shape[dim] - phase, axis.stride)
    return backwards, dx.slice(dim, phase, count, axis.stride), weight.slice(dim, first_tap, len(taps), gap)


def phases(dx: Buffer, weight: Buffer, window: Window) -> Iterator[tuple[Window, Buffer, Buffer]]:
    """Cut an input gradient into convolutions of dy that multiply no zeros: a window, a part of dx, and its taps."""
    counts = (range(min(axis.stride, size)) for axis, size in zip(window, dx.shape[-2:], strict=True))
    for row, column in itertools.product(*counts):
        down, part, taps = _phase(-2, row, window[0], dx, weight)
        along, part, taps = _phase(-1, column, window[1], part, taps)
        yield (down, along), part, taps
