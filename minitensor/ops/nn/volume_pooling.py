"""Pooling in three dimensions, as two poolings of images: of each plane, and then along the depth."""

from collections.abc import Callable
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.remembering import remembered
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import floating_input, widen
from minitensor.ops.nn import integer_windows
from minitensor.ops.nn.images import Pair, batched, named, per_axis
from minitensor.ops.nn.pooling import (
    OutputSize,
    adapted,
    adaptive_avg_pool2d,
    adaptive_max_pool2d,
    avg_pool2d,
    max_pool2d,
)
from minitensor_kernels.window import Axis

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


def _average(op: str, pool: Callable[..., Tensor], x: Tensor, passes: _Passes) -> Tensor:
    floating_input(op, x := wide_under_cpu_autocast(x))
    with named(op, "with the volume as planes"):
        planes = pool(_planes(widen(x)), **passes[0])
        return _volumes(pool(_columns(planes, x), **passes[1]), planes, x).to(x.dtype)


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
    planes, depth = _sliding(op, kernel_size, stride, padding, None, ceil_mode)
    planes = planes | {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    depth = depth | {
        "count_include_pad": count_include_pad,
        "divisor_override": None if divisor_override is None else 1,
    }

    def pool(x: Tensor) -> Tensor:
        if x.dtype is not dtypes.int64:
            return _average(op, avg_pool2d, x, (planes, depth))
        # Two passes would round twice. Pooling no samples checks the options, and gives the size.
        counts = pool(x[:0].float()).shape[2:]
        options = ((depth[name][0], *planes[name]) for name in ("kernel_size", "stride", "padding"))
        return integer_windows.average(
            x, tuple(map(Axis, *options)), tuple(counts), count_include_pad, divisor_override
        )

    return batched(op, input, pool, 3)


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool3d` with windows that give an output of this size. A size of None keeps the input's."""
    op = "adaptive_avg_pool3d"
    return batched(op, input, lambda x: _average(op, adaptive_avg_pool2d, x, _adaptive(op, x, output_size)), 3)
