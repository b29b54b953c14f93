"""What is built on the pools of each rank: the norms of windows, and the reverse of maximum pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace

from minitensor.base.spec import Spec, integers
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floating, floating_input, widen
from minitensor.ops.math.comparison import where
from minitensor.ops.nn.images import Pair, batched, named, per_axis
from minitensor.ops.nn.pooling import avg_pool1d, avg_pool2d, max_pool1d, max_pool2d
from minitensor.ops.nn.volume_pooling import avg_pool3d, max_pool3d, wide_under_cpu_autocast
from minitensor.ops.tensor.scatter import SCATTER

_AVERAGES, _MAXIMA = (avg_pool1d, avg_pool2d, avg_pool3d), (max_pool1d, max_pool2d, max_pool3d)


def _lp_pool(axes: int, input: Tensor, power: float, kernel_size: Pair, stride: Pair | None, ceil_mode: bool) -> Tensor:
    op = f"lp_pool{axes}d"
    kind, taps = floating_input(op, input).dtype, math.prod(per_axis(op, "kernel_size", kernel_size, axes))
    if power == 0:
        raise ValueError(f"{op}: norm_type must not be 0")
    with named(op):
        if abs(power) == math.inf:
            sign = math.copysign(1, power)
            return sign * _MAXIMA[axes - 1](sign * input.abs(), kernel_size, stride, ceil_mode=ceil_mode)
        means = _AVERAGES[axes - 1](widen(input) ** power, kernel_size, stride, ceil_mode=ceil_mode)
    return ((where(means == 0, 0, means) * taps) ** (1 / power)).to(kind)  # a norm of zero has no slope


def lp_pool1d(
    input: Tensor, norm_type: float, kernel_size: Pair, stride: Pair | None = None, ceil_mode: bool = False
) -> Tensor:
    """`lp_pool2d` for sequences."""
    return _lp_pool(1, input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool2d(
    input: Tensor, norm_type: float, kernel_size: Pair, stride: Pair | None = None, ceil_mode: bool = False
) -> Tensor:
    """`sum(x ** p) ** (1 / p)` over each window, for a `norm_type` of p."""
    return _lp_pool(2, input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool3d(
    input: Tensor, norm_type: float, kernel_size: Pair, stride: Pair | None = None, ceil_mode: bool = False
) -> Tensor:
    """`lp_pool2d` for volumes."""
    return _lp_pool(3, input, norm_type, kernel_size, stride, ceil_mode)


def _bad_place(value: int, zeros: Spec, *_: object) -> Exception:
    return RuntimeError(f"index {value} is not among the {zeros.shape[-1]} places of an output's channel")


# Windows that overlap may share a maximum. As in PyTorch, each of them then gets its gradient.
MAX_UNPOOL = replace(
    SCATTER, name="max_unpool", grad={"source": lambda g, index, dim: g.gather(dim, index)}, fault=_bad_place
)


def _max_unpool(
    axes: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Pair,
    stride: Pair | None,
    padding: Pair,
    output_size: Sequence[int] | None,
) -> Tensor:
    op = f"max_unpool{axes}d"
    shape = floating_input(op, input).shape
    if require_tensor(op, indices, "indices").shape != shape:
        raise RuntimeError(f"{op}: indices of shape {list(indices.shape)} do not fit an input of shape {list(shape)}")
    taps = per_axis(op, "kernel_size", kernel_size, axes)
    strides = taps if stride is None else per_axis(op, "stride", stride, axes)

    def spread(x: Tensor) -> Tensor:
        window = zip(x.shape[2:], taps, strides, per_axis(op, "padding", padding, axes, 0), strict=True)
        usual = tuple((count - 1) * step + size - 2 * margin for count, size, step, margin in window)
        given = usual if output_size is None else integers(op, "output_size", output_size)
        sizes = given[2:] if len(given) == axes + 2 else given
        if len(sizes) != axes or any(
            abs(a - b) >= step or a < 0 for a, b, step in zip(sizes, usual, strides, strict=True)
        ):
            raise ValueError(f"{op}: output_size {list(given)} must be less than a stride away from {list(usual)}")
        zeros, values = x.new_zeros(*x.shape[:2], math.prod(sizes)), x.flatten(2)
        with named(op):
            return apply(MAX_UNPOOL, (zeros, indices.reshape(values.shape), values), (2, "set")).unflatten(2, sizes)

    return batched(op, wide_under_cpu_autocast(input), spread, axes)


def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """`max_unpool2d` for sequences."""
    return _max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put each value at the place that `max_pool2d` gave for it, among zeros."""
    return _max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """`max_unpool2d` for volumes."""
    return _max_unpool(3, input, indices, kernel_size, stride, padding, output_size)


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Divide [N, C, ...] by `(k + alpha * m) ** beta`, where m is the mean square over `size` neighbouring channels."""
    op = "local_response_norm"
    spec, (size,) = require_tensor(op, input), per_axis(op, "size", size, 1)
    if spec.ndim < 3:
        raise ValueError(f"{op}: expected an input of shape [N, C, L, ...], got {list(spec.shape)}")
    if not spec.numel:
        return input.clone()
    x = widen(input)
    with named(op):
        means = avg_pool2d(x.square().flatten(2), (size, 1), 1, (size // 2, 0))[:, : spec.shape[1]]
    return (x / (k + alpha * means.unflatten(2, spec.shape[2:])) ** beta).to(floating(spec))
