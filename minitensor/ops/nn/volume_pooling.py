"""Pooling in three dimensions, as two poolings of images: of each plane, and then along the depth."""

from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import floating_input, floats_only, widen
from minitensor.ops.nn import integer_windows
from minitensor.ops.nn.images import Pair, batched, named, per_axis
from minitensor.ops.nn.pooling import (
    OutputSize,
    adapted,
    adaptive_max_pool2d,
    fixed_divisor,
    max_pool2d,
    pooled,
    size_and_window,
)
from minitensor_kernels.expression import Buffer
from minitensor_kernels.plan import Plan

# The arguments of a pooling of images, for the planes and for the depth.
_Passes = tuple[dict[str, Any], dict[str, Any]]


@remembered
def _sliding(
    op: str, kernel_size: Pair, stride: Pair | None, padding: Pair, dilation: Pair | None, ceil_mode: bool
) -> _Passes:
    given = {"kernel_size": kernel_size, "stride": kernel_size if stride in (None, (), []) else stride}
    given |= {"padding": padding} if dilation is None else {"padding": padding, "dilation": dilation}
    planes: dict[str, Any] = {"ceil_mode": ceil_mode}
    depth = planes.copy()
    for name, value in given.items():
        neutral = int(name != "padding")
        first, *rest = per_axis(op, name, value, 3, neutral)
        planes[name], depth[name] = rest, (first, neutral)
    return planes, depth


def _adaptive(op: str, x: Tensor, output_size: OutputSize) -> _Passes:
    first, *rest = adapted(op, x, output_size)
    return {"output_size": rest}, {"output_size": (first, None)}


def wide_under_cpu_autocast(x: Tensor) -> Tensor:
    """PyTorch then pools volumes, and unpools, in float32."""
    return widen(x) if x.device.type != "cuda" and mode.is_autocasting(x.device.type) else x


def _planes(x: Tensor) -> Tensor:
    """As images of one channel, which are pooled in the order of memory that they have."""
    samples, channels, depth, height, width = x._spec.shape
    return x.reshape(samples * channels * depth, 1, height, width)


def _columns(planes: Tensor, x: Tensor) -> Tensor:
    """The pooled planes of x as images that have a row for each plane."""
    (samples, channels, depth, _, _), (_, _, height, width) = x._spec.shape, planes._spec.shape
    return planes.view(samples * channels, 1, depth, height * width)


def _volumes(columns: Tensor, planes: Tensor, x: Tensor) -> Tensor:
    (samples, channels, *_), (_, _, height, width) = x._spec.shape, planes._spec.shape
    return columns.view(samples, channels, columns._spec.shape[2], height, width)


def _maximum(op: str, pool: Callable[..., Any], x: Tensor, passes: _Passes, return_indices: bool) -> Any:
    if not (return_indices and pool is max_pool2d):  # which PyTorch's autocast leaves as it is
        x = wide_under_cpu_autocast(x)
    is_recorded = x.requires_grad and mode.current().grad_enabled
    with named(op, "with the volume as planes"):
        if not (return_indices or is_recorded):
            planes = pool(_planes(x), **passes[0])
            return _volumes(pool(_columns(planes, x), **passes[1]), planes, x)
        planes, within = pool(_planes(x.detach() if is_recorded else x), **passes[0], return_indices=True)
        out, among = pool(_columns(planes, x), **passes[1], return_indices=True)
    plane = among // among.shape[3]
    places = _volumes(plane * x.shape[3:].numel() + _columns(within, x).gather(2, plane), planes, x)
    # Backward is then one scatter into the volume, and not one for each pass.
    out = x.flatten(2).gather(2, places.flatten(2)).view(places.shape) if is_recorded else _volumes(out, planes, x)
    return (out, places) if return_indices else out


def max_pool3d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window, and on request its place in the flattened volume."""
    op = "max_pool3d"
    passes = _sliding(op, kernel_size, stride, padding, dilation, ceil_mode)
    return batched(op, input, lambda x: _maximum(op, max_pool2d, x, passes, return_indices), 3)


def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool3d` with windows that give an output of this size. A size of None keeps the input's."""
    op = "adaptive_max_pool3d"
    return batched(
        op, input, lambda x: _maximum(op, adaptive_max_pool2d, x, _adaptive(op, x, output_size), return_indices), 3
    )


