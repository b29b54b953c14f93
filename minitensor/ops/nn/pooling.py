"""Maximum and average pooling. A window of None adapts to the size of the output."""

from collections.abc import Sequence
from typing import Any

from minitensor.base import dtypes
from minitensor.base.op import Op, Order
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor
from minitensor.ops.common.pointwise import floating_input, floats_only, numeric
from minitensor.ops.nn import integer_windows
from minitensor.ops.nn.images import Pair, as_row, batched, output_size, pair, per_axis
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import CHANNELS_LAST
from minitensor_kernels.plan import Plan
from minitensor_kernels.pooling import as_pixels
from minitensor_kernels.window import Axis, Window

OutputSize = int | Sequence[int | None]


def pooled(x: Spec, size: Sequence[int]) -> Spec:
    if not 0 < x.shape[2] * x.shape[3] < 2**31 or max(size) >= 2**31:
        raise RuntimeError(f"an image must have from 1 to 2**31 - 1 pixels, but the input has shape {list(x.shape)}")
    return x.like((*x.shape[:2], *size))


def _infer_max_pool(x: Spec, size: Sequence[int], window: Window | None) -> tuple[Spec, Spec]:
    out = pooled(x, size)
    return out.like(dtype=numeric(x)), out.like(dtype=dtypes.int32)


def _pick(plan: Plan, y: Buffer, x: Buffer, places: Buffer, window: Window | None) -> None:
    y, x, places = (as_pixels(plan.dense(images, CHANNELS_LAST)) for images in (y, x, places))
    plan.gather(y, x, places, 1)


def _max_pool_grad(g: Tensor, places: Tensor, specs: Sequence[Spec], window: Window | None) -> Tensor:
    return apply(MAX_POOL2D_GRAD, (g, places), (specs[0].shape, window))


MAX_POOL2D = Op(
    "max_pool2d",
    "x",
    _infer_max_pool,
    lambda plan, out, places, x, size, window: plan.max_pool(out, places, x, window),
    {"x": _max_pool_grad},
    attrs="size window",
    outputs="out places",
    order=Order.CHANNELS_LAST,
)
MAX_POOL2D_GRAD = Op(
    "max_pool2d_grad",
    "dy places",
    lambda dy, places, shape, window: dy.like(shape),
    lambda plan, dx, dy, places, shape, window: plan.max_pool_grad(dx, dy, places, window),
    {"dy": lambda g, places, window: apply(MAX_POOL2D_PICK, (g, places), (window,))},
    attrs="shape window",
    order=Order.CHANNELS_LAST,
)
MAX_POOL2D_PICK: Op = Op(
    "max_pool2d_pick",
    "x places",
    lambda x, places, window: x.like(places.shape),
    _pick,
    {"x": _max_pool_grad},
    attrs="window",
    order=Order.CHANNELS_LAST,
)

# `how` is the window, whether padding counts towards the divisor, and a fixed divisor or 0.
AVG_POOL2D = Op(
    "avg_pool2d",
    "x",
    lambda x, size, how: pooled(x, size).like(dtype=floats_only(x)),
    lambda plan, out, x, size, how: plan.average_pool(out, x, *how),
    {"x": lambda g, specs, how: apply(AVG_POOL2D_GRAD, (g,), (specs[0].shape, how))},
    attrs="size how",
    order=Order.CHANNELS_LAST,
)
AVG_POOL2D_GRAD: Op = Op(
    "avg_pool2d_grad",
    "dy",
    lambda dy, shape, how: dy.like(shape),
    lambda plan, dx, dy, shape, how: plan.average_pool_grad(dx, dy, *how),
    {"dy": lambda g, specs, how: apply(AVG_POOL2D, (g,), (specs[0].shape[2:], how))},
    attrs="shape how",
    order=Order.CHANNELS_LAST,
)


def _steps_over(axis: Axis, size: int, count: int) -> bool:
    """Whether the taps of one of `count` windows fall on both sides of the image, and none on it."""
    starts = range(-axis.padding, 0, axis.stride)[:count]
    return axis.dilation > size and any(start % axis.dilation >= size for start in starts)


