"""Convolution and average pooling of int64, which the kernels for floats do not take. They copy out every window."""

from collections.abc import Sequence

from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.nn.windows import FOLD, WINDOWS
from minitensor.ops.tensor.creation import arange
from minitensor_kernels.window import Axis


def _by_group(x: Tensor, dim: int, groups: int) -> Tensor:
    """A matrix for each group of the dimension `dim`, whose columns are all the later dimensions."""
    return x.flatten(dim + 1).unflatten(dim, (groups, x.shape[dim] // groups))


def convolve(x: Tensor, weight: Tensor, window: Sequence[Axis], counts: tuple[int, ...], groups: int) -> Tensor:
    columns = apply(WINDOWS, (x,), (window, counts)).flatten(1, 1 + len(window))
    return (_by_group(weight, 0, groups) @ _by_group(columns, 1, groups)).reshape(len(x), len(weight), *counts)


def spread(x: Tensor, weight: Tensor, window: Sequence[Axis], sizes: tuple[int, ...], groups: int) -> Tensor:
    columns = _by_group(weight, 0, groups).mT @ _by_group(x, 1, groups)
    shape = len(x), groups * weight.shape[1], *weight.shape[2:], *x.shape[2:]
    return apply(FOLD, (columns.reshape(shape),), (window, sizes))


def average(
    x: Tensor, window: Sequence[Axis], counts: tuple[int, ...], count_padding: bool, divisor: int | None
) -> Tensor:
    """Rounded towards zero."""
    sums = apply(WINDOWS, (x,), (window, counts)).flatten(2, 1 + len(window)).sum(2)
    pixels = x.new_ones(())
    for size, axis, count in zip(x.shape[2:], window, counts, strict=True):
        starts, margin = arange(count, device=x.device) * axis.stride - axis.padding, axis.padding * bool(count_padding)
        pixels = pixels.unsqueeze(-1) * ((starts + axis.size).clamp(max=size + margin) - starts.clamp(min=-margin))
    return sums.div(divisor or pixels, rounding_mode="trunc")