def _stages(plan: Plan, x: Buffer, y: Buffer) -> tuple[tuple[Buffer, Buffer], tuple[Buffer, Buffer]]:
    """For each of the two poolings from x to y, its larger images and its smaller ones. Both have no gaps."""
    count, depth, area = x.shape[0] * x.shape[1], x.shape[2], y.shape[3] * y.shape[4]
    planes = plan.temporary(x.dtype, (count * depth, 1, *y.shape[3:]))
    columns = planes.reshape(count, 1, depth, area), y.reshape(count, 1, y.shape[2], area)
    return (x.reshape(count * depth, 1, *x.shape[3:]), planes), columns


def _average(plan: Plan, y: Buffer, x: Buffer, size: Sequence[int], how: Sequence[Any]) -> None:
    for (large, small), options in zip(_stages(plan, plan.dense(x), y), how, strict=True):
        plan.average_pool(small, large, *options)


def _average_grad(plan: Plan, dx: Buffer, dy: Buffer, shape: Sequence[int], how: Sequence[Any]) -> None:
    for (large, small), options in zip(_stages(plan, dx, plan.dense(dy))[::-1], how[::-1], strict=True):
        plan.average_pool_grad(large, small, *options)


def _infer_average(x: Spec, size: Sequence[int], how: Sequence[Any]) -> Spec:
    pooled(x.like((1, 1, *x.shape[3:])), size[1:])
    pooled(x.like((1, 1, x.shape[2], max(size[1] * size[2], 1))), size[:1])
    return x.like((*x.shape[:2], *size), floats_only(x))


# `how` is that of AVG_POOL2D, for the planes and for the depth.
AVG_POOL3D = Op(
    "avg_pool3d",
    "x",
    _infer_average,
    _average,
    {"x": lambda g, specs, how: apply(AVG_POOL3D_GRAD, (g,), (specs[0].shape, how))},
    attrs="size how",
)
AVG_POOL3D_GRAD: Op = Op(
    "avg_pool3d_grad",
    "dy",
    lambda dy, shape, how: dy.like(shape),
    _average_grad,
    {"dy": lambda g, specs, how: apply(AVG_POOL3D, (g,), (specs[0].shape[2:], how))},
    attrs="shape how",
)


def _averaged(op: str, x: Tensor, attrs: tuple[Any, ...]) -> Tensor:
    """Half precision is rounded only after the second pooling."""
    kind = floating_input(op, x).dtype
    if dtypes.widened(kind) is kind:
        return apply(AVG_POOL3D, (x,), attrs)
    return apply(AVG_POOL3D, (widen(x := wide_under_cpu_autocast(x)),), attrs).to(x.dtype)


@remembered
def _averaging(
    x: Spec, kernel_size: Pair, stride: Pair | None, padding: Pair, ceil_mode: bool, counts_padding: bool, divisor: int
) -> tuple[Any, ...]:
    def pooling(sides: Sequence[int], options: dict[str, Any]) -> Any:
        size, step, margin = (options[name] for name in ("kernel_size", "stride", "padding"))
        return size_and_window("avg_pool2d", x.like((1, 1, *sides)), size, step, margin, 1, ceil_mode)

    planes, depth = _sliding("avg_pool3d", kernel_size, stride, padding, None, ceil_mode)
    with named("avg_pool3d", "with the volume as planes"):
        (size, across), ((count, _), along) = pooling(x.shape[3:], planes), pooling((x.shape[2], 1), depth)
    return (count, *size), ((across, counts_padding, divisor), (along, counts_padding, int(divisor != 0)))


def avg_pool3d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of a volume."""
    op = "avg_pool3d"
    options = kernel_size, stride, padding, ceil_mode, bool(count_include_pad), fixed_divisor(op, divisor_override)

    def pool(x: Tensor) -> Tensor:
        attrs = _averaging(x._spec, *options)
        if x._spec.dtype is not dtypes.int64:
            return _averaged(op, x, attrs)
        size, ((across, *_), (along, *_)) = attrs  # two passes would round twice
        return integer_windows.average(x, (along[0], *across), size, count_include_pad, divisor_override)

    return batched(op, input, pool, 3)


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool3d` with windows that give an output of this size. A size of None keeps the input's."""
    op = "adaptive_avg_pool3d"
    return batched(op, input, lambda x: _averaged(op, x, (adapted(op, x, output_size), ((None, False, 0),) * 2)), 3)
