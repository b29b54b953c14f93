"""Convolution. Its three passes are the three derivatives of one trilinear form, so they are each other's gradients.

Transposed convolution is the gradient for the input, used forwards.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minitensor.base import dtypes, mode
from minitensor.base.op import Op, Order
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, integer
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floats_only, same_dtype
from minitensor.ops.nn import integer_windows
from minitensor.ops.nn.batch_norm import CHANNEL_SUM
from minitensor.ops.nn.images import Pair, as_row, batched, named, output_size, pair, per_axis
from minitensor.ops.tensor.joining import cat
from minitensor_kernels.epilogue import PLAIN, Epilogue
from minitensor_kernels.expression import Buffer
from minitensor_kernels.layout import CHANNELS_LAST, ceil_div
from minitensor_kernels.plan import Plan
from minitensor_kernels.window import Axis, Window

_FEW_TAPS, _SAVING_WORTH_A_COPY = 64, 8


def check_convolution(x: Spec, weight: Spec, bias: Spec | None, groups: int) -> None:
    same_dtype(input=x, weight=weight, bias=bias)
    filters, channels = weight.shape[:2]
    if groups < 1 or filters % groups:
        raise RuntimeError(
            f"the {filters} filters of a weight of shape {list(weight.shape)} do not form {groups} groups"
        )
    if x.shape[1] != channels * groups:
        raise RuntimeError(
            f"with groups={groups}, a weight of shape {list(weight.shape)} needs {channels * groups} input channels, "
            f"but the input has shape {list(x.shape)}"
        )
    if bias and bias.shape != (filters,):
        raise RuntimeError(f"a bias of shape {list(bias.shape)} does not fit a weight of shape {list(weight.shape)}")


def _infer_conv2d(x: Spec, weight: Spec, bias: Spec | None, window: Window, groups: int) -> Spec:
    check_convolution(x, weight, bias, groups)
    return x.like((x.shape[0], weight.shape[0], *output_size(x, window)), floats_only(x))


def _cost(y: Spec, weight: Spec) -> int:
    return 2 * y.numel * math.prod(weight.shape[1:])


def _input_grad(dy: Tensor, weight: Tensor, x: Spec, window: Window, groups: int) -> Tensor:
    return apply(CONV2D_INPUT_GRAD, (dy, weight), (x.shape, window, groups))


def _weight_grad(dy: Tensor, x: Tensor, weight: Spec, window: Window, groups: int) -> Tensor:
    return apply(CONV2D_WEIGHT_GRAD, (dy, x), (weight.shape, window, groups))


def _infer_grad(dy: Spec, other: Spec, shape: Sequence[int], *_: Any) -> Spec:
    return dy.like(shape, same_dtype(gradient=dy, other=other))


def _taps_per_pixel(window: Sequence[Axis]) -> int:
    """How many an input gradient multiplies, those that meet only padding among them."""
    return math.prod(ceil_div(axis.size, axis.stride // math.gcd(axis.stride, axis.dilation)) for axis in window)


def plan_input_grad(
    plan: Plan, dx: Buffer, dy: Buffer, weight: Buffer, window: Window, groups: int, epilogue: Epilogue = PLAIN
) -> None:
    """Most of a filter that is far larger than dy would meet only padding. Then the two change roles."""
    down, along = (
        Axis(size, axis.dilation, axis.padding, axis.stride) for size, axis in zip(dy.shape[2:], window, strict=True)
    )
    if not dx.numel or _taps_per_pixel(window) <= max(_FEW_TAPS, _SAVING_WORTH_A_COPY * _taps_per_pixel([down, along])):
        plan.convolve_input_grad(dx, dy, weight, window, groups, epilogue)
        return
    (images, _, *sizes), channels = dx.shape, weight.shape[1]
    swapped = plan.temporary(dx.dtype, [channels, groups * images, *sizes], CHANNELS_LAST)
    plan.convolve_input_grad(swapped, weight.permute(1, 0, 2, 3), dy.permute(1, 0, 2, 3), (down, along), groups)
    maps = []
    for group in range(groups):
        part = dx.slice(1, group * channels, channels)
        product = swapped.slice(1, group * images, images).permute(1, 0, 2, 3)
        maps.append({part: epilogue.for_view(part, of=dx).applied_to(product, dx.dtype)})
    plan.map_each(maps)


CONV2D = Op(
    "conv2d",
    "x weight bias",
    _infer_conv2d,
    lambda plan, *arguments: plan.convolve(*arguments),
    {
        "x": lambda g, weight, specs, window, groups: _input_grad(g, weight, specs[0], window, groups),
        "weight": lambda g, x, specs, window, groups: _weight_grad(g, x, specs[1], window, groups),
        "bias": lambda g: apply(CHANNEL_SUM, (g,)),
    },
    attrs="window groups",
    optional="bias",
    order=Order.CHANNELS_LAST,
    cost=lambda outputs, inputs, *_: _cost(outputs[0], inputs[1]),
    amp="lower",
)
CONV2D_INPUT_GRAD = Op(
    "conv2d_input_grad",
    "dy weight",
    _infer_grad,
    lambda plan, dx, dy, weight, shape, *how: plan_input_grad(plan, dx, dy, weight, *how),
    {
        "dy": lambda g, weight, window, groups: apply(CONV2D, (g, weight, None), (window, groups)),
        "weight": lambda g, dy, specs, window, groups: _weight_grad(dy, g, specs[1], window, groups),
    },
    attrs="shape window groups",
    order=Order.CHANNELS_LAST,
    cost=lambda outputs, inputs, *_: _cost(*inputs),
)
CONV2D_WEIGHT_GRAD = Op(
    "conv2d_weight_grad",
    "dy x",
    _infer_grad,
    lambda plan, dweight, dy, x, shape, *how: plan.convolve_weight_grad(dweight, dy, x, *how),
    {
        "dy": lambda g, x, window, groups: apply(CONV2D, (x, g, None), (window, groups)),
        "x": lambda g, dy, specs, window, groups: _input_grad(dy, g, specs[1], window, groups),
    },
    attrs="shape window groups",
    order=Order.ANY,
    cost=lambda outputs, inputs, *_: _cost(inputs[0], outputs[0]),
)


def padding_of(op: str, padding: Pair | str, strides: Sequence[int]) -> tuple[int, ...]:
    """For each axis. It is zero for "same", whose margins depend on the window."""
    if not isinstance(padding, str):
        return pair(op, "padding", padding, 0) if len(strides) == 2 else per_axis(op, "padding", padding, 3, 0)
    if padding not in ("valid", "same"):
        raise RuntimeError(f"{op}: padding must be 'valid', 'same' or integers, not {padding!r}")
    if padding == "same" and max(strides) > 1:
        raise RuntimeError(f"{op}: padding='same' needs a stride of 1, not {list(strides)}")
    return (0,) * len(strides)


def _same_padding(x: Tensor, window: Sequence[Axis]) -> tuple[Tensor, Window]:
    """Pad so that the output has the input's size. An even span needs one more pixel after than before."""
    down, along = (axis._replace(padding=(axis.span - 1) // 2) for axis in window)
    if down.span % 2 == 0 or along.span % 2 == 0:
        *leading, height, width = x.shape
        larger = x.new_zeros(*leading, height + 1 - down.span % 2, width + 1 - along.span % 2)
        larger[..., :height, :width] = x
        x = larger
    return x, (down, along)


def _convolve_integers(x: Tensor, weight: Tensor, bias: Tensor | None, window: Sequence[Axis], groups: int) -> Tensor:
    with named("conv2d"):
        check_convolution(x._spec, weight._spec, None if bias is None else require_tensor("conv2d", bias), groups)
        counts = output_size(x._spec, window)
    return with_bias("conv2d", integer_windows.convolve(x, weight, window, counts, groups), weight, bias)


@remembered
def _conv2d_attrs(weight: Spec, stride: Pair, padding: Pair | str, dilation: Pair, groups: int) -> tuple[Any, int]:
    if weight.ndim != 4 or 0 in weight.shape[2:]:
        raise RuntimeError(f"conv2d: expected a weight of shape [filters, channels, kH, kW], got {list(weight.shape)}")
    strides, dilations = pair("conv2d", "stride", stride), pair("conv2d", "dilation", dilation)
    window = tuple(map(Axis, weight.shape[2:], strides, padding_of("conv2d", padding, strides), dilations))
    return window, integer("conv2d", "groups", groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Slide `weight`, [filters, channels / groups, kH, kW], over images. `padding` may also be "valid" or "same"."""
    window, groups = _conv2d_attrs(require_tensor("conv2d", weight, "weight"), stride, padding, dilation, groups)

    def convolve(x: Tensor) -> Tensor:
        x, axes = _same_padding(x, window) if padding == "same" else (x, window)
        if x._spec.dtype is dtypes.int64:
            return _convolve_integers(x, weight, bias, axes, groups)
        return apply(CONV2D, (x, weight, bias), (axes, groups))

    return batched("conv2d", input, convolve)


CONV_TRANSPOSE2D = replace(
    CONV2D_INPUT_GRAD,
    name="conv_transpose2d",
    infer=lambda x, weight, shape, *_: x.like(shape, same_dtype(input=x, weight=weight) and floats_only(x)),
    amp="lower",
)


def transposed_size(size: int, axis: Axis) -> int:
    """The least length that a convolution turns into `size`."""
    return (size - 1) * axis.stride - 2 * axis.padding + axis.span


def transposed_window(
    op: str,
    axes: int,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    output_padding: Pair,
    groups: int,
    dilation: Pair,
) -> tuple[tuple[Axis, ...], tuple[int, ...]]:
    """Check all of a transposed convolution but its input. Gives the window, and the output's padding on each axis."""
    shape, groups = require_tensor(op, weight, "weight").shape, integer(op, "groups", groups)
    if len(shape) != 2 + axes or 0 in shape[2:] or groups < 1 or shape[0] % groups:
        taps = ", ".join(("kD", "kH", "kW")[-axes:])
        raise RuntimeError(
            f"{op}: expected a weight of shape [channels, filters, {taps}] in {groups} groups, got {list(shape)}"
        )
    filters, extras = shape[1] * groups, per_axis(op, "output_padding", output_padding, axes, 0)
    if bias is not None and require_tensor(op, bias, "bias").shape != (filters,):
        raise RuntimeError(f"{op}: a bias of shape {list(bias.shape)} does not fit {filters} filters")
    strides, dilations = per_axis(op, "stride", stride, axes), per_axis(op, "dilation", dilation, axes)
    window = tuple(map(Axis, shape[2:], strides, per_axis(op, "padding", padding, axes, 0), dilations))
    if any(extra >= max(axis.stride, axis.dilation) for extra, axis in zip(extras, window, strict=True)):
        raise RuntimeError(
            f"{op}: output_padding {output_padding} must be less than stride {stride} or dilation {dilation}"
        )
    return window, extras


def transposed_sizes(
    op: str, x: Tensor, weight: Tensor, window: Sequence[Axis], extras: Sequence[int]
) -> tuple[int, ...]:
    sample = list(x.shape[1:])
    if x.shape[1] != len(weight):
        raise RuntimeError(f"{op}: a weight of shape {list(weight.shape)} does not fit the channels of {sample}")
    sizes = [size + extra for size, extra in zip(map(transposed_size, x.shape[2:], window), extras, strict=True)]
    if min(*sizes, *x.shape[2:]) < 1:
        raise RuntimeError(f"{op}: a sample of shape {sample} would give an output of size {sizes}")
    return tuple(sizes)


def with_bias(op: str, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    if bias.dtype is not weight.dtype and not mode.is_autocasting(y.device.type):
        raise RuntimeError(f"{op}: the weight is {weight.dtype.name}, but the bias is {bias.dtype.name}")
    return y + bias.to(y.dtype).view(len(bias), *[1] * (y.ndim - 2))


def _extended(x: Tensor, dim: int, count: int) -> Tensor:
    return cat([x, x.new_zeros(*x.shape[:dim], count, *x.shape[dim + 1 :])], dim) if count else x


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """Spread each pixel over a window of `weight`, [channels, filters / groups, kH, kW]: the transpose of `conv2d`.

    Inputs of several sizes convolve to one size, and `output_padding` picks among them.
    """
    op = "conv_transpose2d"
    window, extras = transposed_window(op, 2, weight, bias, stride, padding, output_padding, groups, dilation)

    def spread(x: Tensor) -> Tensor:
        shape = len(x), weight.shape[1] * int(groups), *transposed_sizes(op, x, weight, window, extras)
        if x.dtype is weight.dtype is dtypes.int64:
            return with_bias(op, integer_windows.spread(x, weight, window, shape[2:], int(groups)), weight, bias)
        for dim, extra, axis in zip((2, 3), extras, window, strict=True):
            x = _extended(x, dim, extra // axis.stride)  # to the size that the output convolves to
        return with_bias(op, apply(CONV_TRANSPOSE2D, (x, weight), (shape, window, int(groups))), weight, bias)

    return batched(op, input, spread)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Slide `weight`, [filters, channels / groups, k], over sequences. `padding` may also be "valid" or "same"."""
    window = {"weight": weight, "stride": stride, "padding": padding, "dilation": dilation}
    return as_row("conv1d", conv2d, input, window, bias=bias, groups=groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """The transpose of `conv1d`, with a `weight` of shape [channels, filters / groups, k]."""
    window = {
        "weight": weight,
        "stride": stride,
        "padding": padding,
        "output_padding": output_padding,
        "dilation": dilation,
    }
    return as_row("conv_transpose1d", conv_transpose2d, input, window, bias=bias, groups=groups)