@remembered
def size_and_window(
    op: str, x: Spec, size: Pair, stride: Pair | None, padding: Pair, dilation: Pair, ceil_mode: bool
) -> Any:
    """The size of the output, and the window."""
    sizes = pair(op, "kernel_size", size)
    strides = sizes if stride is None or stride in ((), []) else pair(op, "stride", stride)
    down, along = map(Axis, sizes, strides, pair(op, "padding", padding, 0), pair(op, "dilation", dilation))
    if any(axis.padding > axis.size // 2 for axis in (down, along)):
        raise RuntimeError(f"{op}: padding {padding} is more than half of the kernel size {size}")
    try:
        counts = output_size(x, (down, along), ceil_mode)
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None
    if any(map(_steps_over, (down, along), x.shape[2:], counts)):
        raise RuntimeError(f"{op}: with dilation {dilation}, a window on shape {list(x.shape)} covers only padding")
    return counts, (down, along)


def adapted(op: str, x: Tensor, size: OutputSize) -> tuple[int, ...]:
    floating_input(op, x)
    if 0 in x.shape[2:]:
        raise RuntimeError(f"{op}: the images of an input of shape {list(x.shape)} have no pixels")
    if isinstance(size, Sequence) and len(size) == x.ndim - 2:
        size = [given if wanted is None else wanted for wanted, given in zip(size, x.shape[2:], strict=True)]
    return per_axis(op, "output_size", size, x.ndim - 2, 0)  # type: ignore[arg-type]


def _pool(op: Op, x: Tensor, *attrs: Any) -> Any:
    """Sequences are pooled as so many images of one channel, in the order of memory they have."""
    images, channels, height, width = x._spec.shape
    if height > 1 or 1 in (channels, width):
        return apply(op, (x,), attrs)
    results = apply(op, (x.reshape(images * channels, 1, height, width),), attrs)
    shape = images, channels, *attrs[0]
    return tuple(y.view(shape) for y in results) if isinstance(results, tuple) else results.view(shape)


def _max_pool(x: Tensor, attrs: Any, return_indices: bool) -> Any:
    out, places = _pool(MAX_POOL2D, x, *attrs)
    return (out, places.long()) if return_indices else out


def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window, and on request its place in the image, as `row * W + column`."""
    options = kernel_size, stride, padding, dilation, ceil_mode
    return batched(
        "max_pool2d", input, lambda x: _max_pool(x, size_and_window("max_pool2d", x._spec, *options), return_indices)
    )


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool2d` with windows that give an output of this size. A size of None keeps the input's."""
    op = "adaptive_max_pool2d"
    return batched(op, input, lambda x: _max_pool(x, (adapted(op, x, output_size), None), return_indices))


def fixed_divisor(op: str, divisor_override: int | None) -> int:
    """0 stands for none."""
    if divisor_override == 0:
        raise RuntimeError(f"{op}: divisor_override must not be 0")
    return 0 if divisor_override is None else integer(op, "divisor_override", divisor_override)


def avg_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window."""
    divisor = fixed_divisor("avg_pool2d", divisor_override)

    def pool(x: Tensor) -> Tensor:
        size, window = size_and_window("avg_pool2d", x._spec, kernel_size, stride, padding, 1, ceil_mode)
        if x._spec.dtype is dtypes.int64:
            return integer_windows.average(x, window, size, count_include_pad, divisor)
        return _pool(AVG_POOL2D, x, size, (window, bool(count_include_pad), divisor))

    return batched("avg_pool2d", input, pool)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool2d` with windows that give an output of this size. A size of None keeps the input's."""
    op = "adaptive_avg_pool2d"
    return batched(op, input, lambda x: _pool(AVG_POOL2D, x, adapted(op, x, output_size), (None, False, 0)))


def max_pool1d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window, and on request its place in the sequence."""
    window = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
    return as_row("max_pool1d", max_pool2d, input, window, ceil_mode=ceil_mode, return_indices=return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of a sequence."""
    window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    return as_row("avg_pool1d", avg_pool2d, input, window, ceil_mode=ceil_mode, count_include_pad=count_include_pad)


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool1d` with windows that give an output of this length."""
    size = {"output_size": output_size}
    return as_row("adaptive_max_pool1d", adaptive_max_pool2d, input, size, return_indices=return_indices)


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool1d` with windows that give an output of this length."""
    return as_row("adaptive_avg_pool1d", adaptive_avg_pool2d, input, {"output_size": output_size})
